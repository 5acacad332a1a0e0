"""An adapter for the model that a plan makes of its base.

A weight that is only renamed or transposed keeps its factors. For any other, the update is what the rules make of the
merged weight less what they make of the plain one. That holds for every op and hook, and no op has to know of adapters.
"""

from dataclasses import replace
from math import prod, sqrt

from msgspec.structs import replace as replace_record

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.lora.editing.draft import Draft, draft_of, zeros_like
from ckpt_widgets.lora.editing.from_updates import (
    Update,
    draft_for,
    is_inputs_first,
    is_stack,
    spectra_of,
    update_of,
    warn_of_reworked,
)
from ckpt_widgets.lora.editing.low_rank import Spectrum, relative_error
from ckpt_widgets.lora.editing.magnitudes import magnitudes_for
from ckpt_widgets.lora.merging.fit import Fit, fit_adapter
from ckpt_widgets.lora.merging.placing import Patch
from ckpt_widgets.lora.merging.values import merged_record
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.layout import repeated
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.library import as_loaded
from ckpt_widgets.model.names.adapters import PEFT_PREFIX
from ckpt_widgets.model.names.pipeline_parts import split_part
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules import Rule, print_rules
from ckpt_widgets.rules.ops.base import Dequantize
from ckpt_widgets.rules.ops.numeric import Cast

_LARGEST_ERROR = 1e-3  # of the update's norm; a hook that works in float32 leaves some noise
_NEGLIGIBLE = 1e-7  # of the largest singular value


def ported(adapter: AdapterIndex, plan: Plan) -> Draft:
    draft, fit = draft_of(adapter, "ported"), fit_adapter(adapter, plan.source, untie=True)
    if causes := "".join(f"\n- {cause}" for cause in fit.errors):
        name = adapter.checkpoint.name
        raise CheckpointError(f"{name} does not fit the converter's source, {plan.source.name}:{causes}")
    return _Port(fit, plan, draft).draft()


class _Port:
    def __init__(self, fit: Fit, plan: Plan, draft: Draft) -> None:
        self._fit, self._plan, self._draft = fit, plan, draft
        self._name = fit.adapter.checkpoint.name
        self._patches: dict[str, list[Patch]] = {}
        self._extras: dict[str, Tensors] = {}
        for placement in fit.placements:
            keys = placement.module.keys
            extras = {role: draft.others[keys[role]] for role in keys.keys() & {"magnitude", "bias"}}
            for patch in placement.patches(extras.get("magnitude")):
                self._patches.setdefault(patch.piece.key, []).append(patch)
                self._extras[patch.piece.key] = extras
        self._saved = {each.key: each.record for each in fit.replacements}
        self._model = plan.source if plan.target is None else plan.target
        # PEFT looks for the layers under the names that they have in memory.
        own = [key for key in plan.origins() if key in self._model]  # its class says nothing of other keys
        self._loaded = as_loaded(config_of(self._model), own) if own else None
        self._renamed = self._loaded.renamed if self._loaded else {}

    def draft(self) -> Draft:
        # Both sides hold the saved tensors, since an update goes on top of those.
        plain = {key: _wide(record) for key, record in (self._fit.base.records | self._saved).items()}
        before, origins = self._converted(plain)
        after, model = self._merged(plain, with_magnitudes=False), self._result(before)
        has_dora = any("magnitude" in extras for extras in self._extras.values())
        rescaled = self._merged(plain, with_magnitudes=True) if has_dora else {}
        updates, whole = {}, {}
        for key, sources in origins.items():
            if saved := [self._saved[source] for source in sources if source in self._saved]:
                whole[key] = Cast(saved[0].dtype).apply(before[key])
            if adapted := [source for source in sources if source in self._patches]:
                update = self._moved(adapted[0], plain[adapted[0]], before[key])
                if update := update or self._factored(key, adapted, after[key], before[key]):
                    updates[key] = update
        for key, update in updates.items():
            if not update.extras and any(self._extras.get(source) for source in origins[key]):
                updates[key] = self._with_magnitudes(key, update, rescaled.get(key), after[key], model)
        if not updates:
            raise CheckpointError(f"{self._name} cannot be ported: the rules drop every weight that it changes.")
        warn_of_reworked(self._loaded, updates)
        settings = dict(self._draft.settings)
        copies = {each.key for each in self._fit.replacements if each.is_own_copy}
        saved_modules = [key.rpartition(".")[0] for key in whole if not copies.isdisjoint(origins[key])]
        settings["modules_to_save"] = list(dict.fromkeys(saved_modules)) or None
        draft, _ = draft_for(model, updates, whole, settings, self._prefix(updates))
        aliases = {new: old for old, new in self._renamed.items()}
        return replace(draft, origin=replace(self._fit.adapter.checkpoint.contents, aliases=aliases))

    def _merged(self, plain: Tensors, *, with_magnitudes: bool) -> Tensors:
        merged = {}
        for key, patches in self._patches.items():
            patches = patches if with_magnitudes else [patch._replace(magnitude=None) for patch in patches]
            merged[key] = merged_record(key, plain[key], patches, "float64")
        return self._converted(plain | merged)[0]

    def _with_magnitudes(
        self, key: str, update: Update, merged: TensorRecord | None, direction: TensorRecord, model: Checkpoint
    ) -> Update:
        """`merged` is None where the adapter has no DoRA, but biases."""
        if merged is None:
            cause = "lora_bias can follow only a rename"
        elif not update.is_stack and (
            lengths := magnitudes_for(merged, direction, is_inputs_first=is_inputs_first(key, update, model))
        ):
            return update._replace(extras={"magnitude": lengths})
        else:
            cause = "DoRA scales each output of a layer, and the rules do not keep the outputs whole"
        raise CheckpointError(f"{self._name} cannot be ported to {key}: {cause}. Merge first, and then port the model.")

    def _converted(self, records: Tensors) -> tuple[Tensors, dict[str, tuple[str, ...]]]:
        """What the rules make of these tensors, without the rounding of casts."""
        rules = (
            replace(rule, ops=[op for op in rule.ops if not isinstance(op, Cast | Dequantize)])
            for rule in self._plan.rules.values()
        )
        text = print_rules([rule for rule in rules if _does_something(rule)])
        source = Checkpoint(Contents({MAIN_GROUP: records}, name=self._plan.source.name))
        conversion = Plan(source, None, text, self._plan.hooks).convert(warn=False)
        # With a target, only what it takes. The real plan also shows whether the wider dtype changed a condition.
        wanted = self._plan.tensors(FITTING) if self._plan.target is not None else conversion.records
        real = self._plan.origins()
        for key in (key for key, sources in real.items() if not self._patches.keys().isdisjoint(sources)):
            if key not in conversion.records:
                raise CheckpointError(
                    f"{self._name} cannot be ported: the rule for {key} depends on a dtype. Name its keys instead."
                )
        kept = {self._renamed.get(key, key): key for key in conversion.records if key in wanted}
        records = {name: conversion.records[key] for name, key in kept.items()}
        return records, {name: conversion.sources[key] for name, key in kept.items()}

    def _moved(self, source: str, weight: TensorRecord, result: TensorRecord) -> Update | None:
        """The same factors, where the result is the whole weight or its transpose."""
        patch, *more = self._patches[source]
        if more or patch.piece.expert is not None or patch.piece.rows != weight.shape[0]:
            return None
        left = reshaped(patch.left, patch.left.shape[:2])
        right = reshaped(patch.right, (left.shape[1], *weight.shape[1:]))
        if result.identity == weight.identity:
            return Update(repeated(left, 1), repeated(right, 1), patch.scale, extras=self._extras[source])
        if len(weight.shape) == 2 and result.identity == weight.permute((1, 0)).identity:
            return Update(repeated(right.permute((1, 0)), 1), repeated(left.permute((1, 0)), 1), patch.scale)
        return None

    def _factored(self, key: str, sources: list[str], after: TensorRecord, before: TensorRecord) -> Update | None:
        """None where the rules leave no part of an update in the result."""
        patches = [patch for source in sources for patch in self._patches[source]]
        from_matrices = all(len(self._fit.base.shapes[source]) == 2 for source in sources)
        is_many = is_stack(key, after.shape) or (len(after.shape) == 3 and from_matrices and min(after.shape[1:]) > 1)
        # A convolution whose axes change places has the rank once for each position of its kernel.
        most = sum(patch.right.shape[0] * prod(patch.right.shape[2:]) for patch in patches)
        spectra = spectra_of(after, before, most, is_stack=is_many) if len(after.shape) >= 2 else []
        if not (spectra and relative_error(spectra, most) <= _LARGEST_ERROR):
            raise CheckpointError(
                f"{self._name} cannot be ported to {key}: the update of {listed(sources)} holds NaN, or the rules mix "
                "its rows and columns so that it has no low rank there. Merge first, and then port the merged model."
            )
        rank = max(_rank(spectrum, most) for spectrum in spectra)
        if not rank and not any(len(self._patches[source]) == 1 for source in sources):
            return None
        like = replace_record(after, dtype="float64" if patches[0].left.dtype == "float64" else "float32")
        return update_of(spectra, like, rank or patches[0].right.shape[0], patches[0].scale or 1.0, is_stack=is_many)

    def _result(self, records: Tensors) -> Checkpoint:
        """The ported base, with what says how its layers store their weights."""
        if self._plan.target is not None:
            records = {key: self._model.records.get(key, record) for key, record in records.items()}
        name = f"the ported {self._plan.source.name}"
        return Checkpoint(Contents({MAIN_GROUP: records}, name=name, sidecars=self._model.contents.sidecars))

    def _prefix(self, updates: dict[str, Update]) -> str:
        """An adapter for a whole pipeline stays one. Any other is for one model, as PEFT's are."""
        parts = {split_part(module.path)[0] for module in self._draft.modules} - {""}
        first = self._fit.placements[0]
        inner, key = split_part(first.module.path)[1], first.weights[0].pieces[0].key
        # GPT-2 has a module named transformer, which is then no part.
        is_one_model = self._fit.base.config.model_type or key.replace(".", "_").startswith(inner.replace(".", "_"))
        has_parts = parts and {split_part(weight_path(key))[0] for key in updates} <= parts
        return "" if has_parts and not is_one_model else PEFT_PREFIX


def _does_something(rule: Rule) -> bool:
    return rule.template is not None or bool(rule.ops)


def _rank(spectrum: Spectrum, most: int) -> int:
    noise = max(_NEGLIGIBLE * spectrum.values.max(initial=0), sqrt(spectrum.lost(most)))
    return int((spectrum.values[:most] > noise).sum())


def _wide(record: TensorRecord) -> TensorRecord:
    """In float64, so that a small update is not lost beside its weight. A model with no values counts as zeros."""
    if not is_floating(record.dtype):
        return record
    return Cast("float64").apply(record) if record.blob else zeros_like(replace_record(record, dtype="float64"))
