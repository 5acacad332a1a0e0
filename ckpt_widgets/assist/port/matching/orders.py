"""Which output channels of the source a target matrix takes, and in what order: the likeliest ways first.

Costs only rank the ways. A difference of 1 is about what one piece of evidence against a way is worth.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, permutations, product
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.layouts import divisors
from ckpt_widgets.assist.port.matching.offers import Offer
from ckpt_widgets.assist.port.matching.state import Share, State, rounded
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.assist.port.reading.streams import KEY, QUERY, Flow, Stream
from ckpt_widgets.verify.tracing.tape import Kind

_OTHER_ROLE, _OTHER_PARTNER, _OTHER_MATRIX, _OTHER_SIZE, _LATER, _USED = 2.0, 3.0, 0.4, 0.2, 0.02, 6.0
_BY_MEMBER, _BY_BUNDLE, _BY_CUTTING, _REARRANGED = 1.0, 2.5, 3.0, 4.0
_MOST_STREAMS, _MOST_PROJECTIONS = 16, 3
_MOST_PARTIAL_WAYS = 4000


class Way(NamedTuple):
    cost: float
    shares: list[Share]


class _Supply(NamedTuple):
    offer: Offer
    stream: Stream


def ways(state: State, matrix: Matrix, offers: Sequence[Offer]) -> Iterator[Way]:
    flow = state.target.flows[matrix]
    found = heapq.merge(
        _turned_like_its_partner(state, matrix, offers),
        _by_streams(state, matrix, flow.streams, offers, bundled=False),
        _by_bundles(state, matrix, offers),
        _by_joining(state, matrix, offers),
        _by_cutting(state, matrix, offers),
        key=lambda way: way.cost,
    )
    seen = set()
    for way in found:
        origins, factors = np.zeros(matrix.outputs, np.int64), np.zeros(matrix.outputs)
        for share in way.shares:
            origins[share.channels], factors[share.channels] = share.offer.grid.rows[share.origins], share.factor
        if (outcome := (origins.tobytes(), factors.tobytes())) not in seen:
            seen.add(outcome)
            yield way


def _bundled(flow: Flow) -> list[Stream]:
    first = {int(stream.channels[0]): stream for stream in flow.streams}
    heads = [(first[int(channels[0])], channels) for channels in flow.bundles()]
    return [Stream(channels, head.readers, head.factor, head.role, head.attention) for head, channels in heads]


def _by_streams(
    state: State, matrix: Matrix, streams: list[Stream], offers: Sequence[Offer], *, bundled: bool
) -> Iterator[Way]:
    """Each stream takes a source stream of its size, or its share of one that holds all heads or experts."""
    flows = state.source.flows
    supplies = [
        _Supply(offer, stream)
        for offer in offers
        for stream in (_bundled(flows[offer.matrix]) if bundled else flows[offer.matrix].streams)
    ]
    whole = len(supplies)
    for size in {len(stream.channels) for stream in streams}:
        supplies += [block for supply in supplies[:whole] if (block := _next_block(state, supply, size))]
    costs = [
        {
            number: _LATER * number + _BY_MEMBER * (number >= whole) + _cost(state, matrix, stream, supply)
            for number, supply in enumerate(supplies)
            if len(supply.stream.channels) == len(stream.channels)
        }
        for stream in streams[:_MOST_STREAMS]
    ]
    if len(streams) > _MOST_STREAMS or not all(costs):
        return
    floors = [min(each.values()) for each in costs]
    waiting: list[tuple[float, tuple[int, ...]]] = [(0.0, ())]
    for _ in range(_MOST_PARTIAL_WAYS):
        if not waiting:
            return
        cost, picked = heapq.heappop(waiting)
        chosen = [supplies[number] for number in picked]
        if len(picked) == len(streams):
            yield from _scaled(cost + min(floors), streams, chosen)
            continue
        for number, own in costs[len(picked)].items():
            offer, stream = supplies[number]
            if not any(_clash(each, offer, stream) for each in chosen):
                moves = _OTHER_MATRIX if chosen and chosen[-1].offer is not offer else 0
                heapq.heappush(waiting, (round(cost + own - floors[len(picked)] + moves, 6), (*picked, number)))


def _next_block(state: State, supply: _Supply, size: int) -> _Supply | None:
    channels = supply.stream.channels
    free = channels[state.used[supply.offer.matrix][channels] == 0]
    if len(channels) == size or len(channels) % size or len(free) < size:
        return None
    return _Supply(supply.offer, replace(supply.stream, channels=free[:size]))


def _by_joining(state: State, matrix: Matrix, offers: Sequence[Offer]) -> Iterator[Way]:
    """Where the source has a matrix for each head or expert: each stream takes all of one kind, in their order."""
    kinds: dict[object, list[_Supply]] = defaultdict(list)
    for offer in (each for each in offers if not each.cost and state.free[each.matrix] == each.matrix.outputs):
        for place, stream in enumerate(state.source.flows[offer.matrix].streams):
            kinds[place, len(stream.channels), stream.role, stream.readers].append(_Supply(offer, stream))
    streams, found = state.target.flows[matrix].streams, []
    fitting = [
        [kind for kind in kinds.values() if kind[1:] and len(kind) * len(kind[0].stream.channels) == len(each.channels)]
        for each in streams
    ]
    for picked in islice(product(*fitting), _MOST_PARTIAL_WAYS):
        if len(set(map(id, picked))) == len(picked):
            pairs = list(zip(streams, picked, strict=True))
            cost = _BY_MEMBER + sum(_cost(state, matrix, stream, kind[0]) for stream, kind in pairs) / len(pairs)
            found.append((cost, pairs))
    for cost, pairs in sorted(found, key=lambda each: each[0]):
        blocks = [
            replace(stream, channels=block) for stream, kind in pairs for block in np.split(stream.channels, len(kind))
        ]
        yield from _scaled(cost, blocks, [supply for _, kind in pairs for supply in kind])


def _clash(chosen: _Supply, offer: Offer, stream: Stream) -> bool:
    if chosen.offer.matrix is not offer.matrix:
        return False
    return chosen.offer is not offer or chosen.stream.channels[0] == stream.channels[0]


def _scaled(cost: float, streams: list[Stream], chosen: list[_Supply]) -> Iterator[Way]:
    """Where the models scale a stream by different constants, the weights must make up for it."""
    shares = [
        Share(stream.channels, offer, theirs.channels, rounded(theirs.factor / stream.factor))
        for stream, (offer, theirs) in zip(streams, chosen, strict=True)
    ]
    yield Way(cost, shares)
    if any(share.factor != 1 for share in shares):
        yield Way(cost + 0.1, [share._replace(factor=1.0) for share in shares])


def _cost(state: State, matrix: Matrix, stream: Stream, supply: _Supply) -> float:
    offer, theirs = supply
    readers = stream.readers | theirs.readers
    cost = offer.cost + len(stream.readers ^ theirs.readers) / max(len(readers), 1)
    if stream.role != theirs.role:
        cost += _OTHER_ROLE
    if offer.matrix.outputs != matrix.outputs:
        cost += _OTHER_SIZE
    if state.used[offer.matrix][theirs.channels].any():
        cost += _USED
    if _parts_partners(state, matrix, stream, supply):
        cost += _OTHER_PARTNER
    return cost


def _parts_partners(state: State, matrix: Matrix, stream: Stream, supply: _Supply) -> bool:
    """Streams that are added up in the target, as the two halves of a gate are, must be so in the source."""
    theirs = state.source.flows[supply.offer.matrix].partners
    for partner, channels in state.target.flows[matrix].partners.items():
        for share in state.shares.get(partner, ()):
            for origin in share.origins[share.channels == channels[stream.channels[0]]]:
                if share.offer.matrix not in theirs or theirs[share.offer.matrix][supply.stream.channels[0]] != origin:
                    return True
    return False


def _by_bundles(state: State, matrix: Matrix, offers: Sequence[Offer]) -> Iterator[Way]:
    """For a rotary embedding that the tape does not show as a cut: queries and keys whole, in either rotary order."""
    bundles = _bundled(state.target.flows[matrix])
    for cost, shares in islice(_by_streams(state, matrix, bundles, offers, bundled=True), 6):
        yield Way(cost + _BY_BUNDLE, shares)
        for turn in product((1, 2, 4), (True, False)) if any(_head_size(state, each) for each in bundles) else ():
            yield Way(cost + _BY_BUNDLE + 0.1 * turn[0], _turned(state, bundles, shares, turn))


def _turned_like_its_partner(state: State, matrix: Matrix, offers: Sequence[Offer]) -> Iterator[Way]:
    """Queries and keys have one rotary order, so it is one choice and not two."""
    flows, bundles = state.target.flows, _bundled(state.target.flows[matrix])
    own = {bundle.attention for bundle in bundles if bundle.role in (QUERY, KEY)}
    for other in islice(reversed(state.shares), _MOST_PROJECTIONS if own else 0):
        turn = next((share.turn for share in state.shares[other] if share.turn), None)
        if turn and any(stream.attention in own for stream in flows[other].streams):
            for cost, shares in islice(_by_streams(state, matrix, bundles, offers, bundled=True), 6):
                yield Way(cost - _BY_BUNDLE, _turned(state, bundles, shares, turn))
            return


def _turned(state: State, bundles: list[Stream], shares: list[Share], turn: tuple[int, bool]) -> list[Share]:
    return [
        share._replace(origins=_rotary(share.origins, _head_size(state, bundle), *turn), turn=turn)
        for bundle, share in zip(bundles, shares, strict=True)
    ]


def _head_size(state: State, stream: Stream) -> int:
    if stream.role not in (QUERY, KEY) or (node := stream.attention) is None:
        return 0
    shape = state.target.tape.shape(node.inputs[0])
    return shape[-1] if node.kind is Kind.ATTENTION else prod(shape[axis] for axis in node.settings.summed[0])


def _rotary(channels: np.ndarray, head: int, fraction: int, to_halves: bool) -> np.ndarray:
    if not head or len(channels) % head or head % (2 * fraction):
        return channels
    order, turning = np.arange(head), head // fraction
    order[:turning] = order[:turning].reshape((-1, 2) if to_halves else (2, -1)).T.reshape(-1)
    return channels.reshape(-1, head)[:, order].reshape(-1)


def _by_cutting(state: State, matrix: Matrix, offers: Sequence[Offer]) -> Iterator[Way]:
    """For streams that do not correspond: whole matrices joined, or blocks of one, plainly or group by group."""
    count, everything = matrix.outputs, np.arange(matrix.outputs)
    unused = [offer for offer in offers if state.free[offer.matrix] == offer.matrix.outputs]
    alike = [offer for offer in unused if offer.matrix.outputs == count]
    for offer in alike:
        yield Way(_BY_CUTTING, [Share(everything, offer, everything)])
    smaller = [offer for offer in unused if offer.matrix.outputs < count and not offer.cost][:4]
    for joined in (each for parts in range(2, len(smaller) + 1) for each in permutations(smaller, parts)):
        ends = list(accumulate((offer.matrix.outputs for offer in joined), initial=0))
        if ends[-1] == count:
            spans = zip(joined, ends, ends[1:], strict=False)
            yield Way(_BY_CUTTING, [Share(np.arange(a, b), offer, np.arange(b - a)) for offer, a, b in spans])
    bundles = state.target.flows[matrix].bundles()
    for offer in offers:
        if state.free[offer.matrix] >= count and len(bundles) <= 4:
            for number, shares in enumerate(_blocks(state, offer, bundles)):
                yield Way(_BY_CUTTING + offer.cost + 0.02 * number, shares)
    for offer in alike:
        orders = [np.roll(everything, count // 2)] if count % 2 == 0 else []
        orders += [everything.reshape(size, -1).T.reshape(-1) for size in divisors(count)[1:-1]]
        for number, order in enumerate(orders):
            yield Way(_REARRANGED + 0.02 * number, [Share(everything, offer, order)])


def _blocks(state: State, offer: Offer, bundles: list[np.ndarray]) -> Iterator[list[Share]]:
    total, used, sizes = offer.matrix.outputs, state.used[offer.matrix], [len(bundle) for bundle in bundles]
    unit = gcd(total, *sizes)
    for groups in divisors(unit):
        table = np.arange(total).reshape(groups, -1)
        for start in range(0, total - sum(sizes) + 1, unit)[:8]:
            for order in permutations(bundles):
                ends = [end // groups for end in accumulate(map(len, order), initial=start)]
                spans = zip(order, ends, ends[1:], strict=False)
                shares = [Share(bundle, offer, table[:, a:b].reshape(-1)) for bundle, a, b in spans]
                if not any(used[share.origins].any() for share in shares):
                    yield shares
