"""An adapter in the making, and the checkpoint that holds it along with its ranks and scales."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from ckpt_widgets.core.blobs import ArrayBlob
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.lora.reading.adapter import AdapterIndex
from ckpt_widgets.lora.reading.config import FILE_SETTINGS, HEADER_ENTRY, SCALE_SETTINGS, uses_root
from ckpt_widgets.lora.reading.modules import FUSED, STACKED, Module
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE
from ckpt_widgets.model.names.adapters import PEFT_PREFIX, loaded_names
from ckpt_widgets.model.names.pipeline_parts import is_flattened, split_part

# A config's version says which way round PEFT's fused updates go.
VERSION_BY_ORIENTATION = {"transposed": "0.18.0", "standard": "0.19.0"}
# What PEFT's configs say by their silence, and other files leave open.
UNSTATED = {"fan_in_fan_out": None, "peft_version": "unknown"}
_ABOUT_SCALES = {HEADER_ENTRY, "adapter_config", "ss_network_alpha", "ss_network_dim", *chain(*FILE_SETTINGS.values())}
_ABOUT_MODULES = ("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern")


@dataclass(frozen=True)
class Draft:
    modules: list[Module]
    others: Tensors = field(default_factory=dict)  # magnitudes, biases, and tensors that are held whole
    settings: Mapping[str, Any] = field(default_factory=dict)  # the config, but for what the modules say
    origin: Contents | None = None  # whose metadata, tokenizer and other files go along

    @property
    def whole_keys(self) -> list[str]:
        used = {key for module in self.modules for key in module.keys.values()}
        return [key for key in self.others if key not in used]

    def contents(self, name: str) -> Contents:
        records: Tensors = {}
        for module in self.modules:
            records |= {module.keys[role]: _stored(module, role) for role in "AB"}
            if "alpha" in module.keys and module.scale is not None:
                records[module.keys["alpha"]] = in_memory(np.array(_alpha(module, self.settings), np.float32))
        config = config_for(self.modules, self.settings)
        origin = self.origin or Contents({})
        meta = {key: value for key, value in origin.meta.items() if key not in _ABOUT_SCALES}
        return replace(
            origin,
            groups={MAIN_GROUP: records | self.others},
            name=name,
            meta=meta,
            sidecars={ADAPTER_CONFIG_FILE: config},
            stamps=[object()],  # or it would compare equal to its origin
            nesting=None,
            made_of=(*origin.made_of, origin.weights),
        )


def draft_of(adapter: AdapterIndex, action: str, *, needs_scale: bool = True) -> Draft:
    """Refuses what is not whole pairs of factors. `action` completes "it cannot be ..."."""
    checkpoint, modules = adapter.checkpoint, adapter.modules
    causes = [f"it holds {variant.method}, which can only be merged" for variant in adapter.variants]
    causes += filter(None, [adapter.config.obstacle.removesuffix("."), *(module.problem for module in modules)])
    if needs_scale and (unknown := [module.name for module in modules if module.scale is None]):
        causes.append(f"nothing states the scale of {listed(unknown)}. Give it: Adapter(source, scale=alpha / rank)")
    if doubtful := [each.name for each in modules if adapter.is_rank_in_doubt(each)]:
        causes.append(
            f"the config's rank is not that of {listed(doubtful)}. Give the scale: Adapter(source, scale=...)"
        )
    if len({module.path for module in modules}) < len(modules):
        causes.append("it holds several adapters. Save each on its own")
    if causes:
        raise CheckpointError(f"{checkpoint.name} cannot be {action}: {causes[0]}.")
    extras = [key for module in modules for role, key in module.keys.items() if role in ("magnitude", "bias")]
    others = {key: checkpoint.records[key] for key in extras} | adapter.saved
    if adapter.layout.orientation != "auto":  # what was stated cannot be read off the shapes again
        modules = [replace(module, turned="") for module in modules]
    return Draft(modules, others, settings_of(adapter), checkpoint.contents)


def settings_of(adapter: AdapterIndex) -> dict[str, Any]:
    config = adapter.config
    settings = dict(config.values) if config.is_peft else dict(UNSTATED)
    if version := VERSION_BY_ORIENTATION.get(adapter.layout.orientation):
        settings["peft_version"] = version
    return settings


def with_factors(module: Module, a: TensorRecord, b: TensorRecord, scale: float | None) -> Module:
    """`a` is [experts, rank, in, ...] and `b` is [experts, out, rank, ...]."""
    return replace(module, views={"A": a, "B": b}, rank=a.shape[1], scale=scale, shared="", turned="", former_path="")


def in_memory(values: np.ndarray) -> TensorRecord:
    return TensorRecord(values.dtype.name, values.shape, ArrayBlob(np.asarray(values, order="C")))


def zeros_like(like: TensorRecord) -> TensorRecord:
    one = in_memory(np.zeros(1, NUMPY[like.dtype]))
    return TensorRecord(like.dtype, like.shape, one.blob, stride=(0,) * len(like.shape))


def config_for(modules: list[Module], settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """PEFT's config for just these modules, whose paths it knows without `prefix`."""
    named = _by_name(modules, prefix)
    alphas = {name: _alpha(each, settings) for name, each in named.items() if each.scale is not None}
    rank, rank_pattern = _usual_and_others({name: module.rank for name, module in named.items()})
    alpha, alpha_pattern = _usual_and_others(alphas) if len(alphas) == len(named) else (None, alphas)
    config = {
        name: value for name, value in settings.items() if name not in (*SCALE_SETTINGS, *_ABOUT_MODULES, "scale")
    }
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "use_rslora": uses_root(settings)}
    config |= {"rank_pattern": rank_pattern, "alpha_pattern": alpha_pattern}
    config["use_dora"] = any("magnitude" in module.keys for module in modules)
    # PEFT adapts an attention's out_proj along with the attention itself.
    layers = [name for name, each in named.items() if not (each.parameter or each.path.endswith("base_layer.out_proj"))]
    config["target_modules"] = layers
    for parameter, members in _by_loaded_parameter(named).items():
        layers += [target for target in members if target not in named]
        # PEFT sets the factors of gate and up side by side, and doubles the usual rank and alpha for them.
        first, count = next(iter(members.values()))[0], len(members)
        if first.scale is not None and alpha is not None:
            joined = replace(first, rank=count * first.rank)
            if (joined.rank, _alpha(joined, settings)) != (count * (rank or 0), count * alpha):
                rank_pattern[parameter], alpha_pattern[parameter] = joined.rank, _alpha(joined, settings)
    if parameters := [name for name, module in named.items() if module.parameter]:
        config["target_parameters"] = parameters
    return config


def uneven_experts(modules: list[Module]) -> list[str]:
    """The fused parameters of transformers 5 that PEFT cannot make of these experts' pairs."""
    uneven = []
    for parameter, members in _by_loaded_parameter(_by_name(modules)).items():
        numbers = {tuple(sorted(each.first_expert for each in own)) for own in members.values()}
        has_all = all(own == tuple(range(max(map(len, numbers)))) for own in numbers)
        is_alike = len({(each.rank, each.scale) for own in members.values() for each in own}) == 1
        if not (has_all and is_alike and len(members) == 1 + parameter.endswith("gate_up_proj")):
            uneven.append(parameter)
    return uneven


def header_entry(modules: list[Module], settings: Mapping[str, Any]) -> dict[str, str]:
    """The config as diffusers keeps it in a file's metadata: for each part of a pipeline, under the part's name."""
    if all("alpha" in module.keys for module in modules):  # diffusers refuses a file that has both
        return {}
    by_part: dict[str, list[Module]] = {}
    for module in modules:
        is_bare = module.path.startswith(PEFT_PREFIX) or is_flattened(module.path)
        part = "" if is_bare else split_part(module.path)[0]
        by_part.setdefault(f"{part}." if part else "", []).append(module)
    stated = {
        prefix + name: value
        for prefix, own in by_part.items()
        for name, value in config_for(own, settings, prefix).items()
    }
    return {HEADER_ENTRY: json.dumps(stated)}


def _by_name(modules: list[Module], prefix: str = "") -> dict[str, Module]:
    return {module.config_paths(module.parameter)[-1].removeprefix(prefix): module for module in modules}


def _by_loaded_parameter(named: Mapping[str, Module]) -> dict[str, dict[str, list[Module]]]:
    """By parameter, and by target. PEFT passes over an expert in silence unless that target is listed too."""
    found: dict[str, dict[str, list[Module]]] = {}
    for name, module in named.items():
        if names := loaded_names(name):
            found.setdefault(names[1], {}).setdefault(names[0], []).append(module)
    return found


def _stored(module: Module, role: str) -> TensorRecord:
    """The factor in its module's own layout: the inverse of reading it."""
    record = module.views[role]
    if module.shared == role or module.kind not in (STACKED, FUSED):
        record = record.select(0, 0)
    elif module.kind == FUSED:
        experts, rows, columns = record.shape
        if role == "A":
            record = reshaped(record, (experts * rows, columns))
        else:
            record = reshaped(record.permute((1, 2, 0)), (rows, columns * experts))
    *leading, rows, columns = range(len(record.shape))
    return record.permute((*leading, columns, rows)) if role in module.turned else record


def _alpha(module: Module, settings: Mapping[str, Any]) -> float:
    assert module.scale is not None
    alpha = module.scale * (math.sqrt(module.rank) if uses_root(settings) else module.rank)
    return round(alpha) if math.isclose(alpha, round(alpha), rel_tol=1e-12) else alpha


def _usual_and_others(values: Mapping[str, float]) -> tuple[float | None, dict[str, float]]:
    """PEFT takes the first pattern that ends a path. So a path that ends in another's comes first, usual or not."""
    usual = next(iter(dict(Counter(values.values()).most_common(1))), None)
    odd = {name for name, value in values.items() if value != usual}
    named = [name for name in values if odd and not odd.isdisjoint(_endings(name))]
    return usual, {name: values[name] for name in sorted(named, key=len, reverse=True)}


def _endings(path: str) -> list[str]:
    segments = path.split(".")
    return [".".join(segments[start:]) for start in range(len(segments))]
