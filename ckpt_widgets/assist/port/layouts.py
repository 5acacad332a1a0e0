"""The ops that move one tensor's elements to their places in another, solved from those places."""

from collections.abc import Sequence
from itertools import pairwise
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import Grid
from ckpt_widgets.core.strides import Shape, contiguous_strides
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.ops.layout import (
    Permute,
    Reshape,
    RopeToHalves,
    RopeToPairs,
    Slice,
    Squeeze,
    Transpose,
    Unsqueeze,
)
from ckpt_widgets.rules.ops.ordering import Flip, Reorder

FEW_BLOCKS = 8  # a longer reorder is hard to read


class _Digit(NamedTuple):
    """An axis of the target, or a factor of one, along which the source's index steps evenly."""

    size: int
    step: int


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def selection(axis: int, picked: np.ndarray, length: int) -> list[Op]:
    """Ops that take these indices of an axis, in this order."""
    if (np.diff(picked) == 1).all():
        return [] if len(picked) == length else [Slice(axis, int(picked[0]), int(picked[-1]) + 1)]
    for groups in reversed(divisors(gcd(length, len(picked)))):
        within = picked.reshape(groups, -1) - np.arange(groups)[:, None] * (length // groups)
        if (within == within[0]).all() and within.min() >= 0 and within.max() < length // groups:
            break
    first = within[0]
    breaks = np.flatnonzero(np.diff(first) != 1) + 1
    block = gcd(length // groups, len(first), int(first[0]), *breaks.tolist(), *first[breaks].tolist())
    order, blocks = tuple((first[::block] // block).tolist()), length // groups // block
    is_each_once = sorted(order) == list(range(blocks))
    if axis == 0 and is_each_once and block == 1 and blocks % 2 == 0 and blocks > 2:
        for op, sizes in ((RopeToHalves, (-1, 2)), (RopeToPairs, (2, -1))):
            if np.array_equal(order, np.arange(blocks).reshape(sizes).T.reshape(-1)):
                return [op(groups)]
    return [Reorder(axis, order, None if is_each_once else blocks, groups if groups > 1 else None)]


def is_long(ops: Sequence[Op]) -> bool:
    return any(isinstance(op, Reorder) and len(op.order) > FEW_BLOCKS for op in ops)


def arrangement(source: Grid, source_shape: Shape, target: Grid, target_shape: Shape) -> list[Op]:
    """The ops that put each element of a source in its place in a target of the same size. Grids count from 0."""
    lines = _lines(source, target, target_shape)
    if lines is None or (ops := _by_axis(lines, source_shape, target_shape)) is None:
        picked = np.empty(prod(target_shape), np.int64)
        picked[target.spelled_out()] = source.spelled_out()
        flat = (len(picked),)
        ops = _by_axis([picked - picked[0]], source_shape, flat)
        assert ops is not None
        return ops + _reshaping(flat, target_shape)
    return ops


def _lines(source: Grid, target: Grid, shape: Shape) -> list[np.ndarray] | None:
    """For each axis of the target, how the source's index changes along it. None if the axes do not act apart."""
    if len(target.columns) > 1 and any(_mixes(target, size, step) for size, step in _axes(shape)):
        source, target = Grid.of(source.spelled_out()), Grid.of(target.spelled_out())
    parts = []
    for ours, theirs in zip(target, source, strict=True):
        order = np.argsort(ours)
        parts.append((ours[order] - ours[order[0]], theirs[order] - theirs[order[0]]))
    lines = []
    for size, step in _axes(shape):
        ours, theirs = parts[0] if size == 1 or step in parts[0][0] else parts[1]
        lines.append(theirs[np.searchsorted(ours, np.arange(size) * step)])
    for ours, theirs in parts:
        places = np.unravel_index(ours, shape or (1,))
        if not np.array_equal(
            sum((line[place] for line, place in zip(lines, places, strict=False)), 0 * theirs), theirs
        ):
            return None
    return lines


def _axes(shape: Shape) -> list[tuple[int, int]]:
    return list(zip(shape, contiguous_strides(shape), strict=True))


def _mixes(grid: Grid, size: int, step: int) -> bool:
    """Whether an axis belongs partly to the grid's rows and partly to its columns."""
    return all(np.ptp(offsets // step % size) for offsets in (grid.rows + grid.columns[0], grid.columns + grid.rows[0]))


def _digits(line: np.ndarray) -> list[_Digit] | None:
    """The slowest first. None if the line is not regular."""
    if len(line) == 1:
        return []
    step = int(line[1] - line[0])
    for size in reversed(divisors(len(line))[1:]):
        if (np.diff(line.reshape(-1, size)) == step).all():
            slower = _digits(line[::size])
            return None if slower is None else [*slower, _Digit(size, step)]
    return None


def _by_axis(lines: list[np.ndarray], source: Shape, target: Shape) -> list[Op] | None:
    digits: list[_Digit] = []
    flipped, reorders = [], []
    for axis, line in enumerate(lines):
        ordered = np.sort(line)
        plain, own = _digits(ordered), _digits(line)
        reorder = selection(axis, np.searchsorted(ordered, line), len(line))
        if plain is not None and len(line) > 1 and np.array_equal(line[::-1], ordered) and len(target) > 1:
            flipped.append(axis)
        elif own is not None and all(each.step > 0 for each in own) and (plain is None or is_long(reorder)):
            plain = own
        else:
            reorders += reorder
        if plain is None:
            return None
        digits += plain
    return [*_transposing(digits, source, target), *([Flip(tuple(flipped))] if flipped else []), *reorders]


def _transposing(digits: list[_Digit], source: Shape, target: Shape) -> list[Op]:
    digits = _cut_at_axes(digits, source)
    slowest_first = sorted(digits, key=lambda each: -each.step)
    own = [_Digit(*axis) for axis in _axes(source)]
    # Kernels keep their usual permutation where an axis has size 1, so that one rule serves all of them.
    for axes in _usual_permutations(len(source)):
        if tuple(source[axis] for axis in axes) == target and [own[n] for n in axes if source[n] > 1] == digits:
            return _permuting(axes)
    if digits == slowest_first:
        return _reshaping(source, target)
    if slowest_first != [each for each in own if each.size > 1] or 1 in source:
        digits = _merged(digits)
        slowest_first = sorted(digits, key=lambda each: -each.step)
    cut = tuple(each.size for each in slowest_first)
    turned = tuple(each.size for each in digits)
    axes = tuple(slowest_first.index(each) for each in digits)
    return [*_reshaping(source, cut), *_permuting(axes), *_reshaping(turned, target)]


def _cut_at_axes(digits: list[_Digit], source: Shape) -> list[_Digit]:
    cut = []
    for size, step in digits:
        for edge in contiguous_strides(source):
            if step < edge < size * step and edge % step == 0 and size * step % edge == 0:
                cut.append(_Digit(size * step // edge, edge))
                size = edge // step
        cut.append(_Digit(size, step))
    return cut


def _merged(digits: list[_Digit]) -> list[_Digit]:
    merged = digits[:1]
    for slower, digit in pairwise(digits):
        if slower.step == digit.size * digit.step:
            merged[-1] = _Digit(merged[-1].size * digit.size, digit.step)
        else:
            merged.append(digit)
    return merged


def _usual_permutations(ndim: int) -> list[tuple[int, ...]]:
    same = tuple(range(ndim))
    if ndim < 2:
        return [same]
    window, last = same[:-2], ndim - 1
    return [same, (last, last - 1, *window), (*same[2:], 1, 0), (last - 1, last, *window), (*same[2:], 0, 1)]


def _permuting(axes: tuple[int, ...]) -> list[Op]:
    if axes == tuple(range(len(axes))):
        return []
    return [Transpose() if axes == (1, 0) else Permute(axes)]


def _reshaping(source: Shape, target: Shape) -> list[Op]:
    """Without sizes where that is possible, so that layers of several widths can share a rule."""
    if source == target:
        return []
    if tuple(size for size in source if size != 1) == target:
        return [Squeeze()]
    if tuple(size for size in target if size != 1) == source:
        return [Unsqueeze(axis) for axis, size in enumerate(target) if size == 1]
    return [Reshape((-1,) if len(target) == 1 else target)]
