"""All that one tape says about a model's weights."""

from functools import cached_property

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import Space
from ckpt_widgets.assist.port.reading.matrices import Matrix, find_matrices
from ckpt_widgets.assist.port.reading.streams import find_flows
from ckpt_widgets.assist.port.reading.vectors import LENGTH, Group, find_groups
from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

_MOST_BEFORE = 8  # a residual stream depends on every layer so far


class TracedModel:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.space = tape, Space(tape)
        self.matrices = find_matrices(self.space)
        self.flows = find_flows(self.space, self.matrices)
        self.matrix_at = {use.node: matrix for matrix in self.matrices for use in matrix.uses}
        self._making = {
            matrix: set(tape.upstream(use.weight for use in matrix.uses))
            for matrix in self.matrices
            if matrix.is_computed
        }
        operands = {use.weight for matrix in self.matrices for use in matrix.uses}
        biases = self._bias_nodes()
        groups = find_groups(self.space, operands, biases, set().union(*self._making.values()))
        computed = {matrix.key for matrix in self._making}
        self.groups = [group for group in groups if group.lead.tensor.key not in computed]
        self.has_decisions = tape.has_decisions

    def segment(self, value: int) -> list[Node]:
        """The operators behind a value, back to the nearest matrices and with them."""
        return list(self.tape.upstream([value], self.matrix_at.__contains__))

    def matrices_before(self, value: int) -> list[Matrix]:
        """The latest few of the nearest matrices that a value depends on, the latest first."""
        return self._before.get(value, [])

    @cached_property
    def _before(self) -> dict[int, list[Matrix]]:
        before: dict[int, list[Matrix]] = {}
        for node in self.tape.nodes:
            lists = [before[each] for each in node.inputs if each in before]
            if node in self.matrix_at:
                lists = [[self.matrix_at[node]]]
            elif len(lists) > 1:
                latest = sorted(set().union(*lists), key=lambda matrix: -matrix.uses[0].node.position)
                lists = [latest[:_MOST_BEFORE]]
            before.update(dict.fromkeys(node.outputs if lists else (), lists[0] if lists else []))
        return before

    @cached_property
    def last_needed(self) -> dict[int, int]:
        """For each value, where the last of all the matrices that it depends on is first used."""
        last: dict[int, int] = {}
        for node in self.tape.nodes:
            own = self.matrix_at[node].uses[0].node.position if node in self.matrix_at else -1
            last.update(dict.fromkeys(node.outputs, max([own, *(last.get(each, -1) for each in node.inputs)])))
        return last

    def helpers_of(self, matrix: Matrix) -> list[Group]:
        """The other weights that a computed matrix is made with."""
        making = self._making.get(matrix, set())
        return [group for group in self.groups if group.lead.role == LENGTH and group.lead.node in making]

    @cached_property
    def followers(self) -> dict[Matrix, Group]:
        """The batch norm or the gain that is all that reads a matrix's result."""
        fixed = {group.input: group for group in self.groups if group.is_fixed and group.input is not None}
        found = {}
        for matrix, flow in self.flows.items():
            for value in fixed.keys() & flow.labels.keys():
                channels = fixed[value].input_rows(flow.labels[value])[0]
                is_in_order = np.array_equal(channels, np.arange(1, matrix.outputs + 1))
                if is_in_order and len(self.tape.users[value]) == 1 and not flow.sums:
                    found[matrix] = fixed[value]
        return found

    def _bias_nodes(self) -> set[Node]:
        """Flows follow a matrix's first use only, but a recurrent layer adds its bias at every step."""
        first = {bias.node for flow in self.flows.values() for bias in flow.biases}
        taken = {address for flow in self.flows.values() for bias in flow.biases for address in bias.addresses.tolist()}
        if all(len(matrix.uses) == 1 for matrix in self.matrices):
            return first
        sums = [node for node in self.tape.nodes if node.kind is Kind.ADD]
        operands = ((node, self.space.addresses(value)) for node in sums for value in node.inputs)
        return first | {node for node, addresses in operands if addresses is not None and int(addresses.max()) in taken}
