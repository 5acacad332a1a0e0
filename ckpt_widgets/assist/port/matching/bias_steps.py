"""Filling a bias of the target. It follows its matrix, channel by channel, so there is nothing to choose.

Where the source has more biases on a channel than the target, they are added up. Where it has fewer, the rest are zero.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.formulas import Applied, Formula, then
from ckpt_widgets.assist.port.layouts import selection
from ckpt_widgets.assist.port.matching.state import Option, Piece, Share, State, Step, rounded
from ckpt_widgets.assist.port.reading.addresses import Grid, Space
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.assist.port.reading.streams import Bias
from ckpt_widgets.assist.port.reading.vectors import SHIFT
from ckpt_widgets.rules.ops.folding import Sum
from ckpt_widgets.rules.ops.layout import Reshape


class _Place(NamedTuple):
    matrix: Matrix
    bias: Bias


def bias_steps(target: TracedModel, positions: dict[Matrix, float]) -> list["BiasStep"]:
    places: dict[bytes, list[_Place]] = defaultdict(list)
    for matrix, flow in target.flows.items():
        for bias in flow.biases:
            if bias.addresses.any():
                places[np.unique(bias.addresses[bias.addresses > 0]).tobytes()].append(_Place(matrix, bias))
    return [BiasStep(target, each, positions) for each in places.values()]


class BiasStep(Step):
    def __init__(self, target: TracedModel, places: list[_Place], positions: dict[Matrix, float]) -> None:
        self.matrix, self._bias = places[0]
        flow = target.flows[self.matrix]
        # A partner with no bias of its own leaves its counterpart's bias to this one.
        sharing = {place.matrix for place in places}
        self._partners = [each for each in flow.partners if each in sharing or not target.flows[each].biases]
        self.position = max(positions[each] for each in (self.matrix, *self._partners)) + 0.25
        rivals = [each for each in flow.partners if each not in self._partners and positions[each] > self.position]
        later = flow.biases[[id(each) for each in flow.biases].index(id(self._bias)) + 1 :]
        self._has_later = sum((each.addresses > 0 for each in later), np.zeros(self.matrix.outputs, bool))
        self._has_rival = sum((flow.partners[each] >= 0 for each in rivals), np.zeros(self.matrix.outputs, bool))

    def options(self, state: State) -> Iterator[Option]:
        if not (shares := state.shares.get(self.matrix)):
            yield Option(0.0)
            return
        option = Option(0.0)
        for share in shares:
            self._fill(state, option, share)
        yield option
        yield from self._with_offsets(state, option, shares)
        if not option.taken:
            yield from self._loose_shifts(state, shares)

    def _fill(self, state: State, option: Option, share: Share) -> None:
        kept = self._bias.addresses[share.channels] > 0
        channels, origins = share.channels[kept], share.origins[kept]
        terms = [(bias.addresses[origins], bias.factor) for bias in share.offer.biases]
        if self._has_rival[channels].all():
            terms[1:] = [term for term in terms[1:] if not _is_a_partners_own(state.source, share, term[0])]
        for partner in self._partners:
            theirs = state.target.flows[self.matrix].partners[partner][channels]
            for other in state.shares.get(partner, ()):
                for bias in other.offer.biases:
                    by_channel = np.zeros(partner.outputs + 1, np.int64)
                    by_channel[other.channels] = bias.addresses[other.origins]
                    terms.append((by_channel[theirs], bias.factor))
        is_shared = state.used[share.offer.matrix][origins] > 1  # one layer of the source, run as several of the target
        table = np.zeros((len(terms), len(channels)), np.int64)
        for number, (addresses, _) in enumerate(terms):
            is_spent = np.fromiter(map(state.taken.__contains__, addresses.tolist()), bool) & ~is_shared
            is_new = ~(table == addresses).any(axis=0) & ~is_spent
            table[number] = addresses * (is_new & ~(self._has_later[channels] & table.any(axis=0)))
        option.taken += table[table > 0].tolist()
        kinds = (table > 0).T @ (1 << np.arange(len(terms)))
        for kind in np.unique(kinds).tolist():
            alike, present = kinds == kind, [number for number in range(len(terms)) if kind >> number & 1]
            target = Grid.of(self._bias.addresses[channels[alike]])
            if not present:
                option.pieces.append(Piece(target, None))
                continue
            source = _sum(state.source.space, table[present][:, alike])
            factor = share.factor * self._bias.factor / terms[present[0]][1]
            option.pieces.append(Piece(target, Grid.of(source), rounded(factor)))

    def _with_offsets(self, state: State, option: Option, shares: list[Share]) -> Iterator[Option]:
        """A constant that only one model's code adds may be in the other's bias, or in its activation function."""
        offsets = -state.target.flows[self.matrix].offsets()
        for share in shares:
            offsets[share.channels] += share.factor * state.source.flows[share.offer.matrix].offsets()[share.origins]
        if not offsets.any():
            return
        by_address, pieces = dict(zip(self._bias.addresses.tolist(), offsets * self._bias.factor, strict=True)), []
        for target, source, factor, _ in option.pieces:
            own = np.array([by_address[address] for address in target.rows.tolist()])
            for offset in np.unique(own).tolist():
                origin = source and Grid.of(source.rows[own == offset])
                pieces.append(Piece(Grid.of(target.rows[own == offset]), origin, factor, float(f"{offset:.7g}")))
        yield replace(option, cost=0.2, pieces=pieces)

    def _loose_shifts(self, state: State, shares: list[Share]) -> Iterator[Option]:
        """A bias that the source adds somewhere after its matrix."""
        for group in state.source.groups:
            is_alike = group.vectors.keys() == {SHIFT} and group.lead.size == self.matrix.outputs
            if is_alike and group not in state.taken and len(shares) == 1 and self._bias.addresses.all():
                target = Grid.of(self._bias.addresses[shares[0].channels])
                yield Option(1.0, [Piece(target, Grid.of(group.lead.spelled_out()[shares[0].origins]))], taken=[group])


def _is_a_partners_own(source: TracedModel, share: Share, addresses: np.ndarray) -> bool:
    """As `bias_hh` is. Where both models have such a pair, each bias goes its own way."""
    firsts = (bias for each in source.flows[share.offer.matrix].partners for bias in source.flows[each].biases[:1])
    return any(np.isin(addresses, bias.addresses).all() for bias in firsts)


def _sum(space: Space, terms: np.ndarray) -> np.ndarray:
    """The addresses of the sums of each column's elements."""
    if len(terms) == 1:
        return terms[0]
    tensors = [space.tensor_at(addresses[0]) for addresses in terms]
    places = terms - np.array([tensor.start for tensor in tensors])[:, None]
    if (places == places[0]).all() and len({tensor.size for tensor in tensors}) == 1:
        return (
            space.add(Applied(Sum(), tuple(tensor.formula for tensor in tensors)), tensors[0].shape).start + places[0]
        )
    parts: list[Formula] = []
    for tensor, picked in zip(tensors, places, strict=True):
        flat = tensor.formula if len(tensor.shape) == 1 else then(tensor.formula, Reshape((-1,)))
        parts.append(then(flat, *selection(0, picked, tensor.size)))
    return space.add(Applied(Sum(), tuple(parts)), (terms.shape[1],)).start + np.arange(terms.shape[1])
