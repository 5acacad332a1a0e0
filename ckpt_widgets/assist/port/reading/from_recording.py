"""A recording as a tape. It knows each layer's input, output and weights, and nothing of the code between layers."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpt_widgets.model.names.words import BIAS, LEAVES, MEAN, VARIANCE, WEIGHT
from ckpt_widgets.verify.closeness import relative_error
from ckpt_widgets.verify.recording import Recording
from ckpt_widgets.verify.tracing.tape import Contraction, Convolution, Kind, Node, Tape


def tape_of(recording: Recording, weights: Mapping[str, np.ndarray]) -> Tape:
    """Only its moves can be run again, which is all that is asked of a source."""
    builder, layers = _Builder(), defaultdict[str, dict[str, int]](dict)
    tape = builder.tape
    for key, array in weights.items():
        path, _, leaf = key.rpartition(".")
        layers[path][LEAVES.get(leaf, leaf)] = tape.add(array, key=key)
    for layer, calls in recording.calls.items():
        for call in calls if layer in layers else ():
            if call.input is not None and call.output is not None:
                builder.layer(layers[layer], builder.entering(call.input), call.output)
    for value in list(tape.weights):
        if value not in tape.users:
            builder.node(Kind.OTHER, [value], np.zeros(()))
    tape.outputs = {path: builder.entering(array) for path, array in recording.outputs.items()}
    return tape


class _Builder:
    def __init__(self) -> None:
        self.tape = Tape(np.asarray, lambda array, *_: array)
        self._input = self.tape.add(np.zeros(()), is_input=True)
        self._results: list[int] = []

    def node(self, kind: Kind, inputs: list[int], result: np.ndarray, settings: Any = None) -> int:
        node = Node(kind, kind.name.lower(), inputs, [], lambda each: [each.reshape(result.shape)], settings)
        return self.tape.append(node, [result])[0]

    def entering(self, array: np.ndarray) -> int:
        """Layers that follow each other with one input share it. Any other input is made of the latest results."""
        if not np.array_equal(array, self.tape.values[self._input]):
            self._input, self._results = self.node(Kind.OTHER, self._results or [self._input], array), []
        return self._input

    def layer(self, own: dict[str, int], given: int, result: np.ndarray) -> None:
        tape = self.tape
        data, shape = tape.array(given), tape.shape(own[WEIGHT]) if WEIGHT in own else ()
        if not shape or not own.keys() <= {
            WEIGHT,
            BIAS,
            MEAN,
            VARIANCE,
            *(k for k, v in own.items() if not tape.is_floating(v)),
        }:
            return
        axis = -1
        if data.dtype.kind in "iu":
            value = self.node(Kind.LOOKUP, [own[WEIGHT], given], result)
        elif len(shape) == 2 and (summed := self._summed_axis(own, data, result)) is not None:
            value = self.node(Kind.MATMUL, [given, own[WEIGHT]], result, Contraction(((data.ndim - 1,), (summed,))))
        elif (
            len(shape) == data.ndim == result.ndim > 2 and shape[0] == result.shape[1] and not data.shape[1] % shape[1]
        ):
            axes, axis = tuple(range(data.ndim)), 1
            stride = tuple(max(round(a / b), 1) for a, b in zip(data.shape[2:], result.shape[2:], strict=True))
            settings = Convolution(axes, axes, axes, stride, (1,) * len(stride), data.shape[1] // shape[1])
            value = self.node(Kind.CONVOLUTION, [given, own[WEIGHT]], result, settings)
        elif len(shape) == 1 and data.shape == result.shape and shape[0] in (data.shape[-1], *data.shape[1:2]):
            axis = -1 if shape[0] == data.shape[-1] and MEAN not in own else 1
            value = self._normalized(own, given, axis)
        else:
            return
        if BIAS in own:
            value = self.node(Kind.ADD, [value, self._along(own[BIAS], result.ndim, axis)], result)
        self._results.append(value)

    def _summed_axis(self, own: dict[str, int], data: np.ndarray, result: np.ndarray) -> int | None:
        weight, bias = self.tape.array(own[WEIGHT]), self.tape.array(own[BIAS]) if BIAS in own else 0
        errors = {
            axis: relative_error(result, data @ matrix + bias)
            for axis, matrix in enumerate((weight, weight.T))
            if matrix.shape == (data.shape[-1], result.shape[-1]) and data.shape[:-1] == result.shape[:-1]
        }
        return min(errors, key=errors.__getitem__, default=None)

    def _normalized(self, own: dict[str, int], given: int, axis: int) -> int:
        data = self.tape.array(given)
        value = self.node(Kind.NORMALIZE, [given], data)
        if MEAN in own and VARIANCE in own:
            self.node(Kind.SUBTRACT, [given, self._along(own[MEAN], data.ndim, axis)], data)
            self.node(Kind.ROOT, [own[VARIANCE]], self.tape.array(own[VARIANCE]))
        return self.node(Kind.MULTIPLY, [value, self._along(own[WEIGHT], data.ndim, axis)], data)

    def _along(self, vector: int, ndim: int, axis: int) -> int:
        return self.node(Kind.MOVE, [vector], self.tape.array(vector).reshape(-1, *[1] * (ndim - 1 - axis % ndim)))
