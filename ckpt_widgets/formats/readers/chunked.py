"""A tensor that is stored as boxes, each a tensor of its own."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.files.location import damaged

_MOST_CUT_AXES = 6
_BAND_BYTES = 4 * 2**20


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    stored: Blob
    load: Callable[[], TensorRecord]  # called when values are read; it must pickle


def chunked_record(key: str, dtype: str, shape: Shape, chunks: Sequence[Chunk], source: str) -> TensorRecord:
    """Refuses chunks that leave a gap or overlap, since either would give values that nobody saved."""
    if not tile(shape, tuple((chunk.offsets, chunk.sizes) for chunk in chunks)):
        raise damaged(source, f"the chunks of {key} do not cover its shape, {list(shape)}, exactly once")
    stored = {(chunk.stored.name, getattr(chunk.stored, "start", 0)): chunk.stored.size for chunk in chunks}
    limits.check_expansion(source, sum(stored.values()), prod(shape) * ITEMSIZE[dtype])
    return TensorRecord(
        dtype, shape, _ChunkedBlob(key, dtype, shape, chunks, chunks[0].stored.name if chunks else source)
    )


@lru_cache(maxsize=64)
def tile(shape: Shape, boxes: tuple[tuple[Shape, Shape], ...]) -> bool:
    """Boxes tile a shape exactly when their corners, counted with alternating signs, add up to the shape's own."""
    if 0 in shape or not boxes:
        return 0 in shape and not boxes
    if any(len(offsets) != len(shape) or len(sizes) != len(shape) for offsets, sizes in boxes):
        return False
    cut = [axis for axis, size in enumerate(shape) if any((box[0][axis], box[1][axis]) != (0, size) for box in boxes)]
    if len(cut) > _MOST_CUT_AXES:
        return False
    corners: Counter[Shape] = Counter()
    for weight, (offsets, sizes) in [(-1, ((0,) * len(shape), shape)), *((1, box) for box in boxes)]:
        for far in product((0, 1), repeat=len(cut)):
            corner = tuple(offsets[axis] + is_far * sizes[axis] for axis, is_far in zip(cut, far, strict=True))
            corners[corner] += weight * (-1) ** sum(far)
    return not any(corners.values())


class _ChunkedBlob(Blob):
    def __init__(self, key: str, dtype: str, shape: Shape, chunks: Sequence[Chunk], name: str) -> None:
        self.key, self.dtype, self.shape, self.chunks = key, dtype, shape, chunks
        self.name, self.size = name, prod(shape) * ITEMSIZE[dtype]

    def open(self) -> Reader:
        return _ChunkedReader(self)


class _ChunkedReader(Reader):
    """Assembles a band of rows at a time, and keeps the last."""

    def __init__(self, blob: _ChunkedBlob) -> None:
        self._blob = blob
        self._loaded: dict[int, TensorRecord] = {}
        self._band, self._band_start = np.empty(0, np.uint8), 0

    def read_into(self, position: int, buffer: memoryview) -> None:
        while len(buffer):
            if not 0 <= position - self._band_start < self._band.size:
                self._assemble(position, min(len(buffer), _BAND_BYTES))
            part = self._band[position - self._band_start :][: len(buffer)]
            buffer[: part.size] = part.data
            position, buffer = position + part.size, buffer[part.size :]

    def _assemble(self, position: int, count: int) -> None:
        blob = self._blob
        if position + count > blob.size:
            raise damaged(blob.name, f"a view reaches past the end of {blob.key}")
        if not blob.shape:
            self._band = as_bytes(read_array(self._chunk(0)))
            return
        row_bytes = blob.size // blob.shape[0]
        first, last = position // row_bytes, -(-(position + count) // row_bytes)
        band = np.empty((last - first, *blob.shape[1:]), NUMPY[blob.dtype])
        for number, (offsets, sizes, *_) in enumerate(blob.chunks):
            top, bottom = max(first, offsets[0]), min(last, offsets[0] + sizes[0])
            if top < bottom:
                box = [slice(offset, offset + size) for offset, size in zip(offsets[1:], sizes[1:], strict=True)]
                rows = self._chunk(number).narrow(0, top - offsets[0], bottom - offsets[0])
                band[(slice(top - first, bottom - first), *box)] = read_array(rows)
        self._band, self._band_start = as_bytes(band), first * row_bytes

    def _chunk(self, number: int) -> TensorRecord:
        if number not in self._loaded:
            chunk = self._blob.chunks[number]
            record = chunk.load()
            if (record.dtype, record.shape) != (self._blob.dtype, chunk.sizes):
                raise damaged(chunk.stored.name, f"a chunk of {self._blob.key} differs from what the index says")
            self._loaded[number] = record
        return self._loaded[number]
