"""A tensor that is stored as boxes, each a tensor of its own."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import ArrayBlob, Blob, Reader
from ckpt_widgets.core.computed.blocks import in_c_order
from ckpt_widgets.core.computed.joins import assembled
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.windows import Window

_MOST_CUT_AXES = 6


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
    if not chunks:
        return TensorRecord(dtype, shape, ArrayBlob(np.empty(0), source))
    parts = [TensorRecord(dtype, chunk.sizes, _ChunkBlob(key, dtype, chunk)) for chunk in chunks]
    corners = [chunk.offsets for chunk in chunks]
    return parts[0] if len(parts) == 1 else assembled(parts, corners, shape, file=chunks[0].stored.name)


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


class _ChunkBlob(Blob):
    """A chunk's elements in C order. Where they lie is looked up when they are first read."""

    def __init__(self, key: str, dtype: str, chunk: Chunk) -> None:
        self.key, self.dtype, self.chunk = key, dtype, chunk
        self.name, self.size = chunk.stored.name, prod(chunk.sizes) * ITEMSIZE[dtype]

    def __reduce__(self) -> tuple[object, ...]:
        return _ChunkBlob, (self.key, self.dtype, self.chunk)

    def open(self) -> Reader:
        return self._window.open()

    @cached_property
    def _window(self) -> Window:
        record = in_c_order(self.chunk.load())
        if (record.dtype, record.shape) != (self.dtype, self.chunk.sizes) or record.blob is None:
            raise damaged(self.name, f"a chunk of {self.key} differs from what the index says")
        return Window(record.blob, record.position, self.size)
