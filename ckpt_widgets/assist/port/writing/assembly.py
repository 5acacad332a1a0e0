"""Pieces to formulas: which part of which source tensor, moved how, and joined with which others."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import gcd, prod

import numpy as np

from ckpt_widgets.assist.port.formulas import Applied, Formula, keys_in, then
from ckpt_widgets.assist.port.layouts import arrangement, divisors, is_long, selection
from ckpt_widgets.assist.port.matching.state import Piece
from ckpt_widgets.assist.port.reading.addresses import Grid, Space, Tensor
from ckpt_widgets.assist.port.writing.parts import Part, parts_of
from ckpt_widgets.assist.shapes.solver import STACKED
from ckpt_widgets.core.strides import Shape, contiguous_strides
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.ops.layout import Pad, Reshape, Squeeze
from ckpt_widgets.rules.ops.numeric import Add, Scale
from ckpt_widgets.rules.ops.ordering import Prepend, Zeros
from ckpt_widgets.rules.ops.parts import Concat, Deinterleave, Interleave, Split, Unstack

Anchor = Callable[[str, bool], Formula]  # what a key's zeros are made of, and whether they fill all of it
Box = tuple[tuple[int, ...] | range, ...]  # for each axis of a tensor, the indices that a part has


class _IrregularError(Exception):
    """The parts of a tensor are no boxes."""


def formulas_for(pieces: Iterable[Piece], source: Space, target: Space, anchor: Anchor) -> dict[str, Formula]:
    """By target key. A tensor that the pieces do not cover is left out."""
    by_tensor = parts_of(pieces, source, target)
    whole = {tensor: parts for tensor, found in by_tensor.items() if (parts := _covering(tensor, found))}
    builder, formulas = _Builder([part for parts in whole.values() for part in parts], anchor), {}
    for tensor, parts in whole.items():
        formula, keys = builder.formula(tensor, parts), keys_in(tensor.formula)
        for index, key in enumerate(keys):
            formulas[key] = Applied(Unstack(STACKED), (formula,), index, len(keys)) if keys[1:] else formula
    return formulas


def _count(part: Part) -> int:
    return len(part.target.rows) * len(part.target.columns)


def _covering(tensor: Tensor, parts: list[Part]) -> list[Part] | None:
    """Parts that fill the tensor once, with those from one source as one where that reads well."""
    if sum(map(_count, parts)) > tensor.size:  # a weight with several uses: the earliest count
        is_filled, kept = np.zeros(tensor.size, bool), []
        for part in parts:
            if not is_filled[places := part.target.spelled_out()].any():
                is_filled[places] = True
                kept.append(part)
        parts = kept
    if sum(map(_count, parts)) != tensor.size:
        return None
    alike: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        columns = part.target.columns.tobytes(), part.source and part.source.columns.tobytes()
        alike[part.origin, columns, part.factor, part.offset].append(part)
    return [part for each in alike.values() for part in _as_one(each)]


def _as_one(parts: list[Part]) -> list[Part]:
    first = parts[0]
    rows = np.concatenate([part.target.rows for part in parts])
    if first.source is None:
        return [replace(first, target=Grid(rows, first.target.columns))]
    if len(parts) == 1:
        return parts
    origins = np.concatenate([part.source.rows for part in parts if part.source])
    distinct, order = np.unique(origins[np.argsort(rows)], return_inverse=True)
    if len(distinct) < len(origins) or is_long(selection(1, order, len(order))):
        return parts
    return [replace(first, target=Grid(rows, first.target.columns), source=Grid(origins, first.source.columns))]


def _boxed(grid: Grid, shape: Shape) -> tuple[Box, Grid]:
    """The box that a grid fills, and the grid as counted within that box."""
    if len(grid.rows) * len(grid.columns) == prod(shape):
        return tuple(map(range, shape)), grid
    rows, columns = (
        np.unravel_index(grid.rows + grid.columns[0], shape),
        np.unravel_index(grid.columns + grid.rows[0], shape),
    )
    indices = [np.unique(np.unique(a)[:, None] + np.unique(b) - b[0]) for a, b in zip(rows, columns, strict=True)]
    sizes = tuple(map(len, indices))
    is_inside = all(each[0] >= 0 and each[-1] < size for each, size in zip(indices, shape, strict=True))
    if prod(sizes) != len(grid.rows) * len(grid.columns) or not is_inside:
        raise _IrregularError
    new_rows, new_columns = (
        sum(
            np.searchsorted(each, place) * step
            for each, place, step in zip(indices, places, contiguous_strides(sizes), strict=True)
        )
        for places in (rows, columns)
    )
    box = tuple(
        range(size) if len(each) == size else tuple(each.tolist()) for each, size in zip(indices, shape, strict=True)
    )
    return box, Grid(np.asarray(new_rows), np.asarray(new_columns) - np.asarray(new_rows)[0])


def _shape(box: Box) -> Shape:
    return tuple(map(len, box))


def _flat(grid: Grid) -> Grid:
    return Grid.of(grid.spelled_out())


def _groups_of(parts: Sequence[Sequence[int]], length: int) -> int | None:
    """N, if the axis is N blocks that each hold a share of every part in turn."""
    for groups in divisors(gcd(*map(len, parts))) if sum(map(len, parts)) == length else ():
        if np.array_equal(np.hstack([np.reshape(part, (groups, -1)) for part in parts]).reshape(-1), np.arange(length)):
            return groups
    return None


class _Builder:
    def __init__(self, parts: list[Part], anchor: Anchor) -> None:
        self._anchor = anchor
        self._cuts: dict[Tensor, list[Box]] = defaultdict(list)  # the boxes that are taken from each source tensor
        for part in parts:
            if part.origin and part.source:
                with suppress(_IrregularError):
                    self._cuts[part.origin].append(_boxed(part.source, part.origin.shape)[0])
        self._arrangements: dict[object, list[Op]] = {}

    def formula(self, tensor: Tensor, parts: list[Part]) -> Formula:
        try:
            return self._joined(tensor, [(part, *_boxed(part.target, tensor.shape)) for part in parts], 0)
        except _IrregularError:
            flat = replace(tensor, shape=(tensor.size,))
            parts = [
                replace(part, target=_flat(part.target), source=part.source and _flat(part.source)) for part in parts
            ]
            return then(self.formula(flat, parts), Reshape(tensor.shape))

    def _joined(self, tensor: Tensor, parts: list[tuple[Part, Box, Grid]], axis: int) -> Formula:
        if len(parts) == 1:
            return self._moved(*parts[0])
        by_indices: dict[Sequence[int], list[tuple[Part, Box, Grid]]] = defaultdict(list)
        for each in sorted(parts, key=lambda each: each[1][axis][0]):
            by_indices[each[1][axis]].append(each)
        indices, length = list(by_indices), tensor.shape[axis]
        if sum(map(len, indices)) != length:
            raise _IrregularError
        if len(indices) == 1:
            return self._joined(tensor, parts, axis + 1)
        groups = _groups_of(indices, length)
        filled = [key for key, each in by_indices.items() if any(part.origin or part.offset for part, _, _ in each)]
        if len(filled) == 1 and (np.diff(filled[0]) == 1).all():
            before, after = filled[0][0], length - 1 - filled[0][-1]
            room = [*([Prepend(axis, before)] if before else []), *([Pad(axis, length)] if after else [])]
            return then(self._joined(tensor, by_indices[filled[0]], axis + 1), *room)
        inputs = tuple(self._joined(tensor, each, axis + 1) for each in by_indices.values())
        if groups is None:
            return then(Applied(Concat(axis), inputs), *selection(axis, np.argsort(np.concatenate(indices)), length))
        is_interleaved = groups > 1 and groups * len(indices) == length
        return Applied(Interleave(axis) if is_interleaved else Concat(axis, groups if groups > 1 else None), inputs)

    def _moved(self, part: Part, box: Box, target: Grid) -> Formula:
        arithmetic = [*([Scale(part.factor)] if part.factor != 1 else []), *([Add(part.offset)] if part.offset else [])]
        if part.origin is None or part.source is None:
            zeros = [Zeros(_shape(box))] if box else [Zeros((1,)), Squeeze()]
            return then(self._anchor(part.tensor.key, _count(part) == part.tensor.size), *zeros, *arithmetic)
        try:
            taken, source = _boxed(part.source, part.origin.shape)
            formula = self._cut(part.origin, taken)
        except _IrregularError:
            (taken, source), target = _boxed(_flat(part.source), (part.origin.size,)), _flat(target)
            formula = then(part.origin.formula, Reshape((-1,)), *selection(0, np.array(taken[0]), part.origin.size))
        question = _shape(taken), _shape(box), *(each.tobytes() for each in (*source, *target))
        if question not in self._arrangements:
            self._arrangements[question] = arrangement(source, _shape(taken), target, _shape(box))
        return then(formula, *self._arrangements[question], *arithmetic)

    def _cut(self, tensor: Tensor, box: Box) -> Formula:
        formula, siblings = tensor.formula, self._cuts[tensor]
        for axis, (indices, length) in enumerate(zip(box, tensor.shape, strict=True)):
            if len(indices) < length:
                parts = sorted({each[axis] for each in siblings}, key=lambda each: each[0])
                if (groups := _groups_of(parts, length)) is None:
                    formula = then(formula, *selection(axis, np.array(indices), length))
                else:
                    formula = Applied(_cutting(axis, parts, groups), (formula,), parts.index(indices), len(parts))
            siblings = [each for each in siblings if each[axis] == indices]
        return formula


def _cutting(axis: int, parts: Sequence[Sequence[int]], groups: int) -> Op:
    sizes = tuple(map(len, parts))
    if groups > 1 and set(sizes) == {groups}:
        return Deinterleave(axis)
    # A plan takes equal sizes from the target, unless the axis is squeezed away on the way there.
    return Split(axis, sizes if len(set(sizes)) > 1 or sizes[0] == 1 else (), groups if groups > 1 else None)
