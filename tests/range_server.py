"""A file server on loopback that counts the bytes that it sends and can be told to fail."""

import json
import re
import threading
import time
from collections import deque
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class RangeServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent, self.requests = [], []
        self.faults = deque()  # one is spent on each request: "drop" or a status
        self.replies = {}  # path to (status, headers, JSON body)
        self.ignores_ranges = self.lists_folders = False
        self.delay, self.in_flight, self.most_in_flight = 0, [], 0


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, path = self.server, unquote(urlsplit(self.path).path)
        server.requests.append((path, self.headers.get("Authorization")))
        server.in_flight.append(self)
        server.most_in_flight = max(server.most_in_flight, len(server.in_flight))
        time.sleep(server.delay)
        server.in_flight.remove(self)
        fault = server.faults.popleft() if server.faults else None
        file = server.folder / path.lstrip("/")
        if isinstance(fault, int):
            self.reply(fault)
        elif path in server.replies:
            status, headers, body = server.replies[path]
            self.reply(status, json.dumps(body).encode(), headers)
        elif file.is_dir() and server.lists_folders:
            self.reply(200, "".join(map(link_to, file.iterdir())).encode())
        elif file.is_file():
            self.send_file(file, drop=fault == "drop")
        else:
            self.reply(404)

    def send_file(self, file, drop):
        status, asked = file.stat(), re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if self.server.ignores_ranges or not asked:
            return self.reply(200, file.read_bytes())
        first, last = int(asked[1]), min(int(asked[2]), status.st_size - 1)
        if first > last:
            return self.reply(416)
        with file.open("rb") as stream:
            stream.seek(first)
            headers = {"Content-Range": f"bytes {first}-{last}/{status.st_size}", "ETag": f'"{status.st_mtime_ns}"'}
            return self.reply(206, stream.read(last + 1 - first), headers, drop)

    def reply(self, status, body=b"", headers=None, drop=False):
        self.server.sent.append(len(body))
        self.close_connection = drop
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if drop else body)


def link_to(entry):
    return f'<a href="{entry.name}{"/" if entry.is_dir() else ""}">x</a>'


@contextmanager
def serve(folder):
    with RangeServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
