"""Ops that cut a tensor into several, or join several into one."""

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_widgets.core.computed.joins import concatenated, reshaped, stacked
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.rules.ops.base import Cut, Join, Named, Op, OpError, Spec, whole_number


def _read_groups(words: list[str]) -> tuple[list[int], int | None]:
    """The plain numbers, and the value of `groups=` if it is stated."""
    stated = [whole_number(word.removeprefix("groups=")) for word in words if word.startswith("groups=")]
    if len(stated) > 1 or min(stated, default=1) < 1:
        raise ValueError(words)
    return [whole_number(word) for word in words if not word.startswith("groups=")], stated[0] if stated else None


def _with_groups(text: str, groups: int | None) -> str:
    return text if groups is None else f"{text} groups={groups}"


def _check_groups(op: Op, sizes: Sequence[int], groups: int | None) -> None:
    if any(size % (groups or 1) for size in sizes):
        raise OpError(f"{op}: parts of {listed(sizes, 8)} do not each divide into {groups} groups.")


def _check_alike(op: Op, sources: Sequence[Spec], free_axis: int | None = None) -> None:
    distinct = list(dict.fromkeys(sources))
    if len({each.dtype for each in distinct}) > 1:
        raise OpError(f"{op} has parts of dtypes {listed({each.dtype: 0 for each in distinct})}. Cast them first.")
    rests = {tuple(-1 if axis == free_axis else size for axis, size in enumerate(each.shape)) for each in distinct}
    if len(rests) > 1:
        raise OpError(f"{op} cannot join the shapes {listed(list(each.shape) for each in distinct)}.")


@dataclass(frozen=True)
class Split(Cut):
    """Cut an axis into the names on the right. groups= is for rows stored head by head."""

    axis: int
    sizes: tuple[int, ...] = ()
    groups: int | None = None
    word, arguments = "split", "AXIS [SIZE ...] [groups=N]"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (axis, *sizes), groups = _read_groups(words)
        if min(sizes, default=0) < 0:
            raise ValueError(words)
        return cls(axis, tuple(sizes), groups)

    def __str__(self) -> str:
        return _with_groups(" ".join(map(str, ["split", self.axis, *self.sizes])), self.groups)

    def plan(self, source: Spec, count: int) -> list[Spec]:
        axis = source.axis(self.axis, self)
        length = source.shape[axis]
        if not self.sizes and length % count:
            raise OpError(f"{self} is uneven: {length} does not divide into {count} parts. State the sizes.")
        sizes = self.sizes or (length // count,) * count
        if sum(sizes) != length:
            raise OpError(f"{self}: the sizes add up to {sum(sizes)}, but shape {list(source.shape)} has {length}.")
        _check_groups(self, sizes, self.groups)
        return [source.resized(axis, size) for size in sizes]

    def apply(self, record: TensorRecord, part: int, count: int) -> TensorRecord:
        axis, groups, parts = self.axis % len(record.shape), self.groups or 1, self.plan(Spec.of(record), count)
        start, size = sum(each.shape[axis] for each in parts[:part]), parts[part].shape[axis]
        if groups == 1:
            return record.narrow(axis, start, start + size)
        grouped = record.unflatten(axis, (groups, record.shape[axis] // groups))
        return reshaped(grouped.narrow(axis + 1, start // groups, (start + size) // groups), parts[part].shape)

    def inverse(self) -> Op:
        return Concat(self.axis, self.groups)


@dataclass(frozen=True)
class Concat(Join):
    """Join the names on the left along an axis. groups= stores their rows head by head."""

    axis: int
    groups: int | None = None
    word, arguments = "concat", "AXIS [groups=N]"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (axis,), groups = _read_groups(words)
        return cls(axis, groups)

    def __str__(self) -> str:
        return _with_groups(f"concat {self.axis}", self.groups)

    def plan(self, sources: Sequence[Spec]) -> Spec:
        axis = sources[0].axis(self.axis, self)
        _check_alike(self, sources, axis)
        if len({len(each.shape) for each in sources}) > 1:
            raise OpError(f"{self} cannot join the shapes {listed(list(each.shape) for each in sources)}.")
        sizes = [each.shape[axis] for each in sources]
        _check_groups(self, sizes, self.groups)
        return sources[0].resized(axis, sum(sizes))

    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord:
        return concatenated(records, self.axis, self.groups or 1)

    def inverse(self, sources: Sequence[Spec]) -> Op:
        return Split(self.axis, tuple(each.shape[self.axis] for each in sources), self.groups)


@dataclass(frozen=True)
class Interleave(Join):
    """Join the names on the left along an axis, taking an element of each in turn."""

    axis: int
    word, arguments = "interleave", "AXIS"

    def plan(self, sources: Sequence[Spec]) -> Spec:
        axis = sources[0].axis(self.axis, self)
        _check_alike(self, sources)
        return sources[0].resized(axis, sources[0].shape[axis] * len(sources))

    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord:
        return Concat(self.axis, records[0].shape[self.axis] or 1).apply(records)

    def inverse(self, sources: Sequence[Spec]) -> Op:
        return Deinterleave(self.axis)


@dataclass(frozen=True)
class Deinterleave(Cut):
    """Deal the elements of an axis to the names on the right in turn."""

    axis: int
    word, arguments = "deinterleave", "AXIS"

    def plan(self, source: Spec, count: int) -> list[Spec]:
        axis = source.axis(self.axis, self)
        if source.shape[axis] % count:
            raise OpError(f"{self} is uneven: {source.shape[axis]} does not divide into {count} parts.")
        return [source.resized(axis, source.shape[axis] // count)] * count

    def apply(self, record: TensorRecord, part: int, count: int) -> TensorRecord:
        return record.narrow(self.axis % len(record.shape), part, record.shape[self.axis], count)

    def inverse(self) -> Op:
        return Interleave(self.axis)


@dataclass(frozen=True)
class Stack(Named, Join):
    """Join the keys that differ in a captured number along a new first axis, in numeric order."""

    word, arguments = "stack", "CAPTURE"

    def plan(self, sources: Sequence[Spec]) -> Spec:
        _check_alike(self, sources)
        return sources[0].shaped((len(sources), *sources[0].shape))

    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord:
        return stacked(records)

    def inverse(self, sources: Sequence[Spec]) -> Op:
        return Unstack(self.name)


@dataclass(frozen=True)
class Unstack(Named, Cut):
    """Cut the first axis into one key for each index."""

    word, arguments = "unstack", "CAPTURE"

    def plan(self, source: Spec, count: int) -> list[Spec]:
        """Every part is alike, so this lists one."""
        if not source.shape[source.axis(0, self)]:
            raise OpError(f"{self} would leave nothing of shape {list(source.shape)}. Drop the key.")
        return [source.shaped(source.shape[1:])]

    def apply(self, record: TensorRecord, part: int, count: int) -> TensorRecord:
        return record.select(0, part)

    def inverse(self) -> Op:
        return Stack(self.name)
