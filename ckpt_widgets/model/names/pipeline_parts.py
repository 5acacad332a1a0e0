"""The models inside a diffusion pipeline, as the keys of an adapter name them."""

import re
from collections.abc import Mapping
from typing import Any

PARTS = ("unet", "transformer", "diffusion_model", "text_encoder", "text_encoder_2", "text_encoder_3")

_KOHYA_PREFIX = re.compile(r"(?:lora|lycoris)_(?:(unet|transformer|te[123]?)_)?")
_PART_BY_KOHYA = {"te": "text_encoder", "te1": "text_encoder", "te2": "text_encoder_2", "te3": "text_encoder_3"}
# What stands before a part's keys in a whole pipeline, diffusers' or the original one, once dots are flattened.
_DENOISER_PREFIXES = ("unet_", "transformer_", "diffusion_model_", "model_diffusion_model_")
_FLAT_PREFIXES = {
    "text_encoder": ("text_encoder_", "cond_stage_model_transformer_", "conditioner_embedders_0_transformer_"),
    "text_encoder_2": ("text_encoder_2_",),
    "text_encoder_3": ("text_encoder_3_",),
}
_UNET_BLOCKS = ("down_blocks", "mid_block", "up_blocks")
_TEXT_BLOCKS = ("text_model.", "encoder.layers.", "encoder.block.")


def split_part(path: str) -> tuple[str, str]:
    """`unet.mid_block.proj` gives `unet` and the rest. The part is empty if the path names none."""
    part, dot, rest = path.partition(".")
    if dot and part in PARTS:
        return part, rest
    if match := _KOHYA_PREFIX.match(path):
        return _PART_BY_KOHYA.get(match[1], match[1] or ""), path[match.end() :]
    return "", path


def is_flattened(path: str) -> bool:
    """Whether kohya wrote it, with `_` for each dot, so that only a base can say where the dots were."""
    return "." not in path and _KOHYA_PREFIX.match(path) is not None


def flat_spellings(path: str) -> list[str]:
    """What a flattened path may be in a base, with `_` for each dot."""
    part, rest = split_part(path)
    return [prefix + rest for prefix in (*_FLAT_PREFIXES.get(part, _DENOISER_PREFIXES), "")]


def kohya_path(part: str, path: str, *, has_many_encoders: bool) -> str:
    names = {"text_encoder": "te1" if has_many_encoders else "te", "text_encoder_2": "te2", "text_encoder_3": "te3"}
    name = names.get(part, "transformer" if part == "transformer" else "unet")
    return f"lora_{name}_{path.replace('.', '_')}"


def likely_part(paths: list[str], adapter_config: Mapping[str, Any]) -> str:
    """The part that an adapter of one bare model is for, by the class that PEFT recorded or else by its modules."""
    mapping = adapter_config.get("auto_mapping")
    name = str(mapping.get("base_model_class")) if isinstance(mapping, Mapping) else ""
    if "UNet" in name or ("Transformer" not in name and any(path.startswith(_UNET_BLOCKS) for path in paths)):
        return "unet"
    if "Text" in name or "Encoder" in name or all(path.startswith(_TEXT_BLOCKS) for path in paths):
        return "text_encoder"
    return "transformer"
