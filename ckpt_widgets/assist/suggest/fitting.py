"""The ops that turn tensors of some shapes into tensors of others."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, permutations
from math import prod
from operator import mul

from ckpt_widgets.core.strides import Shape

TRANSPOSE = "transpose"
# Kernels with channels last against channels first, either way, and images' likewise.
_USUAL_PERMUTATIONS: dict[int, list[Shape]] = {
    3: [(2, 1, 0), (1, 0, 2), (1, 2, 0), (2, 0, 1)],
    4: [(3, 2, 0, 1), (2, 3, 1, 0), (0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 2, 3), (2, 3, 0, 1)],
    5: [(4, 3, 0, 1, 2), (2, 3, 4, 1, 0), (0, 2, 3, 4, 1), (0, 4, 1, 2, 3)],
}
_MOST_AXES = 5


@dataclass(frozen=True)
class Fit:
    ops: tuple[str, ...]
    cost: float = 0.0  # how much it speaks against a match that it needs these ops
    flips: bool = False  # whether inputs and outputs change places
    doubt: str = ""


@lru_cache(maxsize=65536)
def fits(sources: tuple[Shape, ...], source_depth: int, targets: tuple[Shape, ...], depth: int) -> tuple[Fit, ...]:
    """Every way from one side to the other, cheapest first. One side at most has several parts or is a stack."""
    found: list[Fit] = []
    if len(targets) == 1 and not depth:
        for axis, shape in _joins(sources, source_depth):
            ops = (f"concat {axis}",) * (len(sources) > 1) + ("stack e",) * bool(source_depth)
            found += [_joined(fit, ops + fit.ops, axis) for fit in _ways(shape, targets[0], bool(source_depth))]
    elif len(sources) == 1 and not source_depth:
        for axis, shape in _joins(targets, depth):
            ops = ("unstack e",) * bool(depth) + (f"split {axis}",) * (len(targets) > 1)
            found += [_joined(fit, fit.ops + ops, axis) for fit in _ways(sources[0], shape, bool(depth))]
    return tuple(sorted(found, key=lambda fit: fit.cost))


def with_groups(ops: tuple[str, ...], groups: int, *, interleaved: bool = False) -> tuple[str, ...]:
    def grouped(op: str) -> str:
        word, _, axis = op.partition(" ")
        if word not in ("split", "concat") or groups == 1:
            return op
        return f"{'de' * (word == 'split')}interleave {axis}" if interleaved else f"{op} groups={groups}"

    return tuple(map(grouped, ops))


def spaced(op: str, numbers: Shape) -> str:
    return " ".join([op, *map(str, numbers)])


def reshape_op(source: Shape, target: Shape) -> str:
    """The op that says it most generally, so that one line serves layers of many widths."""
    if _squeezed(source) == target:
        return "squeeze"
    for axis in (0, -1, 1):
        if len(source) > abs(axis) - (axis < 0) and source[axis] == 1 and _without(source, axis) == target:
            return f"squeeze {axis}"
        if len(target) > abs(axis) - (axis < 0) and target[axis] == 1 and _without(target, axis) == source:
            return f"unsqueeze {axis}"
    if target == (*source, 1, 1):
        return "unsqueeze -1 | unsqueeze -1"
    if len(_squeezed(target)) == 1:
        return spaced("reshape", tuple(-1 if size > 1 else 1 for size in target))
    return spaced("reshape", target)


def _joined(fit: Fit, ops: tuple[str, ...], axis: int) -> Fit:
    return replace(fit, ops=ops, cost=fit.cost + (0.08 if axis else 0.0))


def _joins(parts: tuple[Shape, ...], depth: int) -> list[tuple[int, Shape]]:
    stack = (depth,) if depth else ()
    if len(parts) == 1:
        return [(0, stack + parts[0])]
    ndim, found = len(parts[0]), []
    for axis in range(ndim):
        if all(len(part) == ndim for part in parts) and len({_without(part, axis) for part in parts}) == 1:
            shape = (*parts[0][:axis], sum(part[axis] for part in parts), *parts[0][axis + 1 :])
            found.append((-1 if 0 < axis == ndim - 1 else axis, stack + shape))
    return found


def _ways(source: Shape, target: Shape, is_stack: bool) -> list[Fit]:
    if prod(source) != prod(target):
        return []
    ways = [Fit(())] * (source == target)
    if len(source) in (2, 3) and (*source[:-2], source[-1], source[-2]) == target:
        ways.append(Fit((TRANSPOSE,), 0.15, flips=True))
    if ways:
        return ways
    if len(source) == len(target) <= _MOST_AXES and sorted(source) == sorted(target):
        usual = _USUAL_PERMUTATIONS.get(len(source), [])
        orders = [axes for axes in [*usual, *permutations(range(len(source)))] if _permuted(source, axes) == target]
        is_plain = orders[0] in usual[:2] or len(set(orders)) == 1 or len(_squeezed(source)) < 2
        doubt = "" if is_plain else "axes of one size could be in another order"
        return [Fit((spaced("permute", orders[0]),), 0.2 if orders[0] in usual else 0.4, orders[0] in usual[:2], doubt)]
    if _squeezed(source) == _squeezed(target):
        ways.append(Fit((reshape_op(source, target),), 0.12))
    if len(_squeezed(source)) == 2 and _squeezed(source)[::-1] == _squeezed(target):
        before = (reshape_op(source, _squeezed(source)),) * (len(source) > 2)
        after = (reshape_op(_squeezed(target), target),) * (len(target) > 2)
        ways.append(Fit((*before, TRANSPOSE, *after), 0.35, flips=True))
    if ways or not _regroups(source, target):
        return ways
    doubt = "the sizes fit a reshape, but the elements could be in another order"
    return [Fit((reshape_op(source, target),), 0.25 if is_stack else 0.4, doubt=doubt)]


def _regroups(source: Shape, target: Shape) -> bool:
    """Whether one shape is the other with neighbouring axes merged."""
    first, second = (set(accumulate(shape, mul, initial=1)) for shape in (source, target))
    return (first <= second or second <= first) and min(len(source), len(target)) > 0


def _permuted(shape: Shape, axes: Shape) -> Shape:
    return tuple(shape[axis] for axis in axes)


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis:][1:]
