"""A `Tape` is one pass as a list of operators, each of which can be run again on other values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np


class Kind(Enum):
    MOVE = auto()  # each element of the result is an element of a floating input: views, casts, joins, padding
    LOOKUP = auto()  # a move that picks rows of its first input by index
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    NEGATE = auto()
    ROOT = auto()  # a square root, or one over it
    NORMALIZE = auto()  # by the input's own statistics, with no gain or bias; the settings are its epsilon
    MATMUL = auto()
    CONVOLUTION = auto()
    ATTENTION = auto()
    SOFTMAX = auto()  # or the exponential inside one
    COMPLEX = auto()  # pairs along the last axis become complex numbers
    DECISION = auto()  # values leave the tape, so the code that follows may depend on them
    OTHER = auto()


class Contraction(NamedTuple):
    """For each operand of a product, the axes that are summed over and those that are paired.

    In C order, the result is laid out by the paired axes, then the left operand's others, then the right one's.
    """

    summed: tuple[tuple[int, ...], tuple[int, ...]]
    paired: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())


class Convolution(NamedTuple):
    """The axes of the input and the result are (batch, channel, *space), and the kernel's are (out, in, *space)."""

    input_axes: tuple[int, ...]
    kernel_axes: tuple[int, ...]
    output_axes: tuple[int, ...]
    stride: tuple[int, ...]  # of a transposed convolution, the factor by which it grows its input
    dilation: tuple[int, ...]
    groups: int
    scatters: bool = False  # torch's transposed form: the kernel is mirrored, and its `in` axis spans the groups


class Attention(NamedTuple):
    """The inputs are queries, keys and values, and perhaps a mask."""

    scale: float
    is_causal: bool


@dataclass(eq=False, slots=True)
class Node:
    kind: Kind
    name: str  # the framework's own word for it
    inputs: list[int]
    outputs: list[int]
    run: Callable[..., Sequence[Any]]  # changes none of its arguments
    settings: Any = None
    position: int = 0


@dataclass(eq=False)
class Tape:
    """Values are known by number, and held as the framework's own tensors."""

    to_array: Callable[[Any], np.ndarray]  # without a copy where the framework allows it
    to_tensor: Callable[[np.ndarray, Any, bool], Any]  # on another tensor's device and, if true, in its dtype
    values: list[Any] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    weights: dict[int, str] = field(default_factory=dict)  # the model's floating tensors, and their keys
    outputs: dict[str, int] = field(default_factory=dict)
    producers: dict[int, Node] = field(default_factory=dict)
    users: dict[int, list[Node]] = field(default_factory=lambda: defaultdict(list))
    from_inputs: set[int] = field(default_factory=set)  # the values that depend on the model's inputs
    from_weights: set[int] = field(default_factory=set)
    scales: dict[str, float] = field(default_factory=dict)  # by key: the tape holds the weight times this

    def add(self, tensor: Any, *, key: str | None = None, is_input: bool = False) -> int:
        """A value that no operator made: a weight, an input or a constant."""
        value = len(self.values)
        self.values.append(tensor)
        if key is not None and self.is_floating(value):
            self.weights[value] = key
            self.from_weights.add(value)
        if is_input:
            self.from_inputs.add(value)
        return value

    def append(self, node: Node, results: Iterable[Any]) -> list[int]:
        node.position, node.outputs = len(self.nodes), [self.add(result) for result in results]
        self.nodes.append(node)
        for value in dict.fromkeys(node.inputs):
            self.users[value].append(node)
        for value in node.outputs:
            self.producers[value] = node
        for dependents in (self.from_inputs, self.from_weights):
            if not dependents.isdisjoint(node.inputs):
                dependents.update(node.outputs)
        return node.outputs

    @property
    def has_decisions(self) -> bool:
        """Whether the weights decide which code runs, as a router does that picks experts."""
        return any(node.kind is Kind.DECISION and not self.from_weights.isdisjoint(node.inputs) for node in self.nodes)

    def array(self, value: int) -> np.ndarray:
        return self.to_array(self.values[value])

    def shape(self, value: int) -> tuple[int, ...]:
        return tuple(getattr(self.values[value], "shape", ()))

    def is_floating(self, value: int) -> bool:
        tensor = self.values[value]
        return isinstance(tensor, float) or "float" in str(getattr(tensor, "dtype", "")).lower()

    def is_constant(self, value: int) -> bool:
        return value not in self.from_inputs and value not in self.from_weights

    def number(self, value: int) -> float | None:
        """The value, if it is a constant that is the same real number throughout."""
        if not self.is_constant(value):
            return None
        array = self.array(value)
        if not array.size or array.dtype.kind == "c" or (array.size > 1 and (array != array.flat[0]).any()):
            return None
        return float(array.flat[0])

    def unmoved(self, value: int) -> int:
        """The value of which this one is only a view, a cast or a rearrangement."""
        while (node := self.producers.get(value)) and node.kind is Kind.MOVE and len(node.inputs) == 1:
            value = node.inputs[0]
        return value

    def upstream(self, values: Iterable[int], stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
        """The operators that the values depend on, the nearest first, as far as those that `stop` picks."""
        waiting, seen = list(values), set()
        for value in waiting:
            if (node := self.producers.get(value)) and node not in seen:
                seen.add(node)
                yield node
                if not stop(node):
                    waiting.extend(node.inputs)

    def keys_behind(self, values: Sequence[int]) -> set[str]:
        read = {*values, *(value for node in self.upstream(values) for value in node.inputs)}
        return {key for value, key in self.weights.items() if value in read}


class Replay:
    """A tape run on other values. An operator runs only when its result is asked for and out of date."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._known = {
            value: tensor
            for value, tensor in enumerate(tape.values)
            if value not in tape.from_weights or value in tape.weights
        }
        self._fixed: set[int] = set()

    def set(self, value: int, array: np.ndarray) -> None:
        tape = self._tape
        self._known[value] = tape.to_tensor(array, tape.values[value], True)
        self._fixed.add(value)
        changed = [value]
        while changed:
            for node in tape.users.get(changed.pop(), ()):
                for output in node.outputs:
                    if output not in self._fixed and self._known.pop(output, None) is not None:
                        changed.append(output)

    def array(self, value: int) -> np.ndarray:
        known, waiting = self._known, [value]
        while waiting:
            if waiting[-1] in known:
                waiting.pop()
                continue
            node = self._tape.producers[waiting[-1]]
            if absent := [each for each in node.inputs if each not in known]:
                waiting.extend(absent)
                continue
            for output, result in zip(node.outputs, node.run(*(known[each] for each in node.inputs)), strict=True):
                known.setdefault(output, result)
        return self._tape.to_array(known[value])
