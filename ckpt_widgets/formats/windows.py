"""Blobs that present part of another blob, or its bytes re-coded."""

import codecs

import numpy as np

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.formats.location import damaged

_TEXT_CHUNK_BYTES = 2**20


class Window(Blob):
    """`size` bytes of another blob, from `start`."""

    def __init__(self, inner: Blob, start: int, size: int) -> None:
        self.inner, self.start, self.size, self.name = inner, start, size, inner.name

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


class ByteSwapped(Window):
    """Big-endian numbers of `width` bytes, as little-endian ones."""

    def __init__(self, inner: Blob, width: int, start: int = 0, size: int | None = None) -> None:
        super().__init__(inner, start, inner.size - start if size is None else size)
        self.width = width

    def open(self) -> Reader:
        return _SwappingReader(self)


class _SwappingReader(_WindowReader):
    def __init__(self, window: ByteSwapped) -> None:
        super().__init__(window)
        self._width = window.width

    def read_into(self, position: int, buffer: memoryview) -> None:
        lead = position % self._width
        whole = np.empty(-(-(lead + len(buffer)) // self._width), f"u{self._width}")
        super().read_into(position - lead, whole.view(np.uint8).data)
        buffer[:] = whole.byteswap(inplace=True).view(np.uint8)[lead : lead + len(buffer)].data


def swap_width(dtype: str, itemsize: int) -> int:
    """The two halves of a complex number are swapped each on its own."""
    return itemsize // 2 if dtype.startswith("complex") else itemsize


class Latin1Text(Blob):
    """Bytes as pickle protocol 2 stores them: a character each, in UTF-8. Only an array's shape tells how many."""

    def __init__(self, text: Window, size: int | None = None) -> None:
        self.text, self.name, self.size = text, text.name, text.size if size is None else size

    def open(self) -> Reader:
        return _Latin1Reader(self)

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

    def close(self) -> None:
        self._text.close()
