"""Reading a file on an HTTP server.

Not through fsspec: where a server ignores ranges it downloads the whole file, and it cannot tell that one changed.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import requests

from ckpt_widgets.core import limits
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import changed
from ckpt_widgets.formats.files.probe import HEAD_BYTES
from ckpt_widgets.formats.remote.ranged import PassingFault, RemoteBlob, with_retries

_TIMEOUT_SECONDS = (10, 60)
CONNECTIONS = 16
_CHUNK_BYTES = 2**18
LARGEST_PAGE_BYTES = 2**20
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")
_EXPIRED = (400, 401, 403, 404, 410)  # what stores answer to a signed URL that is too old
_MOST_REDIRECTS = 4096


class _Redirect(NamedTuple):
    url: str
    authorization: dict[str, str]


_REDIRECTS: dict[str, _Redirect] = {}  # kept by the process, so that no signed URL is pickled with a blob


class AbsentError(CheckpointError):
    """The server has no such file."""


class DeniedError(CheckpointError):
    """The server will not give the file to this user."""


@cache
def _session(_process: int) -> requests.Session:
    """One for each process, since a forked worker must not share its parent's sockets."""
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=CONNECTIONS))
    return session


class HttpBlob(RemoteBlob):
    """`credentials` gives the headers on each request, so that a token is never pickled with the blob."""

    def __init__(self, url: str, name: str, credentials: Callable[[], Mapping[str, str]] = dict) -> None:
        self.name, self._url, self._credentials = name, url, credentials
        self.start_bytes = b""  # all of a file that came whole
        _REDIRECTS.pop(url, None)
        with_retries(name, self._learn_size)

    def _learn_size(self) -> None:
        with self._get(0, HEAD_BYTES) as response:
            if response.status_code == 416:  # no first byte
                self.size = 0
            elif response.status_code == 206:
                self.size = self._stated_range(response)[1]
                head = bytearray(min(self.size, HEAD_BYTES))
                self._receive(response, 0, memoryview(head))
                self.start_bytes = bytes(head)
            else:
                self.start_bytes = self._whole_body(response)
                self.size = len(self.start_bytes)
            self.stamp, self.is_versioned = (self.size, _version(response)), bool(_version(response))

    def _whole_body(self, response: requests.Response) -> bytes:
        """Servers send pages and JSON whole, which does no harm; anything else means that they know no ranges."""
        is_json = self.name.endswith(".json")
        most = limits.MAX_HEADER_BYTES if is_json else HEAD_BYTES
        body = bytearray()
        for chunk in response.iter_content(_CHUNK_BYTES if is_json else HEAD_BYTES + 1):
            body += chunk
            if body[:HEAD_BYTES].lstrip().startswith(b"<"):
                if len(body) > LARGEST_PAGE_BYTES:
                    break
            elif len(body) > most:
                raise self._ignores_ranges()
        return bytes(body)

    def fetch(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) <= len(self.start_bytes):
            buffer[:] = self.start_bytes[position : position + len(buffer)]
            return
        with self._get(position, len(buffer)) as response:
            if response.status_code == 200:
                raise self._ignores_ranges()
            if response.status_code == 416 or (self._stated_range(response)[1], _version(response)) != self.stamp:
                raise changed(self.name)
            self._receive(response, position, buffer)

    def _receive(self, response: requests.Response, position: int, buffer: memoryview) -> None:
        if self._stated_range(response)[0] != position:
            raise self._ignores_ranges()
        filled = 0
        for chunk in response.iter_content(_CHUNK_BYTES):
            if filled + len(chunk) > len(buffer):
                raise self._ignores_ranges()
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        if filled < len(buffer):
            raise PassingFault("the connection dropped")

    def _stated_range(self, response: requests.Response) -> tuple[int, int]:
        """Where the reply starts, and the size of the whole file."""
        if not (match := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))):
            raise self._ignores_ranges()
        return int(match[1]), int(match[2])

    def _ignores_ranges(self) -> CheckpointError:
        return CheckpointError(
            f"The server of {self.name} ignores range requests, so the file cannot be read without fetching all of "
            "it. Download it and open the copy, or serve it from a server that supports ranges."
        )

    @contextmanager
    def _get(self, position: int, count: int) -> Iterator[requests.Response]:
        headers = {"Range": f"bytes={position}-{position + count - 1}", "Accept-Encoding": "identity"}
        # The library's messages quote the URL, whose query may be a secret.
        try:
            with self._request(headers) as response:
                _check_status(response, self.name)
                yield response
        except requests.exceptions.SSLError:
            raise CheckpointError(
                f"The certificate of {self.name} could not be verified. Set REQUESTS_CA_BUNDLE to your authority's."
            ) from None
        except (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError) as error:
            raise PassingFault(f"the connection failed ({type(error).__name__})") from None
        except (requests.RequestException, ValueError) as error:  # the latter for a redirect to no address
            raise CheckpointError(f"{self.name} cannot be fetched ({type(error).__name__}). Check the URL.") from None

    def _request(self, headers: dict[str, str]) -> requests.Response:
        """Straight from where the last redirect led, for as long as that answers: the Hub counts each redirect."""
        get = partial(_session(os.getpid()).get, stream=True, timeout=_TIMEOUT_SECONDS)
        if known := _REDIRECTS.get(self._url):
            try:
                response = get(known.url, headers=known.authorization | headers)
            except requests.RequestException:
                _REDIRECTS.pop(self._url, None)
                raise
            if response.status_code not in _EXPIRED:
                return response
            response.close()
            _REDIRECTS.pop(self._url, None)
        response = get(self._url, headers={**self._credentials(), **headers})
        if response.history and response.status_code == 206:
            if len(_REDIRECTS) >= _MOST_REDIRECTS:
                _REDIRECTS.clear()
            # The library has dropped the token if the redirect left the host.
            sent = {name: str(value) for name, value in response.request.headers.items() if name == "Authorization"}
            _REDIRECTS[self._url] = _Redirect(response.url, sent)
        return response


def _version(response: requests.Response) -> str | None:
    return response.headers.get("ETag") or response.headers.get("Last-Modified")


def _check_status(response: requests.Response, name: str) -> None:
    status = response.status_code
    if status in (200, 206, 416):
        return
    if status in (408, 429) or status >= 500:
        raise PassingFault(f"the server answered {status}", response.headers)
    if status in (404, 410):
        raise AbsentError(f"{name} was not found on the server ({status}). Check the URL.")
    if response.headers.get("X-Error-Code") == "GatedRepo":
        raise gated(name)
    if status in (401, 403):
        raise DeniedError(f"The server denies access to {name} ({status}). Sign in, or use a URL that grants it.")
    raise CheckpointError(f"The server answered {status} for {name}. Check the URL.")


def gated(name: str) -> CheckpointError:
    return DeniedError(
        f"{name} is in a gated repository. Accept its terms on its Hub page, "
        "then sign in with `hf auth login` or set HF_TOKEN."
    )
