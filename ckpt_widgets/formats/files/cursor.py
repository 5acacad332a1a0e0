"""Reading a file from front to back while stepping over its tensors' bytes."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.formats.files.location import cut_short, damaged

_FIRST_WINDOW_BYTES = 4096
_LARGEST_WINDOW_BYTES = 4 * 2**20


class Cursor:
    """A position in an open blob. What is taken counts towards the header limit; what is skipped is never read."""

    def __init__(self, blob: Blob, reader: Reader) -> None:
        self.blob, self.position = blob, 0
        self._reader = reader
        self._window, self._window_start = b"", 0
        self._taken = self._entries = 0

    def skip(self, count: int) -> int:
        """Step over bytes, and give the position of the first."""
        start = self.position
        if start + count > self.blob.size:
            raise cut_short(self.blob, start + count)
        self.position += count
        return start

    def take(self, count: int) -> bytes:
        start = self.skip(count) - self._window_start
        if start < 0 or start + count > len(self._window):
            self._refill(self.position - count, count)
            start = 0
        self._taken += count
        return self._window[start : start + count]

    def unpack(self, layout: str) -> Any:
        """One value in a `struct` layout."""
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def count_entries(self, count: int) -> int:
        """Charge for `count` objects that are about to be built, each far larger than its bytes in the file."""
        self._entries += count
        limits.check_limit(self.blob.name, "entries", self._entries, limits.MAX_ENTRIES)
        return count

    def _refill(self, start: int, count: int) -> None:
        limits.check_limit(self.blob.name, "header bytes", self._taken + count, limits.MAX_HEADER_BYTES)
        # A long header is fetched in growing steps, and a few bytes between two tensors in a small one.
        is_sequential = 0 <= start - self._window_start <= len(self._window)
        ahead = min(2 * len(self._window), _LARGEST_WINDOW_BYTES) if is_sequential else 0
        size = min(max(count, ahead, _FIRST_WINDOW_BYTES), self.blob.size - start)
        self._window, self._window_start = self._reader.read(start, size), start


@contextmanager
def parsing(name: str, part: str) -> Iterator[None]:
    """Report a value of the wrong type, size or range in `part` of a file as damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError, struct.error) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(name, f"its {part} is not valid ({cause:.200})") from error
