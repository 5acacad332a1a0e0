"""Why two models with the same weights still differ: what each does between the last agreeing layer and the next."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.matching.state import Difference, State
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.assist.port.reading.vectors import Group
from ckpt_widgets.core.wording import listed
from ckpt_widgets.verify.closeness import relative_error
from ckpt_widgets.verify.tracing.tape import Kind, Node

_PLAIN = (Kind.MOVE, Kind.ADD, Kind.MULTIPLY, Kind.MATMUL, Kind.CONVOLUTION, Kind.LOOKUP)
_UNKNOWN = "another function or none"
_MOST_PROBED, _VALUES_PROBED = 40, 256


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return np.asarray(x * ndtr(x))


def _leaky(x: np.ndarray, slope: float) -> np.ndarray:
    return np.maximum(x, slope * x)


_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    **{f"leaky ReLU of slope {slope}": partial(_leaky, slope=slope) for slope in (0.01, 0.02, 0.1, 0.2, 0.3)},
    "GELU": _gelu,
    "GELU with tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "quick GELU": lambda x: x * _sigmoid(1.702 * x),
    "SiLU": lambda x: x * _sigmoid(x),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "ELU": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "hard sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


class Cause(NamedTuple):
    layer: str  # of the target; "" for the model itself
    text: str
    is_known: bool = True  # false where no difference in the code could be named
    displaces_norms: bool = False


class _Stretch:
    """The operators of one model from the last matrices to a value."""

    def __init__(self, model: TracedModel, value: int, array: Callable[[int], np.ndarray]) -> None:
        self.model, self.tape, self.array = model, model.tape, array
        # A residual stream goes back to the first layer, but only its latest part is new.
        matrices = [node for node in model.segment(value) if node in model.matrix_at]
        latest = max(matrices, key=lambda node: node.position, default=None)
        root = self.tape.unmoved(model.matrix_at[latest].uses[0].data) if latest else None
        siblings = [node for node in matrices if self.tape.unmoved(model.matrix_at[node].uses[0].data) == root]
        start = min((node.position for node in siblings), default=0)
        self.nodes = sorted((node for node in model.segment(value) if node.position >= start), key=lambda n: n.position)

    def groups(self) -> list[Group]:
        positions = {node.position for node in self.nodes}
        return [group for group in self.model.groups if group.position in positions]

    def epsilons(self) -> list[tuple[float | None, Node]]:
        found = [(node.settings, node) for node in self.nodes if node.kind is Kind.NORMALIZE]
        for node in (
            each for each in self.nodes if each.kind is Kind.ROOT and not self.tape.is_constant(each.inputs[0])
        ):
            adding = self.tape.producers.get(node.inputs[0])
            numbers = map(self.tape.number, adding.inputs) if adding and adding.kind is Kind.ADD else ()
            found.append((next((number for number in numbers if number is not None), None), node))
        return sorted(found, key=lambda each: each[1].position)

    def activations(self) -> Iterator[str]:
        """Known functions, by what they do to values rather than by how they are written."""
        values = [value for node in self.nodes for value in node.outputs[:2] if value in self.tape.from_inputs]
        values = [value for value in values if self.tape.is_floating(value)][:_MOST_PROBED]
        starts = {value: self.array(value).reshape(-1)[:_VALUES_PROBED].astype(np.float64) for value in values}
        for number, before in enumerate(values):
            results = {name: function(starts[before]) for name, function in _ACTIVATIONS.items()}
            # The last value first, since a sigmoid or a tanh may be only a step of the function.
            for after in reversed(values[number + 1 :]) if (starts[before] < 0).any() else ():
                if self.tape.shape(after) == self.tape.shape(before):
                    errors = {name: relative_error(result, starts[after]) for name, result in results.items()}
                    if errors[name := min(errors, key=errors.__getitem__)] < 2e-6:
                        yield name
                        break

    def tables(self) -> np.ndarray:
        """The distinct magnitudes in the constant tables that activations are multiplied by, as rotary ones are."""
        acting = [
            node for node in self.nodes if node.kind is Kind.MULTIPLY and node.outputs[0] in self.tape.from_inputs
        ]
        factors = [each for node in acting for each in node.inputs]
        static = [each for each in factors if each not in self.tape.from_inputs and len(self.tape.shape(each)) > 1]
        static = [each for each in static if not self.model.space.is_moved_weight(each)]
        gains = {group.lead.tensor.key for group in self.groups() if group.input is not None}
        arrays = [self.array(each) for each in static if gains.isdisjoint(self.tape.keys_behind([each]))]
        parts = [part for each in arrays for part in (each.real, each.imag) if np.abs(part).max() <= 1.5]
        return np.unique(np.concatenate([np.abs(each).reshape(-1) for each in parts] or [np.zeros(0)]))

    def attention(self) -> tuple[int, float] | None:
        """How many scores its attention has, and the share of them that a mask hides."""
        for node in self.nodes:
            if node.kind is Kind.ATTENTION:
                queries, keys = (self.tape.shape(each) for each in node.inputs[:2])
                hidden = 1 - np.tri(queries[-2], keys[-2]).mean() if node.settings.is_causal else 0.0
                for mask in map(self.array, node.inputs[3:4]):
                    hidden = (~mask if mask.dtype == bool else mask < -1e3).mean()
                return prod(queries[:-1]) * keys[-2], round(float(hidden), 3)
            if node.kind is Kind.SOFTMAX and len(self.tape.shape(node.inputs[0])) > 2:
                scores = self.array(node.inputs[0])
                return scores.size, round(float((scores < -1e3).mean()), 3)
        return None

    def names(self) -> set[str]:
        return {
            node.name
            for node in self.nodes
            if node.kind not in _PLAIN and node.outputs and node.outputs[0] in self.tape.from_inputs
        }


def layer_of(key: str) -> str:
    return re.sub(r"(^|\.)(vars\.\d+|[^.]*)$", "", key, count=1)


def cause_of(state: State, difference: Difference) -> Cause:
    layer = layer_of(difference.matrix.key) if difference.matrix else ""
    suspects = state.target.matrices_before(difference.value)
    for matrix, (share, *_) in state.shares.items():
        theirs_is_computed = (
            share.offer.matrix.is_computed and share.offer.grid.rows[0] == share.offer.matrix.grid.rows[0]
        )
        if matrix in suspects and theirs_is_computed and not matrix.is_computed:
            return Cause(layer_of(matrix.key), "the source computes this weight in a way that no op repeats", False)
        if cause := _convolution_cause(state, matrix, share.offer.matrix, is_suspect=matrix in suspects):
            return cause
    if difference.matrix and not difference.counterpart:
        return Cause(layer, "no layer of the source has its size and reads the same input", is_known=False)
    counterpart = difference.counterpart
    last = next(iter(state.source.tape.outputs.values()))
    theirs = _Stretch(state.source, counterpart.uses[0].data if counterpart else last, state.source.tape.array)
    ours = _Stretch(state.target, difference.value, state.replay.array)
    layer = layer or _last_layer(ours)
    return next(_causes(theirs, ours, layer))


def _last_layer(stretch: _Stretch) -> str:
    keys = [stretch.model.matrix_at[node].key for node in stretch.nodes if node in stretch.model.matrix_at]
    return layer_of(keys[-1]) if keys else ""


def _convolution_cause(state: State, ours: Matrix, theirs: Matrix, *, is_suspect: bool) -> Cause | None:
    target, source, layer = ours.convolution, theirs.convolution, layer_of(ours.key)
    if not target or not source or len(target.stride) != len(source.stride):
        return None
    if target.stride != source.stride:
        return Cause(layer, f"its stride is {list(target.stride)}, and the source's is {list(source.stride)}")
    if target.dilation != source.dilation and prod(ours.form.taps) > 1:
        return Cause(layer, f"its dilation is {list(target.dilation)}, and the source's is {list(source.dilation)}")
    if is_suspect and not state.shares[ours][0].offer.folded and ours.outputs == theirs.outputs:
        results = (
            state.source.tape.array(theirs.uses[0].node.outputs[0]),
            state.replay.array(ours.uses[0].node.outputs[0]),
        )
        expected, actual = (np.sort(each, axis=None) for each in results)
        if expected.size != actual.size or relative_error(expected, actual) > state.tolerance:
            return Cause(layer, "it pads its input in another way than the source's layer does")
    return None


def _causes(theirs: _Stretch, ours: _Stretch, layer: str) -> Iterator[Cause]:
    """The likeliest first."""
    source, target = theirs.epsilons(), ours.epsilons()
    if len(source) != len(target) and not any(group.is_fixed for group in (*theirs.groups(), *ours.groups())):
        having, lacking = ("source", "target") if len(source) > len(target) else ("target", "source")
        yield Cause(
            layer,
            f"the {having} normalizes just before it and the {lacking} does not, so the order of the norms differs",
            displaces_norms=True,
        )
    known = list(theirs.activations()), list(ours.activations())
    functions = [next(iter(each), _UNKNOWN) for each in known]
    if functions[0] in known[1] and functions[1] in known[0]:  # two branches, run in another order
        functions[1] = functions[0]
    attentions = theirs.attention(), ours.attention()
    for (expected, _), (actual, node) in zip(source, target, strict=False):
        if expected and actual and abs(actual / expected - 1) > 1e-3 and functions[0] == functions[1]:
            norm = next((group for group in ours.groups() if group.position >= node.position), None)
            place = layer_of(norm.lead.tensor.key) if norm else layer
            yield Cause(place, f"the norm's epsilon is {actual:.3g}, and the source's is {expected:.3g}")
    if attentions[0] and attentions[1]:
        if attentions[0][0] != attentions[1][0]:
            yield Cause(layer, "the attention before it has another number of heads, or sees other positions")
        if attentions[0][1] != attentions[1][1]:
            hidden = f"{attentions[1][1]:.0%} of its scores, and the source's {attentions[0][1]:.0%}"
            yield Cause(layer, f"the attention before it has another mask: it hides {hidden}")
        if not _same_values(theirs.tables(), ours.tables()):
            yield Cause(layer, "the rotary embedding before it turns by other angles: check rope theta and its scaling")
        yield Cause(layer, "the attention before it differs: check its mask, position bias, scale and cap", False)
    if functions[0] != functions[1]:
        yield Cause(
            layer,
            f"the activation next to it is {functions[1]}, and the source's is {functions[0]}",
            _UNKNOWN not in functions,
        )
    only = theirs.names() - ours.names(), ours.names() - theirs.names()
    sides = [
        f"only the {side} runs {listed(sorted(names), 4)}"
        for side, names in zip(("source", "target"), only, strict=True)
        if names
    ]
    hint = " and ".join(sides) or "check pooling, padding, sums and the groups of a norm"
    yield Cause(layer, f"the code just before it may differ: {hint}", False)


def _same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if not len(one) or not len(other):
        return len(one) == len(other)
    return all(
        np.abs(a - b[np.clip(np.searchsorted(b, a - 1e-4), 0, len(b) - 1)]).max() < 2e-4
        for a, b in ((one, other), (other, one))
    )
