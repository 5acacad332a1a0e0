"""Running the target model under one set of rules, and measuring each layer against the recording."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckpt_widgets.verify.closeness import channel_error, closest_layout
from ckpt_widgets.verify.frameworks import Runner
from ckpt_widgets.verify.outputs import OutputComparison, compare_outputs
from ckpt_widgets.verify.pairing import Pair
from ckpt_widgets.verify.recording import Call, Recording

_MOST_CALLS_TRIED = 8
_LAYERS_BEFORE = 4  # q, k, v and one more


@dataclass(frozen=True)
class Step:
    """One call of a mapped layer."""

    layer: str
    pair: Pair
    input_error: float | None  # None where the two cannot be compared
    error: float | None
    status: str  # agrees | diverges | differs (inside only: the models' outputs agree) | not compared


@dataclass(frozen=True)
class Trial:
    steps: list[Step]
    outputs: OutputComparison
    tolerance: float
    batches: int = 1  # on which the outputs were compared
    last_seed: int = 0  # of the last of those; 0 is the example
    keys: dict[str, str] = field(default_factory=dict)  # the target model's keys, as the plan spells them
    read: set[str] = field(default_factory=set)  # those that the compared outputs depend on
    notes: tuple[str, ...] = ()

    @property
    def output_error(self) -> float | None:
        return self.outputs.error

    @property
    def first_divergence(self) -> int | None:
        return next((position for position, step in enumerate(self.steps) if step.status == "diverges"), None)

    @property
    def ok(self) -> bool:
        return self.output_error is not None and self.output_error <= self.tolerance

    @property
    def suspects(self) -> list[Step]:
        """The first diverging layer and, if its input was wrong already, those that ran just before it.

        Swapped keys and values give each projection a right output: the fault shows in what the next layer is given.
        """
        position = self.first_divergence
        if position is None:
            return [] if self.ok or self.output_error is None else self.steps[-_LAYERS_BEFORE:]
        step = self.steps[position]
        if step.input_error is not None and step.input_error <= self.tolerance:
            return [step]
        return self.steps[max(position - _LAYERS_BEFORE, 0) : position + 1]


def run_trial(
    runner: Runner, inputs: Any, reference: Recording, pairs: dict[str, Pair], tolerance: float, *, isolate: bool
) -> Trial:
    watcher = _Watcher(reference, pairs, tolerance, isolate=False)
    outputs = compare_outputs(reference.outputs, runner.run(inputs, watcher.on_input, watcher.on_output))
    if (trial := Trial(watcher.steps, outputs, tolerance)).ok:
        # Two right models may draw a layer's edge in different places, as where a norm holds its activation.
        steps = [replace(step, status="differs") if step.status == "diverges" else step for step in trial.steps]
        return replace(trial, steps=steps)
    if isolate:
        watcher = _Watcher(reference, pairs, tolerance, isolate=True)
        runner.run(inputs, watcher.on_input, watcher.on_output)
    return replace(trial, steps=watcher.steps)


class _Watcher:
    def __init__(self, reference: Recording, pairs: dict[str, Pair], tolerance: float, *, isolate: bool) -> None:
        self.steps: list[Step] = []
        self._reference, self._pairs, self._tolerance, self._isolate = reference, pairs, tolerance, isolate
        self._made: Counter[str] = Counter()
        self._entered: list[tuple[list[Call], float | None]] = []

    def on_input(self, layer: str, value: np.ndarray | None) -> np.ndarray | None:
        if layer not in self._pairs:
            return None
        number, sources = self._made[layer], [self._reference.calls[name] for name in self._pairs[layer].sources]
        self._made[layer] += 1
        expected = [calls[number] for calls in sources if number < len(calls)]
        # A shared layer may be called more or less often than its counterpart: go by the input.
        others = [call for calls in sources for position, call in enumerate(calls) if position != number]
        matches = [
            (match, call)
            for call in (expected + others)[:_MOST_CALLS_TRIED]
            if (match := closest_layout(call.input, value))
        ]
        match, call = min(matches, key=lambda found: found[0][0] > self._tolerance, default=(None, None))
        is_unexpected = call is not None and not any(call is each for each in expected)
        self._entered.append(([call] if call is not None and is_unexpected else expected, match[0] if match else None))
        return match[1] if match and self._isolate else None

    def on_output(self, layer: str, value: np.ndarray | None) -> np.ndarray | None:
        if layer not in self._pairs:
            return None
        (calls, input_error), pair = self._entered.pop(), self._pairs[layer]
        outputs = [call.output for call in calls if call.output is not None]
        matches = [match for output in outputs if (match := closest_layout(output, value))]
        error, aligned = min(matches, key=lambda match: match[0], default=(None, None))
        if (error is None or error > self._tolerance) and outputs and value is not None and not pair.is_block:
            by_channel = channel_error(outputs, value)
            if by_channel is not None and (error is None or by_channel <= self._tolerance):
                error, aligned = by_channel, None
        # Fed the reference's input, a layer agrees even where the layers before it handed it the wrong one.
        worst = max(error or 0, input_error or 0) if self._isolate else error or 0
        status = "diverges" if worst > self._tolerance else "not compared" if error is None else "agrees"
        self.steps.append(Step(layer, pair, input_error, error, status))
        return aligned if self._isolate else None
