"""Given tensors that hold the same elements, finds the ops that turn the one into the other, and proves them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.shapes.solver import Ops, fits, interleaved, rearrangements, with_groups
from ckpt_widgets.assist.suggest.values.fingerprints import MODULUS, are_equal, as_dtype, scrambled
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.rules.ops.base import Cut, Join, Op, OpError, Spec, TensorOp
from ckpt_widgets.rules.ops.layout import Permute, Reshape, RopeToHalves, RopeToPairs
from ckpt_widgets.rules.ops.numeric import Add, Scale
from ckpt_widgets.rules.ops.parts import Concat, Split, Stack, Unstack

Cells = list[list[TensorRecord]]  # the parts of a fusion, and for each the members of a stack

_MOST_CHUNKS = 9
_SAMPLE = 4096
_MOST_SPREAD = 0.05  # of a constant difference or ratio, after rounding


class Arrangement(NamedTuple):
    """How a whole may hold its parts."""

    order: tuple[int, ...]
    ops: Ops  # that would cut it if the parts were stored one after another
    groups: int = 1
    is_interleaved: bool = False

    def laid_out(self, ops: Ops) -> Ops:
        """The ops of a plain cut or join, changed for this layout."""
        if self.groups == 1:
            return ops
        return interleaved(ops) if self.is_interleaved else with_groups(ops, self.groups)


def run(ops: Ops, cells: Cells, wanted: Cells) -> Cells:
    """What the ops make of `cells`, by the planner's own ops. A split takes its sizes from `wanted`."""
    for op in ops:
        if isinstance(op, TensorOp):
            for part in cells:
                op.plan(Spec.of(part[0]))
            cells = [[op.apply(record) for record in part] for part in cells]
        elif isinstance(op, Stack):
            cells = [[op.apply(part)] for part in cells]
        elif isinstance(op, Join):
            cells = [[op.apply(column) for column in zip(*cells, strict=True)]]
        elif isinstance(op, Unstack):
            cells = [[part[0].select(0, at) for at in range(part[0].shape[0])] for part in cells]
        elif isinstance(op, Cut):
            cut = replace(op, sizes=tuple(part[0].shape[op.axis] for part in wanted)) if isinstance(op, Split) else op
            cells = [[cut.apply(record, at, len(wanted)) for record in cells[0]] for at in range(len(wanted))]
    return cells


def changed(ops: Ops, record: TensorRecord) -> TensorRecord:
    """Of several results, the first."""
    return run(ops, [[record]], [])[0][0]


def gives(ops: Ops, cells: Cells, wanted: Cells) -> bool:
    try:
        made = run(ops, cells, wanted) if ops else cells
    except OpError:
        return False
    ours, theirs = ([record for part in side for record in part] for side in (made, wanted))
    return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))


class Finder:
    """It remembers the orders of rows that it has found, because a bias is too short to show its own."""

    def __init__(self) -> None:
        self._orders: dict[int, dict[bytes, np.ndarray]] = {}

    def relation(self, ours: TensorRecord, theirs: TensorRecord) -> Ops | None:
        """Ops from one tensor to another that need no cut."""
        for ops in dict.fromkeys(rearrangements(ours.shape, theirs.shape)):
            if gives(ops, [[ours]], [[theirs]]):
                return ops
        for ops, axis, order in self._reorderings(ours, theirs):
            if (more := _regrouping(order, theirs.shape, axis)) and gives(ops + more, [[ours]], [[theirs]]):
                return ops + more
        return None

    def chunks(self, ours: TensorRecord, theirs: TensorRecord) -> tuple[Ops, list[int], Ops] | None:
        """A split, the order in which to take its parts, and the concat, where blocks of rows changed places."""
        for ops, axis, order in self._reorderings(ours, theirs):
            starts = [int(order[0]), *order[1:][np.diff(order) != 1].tolist()]
            if 1 < len(starts) <= _MOST_CHUNKS:
                edges = [*sorted(starts), len(order)]
                laid_out = changed(ops, ours)
                parts = [[laid_out.narrow(axis, start, stop)] for start, stop in pairwise(edges)]
                places, join = [edges.index(start) for start in starts], (Concat(axis),)
                if gives(join, [parts[at] for at in places], [[theirs]]):
                    return (*ops, Split(axis, tuple(np.diff(edges).tolist()))), places, join
        return None

    def _reorderings(self, ours: TensorRecord, theirs: TensorRecord) -> Iterator[tuple[Ops, int, np.ndarray]]:
        """Ops, then an axis along which theirs takes our rows in the given order."""
        wanted = scrambled(as_dtype(read_array(theirs), theirs.dtype))
        for fit in fits((ours.shape,), 0, (theirs.shape,), 0):
            have = scrambled(as_dtype(read_array(changed(fit.ops, ours)), theirs.dtype))
            for axis, size in enumerate(theirs.shape):
                rows, wanted_rows = _row_sums(have, axis), _row_sums(wanted, axis)
                order = np.empty(size, np.int64)
                order[np.argsort(wanted_rows, kind="stable")] = np.argsort(rows, kind="stable")
                known = self._orders.setdefault(size, {})
                for each in [*known.values(), order]:
                    if np.array_equal(rows[each], wanted_rows) and np.any(np.diff(each) != 1):
                        known.setdefault(each.tobytes(), each)
                        yield fit.ops, axis, each


def arrangements(whole: TensorRecord, parts: Cells, prints: Sequence[int], dtype: str) -> Iterator[Arrangement]:
    """`prints` are the fingerprints of each part's first member."""
    shapes = tuple(part[0].shape for part in parts)
    for fit in fits((whole.shape,), 0, shapes, depth_of(parts)):
        if not isinstance(split := fit.ops[-1], Split):
            yield Arrangement((0,), fit.ops)
            continue
        rows = _row_sums(scrambled(as_dtype(read_array(changed(fit.ops[:-1], whole)), dtype)), split.axis)
        sizes = [shape[split.axis] for shape in shapes]
        common = gcd(*sizes)
        for groups in (count for count in range(1, common + 1) if common % count == 0):
            if order := _order_in(rows.reshape(groups, -1).sum(axis=0), [size // groups for size in sizes], prints):
                yield Arrangement(order, fit.ops, groups, is_interleaved=groups == max(sizes))


def depth_of(parts: Cells) -> int:
    return len(parts[0]) if len(parts[0]) > 1 else 0


def arithmetic(ours: TensorRecord, theirs: TensorRecord) -> Iterator[Op]:
    """The ops `add` and `scale` that may lie between two tensors of one shape, the roundest numbers first."""
    first, second = (read_array(record).reshape(-1)[:_SAMPLE].astype(np.float64) for record in (ours, theirs))
    with np.errstate(all="ignore"):
        for op, numbers in ((Add, second - first), (Scale, second / first)):
            finite = numbers[np.isfinite(numbers)]
            if len(finite) > 2 and np.std(finite) < _MOST_SPREAD * abs(number := float(np.median(finite))):
                root = float(np.sqrt(np.rint(np.square(max(number, 1 / number))))) if number > 0 else 1.0
                guesses = [*(float(f"{number:.{digits}g}") for digits in (1, 2, 3, 4, 6, 7)), root, 1 / root]
                yield from (op(guess) for guess in dict.fromkeys(guesses) if np.isfinite(guess))


def _order_in(rows: np.ndarray, sizes: list[int], prints: Sequence[int]) -> tuple[int, ...]:
    order: list[int] = []
    start = 0
    for _ in sizes:
        found = (at for at, size in enumerate(sizes) if int(rows[start : start + size].sum()) % MODULUS == prints[at])
        if (part := next((at for at in found if at not in order), None)) is None:
            return ()
        order.append(part)
        start += sizes[part]
    return tuple(order)


def _regrouping(order: np.ndarray, shape: tuple[int, ...], axis: int) -> Ops:
    """Ops for an order that reads rows laid out as [outer, a, b, run] as [outer, b, a, run]."""
    length = int(np.argmax(np.diff(order) != 1)) + 1
    starts, stride = order[::length], int(order[length])
    if order[0] or stride % length or not np.any(np.diff(starts) != stride):
        return ()
    first, second = int(np.argmax(np.diff(starts) != stride)) + 1, stride // length
    outer, rest = divmod(len(order), first * second * length)
    if rest:
        return ()
    if length == 1 and axis == 0 and 2 in (first, second):
        return (RopeToHalves(outer) if second == 2 else RopeToPairs(outer),)
    unfolded = (prod(shape[:axis]) * outer, first, second, -1)
    return Reshape(unfolded), Permute((0, 2, 1, 3)), Reshape(shape)


def _row_sums(mixed: np.ndarray, axis: int) -> np.ndarray:
    return mixed.sum(axis=tuple(other for other in range(mixed.ndim) if other != axis % mixed.ndim))
