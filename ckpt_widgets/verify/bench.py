"""The two models side by side, on which any plan can be tried."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import NUMPY, is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.plan.conversion import Conversion
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules.ops.base import Call, Dequantize
from ckpt_widgets.rules.ops.folding import Fold
from ckpt_widgets.rules.ops.numeric import Elementwise
from ckpt_widgets.verify.batches import is_uniform, larger_batch, other_batch
from ckpt_widgets.verify.frameworks import Runner
from ckpt_widgets.verify.models import Models
from ckpt_widgets.verify.outputs import compare_outputs, selectors
from ckpt_widgets.verify.pairing import match_names, pair_layers
from ckpt_widgets.verify.recording import (
    Recording,
    describe_weights,
    failing_as,
    fingerprint,
    load_recording,
    portable_inputs,
    record,
)
from ckpt_widgets.verify.tracing.tape import Tape
from ckpt_widgets.verify.trial import Trial, run_trial

# Well above what rounding alone gives in a deep model, and below what a misplaced weight gives.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}
DEFAULT_TOLERANCE = 1e-4
# An error this near the tolerance may pass it on other inputs, so more of those are tried, and with a margin.
_NEAR, _MARGIN, _MOST_BATCHES = 0.3, 0.8, 6


@contextmanager
def open_bench(plan: Plan, models: Models, tolerance: float | None = None) -> Iterator["Bench"]:
    target = models.target_runner()
    source = None if models.is_recorded else models.source_runner()
    with ExitStack() as undo:
        if source:
            inputs = portable_inputs(models.example_inputs)
            weights = Checkpoint(source.model)
            undo.enter_context(source.widened(inputs))
            reference = record(source, inputs, weights)
        else:
            reference = load_recording(models.source_model).selecting(selectors(models.outputs)[0])
        given = models.example_inputs if models.target_inputs is None else models.target_inputs
        inputs = reference.inputs if given is None else portable_inputs(given)
        bench = Bench(plan, reference, source, target, inputs, tolerance)
        undo.enter_context(target.widened(inputs))
        yield bench


class Bench:
    def __init__(
        self,
        plan: Plan,
        reference: Recording,
        source: Runner | None,
        target: Runner,
        inputs: Any,
        tolerance: float | None,
    ) -> None:
        self.reference, self.source, self.target, self.inputs = reference, source, target, inputs
        self.target_tensors = Checkpoint(target.model)
        self.notes: list[str] = []
        self.tape: Tape | None = None  # of the target, if it reads the same tensors whatever their values
        self.fitted_seed = 0  # the latest batch that a search has seen, so that a proof goes past it
        self._draw = other_batch
        self._target_weights = describe_weights(self.target_tensors)
        self._may_be_rounded = plan.hooks.transfer is not None
        self.source_names = self._find_source_weights(plan.source)
        self._tolerance = tolerance
        self._batches: dict[int, tuple[Any, Any, dict[str, np.ndarray]] | None] = {}

    def try_plan(self, plan: Plan, *, isolate: bool = False) -> Trial:
        conversion = plan.convert(missing="skip", unexpected="drop", warn=False)  # the run settles what they suspect
        names = self._places(conversion)
        own = self.target_tensors.records
        filled = {own[name].identity or name for name in names.values()}
        unfilled = [name for name, each in own.items() if (each.identity or name) not in filled]
        links = {
            name: [self.source_names[source] for source in conversion.sources[key] if source in self.source_names]
            for key, name in names.items()
        }
        weights = _read({name: conversion.records[key] for key, name in names.items()})
        with self.target.holding(weights), failing_as("target"):
            called: set[str] = set()
            self.target.run(self.inputs, lambda layer, _: called.add(layer), lambda *_: None)
            pairs = pair_layers(links, self.reference.weights, self.reference.calls, self._target_weights, called)
            tolerance = self._tolerance_for(plan, conversion, is_partial=bool(unfilled))
            trial = run_trial(self.target, self.inputs, self.reference, pairs, tolerance, isolate=isolate)
            read = self._read_keys(trial, self.inputs) if trial.ok else set()
        gaps = (
            [f"The rules do not fill {listed(unfilled)}; the target model's own values were used."] if unfilled else []
        )
        if unused := [key for key in conversion.records if key not in names]:
            gaps.append(f"The target model has no place for {counted(len(unused), 'key')}: {listed(unused)}.")
        trial = replace(trial, keys={name: key for key, name in names.items()}, read=read, notes=tuple(gaps))
        return self._with_other_batches(trial, weights) if trial.ok else trial

    def weights_of(self, plan: Plan) -> dict[str, np.ndarray]:
        """For the target to run on: what the plan's rules fill, and zeros for tensors on the meta device."""
        own, made = self.target_tensors.records, plan.tensors(FITTING) if plan.rules else {}
        weights = {key: np.zeros(each.shape, NUMPY[each.dtype]) for key, each in own.items() if each.blob is None}
        return weights | _read({name: made[key] for key, name in match_names(made, own).items()})

    def batch(self, seed: int) -> tuple[Any, Any, dict[str, np.ndarray]] | None:
        """Other inputs for both models, and the source's outputs. None if there are none that the source takes."""
        if seed not in self._batches:
            self._batches[seed] = None
            if self.source and (inputs := self._draw(self.reference.inputs, self.inputs, seed)):
                with suppress(Exception):  # made-up inputs may break a rule of the model's
                    outputs = self.source.run(inputs[0])
                    if not any(np.isnan(each).any() for each in outputs.values()):
                        self._batches[seed] = (*inputs, outputs)
        return self._batches[seed]

    def enlarge_batches(self) -> tuple[Any, Any] | None:
        """For models that route. It gives inputs to search on, or None if the models take no larger ones."""
        if self.source and (inputs := larger_batch(self.reference.inputs, self.inputs, _MOST_BATCHES)):
            with suppress(Exception):
                if compare_outputs(self.source.run(inputs[0]), self.target.run(inputs[1])).error is not None:
                    self._draw, self._batches = larger_batch, {}
                    return inputs
        return None

    def _with_other_batches(self, trial: Trial, weights: dict[str, np.ndarray]) -> Trial:
        for seed in range(1, _MOST_BATCHES):
            is_near = self._tolerance is None and (trial.output_error or 0) > _NEAR * trial.tolerance
            may_read_more = self.tape is None and bool(self.unread(trial))
            if (
                not trial.ok
                or (seed > self.fitted_seed + 1 and not is_near and not may_read_more)
                or not (batch := self.batch(seed))
            ):
                break
            with self.target.holding(weights), failing_as("target"):
                error = compare_outputs(batch[2], self.target.run(batch[1])).error
                read = trial.read | self._read_keys(trial, batch[1]) if may_read_more else trial.read
            if error is not None:
                outputs = trial.outputs._replace(error=max(error, trial.output_error or 0))
                trial = replace(trial, outputs=outputs, batches=trial.batches + 1, read=read, last_seed=seed)
        if trial.ok and trial.batches == 1 and is_uniform(self.reference.inputs):
            obstacle = "they agree, but the example is one value throughout, on which wrong weights may agree too"
            return replace(trial, outputs=trial.outputs._replace(error=None, obstacle=f"{obstacle}. Use varied inputs"))
        if trial.ok and not trial.read and trial.outputs.unpaired_target:
            obstacle = f"those that agree ({listed(trial.outputs.pairs, 4)}) depend on no weight"
            obstacle += ". Say which to compare with outputs="
            return replace(trial, outputs=trial.outputs._replace(error=None, obstacle=obstacle))
        if (
            trial.ok
            and self._tolerance is None
            and trial.batches > 1
            and (trial.output_error or 0) > _MARGIN * trial.tolerance
        ):
            return replace(trial, tolerance=_MARGIN * trial.tolerance)
        return trial

    def unread(self, trial: Trial) -> list[str]:
        """The target's floating tensors on which the compared outputs did not depend."""
        own = self.target_tensors.records
        read = {own[key].identity or key for key in trial.read if key in own}
        return [
            key
            for key, each in own.items()
            if (each.identity or key) not in read and is_floating(each.dtype) and each.numel
        ]

    def _read_keys(self, trial: Trial, inputs: Any) -> set[str]:
        try:
            tape = self.tape or self.target.trace(inputs)
            return tape.keys_behind([tape.outputs[path] for path in trial.outputs.pairs])
        except Exception:  # code that cannot be traced: go by its layers
            return {key for step in trial.steps if step.status == "agrees" for key in step.pair.keys}

    @cached_property
    def _computing_dtypes(self) -> set[str]:
        return self.reference.dtypes() | {each.dtype for each in Checkpoint(self.target.model).records.values()}

    def _tolerance_for(self, plan: Plan, conversion: Conversion, *, is_partial: bool) -> float:
        """By the dtypes that the models compute in, and by those of their weights unless these are only moved."""
        if self._tolerance is not None:
            return self._tolerance
        dtypes = set(self._computing_dtypes)
        computes = any(rule.has(Elementwise, Call, Dequantize, Fold) for rule in plan.rules.values())
        if self._may_be_rounded or is_partial or computes:
            weights: list[Any] = [*self.reference.weights.values(), *self._target_weights.values()]
            dtypes |= {each.dtype for each in (*weights, *conversion.records.values())}
        return max(_TOLERANCES.get(dtype, DEFAULT_TOLERANCE) for dtype in dtypes)

    def _places(self, conversion: Conversion) -> dict[str, str]:
        """The target model's key for each converted one."""
        own = self.target_tensors.records
        if not (names := match_names(conversion.records, own)):
            raise CheckpointError(
                f"No converted key is a key of the target model, whose keys are like {listed(own)}. "
                "Make that model the Converter's target, and fix the rules."
            )
        if misfits := [key for key, name in names.items() if conversion.records[key].shape != own[name].shape]:
            raise CheckpointError(
                f"{listed(misfits)} would not load into the target model: the shapes differ. "
                "Make that model the Converter's target, and fix the rules."
            )
        return names

    def _find_source_weights(self, source: Checkpoint) -> dict[str, str]:
        """The source model's key for each key of the source checkpoint: by name, or else by its values."""
        weights = self.reference.weights
        prints = {key: fingerprint(each) for key, each in source.records.items()}
        names = match_names(source.records, weights)
        if differing := [key for key, name in names.items() if prints[key] != weights[name].fingerprint]:
            self.notes.append(
                f"The source model holds other values than {source.name} for {listed(differing)}, "
                "so even a right port may diverge. Load that checkpoint into the source model, in the same dtype."
            )
        holders: dict[str, list[str]] = {}
        for name, weight in weights.items():
            if weight.fingerprint and not weight.tied_to:
                holders.setdefault(weight.fingerprint, []).append(name)
        by_value = {key: found[0] for key in source.records if len(found := holders.get(prints[key], [])) == 1}
        found_names = by_value | names
        self._may_be_rounded |= bool(differing) or not found_names
        return found_names


def _read(tensors: Tensors) -> dict[str, np.ndarray]:
    """Tied keys are read once."""
    distinct = {each.identity or key: each for key, each in tensors.items()}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        arrays = dict(zip(distinct, pool.map(read_array, distinct.values()), strict=True))
    return {key: arrays[each.identity or key] for key, each in tensors.items()}
