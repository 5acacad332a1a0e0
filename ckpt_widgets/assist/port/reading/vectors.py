"""The weights that are neither a matrix nor its bias: norms, gains, tables and tokens."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import CASTS, Space, Tensor, other_input, pushed, scaling
from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

GAIN, SHIFT, MEAN, VARIANCE, TABLE, TOKEN, OTHER = "gain", "shift", "mean", "variance", "table", "token", "other"
LENGTH = "length"  # takes part in computing a matrix, as the g of a weight norm does
_NORM_ROLES = (GAIN, SHIFT, MEAN, VARIANCE)
_ELEMENTWISE = (Kind.ADD, Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE, Kind.NEGATE, Kind.ROOT)
_ROLES = {Kind.ROOT: VARIANCE, Kind.MULTIPLY: GAIN, Kind.ADD: SHIFT, Kind.SUBTRACT: SHIFT, Kind.MOVE: TOKEN}
_MOST_STEPS_TO_INPUT = 6


@dataclass(eq=False)
class Vector:
    tensor: Tensor
    role: str
    node: Node  # the first operator that does more than move it
    value: int  # as that operator gets it
    addresses: np.ndarray | None = None  # None for the whole tensor
    constant: float = 0.0  # added before use: a gain's offset, a variance's epsilon
    factor: float = 1.0  # by which it is scaled before use
    rows: np.ndarray | None = None  # of a table, those that were read
    is_reused: bool = False

    @property
    def size(self) -> int:
        return self.tensor.size if self.addresses is None else len(self.addresses)

    def spelled_out(self) -> np.ndarray:
        return self.tensor.start + np.arange(self.size) if self.addresses is None else self.addresses


@dataclass(eq=False)
class Group:
    """The vectors of one norm, or a lone one."""

    vectors: dict[str, Vector] = field(default_factory=dict)  # by role
    position: int = 0
    input: int | None = None  # the activation that it acts on, before any normalizing
    order: np.ndarray | None = None  # flat places in the input: positions by the group's channels
    is_fixed: bool = True  # it uses no statistics of the input, so it can be folded into a matrix

    @property
    def lead(self) -> Vector:
        return self.vectors.get(GAIN) or self.vectors.get(MEAN) or next(iter(self.vectors.values()))

    def input_rows(self, data: np.ndarray) -> np.ndarray:
        return data.reshape(-1)[self.order]


def find_groups(
    space: Space, operands: Collection[int], biases: Collection[Node], making: Collection[Node]
) -> list[Group]:
    """`operands` and `biases` belong to matrices, and the operators in `making` compute matrices."""
    vectors = [each for tensor in space.weights.values() for each in _vectors(space, tensor, operands, biases, making)]
    groups: list[Group] = []
    open_groups: dict[tuple[str, int], Group] = {}
    for vector in sorted(vectors, key=lambda each: each.node.position):
        layer = vector.tensor.key.rpartition(".")[0], vector.size
        group = open_groups.get(layer)
        if (
            not group
            or vector.role not in _NORM_ROLES
            or vector.role in group.vectors
            or not _meet(space.tape, group, vector)
        ):
            groups.append(group := Group(position=vector.node.position))
        group.vectors[vector.role] = vector
        if vector.role in _NORM_ROLES:
            open_groups[layer] = group
    for group in groups:
        if group.lead.role in _NORM_ROLES:
            _find_input(space, group)
    return groups


def _meet(tape: Tape, group: Group, vector: Vector) -> bool:
    """Whether no matrix lies between them."""
    between = tape.nodes[group.position : vector.node.position]
    return not any(node.kind in (Kind.MATMUL, Kind.CONVOLUTION) for node in between)


def _readers(space: Space, value: int, operands: Collection[int]) -> Iterator[tuple[Node, int]]:
    for node in space.tape.users.get(value, ()):
        if node.kind is Kind.MOVE and node.outputs and space.is_moved_weight(node.outputs[0]):
            for output in node.outputs:
                yield from _readers(space, output, operands)
        elif value not in operands or node.kind not in (Kind.MATMUL, Kind.CONVOLUTION):
            yield node, value


def _vectors(
    space: Space, tensor: Tensor, operands: Collection[int], biases: Collection[Node], making: Collection[Node]
) -> list[Vector]:
    assert tensor.value is not None
    tape = space.tape
    readers = sorted(_readers(space, tensor.value, operands), key=lambda reader: reader[0].position)
    readers = [(node, value) for node, value in readers if node not in biases and node.outputs]
    if not readers or not tensor.size:
        return []
    node, value = readers[0]
    if node in making:
        return [Vector(tensor, LENGTH, node, value)]
    if node.kind is Kind.LOOKUP:
        rows = np.unique(tape.array(node.inputs[-1]))
        return [Vector(tensor, TABLE, node, value, factor=_factor_after(tape, node.outputs[0]), rows=rows)]
    parts: dict[bytes, Vector] = {}
    for node, value in readers:
        addresses = np.unique(space.addresses(value))  # type: ignore[arg-type]
        addresses = addresses[(addresses >= tensor.start) & (addresses < tensor.start + tensor.size)]
        if len(addresses):
            parts.setdefault(addresses.tobytes(), _with_role(tape, Vector(tensor, OTHER, node, value, addresses)))
    vectors = list(parts.values())
    if len(vectors) > 1 and sum(each.size for each in vectors) == tensor.size:
        return vectors  # a stack of layers in one tensor
    for first in vectors[:1]:
        if first.size < tensor.size:  # a table that is cut to the length of the input
            first.role, first.rows = TABLE, np.unique((first.spelled_out() - tensor.start) // tensor.shape[-1])
        first.addresses, first.is_reused = None, len(readers) > 1
    return vectors[:1]


def _factor_after(tape: Tape, value: int) -> float:
    factor = 1.0
    while len(users := tape.users.get(value, [])) == 1:
        number = scaling(tape, users[0], value)
        if number is None and (users[0].kind is not Kind.MOVE or len(users[0].outputs) != 1):
            break
        factor, value = factor * (number or 1.0), users[0].outputs[0]
    return factor


def _with_role(tape: Tape, vector: Vector) -> Vector:
    node, value = vector.node, vector.value
    number = tape.number(other_input(node, value)) if node.kind is Kind.ADD else None
    if number is not None or scaling(tape, node, value):
        vector.constant, vector.factor = number or 0.0, scaling(tape, node, value) or 1.0
        value = node.outputs[0]
        while (users := tape.users.get(value)) and (node := users[0]).kind is Kind.MOVE:
            value = node.outputs[0]
    # A frozen batch norm works out its shift first, as `bias - mean * factor`.
    is_in_shift = node.kind is Kind.MULTIPLY and node.outputs[0] not in tape.from_inputs
    if _is_subtracted(tape, value) or (is_in_shift and _is_subtracted(tape, node.outputs[0])):
        vector.role = MEAN
    else:
        vector.role = _ROLES.get(node.kind, OTHER)
    return vector


def _is_subtracted(tape: Tape, value: int) -> bool:
    users = tape.users.get(value, [])
    return any(node.kind is Kind.NEGATE or (node.kind is Kind.SUBTRACT and node.inputs[1] == value) for node in users)


def _find_input(space: Space, group: Group) -> None:
    """Follow the lead vector to the largest activation that it meets. Keras and Flax fold a statistic into it first."""
    tape, lead = space.tape, group.lead
    node, value, labels = lead.node, lead.value, space.addresses(lead.value)
    assert labels is not None
    met: list[tuple[int, Node, np.ndarray]] = []
    for _ in range(_MOST_STEPS_TO_INPUT):
        if node.kind is Kind.MOVE and not met:
            labels = pushed(tape, node, {value: labels})[0]
        elif node.kind in _ELEMENTWISE and (not met or (node.kind is Kind.MULTIPLY and lead.role == GAIN)):
            labels = np.broadcast_to(labels, tape.shape(node.outputs[0]))
            met += [(each, node, labels) for each in node.inputs if each != value and each in tape.from_inputs]
        else:
            break
        value = node.outputs[0]
        if not (users := tape.users.get(value)):
            break
        node = next((each for each in users if not tape.from_inputs.isdisjoint(each.inputs)), users[0])
    if not met:
        return
    data, node, labels = max(met, key=lambda each: prod(tape.shape(each[0])))
    group.position, group.is_fixed = node.position, data == met[0][0]
    channels = np.searchsorted(lead.spelled_out(), labels.reshape(-1))
    counts = np.bincount(channels, minlength=lead.size)
    if tape.shape(data) == labels.shape and len(counts) == lead.size and (counts == counts[0]).all():
        narrow = channels.astype(np.uint16) if lead.size < 2**16 else channels  # these sort in linear time
        group.order = np.argsort(narrow, kind="stable").reshape(lead.size, -1).T
        group.input = _before_normalizing(tape, group, data)


def _before_normalizing(tape: Tape, group: Group, value: int) -> int:
    while node := tape.producers.get(value):
        shape = tape.shape(value)
        if node.kind is Kind.NORMALIZE:
            group.is_fixed = False
            return node.inputs[0]
        if node.kind in (Kind.SUBTRACT, Kind.MULTIPLY, Kind.DIVIDE):
            whole = [each for each in node.inputs if tape.shape(each) == shape and each in tape.from_inputs]
            if len(whole) != 1:
                break
            if other_input(node, whole[0]) in tape.from_inputs:
                group.is_fixed = False
            value = whole[0]
        elif node.name in CASTS:
            value = node.inputs[0]
        else:
            break
    return value
