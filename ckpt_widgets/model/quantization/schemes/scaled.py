"""float8 and int8 values times a scale for the tensor, each row or each block, under many libraries' names."""

from functools import partial

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.covers import cover_of
from ckpt_widgets.model.quantization.decoding import EXPONENT, as_factors, scaled
from ckpt_widgets.model.quantization.settings import is_block
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, Parts, Quantized, is_real, require

_AFTER_KEY = {"scale_inv": "_scale_inv", "scale": "_scale", "zero_point": "_zero_point"}
_IN_MODULE = {"scale_weight": "scale_weight", "qscale_weight": "qscale_weight", "module_scale": "scale"}
_SCALE_ROLES = ("scale_inv", "scale", *_IN_MODULE)
_METHODS = (
    *("fp8", "fbgemm_fp8", "mxfp8", "w8a8_fp8", "w8a8_int8", "blockwise_int8"),
    *("compressed-tensors", "modelopt", "quark", "torchao", "quanto", "auto-round"),
)
_FORMATS = ("", "dense", "float-quantized", "int-quantized", "naive-quantized", "mxfp8-quantized", "mixed-precision")
_TORCHAO_TYPES = ("Float8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor")


def recognize(layer: Layer) -> Quantized | None:
    key, dtype, plain_key = layer.key, layer.record.dtype, layer.key
    if dtype != "int8" and not dtype.startswith("float8"):
        return None
    if layer.leaf == "_data":  # quanto
        plain_key, helpers = layer.module, layer.find(layer.prefix, {"scale": "_scale"})
    elif layer.leaf.startswith("_") and key.endswith("_qdata"):  # torchao
        plain_key = layer.prefix + layer.leaf[1:].removesuffix("_qdata")
        helpers = layer.find(key.removesuffix("_qdata"), _AFTER_KEY)
    else:
        helpers = layer.find(key, _AFTER_KEY) | (layer.find(layer.prefix, _IN_MODULE) if layer.leaf == "weight" else {})
    if helpers.keys().isdisjoint(_SCALE_ROLES):
        return None
    scheme = "int8" if dtype == "int8" else "float8"
    return Quantized(scheme, helpers, layer.record.shape, 8, layer.settings.values, plain_key)


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    settings, record = layer.settings, layer.record
    layer.require_method(_METHODS)
    role, *others = (role for role in _SCALE_ROLES if role in weight.helpers)
    require(not others, "it has two scales")
    scales = as_factors(layer.helper(weight, role))
    require(is_real(scales.dtype), f"its scales are {scales.dtype}")
    # Such bytes may well be pairs of 4-bit numbers.
    require(record.dtype != "int8" or not scales.dtype.startswith("float8"), f"int8 has {scales.dtype} scales")
    is_either_way = len(scales.shape) == 1 and scales.numel > 1 and record.shape == scales.shape * 2
    require(not is_either_way or record.backend in ("torch", "numpy"), "its scales may be for its rows or its columns")
    if settings.method == "compressed-tensors":
        require(settings.text("format") in _FORMATS, f"the config's format is {settings.text('format')!r:.60}")
        kind = "int" if record.dtype == "int8" else "float"
        alike = [group for group in settings.groups if group.get("type", "int") == kind]
        require(alike or not settings.groups, f"the config has no group of {kind} weights")
        if alike and all(group.get("symmetric") is False for group in alike):
            layer.helper(weight, "zero_point")
    blocks = _torchao_blocks(layer, weight, scales) if layer.key.endswith("_qdata") else settings.blocks
    if "zero_point" in weight.helpers:
        zeros = layer.helper(weight, "zero_point")
        require(
            zeros.numel == scales.numel and zeros.shape[:1] in ((), (1,), scales.shape[:1]),
            "its zero points do not fit its scales",
        )
    if scales.dtype == EXPONENT and (1, 32) not in blocks and settings.method in ("fp8", "mxfp8"):
        blocks += ((1, 32),) if blocks else ()
    return partial(_decode, role, cover_of(record.shape, scales.shape, blocks))


def _torchao_blocks(layer: Layer, weight: Quantized, scales: TensorRecord) -> tuple[Shape, ...]:
    """Its 4-bit and MX tensors have the same names, so the file's metadata or else the dtypes must rule them out."""
    stated = layer.settings.json_in_meta(weight.plain_key)
    if stated:
        require(stated.get("_type") in _TORCHAO_TYPES, f"torchao's {stated.get('_type')!s:.60} is not known")
        block = stated["_data"].get("block_size") if isinstance(stated.get("_data"), dict) else None
        return (tuple(block),) if is_block(block) else ()
    require(scales.dtype != EXPONENT, "nothing says how its scales are ordered")
    if "zero_point" in weight.helpers:
        layer.helper(weight, "zero_point", dtype="int")
    return ()


def _decode(role: str, cover: Shape, parts: Parts) -> TensorRecord:
    return scaled(parts[STORED], as_factors(parts[role]), cover, parts.get("zero_point"))
