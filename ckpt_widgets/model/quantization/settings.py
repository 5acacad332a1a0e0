"""What a model's config files and a file's metadata say about quantization."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeGuard

import msgspec

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.config import CONFIG_FILE, Config, sections_of

CONFIG_FIELDS = ("quantization_config", "quantization", "compression_config")
SETTINGS_FILES = (
    *("quantize_config.json", "hf_quant_config.json", "quant_config.json"),
    *("quantization_config.json", "quantization_map.json", "quanto_qmap.json"),
)
COMFY_METADATA = "_quantization_metadata"
_WHOLE = 2**62  # a block that covers any axis


class Settings:
    def __init__(self, sidecars: Mapping[str, Mapping[str, Any]], meta: Mapping[str, Any]) -> None:
        self.config, self.meta = Config(sidecars.get(CONFIG_FILE, {})), meta
        sections = [section.get(name) for section in sections_of(self.config.values) for name in CONFIG_FIELDS]
        self.values = _first_mapping(*sections, sidecars.get("quantize_config.json"))
        if not self.values and (modelopt := sidecars.get("hf_quant_config.json")):
            self.values = {"quant_method": "modelopt", **_first_mapping(modelopt.get("quantization"))}
        self.method = self.text("quant_method") or ("modelopt" if "quant_algo" in self.values else "")
        self._parts: dict[str, Settings] = {}

    def text(self, name: str) -> str:
        return str(self.values.get(name) or "").lower()

    def for_key(self, key: str) -> "Settings":
        """Each model of a pipeline has a config and metadata of its own."""
        name = key.partition(".")[0]
        if (
            name not in self.meta
            or self.config
            or not isinstance(meta := self.meta.get(name), Mapping)
            or "config" not in meta
        ):
            return self
        if name not in self._parts:
            self._parts[name] = Settings({CONFIG_FILE: _first_mapping(meta["config"])}, meta)
        return self._parts[name]

    @cached_property
    def groups(self) -> list[Mapping[str, Any]]:
        """How each group of layers has its weights quantized, in a config of compressed-tensors or ModelOpt."""
        groups = _first_mapping(self.values.get("config_groups")).values()
        return [weights for group in groups if (weights := _first_mapping(_first_mapping(group).get("weights")))]

    @cached_property
    def blocks(self) -> tuple[Shape, ...]:
        """The sizes, over a weight's last axes, of the blocks that the config says share a scale."""
        blocks = [self.values.get("weight_block_size"), *map(_block_of_group, self.groups)]
        return tuple(tuple(block) for block in blocks if is_block(block))

    @cached_property
    def runs_transforms(self) -> bool:
        """Whether the model rotates its activations as it runs, so that its weights are not a plain model's."""
        transforms = _first_mapping(_first_mapping(self.values.get("transform_config")).get("config_groups"))
        steps = [_first_mapping(each).get("apply") for each in transforms.values()]
        places = [_first_mapping(step).get("location") for each in steps if isinstance(each, list) for step in each]
        is_online = any(place not in ("weight_input", "weight_output") for place in places)
        return is_online or any(self.values.get(name) for name in ("rotation_config", "hadamard_config", "algo_config"))

    @cached_property
    def comfy_layers(self) -> Mapping[str, Any]:
        return _first_mapping(self.json_in_meta(COMFY_METADATA).get("layers"))

    def json_in_meta(self, name: str) -> Mapping[str, Any]:
        """An object that the metadata holds as text."""
        try:
            return msgspec.json.decode(self.meta[name], type=dict) if name in self.meta else {}
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            return _first_mapping(self.meta[name])


def is_block(block: Any) -> TypeGuard[list[int]]:
    return isinstance(block, list) and bool(block) and all(type(size) is int and size > 0 for size in block)


def _block_of_group(weights: Mapping[str, Any]) -> Any:
    by_strategy = {
        "tensor": [_WHOLE, _WHOLE],
        "channel": [1, _WHOLE],
        "group": [1, weights.get("group_size")],
        "tensor_group": [1, weights.get("group_size")],
        "block": weights.get("block_structure"),
    }
    return by_strategy.get(str(weights.get("strategy")))


def _first_mapping(*values: Any) -> Mapping[str, Any]:
    return next((value for value in values if value and isinstance(value, Mapping)), {})
