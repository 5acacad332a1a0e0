"""Whether an adapter fits a base, and what merging the two would change."""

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
from ckpt_widgets.lora.merging.prefix_rules import names_a_tower, names_agree, prefix_rule, tower_prefixes
from ckpt_widgets.lora.merging.variants import Rework, place_variants
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.modules import ERROR, INFO, WARNING, Note
from ckpt_widgets.lora.scanning.assumptions import Assumptions, layout_assumptions
from ckpt_widgets.lora.scanning.summary import problem_notes, rank_notes
from ckpt_widgets.model.config import VOCABULARY
from ckpt_widgets.model.config_fit.head import is_in_task_head
from ckpt_widgets.model.names.adapters import SAVED_COPY, TOKENS, key_in_base, unwrap
from ckpt_widgets.model.names.kinds import EMBEDDING, kind_of
from ckpt_widgets.model.names.pipeline_parts import split_part
from ckpt_widgets.model.names.words import weight_path

UNSUPPORTED = "unsupported"

_FOREIGN_TENSORS = {
    "lora_E": "AdaLoRA",
    "lora_mid": "LoCon with a Tucker core",
    "oft_": "OFT",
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
    adapter: AdapterIndex
    base: Base
    placements: list[Placement]
    replacements: list[Replacement]
    reworks: list[Rework]
    rule: str  # rule text that fixes the adapter's keys
    untie: bool  # whether an update leaves alone the layers that are tied to its own

    @property
    def ok(self) -> bool:
        """Whether the two can be merged as they are."""
        return not self.errors

    @property
    def errors(self) -> list[str]:
        return [note.text for note in self.notes if note.level == ERROR]

    @property
    def assumptions(self) -> Assumptions:
        ways = (True in each.ways for each in self.placements if each.status == OK and each.module.is_peft_fused)
        return layout_assumptions(self.adapter, next(ways, None))

    @cached_property
    def changed_keys(self) -> list[str]:
        """The base's tensors that get an update. Those that are replaced whole are not among them."""
        weights = (weight for each in self.placements if each.status == OK for weight in each.weights)
        reworked = (each.key for each in self.reworks if each.status == OK)
        return list(dict.fromkeys([*(piece.key for weight in weights for piece in weight.pieces), *reworked]))

    @cached_property
    def vocabulary(self) -> tuple[int, int] | None:
        """Its size in the base and in the adapter, if those differ."""
        size = self.base.config.size(VOCABULARY)
        for each in self.replacements:
            old, new = self.base.records.get(each.key), each.record
            if old and len(old.shape) == len(new.shape) == 2 and old.shape[0] == size != new.shape[0]:
                return old.shape[0], new.shape[0]
        return None

    @cached_property
    def unsaved_rows(self) -> dict[str, int]:
        """What PEFT leaves out of a resized vocabulary, with its axis of tokens: a bias, or a table that is unused."""
        if self.vocabulary is None:
            return {}
        records, (size, _), saved = self.base.records, self.vocabulary, set[str]()
        for each in self.replacements:
            saved.update([each.key] if each.is_own_copy or each.key not in records else self.base.tied(each.key))
        unsaved = {key: record.shape for key, record in records.items() if key not in saved}
        # The bias of another layer may have that size by chance.
        layers = set(map(weight_path, unsaved))
        axes = {}
        for key, shape in unsaved.items():
            if key.endswith("bias") and key.rpartition(".")[0] not in layers and shape in ((size,), (1, size)):
                axes[key] = len(shape) - 1
            elif key.endswith("shared.weight") and set(self.base.tied(key)) - saved == {key}:
                axes[key] = 0
        return axes

    @cached_property
    def tie_warning(self) -> str:
        """Trained tokens are left out: PEFT shares those with a tied head while it trains."""
        tokens = {each.key for each in self.reworks if each.variant.method == TOKENS}
        classes = (self.base.tied(key) for key in self.changed_keys if key not in tokens)
        tied = next((keys for keys in classes if len(keys) > 1), None)
        if not tied or self.untie:
            return ""
        return (
            f"{' and '.join(tied)} are tied, so an update of one changes both, as in PEFT's merge. In training it "
            "changed only its own layer: to get the trained model, pass adapter_untie=True"
        )

    @cached_property
    def frame(self) -> pd.DataFrame:
        rows = [
            (each.module.path, each.weights[0].pieces[0].key if each.weights else "", each.status, each.hint)
            for each in self.placements
        ]
        rows += [(each.variant.path, each.key, each.status, each.hint) for each in self.reworks]
        rows += [(each.source, each.key, each.status, each.hint) for each in self.replacements]
        return pd.DataFrame(rows, columns=["module", "key", "status", "hint"])

    @cached_property
    def notes(self) -> list[Note]:
        statuses = {each.variant.path: each.status for each in self.reworks}
        statuses |= {f"{each.module.path} {each.module.name}": each.status for each in self.placements}
        for each in self.placements:  # a pair with a DoRA scale or a difference for its bias is one module
            statuses.pop(each.module.path, None)
        matched, total = sum(status in (OK, INCOMPLETE) for status in statuses.values()), len(statuses)
        count = f"{matched:,} of {counted(total, 'module')} {'matches' if total == 1 else 'match'}"
        if not total and any(key.endswith(".on_input") for key in self.adapter.checkpoint):
            count = "It is the IA3 of LyCORIS, which cannot be merged here"
        if self.rule:
            count += f". The adapter's keys have another prefix than the base's; this rule fixes them: {self.rule}"
        notes = [Note(INFO if matched == total > 0 else ERROR, count)]
        if obstacle := self.adapter.config.obstacle:
            notes.append(Note(ERROR, obstacle.removesuffix(".")))
        notes += problem_notes(self.adapter.modules)
        if self.base.prefixes:
            swaps = listed(f"{old or 'its top'} as {new or 'the top'}" for old, new in self.base.prefixes.items())
            notes.append(Note(INFO, f"The adapter's keys have other prefixes than the base's. Took {swaps}"))
        return [*notes, *_about_misfits(self), *_about_scale(self), *_about_weights(self), *_about_saved(self)]


def fit_adapter(adapter: AdapterIndex, base: Checkpoint, *, untie: bool = False) -> Fit:
    """It reads the two indexes, and of the values only a row of a head that may be tied."""
    index = Base(base)
    paths = [each.path for each in adapter.changes]
    saved = [key for key in map(key_in_base, adapter.saved) if not is_in_task_head(key)]
    if not all(map(index.has, [*(unwrap(path)[0] for path in paths), *saved])):
        index.learn_aliases(adapter.checkpoint.contents.aliases)
        paths = [index.aliases.get(unwrap(path)[0], path) for path in paths]
    index.prefixes = _known_prefixes(paths, adapter, index)
    replacements = list(_find_replacements(adapter, index))
    for each in replacements:  # an update lands on the resized embedding
        if each.status == OK and each.key in index.records:
            for key in [each.key] if each.is_own_copy else index.tied(each.key):
                index.shapes[key] = each.record.shape
    placements = [] if adapter.is_plain else place_modules(adapter, index)
    reworks = list(place_variants(adapter, index))
    is_astray = MISSING in {each.status for each in placements} | {each.status for each in reworks}
    return Fit(adapter, index, placements, replacements, reworks, prefix_rule(paths, index) if is_astray else "", untie)


def _known_prefixes(paths: list[str], adapter: AdapterIndex, base: Base) -> dict[str, str]:
    """Those that are no guess. One prefix on all keys may as well mean another model, so that only gets a rule."""
    prefixes = tower_prefixes(paths, base)
    strays = [
        path for path in (unwrap(path)[0] for path in paths) if path.startswith(tuple(prefixes)) and not base.key(path)
    ]
    has_towers = (
        len(prefixes) > 1 or len(strays) < len(paths) or any(map(names_a_tower, (*prefixes, *prefixes.values())))
    )
    if has_towers and all(names_agree(old, new) for old, new in prefixes.items()):
        return prefixes
    # GPT-2 has a module named transformer, so that is a pipeline's part only if something else says so.
    (part, *other_parts) = {split_part(path)[0] for path in paths} or {""}
    is_part = part not in ("", "transformer") or part in adapter.config.parts or base.config.is_diffusers
    return prefixes if is_part and not other_parts and prefixes == {f"{part}.": ""} else {}


def _find_replacements(adapter: AdapterIndex, base: Base) -> Iterator[Replacement]:
    for source, record in adapter.saved.items():
        key = base.prefixed(key_in_base(source))
        key = base.any_key(key) or key
        is_copy = bool(SAVED_COPY.search(source)) or any(_is_inside(source, name) for name in _saved_names(adapter))
        yield Replacement(source, key, record, is_copy, *_judge(key, record, base, is_copy=is_copy))


def _saved_names(adapter: AdapterIndex) -> list[str]:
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
    is_vocabulary = not set(shape[:1]).isdisjoint(base.config.sizes(VOCABULARY))
    has_a_row_a_token = is_vocabulary or kind_of(key, base.records) == EMBEDDING or "lm_head" in key
    if shape[1:] == record.shape[1:] and len(shape) == len(record.shape) and (is_copy or has_a_row_a_token):
        return OK, f"resized from {shape[0]:,} to {record.shape[0]:,} rows"
    return SHAPE_MISMATCH, f"it is {list(record.shape)}, and the base's is {list(shape)}"


def _about_misfits(fit: Fit) -> Iterator[Note]:
    misfits = [(each.module.name, each.status, each.hint) for each in fit.placements if each.status != INCOMPLETE]
    misfits += [(f"{each.variant.path} ({each.variant.method})", each.status, each.hint) for each in fit.reworks]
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
    if fit.tie_warning:
        yield Note(WARNING, fit.tie_warning)
    quantized = base.checkpoint.quantized
    if refusal := next((weight.refusal for weight in quantized.values() if weight.refusal), ""):
        yield Note(ERROR, f"The base cannot be dequantized. {refusal.removesuffix('.')}")
    elif quantized:
        schemes = listed(sorted({weight.scheme for weight in quantized.values()}))
        yield Note(INFO, f"The base is quantized ({schemes}), so a merge dequantizes all of it first")
    for key in fit.changed_keys:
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
        if keys := [
            f"{each.key} ({each.hint})" if each.hint else each.key for each in whole if each.is_own_copy == is_copy
        ]:
            yield Note(INFO, f"{label} replaces {counted(len(keys), 'tensor')}: {listed(keys)}")
    if fit.unsaved_rows:
        yield Note(INFO, f"The adapter lacks {listed(fit.unsaved_rows)}, so a new token's value there is 0")
    for name in _saved_names(fit.adapter):
        is_saved = any(_is_inside(each.source, name) for each in fit.replacements)
        if not is_saved and any(_is_inside(key, name) for key in fit.base.records):
            yield Note(ERROR, f"modules_to_save lists {name}, but the adapter holds none of its tensors. Save it again")
