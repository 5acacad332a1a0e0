"""Whether an adapter fits a base, and what merging the two would change."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.lora.merging.base import Base
from ckpt_widgets.lora.merging.placing import (
    INCOMPLETE,
    MISSING,
    OK,
    SHAPE_MISMATCH,
    Placement,
    place_modules,
)
from ckpt_widgets.lora.merging.prefix_rules import prefix_rule
from ckpt_widgets.lora.reading.adapter import Adapter
from ckpt_widgets.lora.reading.modules import ERROR, INFO, WARNING, Note
from ckpt_widgets.lora.scanning.assumptions import Assumptions, layout_assumptions
from ckpt_widgets.lora.scanning.summary import problem_notes, rank_notes
from ckpt_widgets.model.adapter_names import unwrap
from ckpt_widgets.model.kinds import EMBEDDING, kind_of
from ckpt_widgets.model.words import weight_path

UNSUPPORTED = "unsupported"

_SAVED_COPY = re.compile(r"\.modules_to_save\.[^.]+(?=\.)")
_FOREIGN_TENSORS = {
    "lora_E": "AdaLoRA",
    "lora_mid": "LoCon with a Tucker core",
    "dora_scale": "kohya's DoRA (dora_scale)",
    "hada_": "LoHa",
    "lokr_": "LoKr",
    "oft_": "OFT",
    "ia3_": "IA3",
    "trainable_tokens": "trainable tokens",
    "lora_": "an unknown variant of LoRA",
}


@dataclass(frozen=True)
class Replacement:
    """A whole tensor that the adapter carries: a module of modules_to_save, a bias, a resized embedding."""

    source: str  # its key in the adapter
    key: str
    record: TensorRecord
    is_own_copy: bool  # one of modules_to_save, which no longer shares the base's weight with a tied layer
    status: str = OK
    hint: str = ""


@dataclass(frozen=True)
class Fit:
    adapter: Adapter
    base: Base
    placements: list[Placement]
    replacements: list[Replacement]
    rule: str  # rule text that fixes the adapter's keys

    @property
    def ok(self) -> bool:
        """Whether the two can be merged as they are."""
        return not any(note.level == ERROR for note in self.notes)

    @property
    def assumptions(self) -> Assumptions:
        ways = (True in each.ways for each in self.placements if each.status == OK and each.module.is_peft_fused)
        return layout_assumptions(self.adapter, next(ways, None))

    @cached_property
    def frame(self) -> pd.DataFrame:
        rows = [
            (each.module.path, each.weights[0].pieces[0].key if each.weights else "", each.status, each.hint)
            for each in self.placements
        ]
        rows += [(each.source, each.key, each.status, each.hint) for each in self.replacements]
        return pd.DataFrame(rows, columns=["module", "key", "status", "hint"])

    @cached_property
    def notes(self) -> list[Note]:
        matched = sum(each.status in (OK, INCOMPLETE) for each in self.placements)
        total = len(self.placements)
        count = f"{matched:,} of {counted(total, 'module')} match{'es' * (total == 1)}"
        if self.rule:
            count += f". The adapter's keys have another prefix than the base's; this rule mends them: {self.rule}"
        notes = [Note(INFO if matched == total > 0 else ERROR, count)]
        if obstacle := self.adapter.config.obstacle:
            notes.append(Note(ERROR, obstacle.removesuffix(".")))
        notes += problem_notes(self.adapter.modules)
        return [*notes, *_about_misfits(self), *_about_scale(self), *_about_weights(self), *_about_saved(self)]


def fit_adapter(adapter: Adapter, base: Checkpoint) -> Fit:
    """It reads the two indexes, and of the values only a row of a head that may be tied."""
    index = Base(base)
    replacements = list(_find_replacements(adapter, index))
    for each in replacements:  # an update lands on the resized embedding
        if each.status == OK and each.key in index.records:
            for key in [each.key] if each.is_own_copy else index.tied(each.key):
                index.shapes[key] = each.record.shape
    placements = [] if adapter.is_plain else place_modules(adapter, index)
    is_astray = any(each.status == MISSING for each in placements)
    rule = prefix_rule([module.path for module in adapter.modules], index) if is_astray else ""
    return Fit(adapter, index, placements, replacements, rule)


def _find_replacements(adapter: Adapter, base: Base) -> Iterator[Replacement]:
    used = {key for module in adapter.modules for key in module.keys.values()}
    for source, record in adapter.checkpoint.records.items():
        if source in used or ".original_module." in source or adapter.is_plain:
            continue
        key = unwrap(_SAVED_COPY.sub("", source))[0]
        if key not in base.records and key.endswith(".weight"):
            key = base.key(weight_path(key)) or key
        is_copy = bool(_SAVED_COPY.search(source)) or any(_is_inside(key, name) for name in _saved_names(adapter))
        yield Replacement(source, key, record, is_copy, *_judge(key, record, base, is_copy=is_copy))


def _saved_names(adapter: Adapter) -> list[str]:
    return adapter.config.names("modules_to_save")


def _is_inside(key: str, module: str) -> bool:
    return f"{module}." in key


def _judge(key: str, record: TensorRecord, base: Base, *, is_copy: bool) -> tuple[str, str]:
    shape = base.shapes.get(key)
    if shape is None and (variant := next((name for mark, name in _FOREIGN_TENSORS.items() if mark in key), "")):
        return UNSUPPORTED, f"it belongs to {variant}, which cannot be merged here"
    if record.numel == 0 and shape != record.shape:
        return INCOMPLETE, f"it is empty (shape {list(record.shape)}), probably saved before the shards were gathered"
    if shape is None:
        return (OK, "new") if is_copy else (MISSING, "the base has no such tensor, and it is not in modules_to_save")
    if shape == record.shape:
        return OK, ""
    has_a_row_a_token = kind_of(key, base.records) == EMBEDDING or "lm_head" in key
    if shape[1:] == record.shape[1:] and len(shape) == len(record.shape) and (is_copy or has_a_row_a_token):
        return OK, f"resized from {shape[0]:,} to {record.shape[0]:,} rows"
    return SHAPE_MISMATCH, f"it is {list(record.shape)}, and the base's is {list(shape)}"


def _about_misfits(fit: Fit) -> Iterator[Note]:
    misfits = [(each.module.name, each.status, each.hint) for each in fit.placements if each.status != INCOMPLETE]
    misfits += [(each.source, each.status, each.hint) for each in fit.replacements]
    groups: dict[str, list[tuple[str, str]]] = {}
    for name, status, hint in misfits:
        if status != OK and not (fit.rule and status == MISSING):
            groups.setdefault(status, []).append((name, hint))
    for (name, hint), *others in groups.values():
        yield Note(ERROR, f"{name}: {hint}" + (f" ({len(others):,} more like it)" if others else ""))


def _about_scale(fit: Fit) -> Iterator[Note]:
    yield from rank_notes(fit.adapter, ERROR)
    unknown = [each.module for each in fit.placements if each.status == OK and each.scale is None]
    if unknown and not fit.adapter.config.changes_formula:
        yield Note(
            ERROR,
            f"No config or alpha for {listed(module.name for module in unknown)}: scale unknown. A merge needs an "
            f"explicit scale, which is alpha / rank (the rank is {unknown[0].rank}): pass adapter_scale=",
        )


def _about_weights(fit: Fit) -> Iterator[Note]:
    base, placed = fit.base, [each for each in fit.placements if each.status == OK]
    keys = list(dict.fromkeys(piece.key for each in placed for weight in each.weights for piece in weight.pieces))
    if tied := next((base.tied(key) for key in keys if len(base.tied(key)) > 1), None):
        yield Note(WARNING, f"{' and '.join(tied)} are tied, so an update of one changes both, as in PEFT's merge")
    quantized = base.checkpoint.quantized
    if refusal := next((weight.refusal for weight in quantized.values() if weight.refusal), ""):
        yield Note(ERROR, f"The base cannot be dequantized. {refusal.removesuffix('.')}")
    elif quantized:
        schemes = listed(sorted({weight.scheme for weight in quantized.values()}))
        yield Note(INFO, f"The base is quantized ({schemes}), so a merge dequantizes all of it first")
    for key in keys:
        dtype = base.records[key].dtype
        if key not in base.unpacked and (not is_floating(dtype) or dtype.startswith("float4")):
            yield Note(ERROR, f"{key} is {dtype} with no scales that we know. Use the unquantized base")
            break
    for each in placed:
        key, roles = each.weights[0].pieces[0].key, each.module.keys
        if "bias" in roles and f"{weight_path(key)}.bias" not in base.records:
            yield Note(ERROR, f"{roles['bias']} cannot be merged, because {key} has no bias beside it")
            break
        if fit.adapter.config.values.get("use_dora") and "magnitude" not in roles:
            yield Note(ERROR, f"The config says DoRA, but {each.module.name} has no lora_magnitude_vector")
            break


def _about_saved(fit: Fit) -> Iterator[Note]:
    whole = [each for each in fit.replacements if each.status == OK]
    for label, is_copy in (("modules_to_save", True), ("The adapter also", False)):
        if keys := [each.key + f" ({each.hint})" * bool(each.hint) for each in whole if each.is_own_copy == is_copy]:
            yield Note(INFO, f"{label} replaces {counted(len(keys), 'tensor')}: {listed(keys)}")
    for name in _saved_names(fit.adapter):
        is_saved = any(_is_inside(each.key, name) for each in fit.replacements)
        if not is_saved and any(_is_inside(key, name) for key in fit.base.records):
            yield Note(ERROR, f"modules_to_save lists {name}, but the adapter holds none of its tensors. Save it again")
