"""Ops that move elements and change none. Where strides can say it, the result is a view."""

from dataclasses import dataclass
from math import prod

from ckpt_widgets.core.computed.joins import assembled, reshaped
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION_RATIO
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp, whole_number


@dataclass(frozen=True)
class Transpose(TensorOp):
    """Swap the last two axes, or the two named. A vector stays as it is."""

    axes: tuple[int, ...] = ()
    word, arguments = "transpose", "[AXIS AXIS]"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        if len(words) not in (0, 2):
            raise ValueError(words)
        return cls(tuple(map(whole_number, words)))

    def changes(self, source: Spec) -> bool:
        return len(source.shape) > 1

    def plan(self, source: Spec) -> Spec:
        return source.shaped([source.shape[axis] for axis in self._order(source)])

    def apply(self, record: TensorRecord) -> TensorRecord:
        return record.permute(self._order(Spec.of(record))) if len(record.shape) > 1 else record

    def inverse(self, source: Spec) -> Op:
        return self

    def _order(self, source: Spec) -> list[int]:
        order = list(range(len(source.shape)))
        if self.changes(source):
            first, second = (source.axis(axis, self) for axis in self.axes or (-2, -1))
            order[first], order[second] = second, first
        return order


@dataclass(frozen=True)
class Permute(TensorOp):
    """Reorder the axes: new axis i is the i-th named."""

    axes: tuple[int, ...]
    word, arguments = "permute", "AXIS AXIS ..."

    @classmethod
    def read(cls, words: list[str]) -> Op:
        if not words:
            raise ValueError(words)
        return cls(tuple(map(whole_number, words)))

    def plan(self, source: Spec) -> Spec:
        return source.shaped([source.shape[axis] for axis in self._order(source)])

    def apply(self, record: TensorRecord) -> TensorRecord:
        return record.permute(self._order(Spec.of(record)))

    def inverse(self, source: Spec) -> Op:
        order = self._order(source)
        return Permute(tuple(order.index(axis) for axis in range(len(order))))

    def _order(self, source: Spec) -> list[int]:
        order = [axis + len(source.shape) * (axis < 0) for axis in self.axes]
        if sorted(order) != list(range(len(source.shape))):
            raise OpError(f"{self} must name each axis of shape {list(source.shape)} once.")
        return order


class _Reshaping(TensorOp):
    def apply(self, record: TensorRecord) -> TensorRecord:
        return reshaped(record, self.plan(Spec.of(record)).shape)

    def inverse(self, source: Spec) -> Op:
        return Reshape(source.shape) if source.shape else Squeeze()

    def changes(self, source: Spec) -> bool:
        return self.plan(source) != source


@dataclass(frozen=True)
class Reshape(_Reshaping):
    """Keep the elements in order, in a new shape; one size may be -1."""

    sizes: tuple[int, ...]
    word, arguments = "reshape", "SIZE SIZE ..."

    @classmethod
    def read(cls, words: list[str]) -> Op:
        sizes = tuple(map(whole_number, words))
        if min(sizes) < -1 or sizes.count(-1) > 1:
            raise ValueError(words)
        return cls(sizes)

    def plan(self, source: Spec) -> Spec:
        count, stated = prod(source.shape), abs(prod(self.sizes))
        shape = [count // stated if size == -1 and stated else size for size in self.sizes]
        if prod(shape) != count or -1 in shape:
            raise OpError(f"{self} cannot hold the {count:,} elements of shape {list(source.shape)}.")
        return source.shaped(shape)


@dataclass(frozen=True)
class Squeeze(_Reshaping):
    """Remove an axis of size 1, or all of them."""

    axis: int | None = None
    word, arguments = "squeeze", "[AXIS]"

    def plan(self, source: Spec) -> Spec:
        if self.axis is None:
            return source.shaped([size for size in source.shape if size != 1])
        axis = source.axis(self.axis, self)
        if source.shape[axis] != 1:
            raise OpError(f"{self} needs size 1 on that axis, but the shape is {list(source.shape)}.")
        return source.shaped(source.shape[:axis] + source.shape[axis + 1 :])

    def inverse(self, source: Spec) -> Op:
        return super().inverse(source) if self.axis is None else Unsqueeze(self.axis)


@dataclass(frozen=True)
class Unsqueeze(_Reshaping):
    """Add an axis of size 1."""

    axis: int
    word, arguments = "unsqueeze", "AXIS"

    def plan(self, source: Spec) -> Spec:
        axis = source.axis(self.axis, self, extra=1)
        return source.shaped((*source.shape[:axis], 1, *source.shape[axis:]))

    def inverse(self, source: Spec) -> Op:
        return Squeeze(self.axis)


@dataclass(frozen=True)
class Slice(TensorOp):
    """Keep a range of an axis, as Python's [START:STOP] does."""

    axis: int
    start: int | None
    stop: int | None
    word, arguments, keeps_count = "slice", "AXIS START:STOP", False
    discards = True

    @classmethod
    def read(cls, words: list[str]) -> Op:
        axis, ends = words
        start, stop = (whole_number(end) if end else None for end in ends.split(":"))
        return cls(whole_number(axis), start, stop)

    def __str__(self) -> str:
        return f"slice {self.axis} {self.start or 0}:{'' if self.stop is None else self.stop}"

    def plan(self, source: Spec) -> Spec:
        axis = source.axis(self.axis, self)
        size = source.shape[axis]
        kept = len(range(size)[self.start : self.stop])
        if max(abs(self.start or 0), abs(self.stop or 0)) > size or (size and not kept and self.stop != 0):
            raise OpError(f"{self} does not lie within shape {list(source.shape)}.")
        return source.resized(axis, kept)

    def apply(self, record: TensorRecord) -> TensorRecord:
        axis = self.axis % len(record.shape)
        start, stop, _ = slice(self.start, self.stop).indices(record.shape[axis])
        return record.narrow(axis, start, stop)

    def inverse(self, source: Spec) -> Op:
        if self.plan(source) != source:
            raise NoInverseError("slice throws values away")
        return self


@dataclass(frozen=True)
class Pad(TensorOp):
    """Add zeros at the end of an axis, up to SIZE."""

    axis: int
    size: int
    word, arguments, keeps_count = "pad", "AXIS SIZE", False

    def plan(self, source: Spec) -> Spec:
        axis = source.axis(self.axis, self)
        if self.size < source.shape[axis]:
            raise OpError(f"{self} cannot shrink shape {list(source.shape)}. SIZE is the new size; to cut, use slice.")
        if source.dtype == "float8_e8m0fnu":
            raise OpError(f"{self} adds zeros, and {source.dtype} has no zero. Cast it first.")
        padded, itemsize = source.resized(axis, self.size), ITEMSIZE[source.dtype]
        if prod(padded.shape) * itemsize > max(
            FREE_EXPANSION_BYTES, prod(source.shape) * itemsize * MAX_EXPANSION_RATIO
        ):
            raise OpError(
                f"{self} would add {format_bytes(prod(padded.shape) * itemsize)} of zeros to shape "
                f"{list(source.shape)}, which is past the limit on expansion. Check SIZE."
            )
        return padded

    def apply(self, record: TensorRecord) -> TensorRecord:
        shape = self.plan(Spec.of(record)).shape
        return record if shape == record.shape else assembled([record], [(0,) * len(shape)], shape)

    def inverse(self, source: Spec) -> Op:
        return Slice(self.axis, 0, source.shape[self.axis])


@dataclass(frozen=True)
class _Rotary(TensorOp):
    heads: int
    arguments = "HEADS"

    def plan(self, source: Spec) -> Spec:
        rows = source.shape[source.axis(0, self)]
        if self.heads < 1 or rows % (2 * self.heads):
            raise OpError(f"{self}: {rows} rows do not make {self.heads} heads of an even size.")
        return source

    def apply(self, record: TensorRecord) -> TensorRecord:
        half = record.shape[0] // (2 * self.heads)
        stored = record.unflatten(0, (self.heads, half, 2) if isinstance(self, RopeToHalves) else (self.heads, 2, half))
        return reshaped(stored.permute((0, 2, 1, *range(3, len(stored.shape)))), record.shape)


@dataclass(frozen=True)
class RopeToHalves(_Rotary):
    """Reorder each head's rows from adjacent rotary pairs (Meta, GGUF) to two halves (transformers)."""

    word = "rope_to_halves"

    def inverse(self, source: Spec) -> Op:
        return RopeToPairs(self.heads)


@dataclass(frozen=True)
class RopeToPairs(_Rotary):
    """Reorder each head's rows from two rotary halves (transformers) to adjacent pairs (Meta, GGUF)."""

    word = "rope_to_pairs"

    def inverse(self, source: Spec) -> Op:
        return RopeToHalves(self.heads)
