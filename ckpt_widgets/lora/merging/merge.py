"""Merging an adapter into its base, as a lazy checkpoint."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import sqrt
from typing import Any

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.blobs import ArrayBlob
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted
from ckpt_widgets.export.report import MergeReport
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.merging.base import Base, Piece
from ckpt_widgets.lora.merging.fit import Fit, fit_adapter
from ckpt_widgets.lora.merging.placing import Patch, Placement
from ckpt_widgets.lora.merging.values import merged_record, rounding_error, wide_dtype
from ckpt_widgets.lora.merging.variants import Step, reworked_values
from ckpt_widgets.lora.reading.adapter import AdapterIndex, read_adapter
from ckpt_widgets.lora.reading.layout import Layout, repeated
from ckpt_widgets.lora.reading.modules import ERROR
from ckpt_widgets.lora.reading.whole_model import adapter_half, base_half, holds_base
from ckpt_widgets.lora.scanning.scan import scan_experts
from ckpt_widgets.lora.scanning.summary import non_finite_notes
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE, VOCABULARY
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.model.quantization.plain import plain_config, plain_metadata
from ckpt_widgets.model.ties import heads, tie_scales_output
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.warning import warn_caller
from ckpt_widgets.rules.ops.layout import Pad

_ELEMENTS_TO_MEASURE = 2**24
_USUAL_FLOATS = ("bfloat16", "float16", "float32")
_ONE = TensorRecord("float32", (1, 1), ArrayBlob(np.ones((1, 1), np.float32)))


@dataclass(frozen=True)
class _Change:
    """What becomes of one weight, under all the keys that are tied to it."""

    keys: list[str]
    weight: TensorRecord
    patches: list[Patch]
    dtype: str
    steps: list[Step] = field(default_factory=list)  # they follow the patches

    def record(self, dtype: str) -> TensorRecord:
        if self.steps:
            patched = replace(self, steps=[]).record(wide_dtype(self.weight.dtype))
            rework = partial(reworked_values, self.keys[0], patched, self.steps, dtype)
            return computed_record(
                rework,
                dtype,
                self.weight.shape,
                file=self.weight.blob.name if self.weight.blob else "",
                backend=self.weight.backend,
            )
        if not self.patches and dtype == self.weight.dtype:
            return self.weight
        return merged_record(self.keys[0], self.weight, self.patches, dtype)


class Merge:
    def __init__(self, fit: Fit) -> None:
        self._fit, self.adapter = fit, fit.adapter.checkpoint
        self._changes = _plan_changes(fit)
        self.checkpoint = self._build(is_wide=False)

    @cached_property
    def wide(self) -> Checkpoint:
        """`checkpoint` before its sums are rounded to the base's dtype."""
        return self._build(is_wide=True)

    def report(self, dtype: str | None = None) -> MergeReport:
        """`dtype` is what the merged weights are written in, if not the base's."""
        fit, patched = self._fit, [change for change in self._changes if change.patches]
        modules = len(fit.placements) + len(
            {each.path for each in fit.adapter.variants} - {each.path for each in fit.adapter.modules}
        )
        notes = [f"Merged {counted(modules, 'module')} of {self.adapter.name}."]
        notes += [f"{text}." for text in (*(note.text for note in fit.notes[1:]), fit.assumptions.text) if text]
        changed = {
            *(
                key
                for each in self._changes
                if each.patches or each.steps
                for key in each.keys
                if key in self.checkpoint
            ),
            *(each.key for each in fit.replacements),
        }
        narrow = [each for each in patched if (dtype or each.dtype) not in ("float32", "float64")]
        sample = narrow[:: sum(each.weight.numel for each in narrow) // _ELEMENTS_TO_MEASURE + 1]
        sums = np.array([(0, 0), *(rounding_error(each.weight, each.patches, dtype or each.dtype) for each in sample)])
        error, update = sums.sum(axis=0)
        loss = sqrt(error / update) if update else 0.0
        if sample:
            measured = f" (measured on {len(sample):,} of {len(narrow):,} weights)" * (len(sample) < len(narrow))
            notes.append(
                f"The update was added in float32. Rounding to {dtype or sample[0].dtype} lost {loss:.1%} of it"
                f"{measured}; export with dtype='float32' to keep it all."
            )
        return MergeReport(modules, len(fit.replacements), loss, notes, len(changed))

    def _build(self, *, is_wide: bool) -> Checkpoint:
        base = self._fit.base
        records = dict(base.records)
        for change in self._changes:
            is_widened = is_wide and is_floating(change.dtype)
            dtype = wide_dtype(change.weight.dtype) if change.patches or change.steps else change.weight.dtype
            records |= dict.fromkeys(change.keys, change.record(dtype if is_widened else change.dtype))
        parted = {key for key, to in base.ties.items() if records[key].identity != records[to].identity}
        for key in base.implied.keys() - parted:
            del records[key]

        contents = base.checkpoint.contents
        meta = {key: value for key, value in plain_metadata(contents.meta).items() if key not in parted}
        sidecars = {name: values for name, values in contents.sidecars.items() if name != ADAPTER_CONFIG_FILE}
        if base.config:
            sidecars[CONFIG_FILE] = meta["config"] = _merged_config(self._fit, is_untied=bool(heads(parted)))
        groups = contents.groups | {base.checkpoint.group: records}
        # Its own stamp, or it would compare equal to the base.
        return Checkpoint(replace(contents, groups=groups, meta=meta, sidecars=sidecars, stamps=[object()]))


def merge_adapter(
    base: Checkpoint,
    adapter: Any,
    *,
    scale: float | None = None,
    rules: str = "",
    layout: Mapping[str, Any] | None = None,
    untie: bool = False,
) -> Merge:
    """Refuses all that would not give the adapted model's weights. `rules` rename or drop the adapter's keys."""
    try:
        chosen = Layout(**layout or {})
    except TypeError as error:
        raise CheckpointError(f"adapter_layout takes order, orientation, shared and experts ({error}).") from error
    adapter = as_checkpoint(adapter)
    if adapter == base and holds_base(base):
        base, adapter = base_half(base), adapter_half(adapter)
    parsed = read_renamed(adapter, rules, chosen, base=base, scale=scale)
    fit = fit_adapter(parsed, base, untie=untie)
    causes = fit.errors or _faults_in_values(parsed, fit)
    if causes:
        lines = "".join(f"\n- {cause}" for cause in causes)
        advice = f"\nPass adapter_rules={fit.rule!r}." if fit.rule else ""
        raise CheckpointError(f"{parsed.checkpoint.name} cannot be merged into {base.name}:{lines}{advice}")
    if fit.tie_warning:
        warn_caller(f"{fit.tie_warning}.")
    return Merge(fit)


def read_renamed(
    source: Any, rules: str, layout: Layout, *, base: Checkpoint | None, scale: float | None
) -> AdapterIndex:
    """The adapter under the keys that `rules` give. Its config still speaks of the old ones."""
    checkpoint, former_keys = as_checkpoint(source), {}
    if rules:
        conversion = Plan(checkpoint, rules=rules).convert()
        former_keys = {key: sources[0] for key, sources in conversion.sources.items() if sources}
        checkpoint = Checkpoint(replace(checkpoint.contents, groups={checkpoint.group: conversion.records}))
    return read_adapter(checkpoint, layout, base=base, scale=scale, former_keys=former_keys)


def _faults_in_values(adapter: AdapterIndex, fit: Fit) -> list[str]:
    if adapter.variants and not adapter.modules:
        return [note.text for note in non_finite_notes(adapter)]
    scan = scan_experts(adapter)
    if faults := [note.text for note in scan.notes if note.level == ERROR]:
        return faults
    changes_something = (
        scan.table["norm"][scan.table["matrix"] == "BA"].any()
        or adapter.variants
        or any(module.keys.keys() & {"bias", "magnitude"} for module in adapter.modules)
        or any(_differs(each.record, fit.base.records.get(each.key)) for each in fit.replacements)
    )
    return [] if changes_something else ["The merge would change nothing: the adapter is untrained, or its scale is 0"]


def _differs(record: TensorRecord, stored: TensorRecord | None) -> bool:
    if stored is None or stored.shape != record.shape:
        return True
    values = read_array(stored)
    return not np.array_equal(read_array(record).astype(values.dtype), values)


def _plan_changes(fit: Fit) -> list[_Change]:
    base = fit.base
    copies = {each.key for each in fit.replacements if each.is_own_copy}
    if fit.untie:
        copies |= set(fit.changed_keys)
    usual_float = _usual_float(base)
    changes: dict[str, _Change] = {}

    def change(key: str, weight: TensorRecord | None = None) -> _Change:
        is_alone = key in copies or key not in base.records
        keys = [key] if is_alone else [other for other in base.tied(key) if other not in copies]
        if keys[0] not in changes or weight is not None:
            stored = base.records.get(key, weight)
            assert stored is not None
            is_packed = base.implied.get(key, key) in base.unpacked or stored.dtype.startswith("float8")
            changes[keys[0]] = _Change(keys, weight or stored, [], usual_float if is_packed else stored.dtype)
        return changes[keys[0]]

    for key in base.unpacked:
        change(key)
    for each in fit.replacements:
        change(each.key, each.record)
    if fit.vocabulary:
        for key, axis in fit.unsaved_rows.items():
            change(key, _at_length(base.records[key], axis, fit.vocabulary[1]))
    for placement in fit.placements:
        for patch in _patches(placement, fit):
            change(patch.piece.key).patches.append(patch)
    for rework in fit.reworks:
        change(rework.key).steps.extend(filter(None, [rework.step]))
    return list(changes.values())


def _at_length(record: TensorRecord, axis: int, length: int) -> TensorRecord:
    return Pad(axis, length).apply(record) if length > record.shape[axis] else record.narrow(axis, 0, length)


def _patches(placement: Placement, fit: Fit) -> list[Patch]:
    records: Tensors = fit.adapter.checkpoint.records
    keys, weight = placement.module.keys, placement.weights[0]
    outputs = placement.module.views["B"].shape[1]
    for role in keys.keys() & {"magnitude", "bias"}:
        if records[keys[role]].numel != outputs or placement.module.count > 1:
            shape = list(records[keys[role]].shape)
            raise CheckpointError(f"{keys[role]} has shape {shape}, for {outputs:,} outputs. Save the adapter again.")
    patches = placement.patches(records[keys["magnitude"]] if "magnitude" in keys else None)
    if "bias" in keys:
        piece = Piece(f"{weight_path(weight.pieces[0].key)}.bias", None, 0, outputs)
        column = repeated(records[keys["bias"]], 1).permute((1, 0))
        patches.append(Patch(piece, column, _ONE, patches[0].scale, None, is_transposed=False))
    return patches


def _usual_float(base: Base) -> str:
    """The dtype of the weights that were left unquantized."""
    sizes: Counter[str] = Counter({"float32": 0})
    for key, record in base.records.items():
        if record.dtype in _USUAL_FLOATS and key not in base.unpacked:
            sizes[record.dtype] += record.numel
    return sizes.most_common(1)[0][0]


def _merged_config(fit: Fit, *, is_untied: bool) -> dict[str, Any]:
    config = plain_config(fit.base.config.values)
    if is_untied and not tie_scales_output(fit.base.config):
        config["tie_word_embeddings"] = False
    if fit.vocabulary:
        old, new = fit.vocabulary
        config |= {name: new for name, size in config.items() if name.endswith(VOCABULARY) and size == old}
    return config
