"""What would turn one shape into another. It sees shapes alone, so it lists every reading and picks none."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import prod

from ckpt_widgets.core.strides import Shape

_MAX_PERMUTATIONS = 6
_MAX_PADDING_SHARE = 0.25
# Convolution kernels between channels-last frameworks and torch. Shapes leave their two spatial axes open.
_KERNEL_ORDERS = ((3, 2, 0, 1), (2, 3, 1, 0), (0, 3, 1, 2), (0, 2, 3, 1), (4, 3, 0, 1, 2), (2, 3, 4, 1, 0), (2, 1, 0))


@dataclass(frozen=True)
class Fix:
    """One way to mend a shape. `op` is rule text, and is empty where the fix involves other keys too."""

    kind: str
    label: str
    op: str = ""


@lru_cache(maxsize=4096)
def shape_fixes(shape: Shape, target_shape: Shape) -> tuple[Fix, ...]:
    """The fixes that fit, likeliest first."""
    if shape == target_shape:
        return ()
    if prod(shape) == prod(target_shape):
        return tuple(_rearrangements(shape, target_shape))
    return tuple(_resizings(shape, target_shape)) or tuple(_transposed_resizings(shape, target_shape))


def shape_hint(shape: Shape, target_shape: Shape) -> str:
    """A sentence on what would mend the mismatch."""
    fixes = shape_fixes(tuple(shape), tuple(target_shape))
    if not fixes:
        return f"No single op turns {list(shape)} into {list(target_shape)}: check that these keys belong together."
    return "Try " + ", or ".join(fix.label for fix in fixes[:2]) + "."


def only_differing_axis(shape: Shape, other: Shape) -> int | None:
    """The axis on which two shapes differ, if there is just one."""
    if len(shape) != len(other):
        return None
    axes = [axis for axis in range(len(shape)) if shape[axis] != other[axis]]
    return axes[0] if len(axes) == 1 else None


def _op(text: str, remark: str = "") -> Fix:
    return Fix(text.split()[0], f"{text} ({remark})" if remark else text, text)


def _rearrangements(shape: Shape, target: Shape) -> Iterator[Fix]:
    reshape = "reshape " + " ".join(map(str, target))
    sizes, target_sizes = (tuple(size for size in each if size != 1) for each in (shape, target))
    if len(shape) == len(target) and (orders := _axis_orders(shape, target)):
        yield from (_op(_reordering(order)) for order in orders)
        if sizes != target_sizes:
            yield _op(reshape, "keeps the order of the values")
    elif sizes == target_sizes:
        yield _op(_unit_axes(shape, target) or reshape)
    else:
        if len(sizes) == 2 and sizes[::-1] == target_sizes:
            first, second = (axis for axis, size in enumerate(shape) if size != 1)
            swap = "transpose" if len(shape) == 2 else f"transpose {first} {second}"
            yield _op(f"{swap} | {reshape}")
        yield _op(reshape, "keeps the order of the values")
        # A projection stored as [in, heads, size] or [heads, size, out], against a Linear's [out, in].
        if len(shape) > 2 and len(target) == 2 and any(prod(shape[:cut]) == target[1] for cut in range(1, len(shape))):
            yield _op(f"reshape {target[1]} {target[0]} | transpose")


def _axis_orders(shape: Shape, target: Shape) -> list[Shape]:
    """Orders of the axes that give the target. Those that differ only in where axes of size 1 go count once."""
    if sorted(shape) != sorted(target):
        return []
    ndim = len(shape)
    usual = [(*range(ndim - 2), ndim - 1, ndim - 2), *(order for order in _KERNEL_ORDERS if len(order) == ndim)]
    fitting = [order for order in usual if tuple(shape[axis] for axis in order) == target]
    distinct: dict[Shape, Shape] = {}
    for order in [*fitting, *islice(_orders_from((), shape, target), _MAX_PERMUTATIONS)]:
        distinct.setdefault(tuple(axis for axis in order if shape[axis] != 1), order)
    return list(distinct.values())[:_MAX_PERMUTATIONS]


def _orders_from(start: Shape, shape: Shape, target: Shape) -> Iterator[Shape]:
    if len(start) == len(target):
        yield start
        return
    wanted = target[len(start)]
    free = [axis for axis, size in enumerate(shape) if size == wanted and axis not in start]
    for axis in free[:1] if wanted == 1 else free:
        yield from _orders_from((*start, axis), shape, target)


def _reordering(order: Shape) -> str:
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if moved == [len(order) - 2, len(order) - 1]:
        return "transpose"
    return f"transpose {moved[0]} {moved[1]}" if len(moved) == 2 else "permute " + " ".join(map(str, order))


def _unit_axes(shape: Shape, target: Shape) -> str:
    """The one squeeze or unsqueeze that does it, if any."""
    for name, longer, shorter in (("squeeze", shape, target), ("unsqueeze", target, shape)):
        for axis, size in enumerate(longer):
            if size == 1 and longer[:axis] + longer[axis + 1 :] == shorter:
                return f"{name} {axis}"
    return "" if 1 in target else "squeeze"


def _resizings(shape: Shape, target: Shape) -> Iterator[Fix]:
    axis = only_differing_axis(shape, target)
    if axis is None:
        if shape[1:] == target:
            yield Fix("unstack", f"unstack (it holds {shape[0]} tensors of the target's shape)")
        if target[1:] == shape:
            yield Fix("stack", f"stack (the target holds {target[0]} tensors of this shape)")
        return
    size, wanted = shape[axis], target[axis]
    smaller, larger = sorted((size, wanted))
    why, excess = "as for a padded vocabulary", larger - smaller
    if size < wanted:
        padding = _op(f"pad {axis} {wanted}", f"adds {excess:,} of zeros, {why}")
    else:
        padding = _op(f"slice {axis} 0:{wanted}", f"cuts off the last {excess:,}, {why}")
    kind = "split" if size > wanted else "concat"
    parts = f"{larger // smaller} parts" if smaller and larger % smaller == 0 else "several parts"
    fusion = Fix(kind, f"{kind} {axis} ({'it' if size > wanted else 'the target'} may hold {parts} fused)")
    # A query beside one small key and value exceeds its target by as little as a padded vocabulary does.
    if excess <= larger * _MAX_PADDING_SHARE:
        yield from (padding, fusion)
    elif smaller:
        yield from (fusion, padding) if excess < smaller else (fusion,)


def _transposed_resizings(shape: Shape, target: Shape) -> Iterator[Fix]:
    if len(shape) == len(target) == 2:
        for fix in _resizings(shape[::-1], target):
            yield Fix(fix.kind, f"transpose, then {fix.label}", fix.op and f"transpose | {fix.op}")
