"""Computed tensors, a block at a time.

A computed tensor is a function that fills a block of its rows, and reads only the input that those rows need. So any
range of it is cheap, and a chain of them runs fused: each block passes through every step while it is in the cache.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core import strides
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import Encoding, TensorRecord
from ckpt_widgets.core.strides import Index, Shape
from ckpt_widgets.core.values import check_readable, gather

BLOCK_ELEMENTS = 2**20  # fits the last level of cache, and dwarfs the cost of the Python around it
# A few rows of a transposed input draw on all of its bytes, so its blocks are larger: each costs a pass.
STRIP_BYTES = 56 * 2**20
_MOST_OPEN = 16  # readers on one thread, each of which may hold a file
_MOST_OPEN_UNSEEKABLE = 64  # closing one of these throws work away


class Block:
    """The part of a computed tensor that is wanted now. Arrays from `read` and `scratch` last for this block only."""

    def __init__(self, index: Index, out: np.ndarray, reader: "_BlockReader") -> None:
        self.index = index  # a slice of each axis, with its start and stop stated
        self.out = out  # in C order
        self._reader, self._readers = reader, reader.readers

    def read(self, record: TensorRecord, index: Index = (), out: np.ndarray | None = None) -> np.ndarray:
        """`record[index]`, for an input or any view of one."""
        view = record.box(index) if index else record
        if out is None:
            out = self.scratch(view.shape, view.dtype)
        self._readers.read(view, out)
        return out

    def kept(self, record: TensorRecord, dtype: str | None = None) -> np.ndarray:
        """All of a small input, read once for many blocks. Do not write to it."""
        kept, name = self._reader.kept, (record.identity or record.shape, dtype)
        if name not in kept:
            if len(kept) >= _MOST_OPEN:
                del kept[next(iter(kept))]
            kept[name] = self.read(record).astype(NUMPY[dtype or record.dtype])
        return kept[name]

    def scratch(self, shape: Shape, dtype: str) -> np.ndarray:
        return self._readers.scratch(prod(shape) * ITEMSIZE[dtype]).view(NUMPY[dtype]).reshape(shape)


Compute = Callable[..., np.ndarray | None]


def block_record(
    compute: Compute,
    dtype: str,
    shape: Shape,
    inputs: Sequence[TensorRecord],
    *,
    whole_axes: int = 1,
    step: int = 1,
    file: str = "",
    encoding: Encoding | None = None,
) -> TensorRecord:
    """The tensor whose blocks `compute(block, *inputs)` gives: it fills `block.out`, or returns the values.

    The last `whole_axes` axes are never cut, and the axis before them is cut only at multiples of `step`. `compute`
    must pickle, be safe on several threads, and give the same values however the tensor is cut.
    The result has no values if an input has none.
    """
    backend = inputs[0].backend if inputs else "torch"
    if any(record.blob is None and record.numel for record in inputs):
        return TensorRecord(dtype, shape, backend=backend, encoding=encoding)
    blob = BlockBlob(compute, dtype, shape, tuple(inputs), whole_axes, step, file)
    return TensorRecord(dtype, shape, blob, backend=backend, encoding=encoding)


def in_c_order(record: TensorRecord) -> TensorRecord:
    """The same tensor, as one range of bytes."""
    if record.is_contiguous:
        return record
    return block_record(_copy, record.dtype, record.shape, [record], whole_axes=0)


def _copy(block: Block, source: TensorRecord) -> None:
    block.read(source, block.index, block.out)


class Span(NamedTuple):
    """A block's place among the tensor's elements, in C order."""

    start: int
    stop: int


class _Grid(NamedTuple):
    """A block is a range of `axis`, at one index of each axis before it. An index of `axis` is called a row."""

    axis: int
    length: int  # rows along the axis
    row: int  # elements in a row
    step: int  # a block starts at a multiple of this many rows
    most: int  # rows in a full block


class BlockBlob(Blob):
    def __init__(
        self,
        compute: Compute,
        dtype: str,
        shape: Shape,
        inputs: tuple[TensorRecord, ...],
        whole_axes: int,
        step: int,
        name: str,
    ) -> None:
        self.compute, self.dtype, self.shape, self.inputs = compute, dtype, shape, inputs
        self.whole_axes, self.step, self.name = whole_axes, step, name
        self.size = prod(shape) * ITEMSIZE[dtype]
        self.is_seekable = all(record.blob.is_seekable for record in inputs if record.blob)

    def __reduce__(self) -> tuple[object, ...]:
        # Without what is cached, so that the pickle says what the tensor is and nothing else.
        return BlockBlob, (self.compute, self.dtype, self.shape, self.inputs, self.whole_axes, self.step, self.name)

    def open(self) -> Reader:
        return _BlockReader(self, Readers(), owns_readers=True)

    def sources(self) -> list[Blob]:
        return list(dict.fromkeys(each for record in self.inputs if record.blob for each in record.blob.sources()))

    @cached_property
    def grain(self) -> int:
        """The elements that are computed together, here or in an input. Reading fewer at a time repeats work."""
        inner = [record.blob.grain for record in self.inputs if isinstance(record.blob, BlockBlob)]
        return max([self.grid.row * self.grid.step, *inner])

    @cached_property
    def grid(self) -> _Grid:
        shape, last_axis = self.shape, len(self.shape) - self.whole_axes - 1
        if last_axis < 0:
            return _Grid(-1, 1, prod(shape), 1, 1)
        elements = self._block_elements()
        # Rows are small beside a block, so that rounding a range out to whole rows costs little.
        axis = next((axis for axis in range(last_axis) if prod(shape[axis + 1 :]) <= elements // 8), last_axis)
        row, step = max(prod(shape[axis + 1 :]), 1), self.step if axis == last_axis else 1
        most = max(elements // row // step, 1) * step
        if elements > BLOCK_ELEMENTS:  # strips of like size, each computed whole
            count = -(-shape[axis] // most)
            step = most = -(-shape[axis] // (count * step)) * step
        return _Grid(axis, shape[axis], row, step, most)

    def _block_elements(self) -> int:
        reordered = [strides.reordered_elements(each.shape, each.stride) for each in self.inputs if each.stride]
        total = sum(count for count in reordered if count > BLOCK_ELEMENTS)
        if not total:
            return BLOCK_ELEMENTS
        itemsize = max(ITEMSIZE[self.dtype], *(ITEMSIZE[each.dtype] for each in self.inputs))
        # No larger than half a strip unless one input needs it, so that more blocks can be under way.
        return min(total, max(STRIP_BYTES // 2 // itemsize, *reordered), STRIP_BYTES // itemsize)

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """The blocks that cover the elements from `start` to `stop`."""
        grid = self.grid
        while start < stop:
            outer, first = divmod(start // grid.row, grid.length)
            origin, first = outer * grid.length * grid.row, first - first % grid.step
            needed = -(-(stop - origin) // (grid.row * grid.step)) * grid.step
            start = origin + min(first + grid.most, needed, grid.length) * grid.row
            yield Span(origin + first * grid.row, start)

    def index_of(self, span: Span) -> Index:
        grid, index = self.grid, [slice(0, size) for size in self.shape]
        rest, count = span.start // grid.row, (span.stop - span.start) // grid.row
        for axis in range(grid.axis, -1, -1):
            rest, first = divmod(rest, self.shape[axis])
            index[axis], count = slice(first, first + count), 1
        return tuple(index)


class _BlockReader(Reader):
    def __init__(self, blob: BlockBlob, readers: "Readers", *, owns_readers: bool = False) -> None:
        for record in blob.inputs:
            if record.stride is not None and record.numel:
                check_readable(record)
        self._blob, self.readers, self._owns_readers = blob, readers, owns_readers
        self.kept: dict[object, np.ndarray] = {}
        self._held_span, self.held = Span(0, 0), np.empty(0, np.uint8)  # the last block that was read only in part

    def read_into(self, position: int, buffer: memoryview) -> None:
        blob, wanted = self._blob, np.frombuffer(buffer, np.uint8)
        itemsize, end = ITEMSIZE[blob.dtype], position + len(buffer)
        if end > blob.size:
            raise CheckpointError(f"{blob.name or 'A tensor'} holds fewer bytes than its shape needs. Get it again.")
        if 0 < len(buffer) == blob.size <= BLOCK_ELEMENTS:  # all of a small tensor, of which there may be very many
            self._fill(tuple([slice(0, size) for size in blob.shape]), wanted)
            return
        for span in blob.spans(position // itemsize, -(-end // itemsize)):
            start, stop = span.start * itemsize, span.stop * itemsize
            low, high = max(start, position), min(stop, end)
            place = wanted[low - position : high - position]
            if not self._held_span.start <= span.start < span.stop <= self._held_span.stop:
                if (low, high) == (start, stop):
                    self._fill(blob.index_of(span), place)
                    continue
                self._hold(span, stop - start)
            origin = self._held_span.start * itemsize
            place[:] = self.held[low - origin : high - origin]

    def _hold(self, span: Span, nbytes: int) -> None:
        self._held_span = Span(0, 0)
        if self.held.size < nbytes:
            self.held = np.empty(nbytes, np.uint8)
        self._fill(self._blob.index_of(span), self.held[:nbytes])
        self._held_span = span

    def _fill(self, index: Index, place: np.ndarray) -> None:
        blob = self._blob
        out = place.view(NUMPY[blob.dtype]).reshape([each.stop - each.start for each in index])
        in_use = self.readers.scratch_in_use
        try:
            with np.errstate(all="ignore"):
                values = blob.compute(Block(index, out, self), *blob.inputs)
                if values is not None and values is not out:
                    out[...] = values.reshape(out.shape)
        finally:
            self.readers.scratch_in_use = in_use

    def close(self) -> None:
        if self._owns_readers:
            self.readers.close()


class Readers:
    """The open blobs and the working memory of one thread. Tensors that are read through one share their inputs."""

    def __init__(self) -> None:
        self._open: OrderedDict[Blob, Reader] = OrderedDict()  # from the least recently used
        self._current: Blob | None = None
        self._scratch: list[np.ndarray] = []
        self.scratch_in_use = 0

    def read(self, record: TensorRecord, out: np.ndarray) -> None:
        """Fill `out`, which has the record's shape and dtype and may be strided."""
        if out.size:
            in_use = self.scratch_in_use
            gather(record, self._reader(record), out, self._one_scratch(in_use))
            self.scratch_in_use = in_use

    def _reader(self, record: TensorRecord) -> Reader:
        blob = record.blob
        if blob is not None and blob in self._open:
            self._open.move_to_end(blob)
            return self._open[blob]
        blob = check_readable(record)
        self._make_room()
        self._open[blob] = _BlockReader(blob, self) if isinstance(blob, BlockBlob) else blob.open()
        return self._open[blob]

    def scratch(self, nbytes: int) -> np.ndarray:
        """Bytes that are reused from block to block, since new memory costs more than most kernels."""
        number = self.scratch_in_use
        self.scratch_in_use += 1
        if number == len(self._scratch):
            self._scratch.append(np.empty(nbytes, np.uint8))
        elif self._scratch[number].size < nbytes:
            self._scratch[number] = np.empty(nbytes, np.uint8)
        return self._scratch[number][:nbytes]

    def turn_to(self, record: TensorRecord) -> None:
        """Close all that the record does not read."""
        if record.blob is not self._current:
            self._current = record.blob
            needed = set(_below(record))
            for blob in [blob for blob in self._open if blob not in needed]:
                self._open.pop(blob).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _one_scratch(self, number: int) -> Callable[[int], np.ndarray]:
        def same_again(nbytes: int) -> np.ndarray:
            self.scratch_in_use = number
            return self.scratch(nbytes)

        return same_again

    def _make_room(self) -> None:
        held = 0
        for blob, reader in reversed(list(self._open.items())):
            if isinstance(reader, _BlockReader) and (held := held + reader.held.size) > STRIP_BYTES:
                del self._open[blob]
        seekable = [blob for blob in self._open if blob.is_seekable]
        if len(seekable) >= _MOST_OPEN:
            self._open.pop(seekable[0]).close()
        elif len(self._open) >= _MOST_OPEN + _MOST_OPEN_UNSEEKABLE:
            self._open.popitem(last=False)[1].close()


def _below(record: TensorRecord) -> Iterator[Blob | None]:
    yield record.blob
    if isinstance(record.blob, BlockBlob):
        for each in record.blob.inputs:
            yield from _below(each)
