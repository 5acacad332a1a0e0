"""Tensors made of other tensors' elements, unchanged: reshaped, joined or placed side by side."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from ckpt_widgets.core.computed.blocks import Block, block_record, in_c_order
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape


def reshaped(record: TensorRecord, shape: Shape) -> TensorRecord:
    """The same elements in C order. It is a view wherever strides can say it."""
    if record.shape == shape:
        return record
    if not record.is_contiguous and [size for size in shape if size != 1] == [n for n in record.shape if n != 1]:
        steps = [step for size, step in zip(record.shape, record.strides, strict=True) if size != 1]
        stride = tuple(1 if size == 1 else steps.pop(0) for size in shape)
        return replace(record, shape=shape, stride=stride, encoding=None)
    return replace(in_c_order(record), shape=shape, stride=None, encoding=None)


def assembled(parts: Sequence[TensorRecord], corners: Sequence[Shape], shape: Shape, *, file: str = "") -> TensorRecord:
    """A tensor with each part's first element at its corner, and zeros where no part lies.

    The parts have one dtype and as many axes as `shape`. They lie within it and do not overlap.
    """
    return block_record(partial(_assemble, corners), parts[0].dtype, shape, parts, whole_axes=0, file=file)


def concatenated(parts: Sequence[TensorRecord], axis: int, groups: int = 1, *, file: str = "") -> TensorRecord:
    """Parts of one dtype, end to end along `axis`. With `groups`, each gives one of its equal groups in turn."""
    first = parts[0].shape
    axis = range(len(first))[axis]
    *starts, length = accumulate((part.shape[axis] for part in parts), initial=0)
    shape = (*first[:axis], length, *first[axis + 1 :])
    if groups > 1:
        grouped = [part.unflatten(axis, (groups, part.shape[axis] // groups)) for part in parts]
        return reshaped(concatenated(grouped, axis + 1, file=file), shape)
    corners = [(0,) * axis + (start,) + (0,) * (len(first) - axis - 1) for start in starts]
    return assembled(parts, corners, shape, file=file)


def stacked(parts: Sequence[TensorRecord]) -> TensorRecord:
    """Parts of one shape and dtype, along a new first axis."""
    return concatenated([reshaped(part, (1, *part.shape)) for part in parts], 0)


def _assemble(corners: Sequence[Shape], block: Block, *parts: TensorRecord) -> None:
    overlaps = []
    for part, corner in zip(parts, corners, strict=True):
        in_part, in_block = [], []
        for wanted, low, size in zip(block.index, corner, part.shape, strict=True):
            start, stop = max(wanted.start, low), min(wanted.stop, low + size)
            if start >= stop:
                break
            in_part.append(slice(start - low, stop - low))
            in_block.append(slice(start - wanted.start, stop - wanted.start))
        else:
            overlaps.append((part.box(tuple(in_part)), block.out[tuple(in_block)] if in_block else block.out))
    if sum(place.size for _, place in overlaps) < block.out.size:
        as_bytes(block.out)[:] = 0
    for view, place in overlaps:
        block.read(view, out=place)
