"""Where a matrix's output channels go. Those that reach the same operators form a stream.

A fused projection has a stream each for queries, keys and values, and a recurrent layer one for each gate. A rotary
embedding cuts queries and keys again, into the first and the second of each pair. Two models may store their streams
in any order, but within a stream the order is the same.
"""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import Space, other_input, pushed, scaling
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

QUERY, KEY, VALUE = "query", "key", "value"
_MOST_STEPS_TO_ATTENTION = 60
_SAME_NAMES = {"logistic": "sigmoid", "subtract": "sub", "multiply": "mul"}


class Bias(NamedTuple):
    addresses: np.ndarray  # for each channel; 0 where it has none
    factor: float  # by which the channels were scaled before it is added
    node: Node


@dataclass(eq=False)
class Stream:
    channels: np.ndarray
    readers: frozenset[str]  # the names of the operators that it reaches
    factor: float  # the constant that it is scaled by. Queries carry the whole scale of their attention
    role: str = ""
    attention: Node | None = None
    offset: float = 0.0  # a constant that is added to it, as to the forget gate of some LSTMs


@dataclass(eq=False)
class Flow:
    """What becomes of one matrix's result, as far as it is only moved, scaled and added to."""

    streams: list[Stream] = field(default_factory=list)
    biases: list[Bias] = field(default_factory=list)
    labels: dict[int, np.ndarray] = field(default_factory=dict)  # the channel of each element, by value
    sums: dict[Node, np.ndarray] = field(default_factory=dict)  # where it is added to another activation
    partners: dict[Matrix, np.ndarray] = field(default_factory=dict)  # the channel that each is added to, or -1

    def offsets(self) -> np.ndarray:
        by_channel = np.zeros(sum(len(stream.channels) for stream in self.streams))
        for stream in self.streams:
            by_channel[stream.channels] = stream.offset
        return by_channel

    def bundles(self) -> list[np.ndarray]:
        """The channels by stream, but with the rotary halves of queries or of keys together."""
        together: dict[object, list[np.ndarray]] = defaultdict(list)
        for stream in self.streams:
            together[stream.role or stream].append(stream.channels)
        return [np.sort(np.concatenate(parts)) for parts in together.values()]


class _Arrival(NamedTuple):
    node: Node | None  # None for an output of the model
    channels: np.ndarray  # a mask
    factor: float
    value: int


def find_flows(space: Space, matrices: list[Matrix]) -> dict[Matrix, Flow]:
    products = {use.node for matrix in matrices for use in matrix.uses}
    flows = {matrix: _follow(space, matrix, products) for matrix in matrices}
    streams = [stream for flow in flows.values() for stream in flow.streams]
    key_factors = {stream.attention: stream.factor for stream in streams if stream.role == KEY}
    for stream in streams:
        if stream.role == QUERY:
            stream.factor *= key_factors.get(stream.attention, 1.0)
        elif stream.role == KEY:
            stream.factor = 1.0
    _find_partners(flows)
    return flows


def _follow(space: Space, matrix: Matrix, products: set[Node]) -> Flow:
    tape, flow, first = space.tape, Flow(), matrix.uses[0].node.outputs[0]
    labels, factors, arrivals = flow.labels, {first: 1.0}, []
    labels[first] = matrix.output_labels(tape)
    waiting, seen = [node.position for node in tape.users.get(first, ())], set()
    while waiting:
        if (position := heapq.heappop(waiting)) in seen:
            continue
        seen.add(position)
        node = tape.nodes[position]
        given = [value for value in node.inputs if value in labels]
        value, factor = given[0], factors[given[0]]
        if node.kind in (Kind.MOVE, Kind.LOOKUP) and tape.is_floating(node.outputs[0]):
            results = pushed(tape, node, {each: labels[each] for each in given})
        elif (number := scaling(tape, node, value)) is not None:
            results, factor = [labels[value]], factor * number
        elif node.kind is Kind.ADD and len(given) == 1 and _passes_sum(space, flow, matrix, node, value, factor):
            results = [labels[value]]
        else:
            for each in given:
                parts = _parts(tape, node, labels[each])
                arrivals += [_Arrival(node, _mask(part, matrix.outputs), factors[each], each) for part in parts]
            continue
        for output, result in zip(node.outputs, results, strict=True):
            if result.any():
                labels[output], factors[output] = np.broadcast_to(result, tape.shape(output)), factor
                for user in tape.users.get(output, ()):
                    heapq.heappush(waiting, user.position)
    for value in set(tape.outputs.values()).intersection(labels):
        arrivals.append(_Arrival(None, _mask(labels[value], matrix.outputs), factors[value], value))
    flow.streams = _streams(tape, arrivals, matrix.outputs, products)
    return flow


def _parts(tape: Tape, node: Node, labels: np.ndarray) -> list[np.ndarray]:
    """Some operators cut their input in two themselves."""
    if node.kind is Kind.COMPLEX:
        return [labels[..., 0], labels[..., 1]]
    if node.name == "glu":
        return np.split(labels, 2, int(np.argmax(np.not_equal(labels.shape, tape.shape(node.outputs[0])))))
    return [labels]


def _compact(labels: np.ndarray) -> np.ndarray:
    """Without the axes along which it is only broadcast."""
    return labels[tuple(slice(None) if step else slice(1) for step in labels.strides)]


def _mask(labels: np.ndarray, channels: int) -> np.ndarray:
    mask = np.zeros(channels + 1, bool)
    mask[_compact(labels)] = True
    return mask[1:]


def _passes_sum(space: Space, flow: Flow, matrix: Matrix, node: Node, value: int, factor: float) -> bool:
    """Whether the channels go on through an addition: of a bias, or of another activation."""
    tape, other = space.tape, other_input(node, value)
    if (addresses := space.addresses(other)) is None:
        if tape.is_constant(other) or len(tape.users[value]) > 1:
            return False
        flow.sums[node] = np.broadcast_to(flow.labels[value], tape.shape(node.outputs[0]))
        return True
    labels, addresses = np.broadcast_arrays(_compact(flow.labels[value]), _compact(addresses))
    by_channel = np.zeros(matrix.outputs + 1, np.int64)
    by_channel[labels] = addresses
    if not ((by_channel[labels] == addresses) | (labels == 0)).all():
        return False  # it differs by position
    if not any(np.array_equal(bias.addresses, by_channel[1:]) for bias in flow.biases):
        flow.biases.append(Bias(by_channel[1:], factor, node))
    return True


def _streams(tape: Tape, arrivals: list[_Arrival], count: int, products: set[Node]) -> list[Stream]:
    numbers = np.zeros(count, np.int64)
    for arrival in arrivals:
        if not arrival.channels.all():
            numbers = np.unique(2 * numbers + arrival.channels, return_inverse=True)[1]
    streams = []
    for number in range(numbers.max() + 1):
        channels = np.flatnonzero(numbers == number)
        own = [arrival for arrival in arrivals if arrival.channels[channels[0]]]
        names = [arrival.node.name for arrival in own if arrival.node]
        factors = {arrival.factor for arrival in own}
        # Several factors are the inside of an activation function, and no scale of the stream.
        stream = Stream(
            channels, frozenset(map(_SAME_NAMES.get, names, names)), min(factors) if len(factors) == 1 else 1
        )
        if len(own) == 1 and (node := own[0].node) and node.kind is Kind.ADD:
            stream.offset = (tape.number(other_input(node, own[0].value)) or 0.0) / own[0].factor
        _find_attention(tape, stream, own, products)
        streams.append(stream)
    return sorted(streams, key=lambda stream: stream.channels[0])


def _find_attention(tape: Tape, stream: Stream, arrivals: list[_Arrival], products: set[Node]) -> None:
    """Follow the stream through rotary embeddings and norms to the product of two activations, if it reaches one."""
    waiting, seen = [(each.node, each.value, 1.0) for each in arrivals if each.node], set[Node]()
    for node, value, factor in waiting:
        if node in seen or node in products or node.kind is Kind.SOFTMAX:
            continue
        if len(seen) > _MOST_STEPS_TO_ATTENTION:
            return
        seen.add(node)
        if node.kind is Kind.ATTENTION and (side := node.inputs.index(value)) < 3:
            stream.role, scale = (QUERY, KEY, VALUE)[side], node.settings.scale
        elif node.kind is Kind.MATMUL:
            scale = _scale_before_softmax(tape, node.outputs[0])
            stream.role = VALUE if scale is None else (QUERY, KEY)[node.inputs.index(value)]
        else:
            factor *= scaling(tape, node, value) or 1.0
            waiting += [(user, output, factor) for output in node.outputs for user in tape.users.get(output, ())]
            continue
        stream.attention = node
        stream.factor *= factor * (scale if scale and stream.role == QUERY else 1.0)
        return


def _scale_before_softmax(tape: Tape, value: int) -> float | None:
    """None if no softmax follows."""
    factor = 1.0
    for _ in range(12):
        if not (users := tape.users.get(value)) or users[-1].kind in (Kind.MATMUL, Kind.CONVOLUTION):
            return None
        if (node := users[-1]).kind is Kind.SOFTMAX:
            return factor
        if not node.outputs:
            return None
        factor, value = factor * (scaling(tape, node, value) or 1.0), node.outputs[0]
    return None


def _find_partners(flows: dict[Matrix, Flow]) -> None:
    meeting: dict[Node, list[Matrix]] = defaultdict(list)
    for matrix, flow in flows.items():
        for node in flow.sums:
            meeting[node].append(matrix)
    for node, matrices in meeting.items():
        for matrix, other in ((one, other) for one in matrices for other in matrices if one is not other):
            channels = flows[matrix].partners.setdefault(other, np.full(matrix.outputs, -1))
            ours, theirs = np.broadcast_arrays(_compact(flows[matrix].sums[node]), _compact(flows[other].sums[node]))
            both = (ours > 0) & (theirs > 0)
            channels[ours[both] - 1] = theirs[both] - 1
