"""What to try for a tensor of the wrong shape. It lists every reading and picks none."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from math import isqrt, prod

from ckpt_widgets.assist.shapes.solver import STACKED, Fit, rearrangements, resizing, squeezed
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.inputs import class_tokens, is_position_table
from ckpt_widgets.model.names.meanings import ROLES, meaning_of
from ckpt_widgets.model.names.words import split_leaf
from ckpt_widgets.model.templates import fold
from ckpt_widgets.rules.ops.adapting import Channels, Grow, ResizeGrid
from ckpt_widgets.rules.ops.base import Drop
from ckpt_widgets.rules.ops.layout import Pad, Reshape, Transpose
from ckpt_widgets.rules.ops.parts import Concat, Split, Stack, Unstack

_MOST_REARRANGEMENTS = 7
_MOST_PARTS = 8  # unless the name says that it is a query or the like
_MOST_COLOURS = 4
_TOKEN_IDEAS = {"embed", "token", "head"}
_MOST_PADDING = 0.25  # of the longer axis


@lru_cache(maxsize=4096)
def shape_fixes(shape: Shape, target: Shape, key: str = "") -> tuple[Fit, ...]:
    """The ways to the target's shape, likeliest first. `doubt` says what each takes for granted."""
    if shape == target:
        return ()
    if prod(shape) == prod(target):
        return tuple(_rearranged(shape, target))
    found = tuple(_resized(shape, target, key))
    if not found and len(shape) == len(target) == 2:
        return tuple(
            replace(fit, ops=(Transpose(), *fit.ops))
            for fit in _resized(shape[::-1], target, key)
            if fit.ops != (Drop(),)
        )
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


def _resized(shape: Shape, target: Shape, key: str) -> Iterator[Fit]:
    if shape[1:] == target:
        yield Fit((Unstack(STACKED),), doubt=f"it holds {shape[0]} tensors of the target's shape")
    if target[1:] == shape:
        yield Fit((Stack(STACKED),), doubt=f"the target holds {target[0]} tensors of this shape")
    if not (op := resizing(shape, target)):
        return
    smaller, larger = sorted((shape[op.axis], target[op.axis]))
    excess = larger - smaller
    parts = f"{larger // smaller} parts" if smaller and larger % smaller == 0 else "several parts"
    ideas = meaning_of(fold(split_leaf(key)[0] or key), 2, "#" in fold(key).split(".")[:-2]).ideas
    if adapting := _adapting(shape, target, op.axis, key, ideas):
        yield adapting
    if isinstance(op, Pad):
        padding = Fit((op,), doubt=f"adds {excess:,} of zeros, as for a padded vocabulary")
        fusion = Fit((Concat(op.axis),), doubt=f"the target may hold {parts} fused")
    else:
        padding = Fit((op,), doubt=f"cuts off the last {excess:,}, as for a padded vocabulary")
        fusion = Fit((Split(op.axis),), doubt=f"it may hold {parts} fused")
    is_part = bool(ideas & ROLES)
    if not is_part and (adapting or "head" in ideas or larger > _MOST_PARTS * smaller):
        if excess <= larger * _MOST_PADDING and op.axis == 0 and ideas & _TOKEN_IDEAS:
            yield padding
        if not adapting:
            yield Fit((Drop(),), doubt='as for a head with other classes; missing="target" then keeps the new one')
    # A query beside one small key and value exceeds its target by as little as a padded vocabulary does.
    elif excess <= larger * _MOST_PADDING:
        yield from (padding, fusion)
    elif smaller:
        yield from (fusion, padding) if excess < smaller else (fusion,)


def _adapting(shape: Shape, target: Shape, axis: int, key: str, ideas: frozenset[str]) -> Fit | None:
    """What the name and the shapes suggest. `assist.adapting` sees the whole model, and has the last word."""
    old, new = shape[axis], target[axis]
    if is_position_table(key):
        tokens = [count for count in class_tokens(old) if count in class_tokens(new) and axis == len(shape) - 2]
        side = isqrt(new - tokens[0]) if tokens else 0
        return Fit((ResizeGrid(axis, (side, side), tokens[0]),), doubt="for another image size") if tokens else None
    if len(shape) > 2 and axis == 1 and 0 < min(old, new) <= _MOST_COLOURS:
        return Fit((Channels(axis, new),), doubt="for a stem with other input channels")
    if len(shape) == 2 and axis == 0 and 0 < old < new and (ideas & {"embed", "token"} or "lm_head" in key):
        return Fit((Grow(axis, new),), doubt="for a grown vocabulary; new rows start at the mean")
    return None
