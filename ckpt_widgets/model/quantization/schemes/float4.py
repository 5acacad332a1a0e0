"""Pairs of E2M1 numbers with a scale for each short group: MXFP4 and NVFP4."""

from functools import partial

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.quantization.decoding import EXPONENT, as_factors, float4_values, scaled
from ckpt_widgets.model.quantization.weight import (
    STORED,
    Decoder,
    Layer,
    Parts,
    Quantized,
    is_essential,
    is_real,
    require,
)

_PAIRS = ("uint8", "float4_e2m1fn_x2")
_AFTER_STEM = {"scale": "_scale", "scale_2": "_scale_2", "global_scale": "_global_scale"}
_BESIDE_FLOAT8 = {"scale": "scale", "scale_inv": "weight_scale_inv"}
_METHODS = ("mxfp4", "fp8", "compressed-tensors", "modelopt", "auto-round", "quark")
_FORMATS = ("", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision")


def recognize(layer: Layer) -> Quantized | None:
    key, dtype, shape, settings = layer.key, layer.record.dtype, layer.record.shape, layer.settings
    if dtype not in _PAIRS and dtype != "int8":
        return None
    if key.endswith(("_blocks", ".blocks")) and dtype == "uint8" and len(shape) > 1:  # gpt-oss
        helpers = layer.find(key.removesuffix("blocks"), {"scales": "scales"})
        dense = (*shape[:-2], shape[-2] * shape[-1] * 2)
        # transformers keeps these experts as [experts, in, out] once they are not quantized.
        is_transposed = key.endswith("_blocks") and len(dense) == 3
        plain_key = key[: -len("_blocks")]
        return Quantized("mxfp4", helpers, dense, 4, settings.values, plain_key, is_transposed) if helpers else None
    stem = key.removesuffix("_packed")
    if settings.method == "fp8" and dtype in ("int8", "float4_e2m1fn_x2") and layer.leaf == "weight":
        helpers = layer.find(layer.prefix, _BESIDE_FLOAT8)  # the experts of a float8 model
    else:
        helpers = layer.find(stem, _AFTER_STEM) if dtype in _PAIRS else {}
    has_global_scale = "scale_2" in helpers or "global_scale" in helpers
    scales = [as_factors(layer.tensors[name]) for name in helpers.values()]
    if not has_global_scale and not any(each.dtype == EXPONENT or dtype == "int8" for each in scales):
        return None
    dense = (*shape[:-1], shape[-1] * 2)
    group = 16 if has_global_scale else 32
    if scales[0].shape[-1:] != (dense[-1] // group,) and dtype != "float4_e2m1fn_x2" and not has_global_scale:
        return None
    return Quantized("nvfp4" if has_global_scale else "mxfp4", helpers, dense, 4, settings.values, stem)


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    settings, shape, roles = layer.settings, weight.shape or (), list(filter(is_essential, weight.helpers))
    layer.require_method(_METHODS)
    if settings.method == "compressed-tensors":
        require(settings.text("format") in _FORMATS, f"the config's format is {settings.text('format')!r:.60}")
    # Under the name `weight`, libraries differ in the order of the two halves of a byte, and of the scales.
    require(layer.leaf != "weight" or settings.method, "no config says which library packed it")
    group = 16 if weight.scheme == "nvfp4" else 32
    require(
        len(roles) == (2 if group == 16 else 1) and shape[-1] % group == 0, f"it has no scale for each {group} values"
    )
    scales = as_factors(layer.helper(weight, roles[0], (*shape[:-1], shape[-1] // group)))
    if group == 32:
        require(is_real(scales.dtype), f"its scales are {scales.dtype}")
    else:
        layer.helper(weight, "scale", dtype="float8_e4m3fn")
        require(layer.helper(weight, roles[1], dtype="real").numel == 1, "it has several global scales")
    return partial(_decode, shape, roles[0], group)


def _decode(shape: tuple[int, ...], role: str, group: int, parts: Parts) -> TensorRecord:
    values = float4_values(reshaped(parts[STORED], (*shape[:-1], shape[-1] // 2)))
    scales = as_factors(parts[role])
    if "scale_2" in parts:
        scales = times_global_scale(scales, parts["scale_2"])
    elif "global_scale" in parts:  # compressed-tensors keeps the reciprocal
        scales = times_global_scale(scales, parts["global_scale"], np.divide)
    return scaled(values, scales, (*[1] * (len(shape) - 1), group))


def times_global_scale(scales: TensorRecord, factor: TensorRecord, combine: np.ufunc = np.multiply) -> TensorRecord:
    return block_record(partial(_combine, combine), "float32", scales.shape, [scales, factor])


def _combine(combine: np.ufunc, block: Block, scales: TensorRecord, factor: TensorRecord) -> None:
    combine(block.read(scales, block.index).astype(np.float32), block.kept(factor, "float32").reshape(()), block.out)
