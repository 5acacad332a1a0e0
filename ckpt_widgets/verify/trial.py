"""Running the target model under one set of rules, and measuring each layer against the recording."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.verify.closeness import channel_error, closest_layout
from ckpt_widgets.verify.frameworks import Runner
from ckpt_widgets.verify.pairing import Pair
from ckpt_widgets.verify.recording import Call, Recording

_MOST_CALLS_TRIED = 8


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
    output_error: float | None
    tolerance: float

    @property
    def first_divergence(self) -> int | None:
        return next((position for position, step in enumerate(self.steps) if step.status == "diverges"), None)

    @property
    def ok(self) -> bool:
        return self.first_divergence is None and (self.output_error or 0) <= self.tolerance

    @property
    def progress(self) -> tuple[float, float]:
        """Greater for the better port."""
        position = self.first_divergence
        return self.ok, len(self.steps) if position is None else position


def run_target(runner: Runner, inputs: Any, on_input: Any, on_output: Any) -> list[np.ndarray]:
    try:
        return list(runner.run(inputs, on_input, on_output).values())
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The target model failed on the inputs: {error!r}. If it takes other arguments, pass target_inputs=."
        ) from error


def run_trial(
    runner: Runner, inputs: Any, reference: Recording, pairs: dict[str, Pair], tolerance: float, *, isolate: bool
) -> Trial:
    watcher = _Watcher(reference, pairs, tolerance, isolate=False)
    outputs = run_target(runner, inputs, watcher.on_input, watcher.on_output)
    output_error = _output_error(reference.outputs, outputs)
    outputs_agree = output_error is not None and output_error <= tolerance
    if isolate and not outputs_agree:
        watcher = _Watcher(reference, pairs, tolerance, isolate=True)
        run_target(runner, inputs, watcher.on_input, watcher.on_output)
    # Two right models may draw a block's edge in different places; a single layer has no such excuse.
    excused = [outputs_agree and step.status == "diverges" and step.pair.is_block for step in watcher.steps]
    steps = [
        replace(step, status="differs") if is_excused else step
        for step, is_excused in zip(watcher.steps, excused, strict=True)
    ]
    return Trial(steps, output_error, tolerance)


def _output_error(references: list[np.ndarray], outputs: list[np.ndarray]) -> float | None:
    """The worst of all outputs where the models give alike; otherwise the first one's, against its best match."""
    matches = [closest_layout(*both) for both in zip(references, outputs, strict=False)]
    if len(references) == len(outputs) and all(matches):
        return max((match[0] for match in matches if match), default=None)
    first = next(iter(references), None)
    errors = [match[0] for output in outputs if (match := closest_layout(first, output))]
    return min(errors, default=None)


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
