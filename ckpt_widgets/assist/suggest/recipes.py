"""Given tensors that hold the same elements, finds the ops that turn the one into the other, and proves them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise, permutations
from math import gcd, prod

import numpy as np

from ckpt_widgets.assist.suggest.fingerprints import MODULUS, are_equal, as_dtype, scrambled
from ckpt_widgets.assist.suggest.fitting import fits, reshape_op, spaced, with_groups
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.rules.fields import Field
from ckpt_widgets.rules.ops import parse_op
from ckpt_widgets.rules.ops.base import Cut, Join, Op, OpError, Spec, TensorOp
from ckpt_widgets.rules.ops.parts import Split, Stack, Unstack

Ops = tuple[str, ...]
Cells = list[list[TensorRecord]]  # the parts of a fusion, and for each the members of a stack

_MOST_AXES = 5
_MOST_CHUNKS = 9


def run(ops: Ops, cells: Cells, wanted: Cells) -> Cells:
    """What the ops make of `cells`, by the planner's own ops. A split takes its sizes from `wanted`."""
    for op in (each for text in ops for each in _parsed(text)):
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
        for ops in _layouts(ours, theirs):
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
                laid_out = run(ops, [[ours]], [])[0][0]
                parts = [[laid_out.narrow(axis, start, stop)] for start, stop in pairwise(edges)]
                places, join = [edges.index(start) for start in starts], (f"concat {axis}",)
                if gives(join, [parts[at] for at in places], [[theirs]]):
                    return (*ops, spaced("split", (axis, *np.diff(edges).tolist()))), places, join
        return None

    def _reorderings(self, ours: TensorRecord, theirs: TensorRecord) -> Iterator[tuple[Ops, int, np.ndarray]]:
        """Ops, then an axis along which theirs takes our rows in the given order."""
        wanted = scrambled(as_dtype(read_array(theirs), theirs.dtype))
        for fit in fits((ours.shape,), 0, (theirs.shape,), 0):
            have = scrambled(as_dtype(read_array(run(fit.ops, [[ours]], [])[0][0]), theirs.dtype))
            for axis, size in enumerate(theirs.shape):
                rows, wanted_rows = _row_sums(have, axis), _row_sums(wanted, axis)
                order = np.empty(size, np.int64)
                order[np.argsort(wanted_rows, kind="stable")] = np.argsort(rows, kind="stable")
                known = self._orders.setdefault(size, {})
                for each in [*known.values(), order]:
                    if np.array_equal(rows[each], wanted_rows) and np.any(np.diff(each) != 1):
                        known.setdefault(each.tobytes(), each)
                        yield fit.ops, axis, each


def arrangements(
    whole: TensorRecord, parts: Cells, prints: Sequence[int], dtype: str
) -> Iterator[tuple[tuple[int, ...], Ops]]:
    """The orders in which `whole` may hold the parts, each with ops that cut it so. `prints` are of first members."""
    depth = len(parts[0]) * (len(parts[0]) > 1)
    shapes = tuple(part[0].shape for part in parts)
    for fit in fits((whole.shape,), 0, shapes, depth):
        if len(parts) == 1:
            yield (0,), fit.ops
            continue
        axis = int(fit.ops[-1].split()[1])
        rows = _row_sums(scrambled(as_dtype(read_array(run(fit.ops[:-1], [[whole]], [])[0][0]), dtype)), axis)
        sizes = [shape[axis] for shape in shapes]
        common = gcd(*sizes)
        for groups in (count for count in range(1, common + 1) if common % count == 0):
            if order := _order_in(rows.reshape(groups, -1).sum(axis=0), [size // groups for size in sizes], prints):
                yield order, with_groups(fit.ops, groups, interleaved=groups == max(sizes))


def arithmetic(ours: TensorRecord, theirs: TensorRecord) -> Iterator[Ops]:
    """An `add` and a `scale` that may lie between two tensors of one shape."""
    first, second = (read_array(record).reshape(-1)[:4096].astype(np.float64) for record in (ours, theirs))
    with np.errstate(all="ignore"):
        for word, numbers in (("add", second - first), ("scale", second / first)):
            finite = numbers[np.isfinite(numbers)]
            if len(finite) > 2 and np.std(finite) < 0.05 * abs(number := float(np.median(finite))):
                root = np.sqrt(round(max(number, 1 / number) ** 2)) if number > 0 else 1.0
                guesses = [*(float(f"{number:.{digits}g}") for digits in (1, 2, 3, 4, 6, 7)), root, 1 / root]
                yield from ((f"{word} {float(guess)!r}".removesuffix(".0"),) for guess in dict.fromkeys(guesses))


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


def _layouts(ours: TensorRecord, theirs: TensorRecord) -> Iterator[Ops]:
    yield from (fit.ops for fit in fits((ours.shape,), 0, (theirs.shape,), 0))
    if prod(ours.shape) != prod(theirs.shape):
        return
    if ours.shape != theirs.shape:
        yield (reshape_op(ours.shape, theirs.shape),)
    for first, second, is_forward in ((ours.shape, theirs.shape, True), (theirs.shape, ours.shape, False)):
        for axes in list(permutations(range(len(first))))[1:] if len(first) <= _MOST_AXES else ():
            shape = tuple(first[axis] for axis in axes)
            if shape == second and is_forward:
                yield (spaced("permute", axes),)
            elif len(first) > len(second) and fits((shape,), 0, (second,), 0):
                back = spaced("permute", tuple(np.argsort(axes).tolist()))
                yield (
                    (spaced("permute", axes), spaced("reshape", second))
                    if is_forward
                    else (spaced("reshape", shape), back)
                )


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
        return (f"rope_to_{'halves' if second == 2 else 'pairs'} {outer}",)
    unfolded = (prod(shape[:axis]) * outer, first, second, -1)
    return spaced("reshape", unfolded), "permute 0 2 1 3", spaced("reshape", shape)


def _row_sums(mixed: np.ndarray, axis: int) -> np.ndarray:
    return mixed.sum(axis=tuple(other for other in range(mixed.ndim) if other != axis % mixed.ndim))


@lru_cache(maxsize=4096)
def _parsed(text: str) -> tuple[Op, ...]:
    return tuple(parse_op(Field(each.strip(), 1)) for each in text.split("|"))
