"""Blobs for a part of a file: a range of it, a range that is coded as text, or bytes kept from it."""

import codecs
from functools import cached_property

import numpy as np

from ckpt_widgets.core.blobs import ArrayReader, Blob, Reader
from ckpt_widgets.formats.files.location import cut_short, damaged

_TEXT_CHUNK_BYTES = 2**20


class Window(Blob):
    """`size` bytes of another blob, from `start`."""

    def __init__(self, inner: Blob, start: int, size: int) -> None:
        self.inner, self.start, self.size, self.name = inner, start, size, inner.name
        self.is_seekable = inner.is_seekable

    def open(self) -> Reader:
        return _WindowReader(self)

    def read(self) -> bytes:
        with self.open() as reader:
            return reader.read(0, self.size)

    def __repr__(self) -> str:
        return f"<{self.size:,} bytes>"


class _WindowReader(Reader):
    def __init__(self, window: Window) -> None:
        self._window, self._inner = window, window.inner.open()

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) > self._window.size:
            raise damaged(self._window.name, "a tensor reaches past its data")
        self._inner.read_into(self._window.start + position, buffer)

    def close(self) -> None:
        self._inner.close()


def checked_window(inner: Blob, start: object, size: object) -> Window:
    """A window at a place that a file states."""
    if type(start) is not int or type(size) is not int or min(start, size) < 0:
        raise damaged(inner.name, "an offset or a length points outside its data")
    if start + size > inner.size:
        raise cut_short(inner, start + size)
    return Window(inner, start, size)


class KeptBytes(Blob):
    """A few bytes that were read along with a file's index. Like the rest, they are refused once it has changed."""

    def __init__(self, content: bytes, file: Blob) -> None:
        self.content, self.file, self.name, self.size = content, file, file.name, len(content)

    def open(self) -> Reader:
        with self.file.open() as reader:
            reader.read(0, 0)
        return ArrayReader(np.frombuffer(self.content, np.uint8), self.name)


class Latin1Text(Blob):
    """Bytes as pickle protocol 2 stores them: a character each, in UTF-8. Only an array's shape tells how many."""

    is_seekable = False

    def __init__(self, text: Window, size: int | None = None) -> None:
        self.text, self.name, self.size = text, text.name, text.size if size is None else size

    def open(self) -> Reader:
        return _Latin1Reader(self)

    @cached_property
    def measured(self) -> "Latin1Text":
        """The same with its true size, which takes a pass over the text: UTF-8 spends one more byte on some."""
        extra = 0
        with self.text.open() as reader:
            for start in range(0, self.text.size, _TEXT_CHUNK_BYTES):
                chunk = reader.read(start, min(_TEXT_CHUNK_BYTES, self.text.size - start))
                extra += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) >= 0xC0))
        return Latin1Text(self.text, self.text.size - extra)

    def __repr__(self) -> str:
        return f"<up to {self.size:,} bytes>"


class _Latin1Reader(Reader):
    """Decodes forwards in bounded memory; a read behind the last starts over."""

    def __init__(self, blob: Latin1Text) -> None:
        self._blob, self._text = blob, blob.text.open()
        self._rewind()

    def _rewind(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._consumed, self._chunk_start, self._chunk = 0, 0, b""

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position < self._chunk_start:
            self._rewind()
        filled = 0
        while filled < len(buffer):
            skip = position + filled - self._chunk_start
            part = self._chunk[skip : skip + len(buffer) - filled]
            buffer[filled : filled + len(part)] = part
            filled += len(part)
            if filled < len(buffer):
                self._decode_next()

    def _decode_next(self) -> None:
        count = min(_TEXT_CHUNK_BYTES, self._blob.text.size - self._consumed)
        if not count:
            raise damaged(self._blob.name, "an array holds fewer bytes than its shape needs")
        try:
            chunk = self._decoder.decode(self._text.read(self._consumed, count)).encode("latin-1")
        except UnicodeError as error:
            raise damaged(self._blob.name, "an array's bytes are not latin-1 text") from error
        self._consumed += count
        self._chunk_start, self._chunk = self._chunk_start + len(self._chunk), chunk
        if self._chunk_start + len(chunk) > self._blob.size:
            raise damaged(self._blob.name, "an array holds more bytes than its shape needs")

    def close(self) -> None:
        self._text.close()
