"""Filling a matrix of the target. Only the source matrices that read the same activation are candidates."""

import heapq
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.matching.offers import Offer
from ckpt_widgets.assist.port.matching.orders import Way, ways
from ckpt_widgets.assist.port.matching.rows import (
    Likeness,
    Rows,
    among_the_rows,
    in_any_order,
    in_same_order,
    up_to_a_factor,
)
from ckpt_widgets.assist.port.matching.state import Mismatch, Option, Piece, Share, State, Step, rounded
from ckpt_widgets.assist.port.reading.addresses import Grid
from ckpt_widgets.assist.port.reading.matrices import Matrix, Use
from ckpt_widgets.assist.port.reading.model import TracedModel

_MOST_CANDIDATES, _MOST_UNREADY, _MOST_SPENT = 192, 6, 12
_MIRRORED = 2.0
_RELATED = 0.5  # an activation nearer than this is the same one, computed a little differently


class Match(NamedTuple):
    matrix: Matrix
    likeness: Likeness
    taps: int = 1  # how many of the matrix's columns each compared channel stands for


def is_like_first(model: TracedModel, matrix: Matrix, use: Use) -> bool:
    """Whether a use's input comes from where the first one's does, as the steps of a sequence do and its states not."""
    first = matrix.uses[0].data
    is_alike = model.tape.shape(use.data) == model.tape.shape(first) and not model.tape.is_constant(first)
    is_fed_back = model.last_needed.get(use.data, -1) >= matrix.uses[0].node.position
    return is_alike and not is_fed_back and set(model.matrices_before(use.data)) == set(model.matrices_before(first))


class MatrixStep(Step):
    def __init__(self, target: TracedModel, matrix: Matrix) -> None:
        self.matrix, self.use, self.is_lenient = matrix, matrix.uses[0], False
        flow, tape = target.flows[matrix], target.tape
        self.position = self.use.node.position
        # The first state of a recurrent layer is zero and says nothing, so its matrix waits for the one it is added to.
        self._starts_at_zero = tape.number(self.use.data) == 0
        if self._starts_at_zero and flow.sums:
            self.position = max(self.position, min(node.position for node in flow.sums) - 0.5)
        streams = tuple((len(stream.channels), stream.role, stream.readers) for stream in flow.streams)
        self.signature = matrix.form, streams, self._starts_at_zero
        self._roles_after = frozenset(target.followers[matrix].vectors if matrix in target.followers else ())
        # One step of a sequence may be too few rows to tell the order of the channels.
        self._steps = [use for use in matrix.uses if is_like_first(target, matrix, use)] if len(matrix.uses) > 2 else []
        self._bundles = np.zeros(matrix.outputs, np.int64)
        for number, channels in enumerate(flow.bundles()):
            self._bundles[channels] = number

    def options(self, state: State) -> Iterator[Option] | Mismatch:
        data = state.replay.array(self.use.data)
        matches = self._matches(state, data)
        return matches if isinstance(matches, Mismatch) else self._options(state, matches)

    def apply(self, state: State, option: Option) -> None:
        matrix = self.matrix
        if matrix.is_computed or not option.pieces:
            super().apply(state, option)
            return
        values = state.values_of(option.pieces[0])
        if len(option.pieces) > 1 or (np.diff(option.shares[0].channels) != 1).any():
            values = np.empty((matrix.outputs, values.shape[1]), values.dtype)
            for share, piece in zip(option.shares, option.pieces, strict=True):
                values[share.channels] = state.values_of(piece)
        operand = matrix.form.to_operand(values)
        for value in {use.weight for use in matrix.uses}:
            state.replay.set(value, operand.reshape(state.target.tape.shape(value)))

    def _tiers(self, state: State) -> Iterator[list[Matrix]]:
        """Those whose turn it is; then some that come after a layer with no counterpart; then those used already."""
        fitting = state.offers.alike(self.matrix)
        unused = [each for each in fitting if state.free[each] and each not in state.taken][:_MOST_CANDIDATES]
        ready = [each for each in unused if state.is_ready(each.uses[0].data)]
        yield ready
        yield [each for each in unused if each not in ready][:_MOST_UNREADY]
        yield [each for each in fitting if not state.free[each] and len(each.uses) > 1][-_MOST_SPENT:]

    def _matches(self, state: State, data: np.ndarray) -> list[Match] | Mismatch:
        later = [self.matrix.input_rows(state.replay.array(use.data), use) for use in self._steps[1:]]
        ours = Rows(np.concatenate([self.matrix.input_rows(data, self.use), *later]))
        if not np.isfinite(ours.sample).all():
            return Mismatch(np.inf)
        if not len(ours.sample):
            candidates = [each for tier in self._tiers(state) for each in tier]
            silent = [each for each in candidates if not state.source.tape.array(each.uses[0].data).any()]
            return [Match(each, Likeness(0.0)) for each in silent] or self._no_match(state, [])
        patches = self.matrix.patch_rows(data)
        readings = (ours, None if patches is None else Rows(patches))
        found: dict[Matrix, Match] = {}
        misses: list[Match] = []
        for tier in self._tiers(state):
            pairs = [(each, pair) for each in tier if (pair := self._comparable(state, each, *readings))]
            in_order = among_the_rows if state.source.has_decisions else in_same_order
            for compare in (in_order, partial(in_any_order, tolerance=state.tolerance), up_to_a_factor):
                for matrix, (target, source) in pairs:
                    if matrix not in found:
                        taps = len(matrix.grid.columns) * matrix.form.groups // target.width
                        match = Match(matrix, compare(target, source), taps)
                        if match.likeness.error <= state.tolerance:
                            found[matrix] = match
                        elif compare is in_order:
                            misses.append(match)
                if sum(state.free[each] or each.outputs for each in found) >= self.matrix.outputs:
                    return list(found.values())
        return list(found.values()) or self._no_match(state, misses)

    def _comparable(self, state: State, matrix: Matrix, ours: Rows, patches: Rows | None) -> tuple[Rows, Rows] | None:
        windows = [[size for size in each.form.taps if size > 1] for each in (self.matrix, matrix)]
        are_alike = windows[0] == windows[1]
        target = patches if windows[0] and not are_alike else ours
        source = state.offers.input_of(matrix, as_patches=bool(windows[1]) and not are_alike)
        return (target, source) if target and source and target.width == source.width else None

    def _no_match(self, state: State, misses: list[Match]) -> list[Match] | Mismatch:
        misses = [each for each in misses if each.matrix.outputs == self.matrix.outputs or self._can_share(state, each)]
        nearest = min(misses, key=lambda each: each.likeness.error, default=None)
        if nearest and nearest.likeness.error > _RELATED:
            nearest = misses[0]
        if not self.is_lenient:
            return Mismatch(nearest.likeness.error, nearest.matrix) if nearest else Mismatch(np.inf)
        # The models' code differs before this point, so the nearest input has to do.
        alike = [each for each in misses if nearest and abs(each.likeness.error - nearest.likeness.error) < 1e-9]
        return [each._replace(likeness=Likeness(0.0)) for each in alike]

    def _can_share(self, state: State, match: Match) -> bool:
        return max(len(state.source.flows[match.matrix].streams), len(state.target.flows[self.matrix].streams)) > 1

    def _options(self, state: State, matches: list[Match]) -> Iterator[Option]:
        matrix, offers, group_orders = self.matrix, [], {}
        for match in matches:
            columns, group_order = self._column_order(match)
            for offer in state.offers.of(match.matrix, is_computed=matrix.is_computed, roles_after=self._roles_after):
                grid = Grid(offer.grid.rows, offer.grid.columns[columns])
                offers.append(replace(offer, grid=grid, input_factor=match.likeness.factor))
                group_orders[offers[-1]] = group_order
        error = max((match.likeness.error for match in matches), default=0.0)
        found = ways(state, matrix, offers) if matrix.form.groups == 1 else self._grouped_ways(group_orders)
        if (first := next(found, None)) is None:
            return
        yield self._option(first, error, is_mirrored=False)
        mirrored = [first._replace(cost=first.cost + _MIRRORED)] if prod(matrix.form.taps) > 1 else []
        for way in heapq.merge(found, mirrored, key=lambda each: each.cost):
            yield self._option(way, error, is_mirrored=way.shares is first.shares)

    def _column_order(self, match: Match) -> tuple[np.ndarray | slice, np.ndarray]:
        """The order of the source's columns within a group, and that of the groups."""
        order, groups = match.likeness.columns, self.matrix.form.groups
        if order is None:
            return slice(None), np.arange(groups)
        width = len(order) // groups
        within = order[:width] % width
        return (within[:, None] * match.taps + np.arange(match.taps)).reshape(-1), order[::width] // width

    def _grouped_ways(self, group_orders: dict[Offer, np.ndarray]) -> Iterator[Way]:
        """The outputs of a grouped convolution follow its inputs."""
        channels = np.arange(self.matrix.outputs)
        offers = sorted((each for each in group_orders if each.matrix.outputs == len(channels)), key=lambda o: o.cost)
        for offer in offers:
            origins = channels.reshape(self.matrix.form.groups, -1)[group_orders[offer]].reshape(-1)
            yield Way(offer.cost, [Share(channels, offer, origins)])

    def _option(self, way: Way, error: float, *, is_mirrored: bool) -> Option:
        (rows, columns), shares = self.matrix.grid, _bundled(way.shares, self._bundles)
        if is_mirrored:
            columns = columns.reshape(-1, prod(self.matrix.form.taps))[:, ::-1].reshape(-1)
        pieces = [
            Piece(
                Grid(rows[share.channels], columns),
                Grid(share.offer.grid.rows[share.origins], share.offer.grid.columns),
                rounded(share.factor * share.offer.input_factor),
            )
            for share in shares
        ]
        folded = [group for share in shares for group in share.offer.folded]
        return Option(way.cost, pieces, self.matrix, shares, list(folded), error)


def _bundled(shares: list[Share], bundles: np.ndarray) -> list[Share]:
    """The two rotary halves of queries or keys as one share."""
    together: dict[object, list[Share]] = {}
    for share in shares:
        together.setdefault((share.offer, share.factor, bundles[share.channels[0]]), []).append(share)
    merged = []
    for parts in together.values():
        channels, origins = (
            np.concatenate([getattr(each, name) for each in parts]) for name in ("channels", "origins")
        )
        order = np.argsort(channels)
        merged.append(parts[0]._replace(channels=channels[order], origins=origins[order]))
    return merged


class RecurrenceCheck(Step):
    """A later input of a recurrent matrix: the state, once every weight of the layer has had its effect."""

    def __init__(self, matrix: Matrix, use: Use) -> None:
        self.matrix, self.use, self.position, self.is_lenient = matrix, use, use.node.position, False

    def options(self, state: State) -> Iterator[Option] | Mismatch:
        shares = state.shares.get(self.matrix)
        if not shares or self.is_lenient:
            return iter([Option(0.0)])
        source = shares[0].offer.matrix
        ours = Rows(self.matrix.input_rows(state.replay.array(self.use.data), self.use))
        theirs = state.offers.input_of(source, as_patches=False)
        if not len(ours.sample) or not theirs or theirs.width != ours.width or len(source.uses) == 1:
            return iter([Option(0.0)])
        error = in_same_order(ours, theirs).error
        if error > state.tolerance:
            error = min(error, in_any_order(ours, theirs, state.tolerance).error, up_to_a_factor(ours, theirs).error)
        return iter([Option(0.0, error=error)]) if error <= state.tolerance else Mismatch(error, source)
