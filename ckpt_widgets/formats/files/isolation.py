"""Running a native library's parser in a child process, where a damaged file cannot crash or hang the kernel.

The child opens no file. It asks this process for bytes, so remote files and change detection work as they do here.
"""

import faulthandler
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, TypeVar

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import damaged

_Result = TypeVar("_Result")

_CHILD = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PATIENCE_SECONDS = 15.0  # between one read and the next
_MOST_PASSES = 20


def run_isolated(parse: Callable[[Blob], _Result], blob: Blob, library: str) -> _Result:
    """`parse(blob)`. The function and its result must pickle; the result may refer to the blob."""
    with (
        blob.open() as reader,
        suppress(EOFError, OSError, pickle.UnpicklingError),  # the child is gone
        _start(blob.name) as child,
    ):
        try:
            assert child.stdin and child.stdout
            _send(child.stdin, (parse, blob.name, blob.size, _PATIENCE_SECONDS))
            served = 0
            while (message := _receive(child.stdout, blob))[0] == "read":
                served += message[2]
                limits.check_limit(blob.name, "bytes read", served, limits.MAX_HEADER_BYTES + _MOST_PASSES * blob.size)
                _send(child.stdin, reader.read(*message[1:]))
            if message[0] == "refused":
                raise CheckpointError(message[1])
            return message[1]
        finally:
            child.kill()
    raise damaged(blob.name, f"{library} crashed or hung on it")


def _start(name: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-c", _CHILD, *map(str, sys.path)]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    except OSError as error:
        raise CheckpointError(
            f"Opening {name} takes a child process, which did not start ({error}). Allow one."
        ) from error


def serve() -> None:
    """The child's side."""
    parse, *settings = pickle.load(sys.stdin.buffer)
    try:
        _send(sys.stdout.buffer, ("done", parse(_ParentsBlob(*settings))))
    except CheckpointError as error:
        _send(sys.stdout.buffer, ("refused", str(error)))


class _ParentsBlob(Blob, Reader):
    def __init__(self, name: str, size: int, patience: float) -> None:
        self.name, self.size, self._patience = name, size, patience

    def open(self) -> Reader:
        return self

    def read_into(self, position: int, buffer: memoryview) -> None:
        faulthandler.cancel_dump_traceback_later()
        _send(sys.stdout.buffer, ("read", position, len(buffer)))
        buffer[:] = pickle.load(sys.stdin.buffer)
        # This watchdog is a native thread, so it also ends a loop that never returns to Python.
        faulthandler.dump_traceback_later(self._patience, exit=True)


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        return "blob" if isinstance(value, _ParentsBlob) else None


class _Unpickler(pickle.Unpickler):
    blob: Blob

    def persistent_load(self, _: Any) -> Blob:
        return self.blob


def _send(stream: IO[bytes], message: Any) -> None:
    _Pickler(stream).dump(message)
    stream.flush()


def _receive(stream: IO[bytes], blob: Blob) -> Any:
    unpickler = _Unpickler(stream)
    unpickler.blob = blob
    return unpickler.load()
