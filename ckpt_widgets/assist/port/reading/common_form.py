"""One product may stand for several layers. It is taken apart where the other model has them apart.

A layer on two joined activations is the sum of two layers, and a recurrent cell may be written either way. A batched
product with a stack of weights is a layer for each expert.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

_JOINS = ("cat", "concat", "concatenate")


def prepared(tape: Tape, keys: Mapping[str, str], other: Tape) -> Tape:
    """The tape in that form, with the plan's keys for the model's. A tensor that the plan lacks is a constant."""
    copy, widths = _Copy(tape, keys), _input_widths(other)
    has_stacks = any(_is_on_a_stack(other, node) for node in other.nodes)
    for node in tape.nodes:
        parts = _joined_parts(tape, node)
        sizes = [tape.shape(part)[-1] for part in parts]
        if parts and sum(sizes) not in widths and widths.issuperset(sizes):
            copy.values[node.outputs[0]] = copy.apart(node, parts, sizes)
        elif not has_stacks and _is_on_a_stack(tape, node):
            copy.values[node.outputs[0]] = copy.by_member(node)
        else:
            twin = replace(node, inputs=[copy.value(each) for each in node.inputs])
            outputs = copy.tape.append(twin, [tape.values[each] for each in node.outputs])
            copy.values.update(zip(node.outputs, outputs, strict=True))
    copy.tape.outputs = {path: copy.value(each) for path, each in tape.outputs.items()}
    return copy.tape


def _input_widths(tape: Tape) -> set[int]:
    products = (node for node in tape.nodes if node.kind is Kind.MATMUL)
    return {tape.shape(node.inputs[0])[axis] for node in products for axis in node.settings.summed[0]}


def _is_on_a_stack(tape: Tape, node: Node) -> bool:
    if node.kind is not Kind.MATMUL or len(node.settings.paired[0]) != 1 or tape.shape(node.outputs[0])[0] == 1:
        return False
    for operand in tape.from_weights.intersection(node.inputs) - tape.from_inputs:
        root = operand
        while (maker := tape.producers.get(root)) and maker.kind is Kind.MOVE and len(maker.inputs) == 1:
            root = maker.inputs[0]
        if root in tape.weights and prod(tape.shape(root)) >= prod(tape.shape(operand)):  # not one matrix, repeated
            return True
    return False


def _joined_parts(tape: Tape, node: Node) -> list[int]:
    if node.kind is not Kind.MATMUL or node.inputs[1] in tape.from_inputs or len(tape.shape(node.inputs[1])) != 2:
        return []
    shape, maker = tape.shape(node.inputs[0]), tape.producers.get(node.inputs[0])
    if maker and maker.name in ("view", "reshape"):
        maker = tape.producers.get(maker.inputs[0])
    if not maker or maker.name not in _JOINS or node.settings.summed != ((len(shape) - 1,), (0,)):
        return []
    parts = [each for each in maker.inputs if tape.is_floating(each)]
    return parts if len(parts) > 1 and sum(tape.shape(each)[-1] for each in parts) == shape[-1] else []


class _Copy:
    def __init__(self, original: Tape, keys: Mapping[str, str]) -> None:
        self.tape, self.values = Tape(original.to_array, original.to_tensor), dict[int, int]()
        self._original, self._keys = original, keys
        self._rows: dict[tuple[int, int], int] = {}

    def value(self, old: int) -> int:
        if old not in self.values:
            original = self._original
            key = self._keys.get(original.weights.get(old, ""))
            self.values[old] = self.tape.add(original.values[old], key=key, is_input=old in original.from_inputs)
        return self.values[old]

    def apart(self, node: Node, parts: list[int], sizes: list[int]) -> int:
        leading, weight, total = self._original.shape(node.inputs[0])[:-1], self.value(node.inputs[1]), None
        for part, (start, stop) in zip(parts, pairwise(accumulate(sizes, initial=0)), strict=True):
            if (weight, start) not in self._rows:
                self._rows[weight, start] = self._run(Kind.MOVE, operator.itemgetter(slice(start, stop)), weight)
            data = self._run(Kind.MOVE, operator.methodcaller("reshape", [*leading, stop - start]), self.value(part))
            product = self._run(Kind.MATMUL, operator.matmul, data, self._rows[weight, start], settings=node.settings)
            total = product if total is None else self._run(Kind.ADD, operator.add, total, product)
        assert total is not None
        return total

    def by_member(self, node: Node) -> int:
        operands, products = list(zip(map(self.value, node.inputs), node.settings.paired, strict=True)), []
        for index in range(self._original.shape(node.outputs[0])[0]):
            inputs = [
                self._run(Kind.MOVE, operator.itemgetter((*[slice(None)] * axis, slice(index, index + 1))), value)
                for value, (axis,) in operands
            ]
            results = node.run(*(self.tape.values[each] for each in inputs))
            products += self.tape.append(replace(node, inputs=inputs), results)
        return self._run(Kind.MOVE, self._joined, *products)

    def _joined(self, *tensors: Any) -> Any:
        return self.tape.to_tensor(np.concatenate([self.tape.to_array(each) for each in tensors]), tensors[0], True)

    def _run(self, kind: Kind, function: Callable[..., Any], *inputs: int, settings: Any = None) -> int:
        node = Node(kind, kind.name.lower(), list(inputs), [], partial(_as_list, function), settings)
        return self.tape.append(node, node.run(*(self.tape.values[each] for each in inputs)))[0]


def _as_list(function: Callable[..., Any], *tensors: Any) -> list[Any]:
    return [function(*tensors)]
