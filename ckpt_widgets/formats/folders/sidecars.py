"""The JSON files that travel with weights: configs and shard indexes."""

import json
import math
from typing import Any

import msgspec

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.location import Location

_NAMES = (
    "config.json",
    "adapter_config.json",
    "quantize_config.json",
    "hf_quant_config.json",
    "generation_config.json",
)


def looks_like_json(head: bytes) -> bool:
    return head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{")


def read_json(file: Blob) -> dict[str, Any]:
    """A JSON object, in whichever Unicode encoding an editor saved it."""
    limits.check_limit(file.name, "JSON bytes", file.size, limits.MAX_HEADER_BYTES)
    with file.open() as reader:
        text = reader.read(0, file.size)
    try:
        try:
            return msgspec.json.decode(text, type=dict)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return msgspec.convert(json.loads(text), dict)  # slower, and knows BOMs, UTF-16 and NaN
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CheckpointError(f"{file.name} is not valid JSON ({error}). Mend it, or download it again.") from error


def attach_sidecars(contents: Contents, folder: Location) -> None:
    """Note the folder that the weights belong to, and read its configs."""
    contents.folder = folder
    for name in _NAMES:
        if folder.child(name).is_file():
            try:
                contents.sidecars[name] = read_json(folder.child(name).blob())
            except CheckpointError as error:
                contents.problems.append(str(error))
    _show_in_meta(contents)


def attach_model_config(contents: Contents, model: Any) -> None:
    """Give a live transformers, diffusers or PEFT model the configs that it would save."""
    config = getattr(model, "config", None)
    sources = {"config.json": config if hasattr(config, "to_json_string") else model}
    sources["generation_config.json"] = getattr(model, "generation_config", None)
    for name, source in sources.items():
        if callable(as_json := getattr(source, "to_json_string", None)):
            contents.sidecars[name] = json.loads(as_json())
    adapters = getattr(model, "peft_config", None)
    if isinstance(adapters, dict) and len(adapters) == 1:
        ((adapter, config),) = adapters.items()
        settings = config.to_dict()
        if rescaled := _rescaled_alphas(model, adapter, is_rslora=bool(settings.get("use_rslora"))):
            stated = settings.get("alpha_pattern") or {}
            settings["alpha_pattern"] = rescaled | stated | rescaled  # first in order, and with their own values
        contents.sidecars["adapter_config.json"] = json.loads(json.dumps(settings, default=_plain_setting))
    elif "config.json" in contents.sidecars and hasattr(config, "architectures"):
        contents.sidecars["config.json"]["architectures"] = [type(getattr(model, "_orig_mod", model)).__name__]
    _show_in_meta(contents)


def _rescaled_alphas(model: Any, adapter: str, *, is_rslora: bool) -> dict[str, float]:
    """The alpha that gives each layer's scale as it is now, where `scale_layer` or `set_scale` has changed it."""
    alphas = {}
    for path, layer in model.named_modules():
        tables = [getattr(layer, name, None) for name in ("scaling", "r", "lora_alpha")]
        values = [table[adapter] for table in tables if isinstance(table, dict) and adapter in table]
        if len(values) == len(tables):
            scale, rank, stated = values
            alpha = scale * (math.sqrt(rank) if is_rslora else rank)
            if not math.isclose(alpha, stated):
                alphas[path.removeprefix("base_model.model.")] = alpha
    return alphas


def _plain_setting(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)


def _show_in_meta(contents: Contents) -> None:
    for name in ("config", "adapter_config"):
        if f"{name}.json" in contents.sidecars:
            contents.meta.setdefault(name, contents.sidecars[f"{name}.json"])
