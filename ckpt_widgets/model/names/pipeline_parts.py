"""The models inside a diffusion pipeline, as the keys of an adapter name them."""

import re
from collections.abc import Iterable, Mapping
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
_FIRST_RESNETS = re.compile(r"(?:unet\.)?down_blocks\.0\.resnets\.\d+\.conv1\.weight")
_ORIGINAL_BLOCK = re.compile(r"(?:(input|output)_blocks_(\d{1,3})|middle_block)_(\d)(?:_(.+))?")
# The original UNet's names, which kohya's files for SDXL use, and diffusers' for the same layers.
_OUTER_LAYERS = {
    "input_blocks_0_0": "conv_in",
    "out_0": "conv_norm_out",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}
_RESNET_LAYERS = {
    "in_layers_0": "norm1",
    "in_layers_2": "conv1",
    "emb_layers_1": "time_emb_proj",
    "out_layers_0": "norm2",
    "out_layers_3": "conv2",
    "skip_connection": "conv_shortcut",
}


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


def flat_spellings(path: str, resnets: int = 0) -> list[str]:
    """What a flattened path may be in a base, with `_` for each dot. `resnets` is the base's `resnets_in_a_block`."""
    part, rest = split_part(path)
    # transformers 5 saves CLIP's text tower without its prefix.
    names = dict.fromkeys([rest, rest.removeprefix("text_model_"), _in_diffusers(rest, resnets) if resnets else rest])
    return [prefix + name for name in names for prefix in (*_FLAT_PREFIXES.get(part, _DENOISER_PREFIXES), "")]


def resnets_in_a_block(keys: Iterable[str]) -> int:
    """On the way down a UNet of diffusers; 0 for any other model."""
    return sum(_FIRST_RESNETS.fullmatch(key) is not None for key in keys)


def _in_diffusers(path: str, resnets: int) -> str:
    """The original UNet numbers all layers of its way down, or up, in one list. diffusers has a list for each size."""
    if path in _OUTER_LAYERS or not (match := _ORIGINAL_BLOCK.fullmatch(path)):
        return _OUTER_LAYERS.get(path, path)
    side, number, place, leaf = match.groups()
    if side is None:
        block, layer = "mid_block", int(place) // 2
    else:
        size, layer = divmod(int(number) - (side == "input"), resnets + 1)
        block = f"{'down' if side == 'input' else 'up'}_blocks_{size}"
    if leaf in ("op", "conv"):
        return f"{block}_{'down' if leaf == 'op' else 'up'}samplers_0_conv"
    if leaf in _RESNET_LAYERS:
        return f"{block}_resnets_{layer}_{_RESNET_LAYERS[leaf]}"
    return f"{block}_attentions_{layer}_{leaf}"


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
