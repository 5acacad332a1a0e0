"""The `quantization_config` that tells a loader how `quantize` stored each layer."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.config import Config
from ckpt_widgets.model.library import empty_model
from ckpt_widgets.model.names.words import split_leaf
from ckpt_widgets.model.quantization.plain import plain_config
from ckpt_widgets.model.quantization.writing.encoding import CODES, Layout, encoder_of
from ckpt_widgets.model.templates import fold, split_expert

_FORMATS = {"int8": "int-quantized", "float8": "float-quantized", "int4": "pack-quantized"}


class _Group(NamedTuple):
    scheme: str
    group_size: int | None  # None for a scale by row or by block

    @classmethod
    def of(cls, layout: Layout) -> "_Group":
        has_groups = layout.scheme == "int4" and (layout.columns < layout.shape[1] or layout.columns == 128)
        return cls(layout.scheme, layout.columns if has_groups else None)


def quantization_config(tensors: Mapping[str, TensorRecord]) -> dict[str, Any] | None:
    """None if `quantize` made none of the tensors."""
    groups: defaultdict[_Group, list[str]] = defaultdict(list)
    for key, record in tensors.items():
        if (encoder := encoder_of(record)) and encoder.part == CODES:
            groups[_Group.of(encoder.layout)].append(split_leaf(key)[0])
    if not groups:
        return None
    siblings = Counter(map(fold, {split_leaf(key)[0] for key in tensors}))
    formats = {_FORMATS[group.scheme] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {
                "targets": _targets(modules, siblings),
                "format": _FORMATS[group.scheme],
                "weights": _weights(group),
                "input_activations": None,
                "output_activations": None,
            }
            for number, (group, modules) in enumerate(groups.items())
        },
        "ignore": [],
    }


def loading_limit(tensors: Mapping[str, TensorRecord], config: Config) -> str:
    """Why transformers may not load this quantized model, if it may not."""
    if config.is_diffusers:
        return "diffusers does not load the compressed-tensors layout. Dequantize the folder for it."
    return _about_experts(tensors) or _about_names(tensors, config)


def _about_names(tensors: Mapping[str, TensorRecord], config: Config) -> str:
    """It renames some models' layers as it loads them, but not in the quantization's list of layers."""
    if (model := empty_model(Config(plain_config(config.values)))) is None:
        return ""
    encoded = (key for key, record in tensors.items() if (encoder := encoder_of(record)) and encoder.part == CODES)
    layers = dict(model.named_modules())
    strays = [name for key in encoded if (name := split_leaf(key)[0]) not in layers and split_expert(key)[1] is None]
    if not strays:
        return _about_packed(model, tensors)
    return (
        f"{config.architectures[0]} has other names in memory for {listed(strays)}, so transformers would load wrong "
        "values there. For transformers, quantize the loaded model instead: Converter(model, rules=...)."
    )


def _about_packed(model: Any, tensors: Mapping[str, TensorRecord]) -> str:
    """A packed layer has no `weight`, which some models' code asks for as they load."""
    layers = dict(model.named_modules())
    for name in (split_leaf(key)[0] for key in tensors if key.endswith(".weight_packed")):
        if hasattr(layers.get(name), "weight"):
            del layers[name].weight
    try:
        model.initialize_weights()
    except Exception as error:
        if isinstance(error, AttributeError) and "attribute 'weight'" in str(error):
            return f"{type(model).__name__} cannot load packed int4 layers. For transformers, use int8 or float8."
    return ""


def _about_experts(tensors: Mapping[str, TensorRecord]) -> str:
    """It fuses the experts as it loads them."""
    groups: set[_Group | None] = set()
    for key, record in tensors.items():
        if len(record.shape) == 2 and split_expert(key)[1] is not None:
            encoder = encoder_of(record)
            groups.add(_Group.of(encoder.layout) if encoder else None)
    if not groups or (len(groups) == 1 and all(group and group.scheme == "int4" for group in groups)):
        return ""
    return (
        "transformers 5 loads a quantized mixture of experts only if every expert is int4, in groups of one size, "
        "and these are not. For transformers, use quantize int4 and keep no expert at full precision."
    )


def _targets(modules: list[str], siblings: Counter[str]) -> list[str]:
    """By name, not as "Linear": the model may have linear layers that the file lacks, such as a tied head."""
    counts, targets = Counter(map(fold, modules)), []
    for module in modules:
        template = fold(module)
        if 1 < counts[template] == siblings[template]:
            targets.append("re:" + r"\d+".join(map(re.escape, template.split("#"))) + "$")
        else:
            targets.append(module)
    return list(dict.fromkeys(targets))


def _weights(group: _Group) -> dict[str, Any]:
    shared = {"num_bits": 4 if group.scheme == "int4" else 8, "symmetric": True, "dynamic": False}
    if group.scheme == "float8":
        return shared | {"type": "float", "strategy": "block", "block_structure": [128, 128]}
    if group.group_size:
        return shared | {"type": "int", "strategy": "group", "group_size": group.group_size}
    return shared | {"type": "int", "strategy": "channel"}
