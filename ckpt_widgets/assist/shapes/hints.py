"""What to try for a tensor of the wrong shape. It lists every reading and picks none."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from math import prod

from ckpt_widgets.assist.shapes.solver import STACKED, Fit, rearrangements, resizing, squeezed
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.rules.ops.layout import Pad, Reshape, Transpose
from ckpt_widgets.rules.ops.parts import Concat, Split, Stack, Unstack

_MOST_REARRANGEMENTS = 7
_MOST_PADDING = 0.25  # of the longer axis


@lru_cache(maxsize=4096)
def shape_fixes(shape: Shape, target: Shape, key: str = "") -> tuple[Fit, ...]:
    """The ways to the target's shape, likeliest first. `doubt` says what each takes for granted."""
    if shape == target:
        return ()
    if prod(shape) == prod(target):
        return tuple(_rearranged(shape, target))
    found = tuple(_resized(shape, target))
    if not found and len(shape) == len(target) == 2:
        return tuple(replace(fit, ops=(Transpose(), *fit.ops)) for fit in _resized(shape[::-1], target))
    return found


def shape_hint(shape: Shape, target: Shape, key: str = "") -> str:
    if fixes := shape_fixes(tuple(shape), tuple(target), key):
        return "Try " + ", or ".join(fix.label for fix in fixes[:2]) + "."
    return f"No single op turns {list(shape)} into {list(target)}: check that these keys belong together."


def _rearranged(shape: Shape, target: Shape) -> Iterator[Fit]:
    ways = list(dict.fromkeys(islice(rearrangements(shape, target), _MOST_REARRANGEMENTS)))
    if squeezed(shape) == squeezed(target) and len(shape) != len(target):
        del ways[1:]
    for ops in ways:
        is_reshape = len(ops) == 1 and isinstance(ops[0], Reshape)
        yield Fit(ops, doubt="keeps the order of the values" if is_reshape else "")
        if is_reshape and 1 in shape + target:  # the rest would only move axes of size 1
            return


def _resized(shape: Shape, target: Shape) -> Iterator[Fit]:
    if shape[1:] == target:
        yield Fit((Unstack(STACKED),), doubt=f"it holds {shape[0]} tensors of the target's shape")
    if target[1:] == shape:
        yield Fit((Stack(STACKED),), doubt=f"the target holds {target[0]} tensors of this shape")
    if not (op := resizing(shape, target)):
        return
    smaller, larger = sorted((shape[op.axis], target[op.axis]))
    excess = larger - smaller
    parts = f"{larger // smaller} parts" if smaller and larger % smaller == 0 else "several parts"
    if isinstance(op, Pad):
        padding = Fit((op,), doubt=f"adds {excess:,} of zeros, as for a padded vocabulary")
        fusion = Fit((Concat(op.axis),), doubt=f"the target may hold {parts} fused")
    else:
        padding = Fit((op,), doubt=f"cuts off the last {excess:,}, as for a padded vocabulary")
        fusion = Fit((Split(op.axis),), doubt=f"it may hold {parts} fused")
    # A query beside one small key and value exceeds its target by as little as a padded vocabulary does.
    if excess <= larger * _MOST_PADDING:
        yield from (padding, fusion)
    elif smaller:
        yield from (fusion, padding) if excess < smaller else (fusion,)
