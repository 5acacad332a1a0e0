"""Writing an adapter in the spelling of PEFT, diffusers or kohya."""

import os
from collections.abc import Iterator
from dataclasses import replace
from math import isclose
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.export import ExportReport, export_tensors
from ckpt_widgets.export.destination import find_destination
from ckpt_widgets.lora.editing.draft import (
    UNSTATED,
    VERSION_BY_ORIENTATION,
    Draft,
    header_entry,
    in_memory,
    uneven_experts,
    with_factors,
)
from ckpt_widgets.lora.reading.config import AdapterConfig
from ckpt_widgets.lora.reading.modules import FUSED, PER_EXPERT, STACKED, Module
from ckpt_widgets.model.names.adapters import PEFT_PREFIX, SAVED_COPY, unwrap
from ckpt_widgets.model.names.pipeline_parts import is_flattened, kohya_path, likely_part, split_part
from ckpt_widgets.model.names.words import projection_of
from ckpt_widgets.plan.warning import warn_caller

STYLES = ("peft", "diffusers", "kohya")

_LEAVES = {"A": "lora_A.weight", "B": "lora_B.weight", "bias": "lora_B.bias", "magnitude": "lora_magnitude_vector"}
_TABLE_LEAVES = _LEAVES | {"A": "lora_embedding_A", "B": "lora_embedding_B"}
_KOHYA_LEAVES = {"A": "lora_down.weight", "B": "lora_up.weight", "magnitude": "dora_scale"}
_FILE_IN_A_FOLDER = "pytorch_lora_weights.safetensors"  # the name that diffusers looks for
_FOR_TRANSFORMERS = ("auto_mapping", "task_type", "base_model_name_or_path", "modules_to_save", "peft_version")


def export_styled(
    name: str, draft: Draft, path: str | os.PathLike[str], style: str | None, **options: Any
) -> ExportReport:
    """`style=None` keeps the adapter's own keys and layout."""
    if style is not None and style not in STYLES:
        raise CheckpointError(f"style={style!r} is no style. Pick one of: {', '.join(STYLES)}.")
    if style in ("peft", "diffusers") and (flat := [each.path for each in draft.modules if is_flattened(each.path)]):
        raise CheckpointError(
            f"{name} cannot be written for {style}: kohya's names, such as {flat[0]}, do not say where their dots "
            "were. Resolve them against the base first: adapter.through(Converter(base))."
        )
    is_folder = find_destination(path, None, sharded=False).is_folder
    if style is None:
        return _write(name, draft, path, [], is_folder=is_folder, **options)
    if style == "peft":
        return _export_peft(name, draft, Path(path), is_folder=is_folder, **options)
    styled, notes = _for_pipeline(name, draft, style)
    file = Path(path) / _FILE_IN_A_FOLDER if is_folder else path
    return _write(name, styled, file, notes, is_folder=False, **options)


def parts_of(draft: Draft) -> list[tuple[str, str]]:
    """Each module's part of a pipeline, and its path in there. An adapter of one bare model gets the likely part."""
    split = [_split(module.path) for module in draft.modules]
    likely = likely_part([path for part, path in split if not part], draft.settings)
    return [(part or likely, path) for part, path in split]


def _split(path: str) -> tuple[str, str]:
    return ("", path.removeprefix(PEFT_PREFIX)) if path.startswith(PEFT_PREFIX) else split_part(path)


def _export_peft(name: str, draft: Draft, path: Path, *, is_folder: bool, **options: Any) -> ExportReport:
    """PEFT wraps one model, so each part of a pipeline gets a folder."""
    settings, notes = _stated_settings(draft)
    modules = [
        each
        for module in draft.modules
        for each in ([module] if module.is_peft_fused else _one_by_one(name, module, draft))
    ]
    if unnamed := [module.name for module in modules if module.kind == FUSED and not module.parameter]:
        raise CheckpointError(
            f"{name} cannot be written for PEFT: nothing says which parameter {listed(unnamed)} is for. "
            "Resolve it against the base first: adapter.through(Converter(base))."
        )
    if uneven := uneven_experts(modules):
        notes.append(
            f"transformers 5 fuses most models' experts, and PEFT then needs a pair of one rank and scale for each "
            f"expert, on both gate and up. That is not so for {listed(uneven)}. For such a model, export "
            "adapter.through(Converter(model)) with the loaded model."
        )
        warn_caller(notes[-1])
    parts = dict.fromkeys(_split(module.path)[0] for module in modules)
    if len(parts) > 1 and not is_folder:
        raise CheckpointError(
            f"{name} adapts {listed(parts)}, and PEFT needs a folder for each. Name a folder, not {path}."
        )
    if len(parts) > 1:
        notes.append(f"PEFT wraps one model at a time, so there is a folder for each of {listed(parts)}.")
    reports = []
    for part in parts:
        own = [module for module in modules if _split(module.path)[0] == part]
        styled = _respelled(draft, {each.path: (each, PEFT_PREFIX + _split(each.path)[1]) for each in own}, _LEAVES)
        whole = (key for key in draft.whole_keys if len(parts) == 1 or _split(key)[0] == part)
        styled.others.update({PEFT_PREFIX + _split(SAVED_COPY.sub("", key))[1]: draft.others[key] for key in whole})
        styled = replace(styled, settings=settings)
        place = path / (part or "model") if len(parts) > 1 else path
        reports.append(_write(name, styled, place, notes, is_folder=is_folder, **options))
    if len(reports) == 1:
        return reports[0]
    files = tuple(file for report in reports for file in report.files)
    tensors, nbytes = sum(each.tensors for each in reports), sum(each.nbytes for each in reports)
    return replace(reports[0], path=reports[0].path.parent, files=files, tensors=tensors, nbytes=nbytes)


def _stated_settings(draft: Draft) -> tuple[dict[str, Any], list[str]]:
    """PEFT's config cannot leave open what another kind of file did."""
    settings = {name: value for name, value in draft.settings.items() if (name, value) not in UNSTATED.items()}
    if draft.settings.get("peft_version") != UNSTATED["peft_version"]:
        return settings, []
    settings["peft_version"] = VERSION_BY_ORIENTATION["standard"]
    is_assumed = any(module.is_peft_fused for module in draft.modules)
    return settings, ["Nothing says which PEFT wrote the fused experts; assumed 0.19 or later."] if is_assumed else []


def _for_pipeline(name: str, draft: Draft, style: str) -> tuple[Draft, list[str]]:
    draft = replace(draft, modules=[each for module in draft.modules for each in _one_by_one(name, module, draft)])
    places, notes = parts_of(draft), []
    if assumed := [part for each, (part, _) in zip(draft.modules, places, strict=True) if not _split(each.path)[0]]:
        notes.append(f"The keys name no part of a pipeline; took them for those of its {assumed[0]}.")
    if left := draft.whole_keys:
        notes.append(
            f"{style} holds only factors, so {counted(len(left), 'whole tensor')} stayed behind: {listed(left)}."
        )
        warn_caller(notes[-1])
    if style == "kohya" and (odd := [each.name for each in draft.modules if each.is_embedding or "bias" in each.keys]):
        raise CheckpointError(
            f"{name} cannot be written for kohya, which has no form for {listed(odd)}. Use style='peft'."
        )
    has_many_encoders = any(part == "text_encoder_2" for part, _ in places)
    paths = {}
    for module, (part, path) in zip(draft.modules, places, strict=True):
        if style == "diffusers":
            paths[module.path] = module, f"{part}.{path}"
        elif is_flattened(module.path):
            paths[module.path] = module, module.path
        else:
            paths[module.path] = module, kohya_path(part, unwrap(path)[0], has_many_encoders=has_many_encoders)
    styled = _respelled(draft, paths, _KOHYA_LEAVES if style == "kohya" else _LEAVES)
    if style == "kohya":
        for limit in _limits_in_diffusers(draft, places):
            notes.append(f"diffusers {limit}. For diffusers, use style='diffusers'.")
            warn_caller(notes[-1])
        return _with_alphas(styled, notes), notes
    settings = {key: value for key, value in _stated_settings(draft)[0].items() if key not in _FOR_TRANSFORMERS}
    return replace(styled, settings=settings), notes


def _limits_in_diffusers(draft: Draft, places: list[tuple[str, str]]) -> Iterator[str]:
    """What its reader of kohya's files does wrong with this adapter."""
    if any("magnitude" in module.keys for module in draft.modules):
        yield "ignores the dora_scale of a kohya file"
    if any(part == "transformer" for part, _ in places):
        yield "may not load a kohya file of a transformer under these module names"
    for encoder in dict.fromkeys(part for part, _ in places if part.startswith("text_encoder")):
        attention = [path for part, path in places if part == encoder and "self_attn" in path]
        if attention and not any(path.endswith("out_proj") for path in attention):
            yield f"passes over the attention of {encoder} in a kohya file that has no out_proj"


def _respelled(draft: Draft, paths: dict[str, tuple[Module, str]], leaves: dict[str, str]) -> Draft:
    """These modules, each under its new path, and with none of the tensors that are held whole."""
    modules, others = [], {}
    for module, path in paths.values():
        own = _TABLE_LEAVES if module.is_embedding else leaves
        keys = {role: f"{path}.{own[role]}" for role in module.keys if role != "alpha"}
        for role in keys.keys() - {"A", "B"}:
            others[keys[role]] = _vector(draft.others[module.keys[role]], module, keys[role])
        modules.append(
            replace(with_factors(module, module.views["A"], module.views["B"], module.scale), path=path, keys=keys)
        )
    return replace(draft, modules=modules, others=others)


def _vector(record: TensorRecord, module: Module, key: str) -> TensorRecord:
    """kohya's dora_scale has an axis for each of the weight's."""
    if not key.endswith(_KOHYA_LEAVES["magnitude"]):
        return record
    return reshaped(record, (record.numel, *(1 for _ in module.views["A"].shape[2:])))


def _one_by_one(name: str, module: Module, draft: Draft) -> Iterator[Module]:
    """A pair for each expert of a stack, under the path that a model with a layer for each would have."""
    if module.kind not in (STACKED, FUSED):
        yield module
        return
    path = unwrap(module.path)[0]
    container, _, projection = f"{path}.{module.parameter}".rstrip(".").rpartition(".")
    if module.is_peft_fused:
        is_turned = AdapterConfig(draft.settings, name, is_peft=True).takes_experts_inputs_first
        if is_turned or not module.parameter:
            raise CheckpointError(
                f"{name} cannot be written expert by expert: only the base says which weights {module.name} changes, "
                "and which way round. Resolve it first: adapter.through(Converter(base))."
            )
    if "expert" not in container.rpartition(".")[2]:
        container = f"{container}.experts".lstrip(".")
    prefix = PEFT_PREFIX if module.path.startswith(PEFT_PREFIX) else ""
    for expert in range(module.count):
        own = f"{prefix}{container}.{expert}.{projection_of(projection)}"
        one = Module(own, own, PER_EXPERT, {role: f"{own}.{_LEAVES[role]}" for role in "AB"}, first_expert=expert)
        a, b = (module.views[role].narrow(0, expert, expert + 1) for role in "AB")
        yield with_factors(one, a, b, module.scale)


def _with_alphas(draft: Draft, notes: list[str]) -> Draft:
    """Each module gets its alpha as a tensor. diffusers reads one for each part, so any other is folded into B."""
    alphas = {each.path: (each.scale or 0.0) * each.rank for each in draft.modules}
    by_part: dict[str, list[float]] = {}
    for path, alpha in alphas.items():
        by_part.setdefault(split_part(path)[0], []).extend([alpha] if alpha else [])
    usual = {part: mode(own or [1.0]) for part, own in by_part.items()}
    modules, folded = [], 0
    for module in draft.modules:
        alpha, (a, b) = usual[split_part(module.path)[0]], (module.views[role] for role in "AB")
        if not isclose(alphas[module.path], alpha):
            wide: np.ndarray = read_array(b).astype(np.float64 if b.dtype == "float64" else np.float32)
            b, folded = in_memory(wide * (alphas[module.path] / alpha)), folded + 1
        keys = module.keys | {"alpha": f"{module.path}.alpha"}
        modules.append(replace(with_factors(module, a, b, alpha / module.rank), keys=keys))
    if folded:
        notes.append(f"Some loaders take one alpha for all modules, so that of {folded:,} was folded into lora_up.")
    return replace(draft, modules=modules, settings={})


def _write(
    name: str,
    draft: Draft,
    path: str | os.PathLike[str],
    notes: list[str],
    *,
    is_folder: bool,
    **options: Any,
) -> ExportReport:
    """A file alone has no config beside it, so it holds that in its metadata."""
    contents = draft.contents(name)
    if not is_folder:
        header = header_entry(draft.modules, draft.settings)
        contents, options = replace(contents, sidecars={}), options | {"metadata": header}
        if header and find_destination(path, None, sharded=False).writer.name != "safetensors":
            raise CheckpointError(f"{path} could not hold the adapter's scale. Name a .safetensors file, or a folder.")
    return export_tensors(contents.weights, path, source=Checkpoint(contents), notes=notes, **options)
