"""Filling a norm, a table or a token of the target, from a group of the source that is alike in size and role."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from math import prod

import numpy as np

from ckpt_widgets.assist.port.formulas import Applied, Filled, then
from ckpt_widgets.assist.port.matching.rows import Rows, in_any_order, in_same_order
from ckpt_widgets.assist.port.matching.state import Option, Piece, State, Step, rounded
from ckpt_widgets.assist.port.reading.addresses import Grid, Tensor
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.assist.port.reading.vectors import GAIN, LENGTH, MEAN, SHIFT, TABLE, VARIANCE, Group, Vector
from ckpt_widgets.rules.ops.folding import Lengths, Sum
from ckpt_widgets.rules.ops.layout import Slice
from ckpt_widgets.rules.ops.numeric import Scale

# A group whose input agrees costs nothing. These are for all that falls short of that.
_NO_INPUT, _OTHER_INPUT, _UNREADY, _OTHER_ROLE, _OTHER_ROWS, _OTHER_LAYOUT, _LATER = 0.5, 1.5, 2.0, 1.0, 0.5, 0.5, 0.05
_SHARED, _NEUTRAL, _KEPT = 1.2, 3.0, 3.2
_MOST_CANDIDATES, _MOST_SHARED = 8, 4
_NEUTRAL_VALUES = {GAIN: 1.0, SHIFT: 0.0, MEAN: 0.0, VARIANCE: 1.0, TABLE: 0.0}


class VectorStep(Step):
    def __init__(self, target: TracedModel, group: Group) -> None:
        self.group, self.position = group, group.position
        self._made = next(
            (each for each in target.matrices if each.is_computed and group in target.helpers_of(each)), None
        )
        if self._made:
            self.position = self._made.uses[0].node.position + 0.1
        self._leader = next((matrix for matrix, each in target.followers.items() if each is group), None)
        self.signature = group.lead.tensor.shape, tuple(group.vectors)

    def options(self, state: State) -> Iterator[Option]:
        ours = None if state.norms_are_displaced else self._input(state)
        options = list(self._following(state))
        candidates = [each for each in state.source.groups if each not in state.taken and self._fits(each)]
        candidates.sort(key=lambda each: not self._is_ready(state, each))
        for number, group in enumerate(candidates[:_MOST_CANDIDATES]):
            cost = _LATER * number + _OTHER_ROLE * len(self.group.vectors.keys() ^ group.vectors.keys())
            cost += 0 if self._is_ready(state, group) else _UNREADY
            found = list(self._options_from(state, group, ours, cost))
            if not options and found and found[0].cost == 0:
                yield found.pop(0)  # the usual case, in which the others need no look
            options += found
        options += [*self._shared(state, ours), *self._without_source(state)]
        yield from sorted(options, key=lambda option: option.cost)

    def apply(self, state: State, option: Option) -> None:
        for vector in self.group.vectors.values() if not option.pieces else ():
            assert vector.tensor.value is not None
            state.replay.set(vector.tensor.value, state.target.space.array(vector.tensor))
        super().apply(state, option)

    def _input(self, state: State) -> Rows | None:
        if self.group.input is None:
            return None
        rows = Rows(self.group.input_rows(state.replay.array(self.group.input)))
        return rows if len(rows.sample) and np.isfinite(rows.sample).all() else None

    def _is_ready(self, state: State, group: Group) -> bool:
        if group.lead.role == LENGTH and self._made:
            shares = state.shares.get(self._made, ())
            return any(group in state.source.helpers_of(share.offer.matrix) for share in shares)
        return group.input is None or state.norms_are_displaced or state.is_ready(group.input)

    def _fits(self, group: Group) -> bool:
        ours, theirs = self.group.lead, group.lead
        if TABLE in (ours.role, theirs.role) and len(group.vectors) == len(self.group.vectors) == 1:
            return ours.size == theirs.size or (_width(ours) == _width(theirs) and theirs.role in (TABLE, SHIFT))
        have_statistics = VARIANCE in group.vectors and VARIANCE in self.group.vectors  # either may lack its gain
        is_lone = len(group.vectors) == len(self.group.vectors) == 1 and LENGTH not in (ours.role, theirs.role)
        return ours.size == theirs.size and (is_lone or ours.role == theirs.role or have_statistics)

    def _options_from(self, state: State, group: Group, ours: Rows | None, cost: float) -> Iterator[Option]:
        lead, theirs = self.group.lead, group.lead
        if TABLE in (lead.role, theirs.role) and _width(lead) == _width(theirs):
            yield from self._tables(state, group, cost)
            if lead.size > _width(lead) ** 2:  # it cannot be the same table transposed
                return
        if lead.size != theirs.size:
            return
        if ours is None or group.input is None:
            cost += _NO_INPUT
        else:
            source = state.offers.group_input(group)
            likeness = in_same_order(ours, source)
            if likeness.error > state.tolerance:
                likeness = min(likeness, in_any_order(ours, source, state.tolerance), key=lambda each: each.error)
            if likeness.error <= state.tolerance:
                yield self._option(group, likeness.columns, cost)
                return
            cost += _OTHER_INPUT + min(likeness.error, 1.0)
            if MEAN in self.group.vectors and (shifted := _with_bias_in_mean(state, group)):
                yield replace(self._option(shifted, None, cost - _OTHER_INPUT), taken=[group])
        for number, order in enumerate(_layouts(lead, theirs)):
            yield self._option(group, order, cost + _OTHER_LAYOUT * number)

    def _option(
        self, group: Group, order: np.ndarray | None, cost: float, channels: np.ndarray | slice = slice(None)
    ) -> Option:
        pieces = []
        for role, vector in self.group.vectors.items():
            theirs = group.vectors.get(role) or (group.lead if len(self.group.vectors) == 1 else None)
            if theirs is None:
                pieces.append(_neutral(vector, channels))
                continue
            source = theirs.spelled_out() if order is None else theirs.spelled_out()[order]
            offset = float(f"{theirs.constant - vector.constant:.6g}") if role == GAIN else 0.0
            factor = rounded(theirs.factor / vector.factor)
            pieces.append(Piece(Grid.of(vector.spelled_out()[channels]), Grid.of(source), factor, offset))
        return Option(cost, pieces, taken=[group])

    def _tables(self, state: State, group: Group, cost: float) -> Iterator[Option]:
        """The rows that the target reads must be the rows that the source reads, wherever each keeps them."""
        ours, theirs, width = self.group.lead, group.lead, _width(self.group.lead)
        read = [np.arange(each.size // width) if each.rows is None else each.rows for each in (ours, theirs)]
        offset = int(read[0].min() - read[1].min())
        if not np.array_equal(read[0] - offset, read[1]):
            cost, offset = cost + _OTHER_INPUT, 0
        if ours.size - offset * width != theirs.size:
            cost += _OTHER_ROWS
        rows, columns = np.arange(ours.size // width), np.arange(width)
        is_held = (rows >= offset) & (rows - offset < theirs.size // width)
        target = Grid(ours.tensor.start + rows[is_held] * width, columns)
        source = Grid(theirs.tensor.start + (rows[is_held] - offset) * width, columns)
        rest = [] if is_held.all() else [Piece(Grid(ours.tensor.start + rows[~is_held] * width, columns), None)]
        for number, factor in enumerate(dict.fromkeys([rounded(theirs.factor / ours.factor), 1.0])):
            yield Option(cost + 0.1 * number, [Piece(target, source, factor), *rest], taken=[group])
        # A table that the target lacks, of which the source reads one row: the segments of BERT, given none.
        for other in state.source.groups if ours.role == TABLE else ():
            row = other.lead.rows
            if other is not group and row is not None and len(row) == 1 and _width(other.lead) == width:
                added = then(other.lead.tensor.formula, Slice(0, int(row[0]), int(row[0]) + 1))
                made = state.source.space.add(Applied(Sum(), (theirs.tensor.formula, added)), theirs.tensor.shape)
                piece = Piece(target, Grid(source.rows - theirs.tensor.start + made.start, columns))
                is_vocabulary = ours.node.inputs[-1] in state.target.tape.from_inputs  # which a head may be tied to
                yield Option(cost + _OTHER_ROLE * (1 + is_vocabulary), [piece, *rest], taken=[group, other])

    def _following(self, state: State) -> Iterator[Option]:
        """Where convolutions are joined or cut apart, so are the batch norms after them."""
        shares = state.shares.get(self._leader, []) if self._leader else []
        groups = [state.source.followers.get(share.offer.matrix) for share in shares]
        if not groups or None in groups or all(each and each.lead.size == self.group.lead.size for each in groups):
            return
        option = Option(0.0, taken=list(groups))
        for share, group in zip(shares, filter(None, groups), strict=True):
            option.pieces += self._option(group, share.origins, 0.0, share.channels).pieces
        yield option

    def _shared(self, state: State, ours: Rows | None) -> Iterator[Option]:
        """One norm or table of the source may serve two branches, or two layers, that each have their own here."""
        tables = [each for each in state.source.groups if each in state.taken and each.lead.role == TABLE]
        for group in tables if self.group.lead.role == TABLE else ():
            if group.lead.size == self.group.lead.size:
                yield from self._options_from(state, group, None, _SHARED)
        used = [each for each in state.source.groups if each in state.taken and each.input is not None]
        alike = [each for each in used if each.lead.size == self.group.lead.size][-_MOST_SHARED:]
        for group in alike if ours else ():
            if ours and in_same_order(ours, state.offers.group_input(group)).error <= state.tolerance:
                yield self._option(group, None, _SHARED)
            elif group.lead.is_reused:
                yield self._option(group, None, _SHARED + _OTHER_INPUT)

    def _without_source(self, state: State) -> list[Option]:
        """A norm that changes nothing, the lengths of a weight norm, or a table that the target computes itself."""
        options, lead = [Option(_KEPT)], self.group.lead
        if self.group.vectors.keys() <= _NEUTRAL_VALUES.keys():
            options.append(Option(_NEUTRAL, [_neutral(vector) for vector in self.group.vectors.values()]))
        if self._made and self._made in state.shares:
            direction = state.target.space.tensor_at(self._made.grid.rows[0])
            axes = [axis for axis, size in enumerate(direction.shape) if size == lead.size]
            for axis in axes if lead.size > 1 else [None]:
                options.append(Option(_NO_INPUT + _OTHER_ROLE, [_lengths(state, direction, lead, axis)]))
        return options


def _with_bias_in_mean(state: State, group: Group) -> Group | None:
    """A batch norm that stands in for the bias before it too, where the target has no place for that."""
    space, mean = state.source.space, group.vectors.get(MEAN)
    biases = [
        bias
        for matrix, each in state.source.followers.items()
        if each is group
        for bias in state.source.flows[matrix].biases
    ]
    if not mean or len(biases) != 1 or int(biases[0].addresses[0]) in state.taken:
        return None
    if (bias := space.whole(biases[0].addresses)) is None:
        return None
    moved = space.add(Applied(Sum(), (mean.tensor.formula, then(bias.formula, Scale(-1.0)))), mean.tensor.shape)
    return replace(group, vectors=group.vectors | {MEAN: replace(mean, tensor=moved)})


def _width(vector: Vector) -> int:
    return vector.tensor.shape[-1] if vector.tensor.shape and vector.addresses is None else -id(vector)


def _neutral(vector: Vector, channels: np.ndarray | slice = slice(None)) -> Piece:
    offset = float(f"{_NEUTRAL_VALUES[vector.role] - vector.constant:.7g}")
    return Piece(Grid.of(vector.spelled_out()[channels]), None, offset=offset)


def _layouts(ours: Vector, theirs: Vector) -> list[np.ndarray | None]:
    """Orders of the source's elements that give the target's shape."""
    wanted, shape = ([size for size in each.tensor.shape if size > 1] for each in (ours, theirs))
    if ours.addresses is not None or theirs.addresses is not None or not 1 < len(shape) <= 4:
        return [None]
    fitting = [axes for axes in list(permutations(range(len(shape))))[1:] if [shape[axis] for axis in axes] == wanted]
    turned: list[np.ndarray | None] = [
        np.arange(prod(shape)).reshape(shape).transpose(each).ravel() for each in fitting
    ]
    return [None, *turned] if shape == wanted else [*turned, None]


def _lengths(state: State, direction: Tensor, lengths: Vector, axis: int | None) -> Piece:
    assert direction.value is not None
    formula = Applied(Lengths(axis), (Filled(direction.key),))
    shape = tuple(size if each == axis else 1 for each, size in enumerate(direction.shape)) if axis is not None else ()
    made = state.source.space.add(formula, shape)
    others = tuple(each for each in range(len(direction.shape)) if each != axis)
    made.array = np.sqrt(np.square(state.replay.array(direction.value)).sum(others)).reshape(shape)
    return Piece(Grid.of(lengths.spelled_out()), Grid.of(made.start + np.arange(made.size)))
