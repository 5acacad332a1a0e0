"""A quantized model as the plain model that it stands for."""

from collections.abc import Mapping
from typing import Any

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.decoding import dequantized, swapped
from ckpt_widgets.model.quantization.schemes.comfy import DESCRIPTOR
from ckpt_widgets.model.quantization.settings import COMFY_METADATA, CONFIG_FIELDS
from ckpt_widgets.model.quantization.settings import SETTINGS_FILES as SETTINGS_FILES
from ckpt_widgets.model.quantization.weight import Quantized

Tensors = Mapping[str, TensorRecord]

_MARKERS = ("scaled_fp8", DESCRIPTOR)
# Of a quantized cache, or of activations beside a weight that is not quantized.
_RUN_TIME_SCALES = (
    "qscale_act",
    "k_scale",
    "v_scale",
    "kv_scale",
    "k_zero_point",
    "v_zero_point",
    "input_scale",
    "output_scale",
)
_TORCHAO_INDEX = "tensor_names"


def helper_keys(quantized: Mapping[str, Quantized]) -> set[str]:
    return {helper for weight in quantized.values() for helper in weight.helpers.values()}


def true_shape(key: str, tensors: Tensors, quantized: Mapping[str, Quantized]) -> Shape:
    """The shape of a tensor once it is unpacked."""
    weight = quantized.get(key)
    return weight.shape if weight and weight.shape else tensors[key].shape


def readable(key: str, tensors: Tensors, quantized: Mapping[str, Quantized]) -> TensorRecord:
    """The tensor in real numbers where its scheme is understood, and otherwise as it is stored."""
    weight = quantized.get(key)
    return dequantized(key, tensors, weight) if weight and not weight.refusal else tensors[key]


def in_plain_orientation(record: TensorRecord, weight: Quantized) -> TensorRecord:
    """A dequantized weight, the way round that the unquantized model holds it."""
    return swapped(record) if weight.is_transposed and len(record.shape) > 1 else record


def with_plain_ending(key: str, stored_key: str, weight: Quantized) -> str:
    """A dequantized weight's new key, ending as in the plain model. Empty if the rules have changed that ending."""
    depth = weight.plain_key.count(".")
    packed_end, plain_end = (each.split(".", depth)[-1] for each in (stored_key, weight.plain_key))
    return key.removesuffix(packed_end) + plain_end if f".{key}".endswith(f".{packed_end}") else ""


def marker_keys(tensors: Tensors) -> list[str]:
    """The tensors of a quantized model that its plain model has no place for, and that belong to no weight."""
    leaves = {key: key.rpartition(".")[2] for key in tensors if key.endswith(_MARKERS + _RUN_TIME_SCALES)}
    return [
        key
        for key, leaf in leaves.items()
        if leaf in _MARKERS or (leaf in _RUN_TIME_SCALES and tensors[key].numel == 1)
    ]


def plain_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the quantization settings, its own and those of the models inside it."""
    return {
        name: plain_config(value) if name.endswith("_config") and isinstance(value, Mapping) else value
        for name, value in config.items()
        if name not in CONFIG_FIELDS
    }


def leaving_out(settings: Any, keys: list[str]) -> dict[str, Any] | None:
    """Quantization settings that take these weights for plain ones. None where we know no field for that."""
    if not isinstance(settings, dict) or settings.get("quant_method") != "compressed-tensors":
        return None
    modules = [key.rpartition(".")[0] for key in keys]
    return settings | {"ignore": list(dict.fromkeys([*(settings.get("ignore") or ()), *modules]))}


def plain_metadata(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Without ComfyUI's and torchao's descriptions of the tensors."""
    described = [name for name, value in meta.items() if isinstance(value, str) and value.startswith('{"_type":')]
    dropped = {COMFY_METADATA, *described, *([_TORCHAO_INDEX] if described else [])}
    return {name: value for name, value in meta.items() if name not in dropped}
