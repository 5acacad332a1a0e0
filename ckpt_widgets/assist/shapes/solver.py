"""The ops that turn tensors of some shapes into tensors of others. Shapes seldom decide, so all ways are listed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, islice, permutations
from math import prod
from operator import mul

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.rules.ops.base import Cut, Join, Op
from ckpt_widgets.rules.ops.layout import Pad, Permute, Reshape, Slice, Squeeze, Transpose, Unsqueeze
from ckpt_widgets.rules.ops.parts import Concat, Deinterleave, Interleave, Split, Stack, Unstack

Ops = tuple[Op, ...]

STACKED = "e"  # the capture that counts along a stack

# How much it speaks against a pair of tensors that they need such ops. Tuned on benchmarks/pairs.
_LATER_AXIS = 0.08  # a join or a cut along any axis but the first
_UNIT_AXES = 0.12
_TRANSPOSE = 0.15
_USUAL_ORDER = 0.2
_STACK_RESHAPE = 0.25
_TWO_STEPS = 0.35
_ODD = 0.4

# A convolution kernel with its channels last against one with its channels first, either way.
_TO_CHANNELS_FIRST = {3: (2, 1, 0), 4: (3, 2, 0, 1), 5: (4, 3, 0, 1, 2)}
_TO_CHANNELS_LAST = {3: (2, 1, 0), 4: (2, 3, 1, 0), 5: (2, 3, 4, 1, 0)}
# The same for images, and for depthwise and transposed convolutions.
_OTHER_USUAL_ORDERS: dict[int, list[Shape]] = {
    3: [(1, 0, 2), (1, 2, 0), (2, 0, 1)],
    4: [(0, 2, 3, 1), (0, 3, 1, 2), (1, 0, 2, 3), (2, 3, 0, 1)],
    5: [(0, 2, 3, 4, 1), (0, 4, 1, 2, 3)],
}
_MOST_AXES, _MOST_ORDERS = 5, 120


@dataclass(frozen=True)
class Fit:
    ops: Ops
    cost: float = 0.0
    flips: bool = False  # whether a matrix is transposed
    order: Shape = ()  # the new order of the axes, where that is more than a transposed matrix
    doubt: str = ""

    @property
    def needs_other_keys(self) -> bool:
        return any(isinstance(op, Cut | Join) for op in self.ops)

    @property
    def kind(self) -> str:
        """The word of its main op."""
        return next((op for op in self.ops if isinstance(op, Cut | Join) or not op.keeps_count), self.ops[0]).word

    @property
    def label(self) -> str:
        ops = " | ".join(op.word if isinstance(op, Stack | Unstack) else str(op) for op in self.ops)
        return f"{ops} ({self.doubt})" if self.doubt else ops


@lru_cache(maxsize=65536)
def fits(sources: tuple[Shape, ...], source_depth: int, targets: tuple[Shape, ...], depth: int) -> tuple[Fit, ...]:
    """The likely ways from one side to the other, cheapest first.

    One side at most has several parts, or a depth, which is the number of members of a stack.
    """
    is_join = len(targets) == 1 and not depth
    if not is_join and (len(sources) > 1 or source_depth):
        return ()
    parts, depth = (sources, source_depth) if is_join else (targets, depth)
    found = []
    for axis, whole in _joined_shapes(parts, depth):
        joins: list[Op] = [Concat(axis)] if len(parts) > 1 else []
        cuts: list[Op] = [Split(axis)] if len(parts) > 1 else []
        if depth:
            joins.append(Stack(STACKED))
            cuts.insert(0, Unstack(STACKED))
        source, target = (whole, targets[0]) if is_join else (sources[0], whole)
        for fit in _likely_ways(source, target, is_stack=bool(depth)):
            ops = (*joins, *fit.ops) if is_join else (*fit.ops, *cuts)
            found.append(replace(fit, ops=ops, cost=fit.cost + (_LATER_AXIS if axis else 0)))
    return tuple(sorted(found, key=lambda fit: fit.cost))


def rearrangements(source: Shape, target: Shape) -> Iterator[Ops]:
    """Every way to lay out one tensor's elements as the other's, the likely ones first. Some come twice."""
    if prod(source) != prod(target):
        return
    yield from (fit.ops for fit in fits((source,), 0, (target,), 0))
    yield from (_reordering(order) for order in _orders(source, target))
    if source != target:
        yield reshaping(source, target)
    # A projection stored as [in, heads, size] or [heads, size, out], against a Linear's [out, in].
    longer, shorter = (source, target) if len(source) > len(target) else (target, source)
    if not len(shorter) < len(longer) <= _MOST_AXES:
        return
    for order in list(permutations(range(len(longer))))[1:]:
        if _merges_axes(between := _permuted(longer, order), shorter):
            back = tuple(map(order.index, range(len(order))))
            yield (Permute(order), Reshape(target)) if longer is source else (Reshape(between), Permute(back))


def reshaping(source: Shape, target: Shape) -> Ops:
    """The ops that say it most generally, so that one line serves layers of many widths."""
    for axis in (0, -1, 1):
        if _has_unit_axis(source, axis) and _without(source, axis) == target:
            return (Squeeze(axis),)
        if _has_unit_axis(target, axis) and _without(target, axis) == source:
            return (Unsqueeze(axis),)
    if squeezed(source) == target:
        return (Squeeze(),)
    if target == (*source, 1, 1):
        return Unsqueeze(-1), Unsqueeze(-1)
    if len(squeezed(target)) == 1 and 0 not in target:
        return (Reshape(tuple(-1 if size > 1 else 1 for size in target)),)
    return (Reshape(target),)


def resizing(source: Shape, target: Shape) -> Pad | Slice | None:
    """The op that adds zeros or cuts off the end, where one axis alone differs."""
    if (axis := only_differing_axis(source, target)) is None:
        return None
    return Pad(axis, target[axis]) if source[axis] < target[axis] else Slice(axis, 0, target[axis])


def only_differing_axis(shape: Shape, other: Shape) -> int | None:
    if len(shape) != len(other):
        return None
    axes = [axis for axis in range(len(shape)) if shape[axis] != other[axis]]
    return axes[0] if len(axes) == 1 else None


def with_groups(ops: Ops, groups: int | None) -> Ops:
    """The same ops for parts that are stored head by head."""
    return tuple(replace(op, groups=groups) if isinstance(op, Split | Concat) else op for op in ops)


def interleaved(ops: Ops) -> Ops:
    """The same ops for parts that alternate row by row."""
    others = {Split: Deinterleave, Concat: Interleave}
    return tuple(others[type(op)](op.axis) if isinstance(op, Split | Concat) else op for op in ops)


def _joined_shapes(parts: tuple[Shape, ...], depth: int) -> Iterator[tuple[int, Shape]]:
    """Each axis along which the parts can be joined, and the shape of the whole."""
    stack, first = (depth,) if depth else (), parts[0]
    if len(parts) == 1:
        yield 0, stack + first
    elif all(len(part) == len(first) for part in parts):
        for axis in range(len(first)):
            if len({_without(part, axis) for part in parts}) == 1:
                whole = (*stack, *first[:axis], sum(part[axis] for part in parts), *first[axis + 1 :])
                yield -1 if 0 < axis == len(first) - 1 else axis, whole  # -1 is right for a bias too


def _likely_ways(source: Shape, target: Shape, *, is_stack: bool) -> list[Fit]:
    if prod(source) != prod(target):
        return []
    ways = [Fit(())] if source == target else []
    if len(source) in (2, 3) and (*source[:-2], source[-1], source[-2]) == target:
        ways.append(Fit((Transpose(),), _TRANSPOSE, flips=True))
    if len(source) > 2 and not (ways and is_stack):
        ways += _likely_orders(source, target, has_plainer=bool(ways))
    if ways:
        return ways
    sizes, wanted = squeezed(source), squeezed(target)
    if sizes == wanted:
        ways.append(Fit(reshaping(source, target), _UNIT_AXES))
    if len(sizes) == 2 and sizes[::-1] == wanted:
        before = reshaping(source, sizes) if source != sizes else ()
        after = reshaping(wanted, target) if target != wanted else ()
        ways.append(Fit((*before, Transpose(), *(after if len(after) < 2 else [Reshape(target)])), _TWO_STEPS, True))
    if not ways and (_merges_axes(source, target) or _merges_axes(target, source)):
        doubt = "the sizes fit a reshape, but the elements could be in another order"
        ways.append(Fit(reshaping(source, target), _STACK_RESHAPE if is_stack else _ODD, doubt=doubt))
    return ways


def _likely_orders(source: Shape, target: Shape, *, has_plainer: bool) -> list[Fit]:
    """The usual orders of the axes that give the target; failing those, any one."""
    ndim, orders = len(source), list(islice(_orders(source, target), 2))
    if not orders or ndim > _MOST_AXES:
        return []
    # [8, 8, 3, 3] onto [3, 3, 8, 8] fits both ways, and a kernel is seldom wider than it has channels.
    kernels = [_TO_CHANNELS_FIRST[ndim], _TO_CHANNELS_LAST[ndim]]
    if prod(source[2:]) < prod(source[:-2]):
        kernels.reverse()
    usual = dict.fromkeys(kernels if has_plainer else kernels + _OTHER_USUAL_ORDERS[ndim])
    fitting = [order for order in usual if _permuted(source, order) == target]
    doubt = "axes of one size could be in another order" if len(orders) > 1 and len(squeezed(source)) > 1 else ""
    if not fitting and not has_plainer:
        return [Fit(_reordering(orders[0]), _ODD, order=orders[0], doubt=doubt)]
    return [Fit(_reordering(order), _USUAL_ORDER, False, order, "" if order in kernels else doubt) for order in fitting]


def _orders(source: Shape, target: Shape, start: Shape = ()) -> Iterator[Shape]:
    """The orders of the axes that give the target. Axes of size 1 stay in their order, which changes no value."""
    if not start and sorted(source) != sorted(target):
        return
    if len(start) == len(target):
        yield start
        return
    wanted = target[len(start)]
    free = [axis for axis, size in enumerate(source) if size == wanted and axis not in start]
    for axis in free[:1] if wanted == 1 else free:
        yield from islice(_orders(source, target, (*start, axis)), _MOST_ORDERS)


def _reordering(order: Shape) -> Ops:
    moved = [axis for axis, old in enumerate(order) if axis != old]
    if not moved:
        return ()
    if len(moved) > 2:
        return (Permute(order),)
    return (Transpose() if moved[0] == len(order) - 2 else Transpose(tuple(moved)),)


def _merges_axes(shape: Shape, merged: Shape) -> bool:
    """Whether `merged` is `shape` with neighbouring axes made one."""
    return bool(shape and merged) and set(accumulate(merged, mul)) <= set(accumulate(shape, mul, initial=1))


def _permuted(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _has_unit_axis(shape: Shape, axis: int) -> bool:
    return -len(shape) <= axis < len(shape) and shape[axis] == 1


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis:][1:]
