"""Ops that put an axis in another order, or make room for zeros."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import assembled
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp, whole_number
from ckpt_widgets.rules.ops.layout import Slice


def _taken(record: TensorRecord, axis: int, picked: np.ndarray) -> TensorRecord:
    shape = (*record.shape[:axis], len(picked), *record.shape[axis + 1 :])
    return block_record(partial(_take, axis, picked), record.dtype, shape, [record], whole_axes=0)


def _take(axis: int, picked: np.ndarray, block: Block, source: TensorRecord) -> None:
    wanted, before, after = picked[block.index[axis]], block.index[:axis], block.index[axis + 1 :]
    low, high = int(wanted.min()), int(wanted.max()) + 1
    if high - low <= 4 * len(wanted):
        np.take(block.read(source, (*before, slice(low, high), *after)), wanted - low, axis, block.out)
        return
    starts = np.flatnonzero(np.diff(wanted, prepend=-2) != 1).tolist()
    for start, stop in zip(starts, [*starts[1:], len(wanted)], strict=True):
        run = slice(int(wanted[start]), int(wanted[start]) + stop - start)
        block.read(source, (*before, run, *after), block.out[(slice(None),) * axis + (slice(start, stop),)])


def _needs_zero(op: Op, source: Spec) -> None:
    if source.dtype == "float8_e8m0fnu":
        raise OpError(f"{op} makes zeros, and {source.dtype} has no zero. Cast it first.")


@dataclass(frozen=True)
class Flip(TensorOp):
    """Reverse the order along each axis named."""

    axes: tuple[int, ...]
    word, arguments = "flip", "AXIS ..."

    @classmethod
    def read(cls, words: list[str]) -> Op:
        if not words:
            raise ValueError(words)
        return cls(tuple(map(whole_number, words)))

    def plan(self, source: Spec) -> Spec:
        if len({source.axis(axis, self) for axis in self.axes}) < len(self.axes):
            raise OpError(f"{self} names an axis twice.")
        return source

    def apply(self, record: TensorRecord) -> TensorRecord:
        for axis in self.axes:
            record = _taken(record, axis % len(record.shape), np.arange(record.shape[axis])[::-1])
        return record

    def inverse(self, source: Spec) -> Op:
        return self


@dataclass(frozen=True)
class Reorder(TensorOp):
    """Cut an axis into equal blocks and take them in this order. of= counts the blocks; groups= repeats it."""

    axis: int
    order: tuple[int, ...]
    of: int | None = None  # None where each block is taken once
    groups: int | None = None
    word, arguments, keeps_count = "reorder", "AXIS BLOCK BLOCK ... [of=N] [groups=N]", False

    @property
    def discards(self) -> bool:  # type: ignore[override]
        return len(set(self.order)) < (self.of or len(self.order))

    @classmethod
    def read(cls, words: list[str]) -> Op:
        named = [word.split("=") for word in words if "=" in word]
        stated = {name: whole_number(number) for name, number in named}
        axis, *order = (whole_number(word) for word in words if "=" not in word)
        if len(stated) < len(named) or min(stated.values(), default=1) < 1 or min(order) < 0:
            raise ValueError(words)
        op = cls(axis, tuple(order), **stated)
        if op.of is None and sorted(order) != list(range(len(order))):
            raise OpError(f"{op} must name each block from 0 once. To leave out or repeat blocks, count them with of=.")
        if op.of is not None and max(order) >= op.of:
            raise OpError(f"{op} has no block {max(order)}: they are counted from 0.")
        return op

    def __str__(self) -> str:
        stated = [f"{name}={number}" for name, number in (("of", self.of), ("groups", self.groups)) if number]
        return " ".join(map(str, ["reorder", self.axis, *self.order, *stated]))

    def plan(self, source: Spec) -> Spec:
        axis, blocks = source.axis(self.axis, self), self.of or len(self.order)
        if source.shape[axis] % (count := blocks * (self.groups or 1)):
            raise OpError(f"{self} is uneven: {source.shape[axis]} does not divide into {count} blocks.")
        return source.resized(axis, source.shape[axis] // blocks * len(self.order))

    def apply(self, record: TensorRecord) -> TensorRecord:
        length, groups, blocks = record.shape[self.axis], self.groups or 1, self.of or len(self.order)
        picked = np.arange(length).reshape(groups, blocks, length // groups // blocks)[:, list(self.order)]
        return _taken(record, self.axis % len(record.shape), picked.reshape(-1))

    def inverse(self, source: Spec) -> Op:
        if self.discards:
            raise NoInverseError(f"{self} throws values away")
        blocks = range(self.of or len(self.order))
        of = len(self.order) if len(self.order) > len(blocks) else None
        return Reorder(self.axis, tuple(map(self.order.index, blocks)), of, self.groups)


@dataclass(frozen=True)
class Prepend(TensorOp):
    """Add COUNT zeros at the start of an axis."""

    axis: int
    count: int
    word, arguments, keeps_count = "prepend", "AXIS COUNT", False

    def plan(self, source: Spec) -> Spec:
        axis = source.axis(self.axis, self)
        if self.count < 0:
            raise OpError(f"{self} cannot take anything away. To cut, use slice.")
        _needs_zero(self, source)
        return source.resized(axis, source.shape[axis] + self.count)

    def apply(self, record: TensorRecord) -> TensorRecord:
        corner = [0] * len(record.shape)
        corner[self.axis] = self.count
        return assembled([record], [tuple(corner)], self.plan(Spec.of(record)).shape)

    def inverse(self, source: Spec) -> Op:
        return Slice(self.axis, self.count, None)


@dataclass(frozen=True)
class Zeros(TensorOp):
    """Zeros of the tensor's dtype, in its shape or the one stated. After copy, it makes a bias from nothing."""

    sizes: tuple[int, ...] = ()
    word, arguments, keeps_count = "zeros", "[SIZE ...]", False
    discards = True

    @classmethod
    def read(cls, words: list[str]) -> Op:
        return cls(tuple(map(whole_number, words)))

    def plan(self, source: Spec) -> Spec:
        _needs_zero(self, source)
        return source.shaped(self.sizes or source.shape)

    def apply(self, record: TensorRecord) -> TensorRecord:
        return block_record(_zero, record.dtype, self.sizes or record.shape, [], whole_axes=0)

    def inverse(self, source: Spec) -> Op:
        raise NoInverseError("zeros throws values away")


def _zero(block: Block) -> None:
    as_bytes(block.out)[:] = 0


@dataclass(frozen=True)
class Identity(TensorOp):
    """The kernel of this shape, outputs first, that passes each channel on unchanged. It has the tensor's dtype."""

    sizes: tuple[int, ...]
    word, arguments, keeps_count = "identity", "OUTPUTS INPUTS [SIZE ...]", False
    discards = True

    @classmethod
    def read(cls, words: list[str]) -> Op:
        if len(sizes := tuple(map(whole_number, words))) < 2 or min(sizes) < 1:
            raise ValueError(words)
        return cls(sizes)

    def plan(self, source: Spec) -> Spec:
        _needs_zero(self, source)
        return source.shaped(self.sizes)

    def apply(self, record: TensorRecord) -> TensorRecord:
        return block_record(_identity, record.dtype, self.sizes, [], whole_axes=len(self.sizes) - 1)

    def inverse(self, source: Spec) -> Op:
        raise NoInverseError("identity throws values away")


def _identity(block: Block) -> None:
    _zero(block)
    rows, (inputs, *window) = np.arange(len(block.out)), block.out.shape[1:]
    block.out[(rows, (rows + block.index[0].start) % inputs, *(size // 2 for size in window))] = 1
