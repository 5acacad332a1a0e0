"""The two models side by side, on which any rule text can be tried."""

import warnings
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.plan.conversion import Conversion, convert
from ckpt_widgets.plan.planner import Planner
from ckpt_widgets.rules.ops.base import Call, Dequantize
from ckpt_widgets.rules.ops.numeric import Elementwise
from ckpt_widgets.verify.frameworks import Runner
from ckpt_widgets.verify.pairing import match_names, pair_layers
from ckpt_widgets.verify.recording import Recording, describe_weights, fingerprint
from ckpt_widgets.verify.trial import Trial, run_target, run_trial

# Well above what rounding alone gives in a deep model, and below what a misplaced weight gives.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}
_SINGLE_PRECISION_TOLERANCE = 1e-4


class Bench:
    def __init__(
        self, planner: Planner, reference: Recording, runner: Runner, inputs: Any, tolerance: float | None
    ) -> None:
        self.notes: list[str] = []
        self.keys: dict[str, str] = {}  # the target model's keys, as the plan spells them
        self._planner, self._reference, self._runner, self._inputs = planner, reference, runner, inputs
        self._target = Checkpoint(runner.model)
        self._target_weights = describe_weights(self._target)
        self._may_be_rounded = planner.hooks.transfer is not None
        self._source_names = self._find_source_weights()
        self._tolerance = tolerance
        self._called: set[str] | None = None

    def try_rules(self, text: str, *, isolate: bool = False) -> Trial:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", CheckpointWarning)  # the run settles what they only suspect
            conversion = convert(self._planner.plan(text), missing="skip", unexpected="drop")
        names = self._load(conversion)
        with self._runner.holding({name: read_array(conversion.records[key]) for key, name in names.items()}):
            return self._run(text, conversion, names, isolate=isolate)

    def _run(self, text: str, conversion: Conversion, names: dict[str, str], *, isolate: bool) -> Trial:
        if self._called is None:
            called = self._called = set()
            run_target(self._runner, self._inputs, lambda layer, _: called.add(layer), lambda *_: None)
        links = {
            name: [self._source_names[source] for source in conversion.sources[key] if source in self._source_names]
            for key, name in names.items()
        }
        pairs = pair_layers(links, self._reference.weights, self._reference.calls, self._target_weights, self._called)
        tolerance = self._usual_tolerance(text, conversion) if self._tolerance is None else self._tolerance
        return run_trial(self._runner, self._inputs, self._reference, pairs, tolerance, isolate=isolate)

    def _usual_tolerance(self, text: str, conversion: Conversion) -> float:
        """By the dtypes that the models compute in, and by those of their weights unless these are only moved."""
        weights: list[Any] = [*Checkpoint(self._runner.model).records.values()]
        ops = [op for rule in self._planner.parse(text) for op in rule.ops]
        if self._may_be_rounded or any(isinstance(op, Elementwise | Call | Dequantize) for op in ops):
            weights += [*self._reference.weights.values(), *self._target_weights.values(), *conversion.records.values()]
        dtypes = self._reference.dtypes() | {weight.dtype for weight in weights}
        return max(_TOLERANCES.get(dtype, _SINGLE_PRECISION_TOLERANCE) for dtype in dtypes)

    def _load(self, conversion: Conversion) -> dict[str, str]:
        names, own = match_names(conversion.records, self._target.records), self._target.records
        if not names:
            raise CheckpointError(
                f"No converted key is a key of the target model, whose keys are like {listed(own)}. "
                "Make that model the Converter's target, and mend the rules."
            )
        if misfits := [key for key, name in names.items() if conversion.records[key].shape != own[name].shape]:
            raise CheckpointError(
                f"{listed(misfits)} would not load into the target model: the shapes differ. "
                "Make that model the Converter's target, and mend the rules."
            )
        if not self.keys:
            self._note_gaps(conversion, names)
        self.keys = {name: key for key, name in names.items()}
        return names

    def _note_gaps(self, conversion: Conversion, names: dict[str, str]) -> None:
        own = self._target.records
        filled = {own[name].identity or name for name in names.values()}
        if unfilled := [name for name, record in own.items() if (record.identity or name) not in filled]:
            self._may_be_rounded = True
            self.notes.append(f"The rules do not fill {listed(unfilled)}; the target model's own values were used.")
        if unused := [key for key in conversion.records if key not in names]:
            self.notes.append(f"The target model has no place for {counted(len(unused), 'key')}: {listed(unused)}.")

    def _find_source_weights(self) -> dict[str, str]:
        """The source model's key for each key of the source checkpoint: by name, or else by its values."""
        records, weights = self._planner.source.records, self._reference.weights
        prints = {key: fingerprint(record) for key, record in records.items()}
        names = match_names(records, weights)
        if differing := [key for key, name in names.items() if prints[key] != weights[name].fingerprint]:
            self.notes.append(
                f"The source model holds other values than {self._planner.source.name} for {listed(differing)}, "
                "so even a right port may diverge. Load that checkpoint into the source model, in the same dtype."
            )
        holders: dict[str, list[str]] = {}
        for name, weight in weights.items():
            if weight.fingerprint and not weight.tied_to:
                holders.setdefault(weight.fingerprint, []).append(name)
        by_value = {key: found[0] for key in records if len(found := holders.get(prints[key], [])) == 1}
        found_names = by_value | names
        self._may_be_rounded |= bool(differing) or not found_names
        return found_names
