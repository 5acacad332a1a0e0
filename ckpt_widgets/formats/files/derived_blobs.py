"""Blobs made of other blobs: several end to end, and one decoded block by block."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.dtypes import ITEMSIZE, as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.files.location import cut_short
from ckpt_widgets.formats.files.windows import Window

_DECODE_BYTES = 2**20


class JoinedBlob(Blob):
    def __init__(self, parts: Sequence[Blob], name: str) -> None:
        self.parts, self.name = [part for part in parts if part.size], name
        self.starts = list(accumulate((part.size for part in self.parts), initial=0))
        self.size = self.starts[-1]
        self.is_seekable = all(part.is_seekable for part in parts)

    def open(self) -> Reader:
        return _JoinedReader(self)


class _JoinedReader(Reader):
    """Holds one part open at a time, since there may be more parts than a process may open files."""

    def __init__(self, blob: JoinedBlob) -> None:
        self._blob, self._part = blob, -1
        self._source: Reader | None = None

    def read_into(self, position: int, buffer: memoryview) -> None:
        _check_inside(self._blob, position, buffer)
        starts = self._blob.starts
        while len(buffer):
            part = bisect_right(starts, position) - 1
            if self._source is None or part != self._part:
                self.close()
                self._source, self._part = self._blob.parts[part].open(), part
            count = min(len(buffer), starts[part + 1] - position)
            self._source.read_into(position - starts[part], buffer[:count])
            position, buffer = position + count, buffer[count:]

    def close(self) -> None:
        if self._source:
            self._source.close()
        self._source = None


class DecodedBlob(Blob):
    """Every `stored` bytes of the source become `decoded` bytes. `decode` takes a row per block, and must pickle."""

    def __init__(self, source: Blob, stored: int, decoded: int, decode: Callable[[np.ndarray], np.ndarray]) -> None:
        self.source, self.stored, self.decoded, self.decode = source, stored, decoded, decode
        self.name, self.size = source.name, source.size // stored * decoded
        self.is_seekable = source.is_seekable

    def open(self) -> Reader:
        return _DecodingReader(self)


class _DecodingReader(Reader):
    def __init__(self, blob: DecodedBlob) -> None:
        self._blob, self._source = blob, blob.source.open()

    def read_into(self, position: int, buffer: memoryview) -> None:
        blob = self._blob
        _check_inside(blob, position, buffer)
        while len(buffer):
            first, skipped = divmod(position, blob.decoded)
            count = min(len(buffer), _DECODE_BYTES - skipped)
            blocks = np.empty((-(-(skipped + count) // blob.decoded), blob.stored), np.uint8)
            self._source.read_into(first * blob.stored, blocks.reshape(-1).data)
            with np.errstate(all="ignore"):  # a stored scale may be NaN or infinite; the scan reports that
                buffer[:count] = as_bytes(blob.decode(blocks))[skipped : skipped + count].data
            position, buffer = position + count, buffer[count:]

    def close(self) -> None:
        self._source.close()


class UnreadableBlob(Blob):
    """Stands for values that the index describes but that cannot be had, so that the rest of the file still opens."""

    def __init__(self, name: str, size: int, reason: str) -> None:
        self.name, self.size, self.reason = name, size, reason

    def open(self) -> Reader:
        raise CheckpointError(self.reason)


def join_flat_parts(parts: Sequence[object], shape: Shape) -> TensorRecord:
    """The tensor that was flattened and cut into `parts`. Raises `ValueError` if they do not make one."""
    records = [part for part in parts if isinstance(part, TensorRecord) and part.is_contiguous]
    blobs = [Window(part.blob, part.position, part.nbytes) for part in records if part.blob]
    is_whole = len(blobs) == len(parts) and sum(part.numel for part in records) == prod(shape)
    if not is_whole or len({part.dtype for part in records}) != 1:
        raise ValueError(f"the parts of an array do not make up its shape, {list(shape)}")
    if len({(blob.inner, blob.start) for blob in blobs}) < len(blobs):
        raise ValueError("an array lists one of its parts twice")
    return TensorRecord(records[0].dtype, shape, JoinedBlob(blobs, blobs[0].name), backend=records[0].backend)


def from_big_endian(source: Blob, dtype: str) -> Blob:
    width = ITEMSIZE[dtype] // (2 if dtype.startswith("complex") else 1)
    return source if width == 1 else DecodedBlob(source, width, width, partial(_swap, width))


def _swap(width: int, blocks: np.ndarray) -> np.ndarray:
    return blocks.view(f"u{width}").byteswap()


def _check_inside(blob: Blob, position: int, buffer: memoryview) -> None:
    if position + len(buffer) > blob.size:
        raise cut_short(blob, position + len(buffer))
