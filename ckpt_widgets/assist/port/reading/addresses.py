"""Every element of a model's weights has an address, so that a view of a weight can say where it came from.

Addresses start at 1. Zero stands for an element that is no weight's, such as padding.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.formulas import Formula, Stored, evaluate, keys_in
from ckpt_widgets.core.blobs import ArrayBlob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.verify.tracing.tape import Kind, Node, Tape

CASTS = ("_to_copy", "cast", "convert_element_type")
_EXACT_IN_FLOAT32 = 2**24


class Grid(NamedTuple):
    """The addresses `rows[i] + columns[j]`. A matrix of millions of elements takes two short vectors."""

    rows: np.ndarray
    columns: np.ndarray

    @classmethod
    def of(cls, addresses: np.ndarray) -> "Grid":
        return cls(addresses.reshape(-1), np.zeros(1, np.int64))

    def spelled_out(self) -> np.ndarray:
        return self.rows[:, None] + self.columns


@dataclass(eq=False)
class Tensor:
    """A weight, or what a formula makes of weights."""

    formula: Formula
    shape: tuple[int, ...]
    start: int
    value: int | None = None  # a weight's number on the tape
    array: np.ndarray | None = None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def key(self) -> str:
        return keys_in(self.formula)[0]


class Space:
    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self._tensors: list[Tensor] = []
        self._starts: list[int] = []
        self._made: dict[Formula, Tensor] = {}
        self._addresses: dict[int, np.ndarray | None] = {}
        self.weights = {value: self.add(Stored(key), tape.shape(value), value) for value, key in tape.weights.items()}

    def add(self, formula: Formula, shape: tuple[int, ...], value: int | None = None) -> Tensor:
        if formula not in self._made:
            start = self._starts[-1] + self._tensors[-1].size if self._tensors else 1
            self._made[formula] = Tensor(formula, shape, start, value)
            self._tensors.append(self._made[formula])
            self._starts.append(start)
        return self._made[formula]

    def tensor_at(self, address: int) -> Tensor:
        return self._tensors[bisect_right(self._starts, int(address)) - 1]

    def whole(self, addresses: np.ndarray) -> Tensor | None:
        """The tensor that these addresses are, in order."""
        tensor = self.tensor_at(addresses[0])
        return tensor if np.array_equal(addresses, tensor.start + np.arange(tensor.size)) else None

    def by_tensor(self, addresses: np.ndarray) -> list[tuple[Tensor, np.ndarray]]:
        """The tensors that some addresses lie in, each with a mask of its own."""
        first = self.tensor_at(addresses.min())
        if addresses.max() < first.start + first.size:
            return [(first, np.ones(addresses.shape, bool))]
        numbers = np.searchsorted(self._starts, addresses, "right") - 1
        return [(self._tensors[number], numbers == number) for number in np.unique(numbers).tolist()]

    def array(self, tensor: Tensor) -> np.ndarray:
        if tensor.array is None and tensor.value is not None:
            tensor.array = np.asarray(self.tape.array(tensor.value), order="C")
        elif tensor.array is None:
            inputs = {key: self.array(self._made[Stored(key)]) for key in keys_in(tensor.formula)}
            records = {key: TensorRecord(each.dtype.name, each.shape, ArrayBlob(each)) for key, each in inputs.items()}
            tensor.array = read_array(evaluate(tensor.formula, records))
        return tensor.array

    def read(self, grid: Grid) -> np.ndarray:
        """The matrix at these addresses: a view of the weight where both step evenly."""
        parts = self.by_tensor(grid.rows)
        if len(parts) > 1:
            matrix = np.empty((len(grid.rows), len(grid.columns)), self.array(parts[0][0]).dtype)
            for _, mask in parts:
                matrix[mask] = self.read(Grid(grid.rows[mask], grid.columns))
            return matrix
        flat, rows = self.array(parts[0][0]).reshape(-1), grid.rows - parts[0][0].start
        row_step, column_step = _step(rows), _step(grid.columns)
        if column_step is None:
            return flat[rows[:, None] + grid.columns]
        low = int(rows.min())
        count, row_step = (len(rows), row_step) if row_step else (int(rows.max()) - low + 1, None)
        steps = ((row_step or 1) * flat.itemsize, column_step * flat.itemsize)
        view = np.lib.stride_tricks.as_strided(flat[low + grid.columns[0] :], (count, len(grid.columns)), steps)
        return view if row_step else view[rows - low]

    def addresses(self, value: int) -> np.ndarray | None:
        """The address of each element of a value that is only weights, moved; otherwise None."""
        if value in self.weights:
            tensor = self.weights[value]
            return np.arange(tensor.start, tensor.start + tensor.size).reshape(tensor.shape)
        if value not in self._addresses:
            self._addresses[value] = None
            if self.is_moved_weight(value):
                node = self.tape.producers[value]
                labels = {each: found for each in node.inputs if (found := self.addresses(each)) is not None}
                self._addresses.update(zip(node.outputs, pushed(self.tape, node, labels), strict=True))
        return self._addresses[value]

    def is_moved_weight(self, value: int) -> bool:
        tape = self.tape
        if value in tape.weights:
            return True
        node = tape.producers.get(value)
        if node is None or value in tape.from_inputs or value not in tape.from_weights:
            return False
        is_move = node.kind in (Kind.MOVE, Kind.LOOKUP)
        return is_move and all(tape.is_constant(each) or self.is_moved_weight(each) for each in node.inputs)

    def strides(self, value: int) -> tuple[int, list[int]] | None:
        """The first address and the steps of a value that views a weight's memory. It reads no element."""
        root = self.tape.unmoved(value)
        if (tensor := self.weights.get(root)) is None:
            return None
        whole = self.array(tensor)
        view = whole if root == value else self.tape.array(value)
        if not np.may_share_memory(whole, view):
            return None
        offset = view.ctypes.data - whole.ctypes.data
        return tensor.start + offset // view.itemsize, [step // view.itemsize for step in view.strides]


def _step(offsets: np.ndarray) -> int | None:
    steps = np.diff(offsets) if len(offsets) > 1 else np.ones(1, np.int64)
    return int(steps[0]) if steps[0] > 0 and (steps == steps[0]).all() else None


def pushed(tape: Tape, node: Node, labels: Mapping[int, np.ndarray]) -> list[np.ndarray]:
    """Where a move puts labelled elements. Labels are whole numbers from 1, and all else comes out as 0."""
    if node.name in CASTS:
        return [labels[node.inputs[0]]]
    if node.name in ("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone") and node.inputs[0] in labels:
        return [labels[node.inputs[0]].reshape(tape.shape(node.outputs[0]))]
    if max(int(each.max(initial=0)) for each in labels.values()) >= _EXACT_IN_FLOAT32:
        high = pushed(tape, node, {value: each // _EXACT_IN_FLOAT32 for value, each in labels.items()})
        low = pushed(tape, node, {value: each % _EXACT_IN_FLOAT32 for value, each in labels.items()})
        return [above * _EXACT_IN_FLOAT32 + below for above, below in zip(high, low, strict=True)]
    arguments = []
    for value in node.inputs:
        tensor = tape.values[value]
        if value in labels or tape.is_floating(value):
            array = labels[value].astype(np.float32, order="C") if value in labels else np.zeros(tape.shape(value), "f")
            tensor = tape.to_tensor(array, tensor, False)
        arguments.append(tensor)
    results = [tape.to_array(result) for result in node.run(*arguments)]
    return [np.where((each > 0) & (each < _EXACT_IN_FLOAT32), each, 0).astype(np.int64) for each in results]


def scaling(tape: Tape, node: Node, value: int) -> float | None:
    """The number by which an operator multiplies a value, if that is all that it does."""
    if node.kind not in (Kind.MULTIPLY, Kind.DIVIDE) or (node.kind is Kind.DIVIDE and node.inputs[0] != value):
        return None
    number = tape.number(other_input(node, value))
    if not number or not np.isfinite(number):
        return None
    return number if node.kind is Kind.MULTIPLY else 1 / number


def other_input(node: Node, value: int) -> int:
    return node.inputs[1] if node.inputs[0] == value else node.inputs[0]
