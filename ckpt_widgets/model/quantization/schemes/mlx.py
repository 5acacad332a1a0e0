"""MLX: fields packed along the inputs in uint32 words. Only the config tells their width."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.decoding import EXPONENT, by_row, float4_values, scaled, unpacked, viewed
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, Parts, Quantized, require

_HELPERS = {"scales": "scales", "biases": "biases"}


class _FloatMode(NamedTuple):
    bits: int
    group_size: int
    scale_dtype: str


_FLOAT_MODES = {
    "mxfp4": _FloatMode(4, 32, EXPONENT),
    "mxfp8": _FloatMode(8, 32, EXPONENT),
    "nvfp4": _FloatMode(4, 16, "float8_e4m3fn"),
}


def recognize(layer: Layer) -> Quantized | None:
    if layer.record.dtype != "uint32" or layer.leaf != "weight" or layer.prefix + "scales" not in layer.tensors:
        return None
    helpers, stated, (*rows, words) = layer.find(layer.prefix, _HELPERS), _stated(layer), layer.record.shape
    bits, size = stated.get("bits"), stated.get("group_size")
    if type(bits) is int and type(size) is int and 0 < bits <= 8 and size > 0:
        groups, rest = divmod(words * 32, bits * size)
        if not rest and layer.tensors[helpers["scales"]].shape == (*rows, groups):
            return Quantized("mlx", helpers, (*rows, groups * size), bits, stated)
    return Quantized("packed", helpers, None, config=stated)


def _stated(layer: Layer) -> Mapping[str, Any]:
    stated = layer.settings.config.values.get("quantization")
    stated = stated if isinstance(stated, dict) else layer.settings.values
    own = stated.get(layer.module)
    return own if isinstance(own, dict) else stated


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    require(weight.shape, "no config states bits and a group_size that fit it")
    require("quantization" in layer.settings.config.values or not layer.settings.method, "the config is not MLX's")
    mode, shape = str(weight.config.get("mode", "affine")), weight.shape or ()
    cover = (*[1] * (len(shape) - 1), weight.config["group_size"])
    if mode == "affine":
        layer.helper(weight, "biases", layer.helper(weight, "scales", dtype="real").shape, "real")
        return partial(_decode_affine, weight.bits or 0, shape[-1], cover)
    is_known = mode in _FLOAT_MODES and _FLOAT_MODES[mode][:2] == (weight.bits, cover[-1])
    require(is_known and "biases" not in weight.helpers, f"the mode {mode!r:.40} is not known, or does not fit it")
    layer.helper(weight, "scales", dtype="uint8")
    return partial(_decode_floats, _FLOAT_MODES[mode], cover)


def _decode_affine(bits: int, inputs: int, cover: Shape, parts: Parts) -> TensorRecord:
    values = scaled(unpacked(parts[STORED], bits, inputs), parts["scales"], cover)
    return block_record(partial(_add_biases, cover), "float32", values.shape, [values, parts["biases"]])


def _add_biases(cover: Shape, block: Block, values: TensorRecord, biases: TensorRecord) -> None:
    groups = block.read(values, block.index, block.out).reshape(-1, biases.shape[-1], cover[-1])
    np.add(groups, by_row(block, biases, cover)[..., None], out=groups)


def _decode_floats(mode: _FloatMode, cover: Shape, parts: Parts) -> TensorRecord:
    values = float4_values(parts[STORED]) if mode.bits == 4 else viewed(parts[STORED], "float8_e4m3fn")
    return scaled(values, viewed(parts["scales"], mode.scale_dtype), cover)
