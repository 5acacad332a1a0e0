"""One product may stand for several layers. It is taken apart where the other model has them apart.

A layer on two joined activations is the sum of two layers, and a recurrent cell may be written either way. A batched
product with a stack of weights is a layer for each expert. A weight that the code multiplies by a constant, as under an
equalized learning rate, is held as that product.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.assist.port.reading.addresses import scaling
from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

_PRODUCTS = (Kind.MATMUL, Kind.CONVOLUTION)
_JOINS = ("cat", "concat", "concatenate")


def prepared(tape: Tape, keys: Mapping[str, str], other: Tape) -> Tape:
    """The tape in that form, with the plan's keys for the model's. A tensor that the plan lacks is a constant."""
    copy, widths = _Copy(tape, keys), _input_widths(other)
    has_stacks = any(_is_on_a_stack(other, node) for node in other.nodes)
    scaled, their_factors = _scaled_weights(tape), set(_scaled_weights(other).values())
    for node in tape.nodes:
        parts = _joined_parts(tape, node)
        sizes = [tape.shape(part)[_channel_axis(node)] for part in parts]
        if node in scaled and scaled[node] not in their_factors and (key := copy.key_in(node)):
            copy.values[node.outputs[0]] = copy.tape.add(tape.values[node.outputs[0]], key=key)
            copy.tape.scales[key] = scaled[node]
        elif parts and sum(sizes) not in widths and widths.issuperset(sizes):
            copy.values[node.outputs[0]] = copy.apart(node, parts, sizes)
        elif not has_stacks and _is_on_a_stack(tape, node):
            copy.values[node.outputs[0]] = copy.by_member(node)
        else:
            twin = replace(node, inputs=[copy.value(each) for each in node.inputs])
            outputs = copy.tape.append(twin, [tape.values[each] for each in node.outputs])
            copy.values.update(zip(node.outputs, outputs, strict=True))
    copy.tape.outputs = {path: copy.value(each) for path, each in tape.outputs.items()}
    return copy.tape


def _scaled_weights(tape: Tape) -> dict[Node, float]:
    """The operators that scale a layer's weight or bias and are all that reads it, with their factors."""
    found = {}
    for weight in tape.weights:
        users = tape.users.get(weight, [])
        if len(users) == 1 and (factor := scaling(tape, users[0], weight)):
            node = users[0]
            while (after := tape.users.get(node.outputs[0])) and (node := after[0]).kind is Kind.MOVE:
                pass
            is_bias = node.kind is Kind.ADD and len(tape.shape(weight)) == 1 and node.outputs[0] in tape.from_inputs
            if is_bias or node.kind in _PRODUCTS:
                found[users[0]] = float(f"{factor:.7g}")
    return found


def _input_widths(tape: Tape) -> set[int]:
    widths = set()
    for node in (each for each in tape.nodes if each.kind in _PRODUCTS):
        axes = node.settings.summed[0] if node.kind is Kind.MATMUL else [_channel_axis(node)]
        widths |= {tape.shape(node.inputs[0])[axis] for axis in axes}
    return widths


def _channel_axis(node: Node) -> int:
    """Of a product's input. A matrix product's counts from the end, since its parts may have been flattened since."""
    return int(node.settings.input_axes[1]) if node.kind is Kind.CONVOLUTION else -1


def _is_on_a_stack(tape: Tape, node: Node) -> bool:
    if node.kind is not Kind.MATMUL or len(node.settings.paired[0]) != 1 or tape.shape(node.outputs[0])[0] == 1:
        return False
    for operand in tape.from_weights.intersection(node.inputs) - tape.from_inputs:
        root = tape.unmoved(operand)
        if root in tape.weights and prod(tape.shape(root)) >= prod(tape.shape(operand)):  # not one matrix, repeated
            return True
    return False


def _joined_parts(tape: Tape, node: Node) -> list[int]:
    if node.kind not in _PRODUCTS or node.inputs[1] in tape.from_inputs:
        return []
    shape, maker = tape.shape(node.inputs[0]), tape.producers.get(node.inputs[0])
    if node.kind is Kind.CONVOLUTION:
        is_plain = node.settings.groups == 1
    else:
        is_plain = len(tape.shape(node.inputs[1])) == 2 and node.settings.summed == ((len(shape) - 1,), (0,))
        if maker and maker.name in ("view", "reshape"):
            maker = tape.producers.get(maker.inputs[0])
    if not is_plain or not maker or maker.name not in _JOINS:
        return []
    parts, axis = [each for each in maker.inputs if tape.is_floating(each)], _channel_axis(node)
    return parts if len(parts) > 1 and sum(tape.shape(each)[axis] for each in parts) == shape[axis] else []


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

    def key_in(self, node: Node) -> str | None:
        names = (self._original.weights.get(each, "") for each in node.inputs)
        return next(filter(None, map(self._keys.get, names)), None)

    def apart(self, node: Node, parts: list[int], sizes: list[int]) -> int:
        leading, weight, total = self._original.shape(node.inputs[0])[:-1], self.value(node.inputs[1]), None
        skipped = [slice(None)] * (node.settings.kernel_axes[1] if node.kind is Kind.CONVOLUTION else 0)
        for part, (start, stop) in zip(parts, pairwise(accumulate(sizes, initial=0)), strict=True):
            if (weight, start) not in self._rows:
                rows = operator.itemgetter((*skipped, slice(start, stop)))
                self._rows[weight, start] = self._run(Kind.MOVE, rows, weight)
            data = self.value(part)
            if node.kind is Kind.MATMUL:
                data = self._run(Kind.MOVE, operator.methodcaller("reshape", [*leading, stop - start]), data)
            product = self._again(node, [data, self._rows[weight, start]])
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
            products.append(self._again(node, inputs))
        return self._run(Kind.MOVE, self._joined, *products)

    def _again(self, node: Node, inputs: list[int]) -> int:
        return self.tape.append(replace(node, inputs=inputs), node.run(*(self.tape.values[each] for each in inputs)))[0]

    def _joined(self, *tensors: Any) -> Any:
        return self.tape.to_tensor(np.concatenate([self.tape.to_array(each) for each in tensors]), tensors[0], True)

    def _run(self, kind: Kind, function: Callable[..., Any], *inputs: int) -> int:
        return self._again(Node(kind, kind.name.lower(), [], [], partial(_as_list, function)), list(inputs))


def _as_list(function: Callable[..., Any], *tensors: Any) -> list[Any]:
    return [function(*tensors)]
