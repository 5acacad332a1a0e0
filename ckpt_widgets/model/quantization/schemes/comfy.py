"""ComfyUI's layers, each described by a JSON tensor or by an entry in the file's metadata."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.covers import cover_of
from ckpt_widgets.model.quantization.decoding import as_factors, float4_values, scaled, viewed
from ckpt_widgets.model.quantization.schemes.float4 import times_global_scale
from ckpt_widgets.model.quantization.settings import COMFY_METADATA
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, NotUnderstood, Parts, Quantized, require

DESCRIPTOR = "comfy_quant"
_HELPERS = {"scale": "weight_scale", "scale_2": "weight_scale_2", "descriptor": DESCRIPTOR}
_DTYPES = {  # by format
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
    "int8_tensorwise": "int8",
    "mxfp8": "float8_e4m3fn",
    "nvfp4": "uint8",
}
_GROUPS = {"mxfp8": 32, "nvfp4": 16}
_FIELDS = {
    *("format", "convrot", "convrot_groupsize", "group_size", "orig_shape"),
    *("orig_dtype", "per_row", "full_precision_matrix_mult"),  # these do not change the weight
}
_ROTATION_SIZES = {4**power: power for power in range(1, 7)}
_HADAMARD = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], np.float32) / 2


def recognize(layer: Layer) -> Quantized | None:
    if layer.prefix + DESCRIPTOR not in layer.tensors and COMFY_METADATA not in layer.settings.meta:
        return None
    if layer.leaf != "weight" or "scale" not in (helpers := layer.find(layer.prefix, _HELPERS)):
        return None
    stated: Mapping[str, Any] = {}
    with suppress(NotUnderstood):
        stated = _description(layer, helpers)
    name, shape = str(stated.get("format")), layer.record.shape
    if name not in _DTYPES:
        return Quantized("packed", helpers, None, config=stated)
    if name == "nvfp4":
        return Quantized(name, helpers, (*shape[:-1], shape[-1] * 2), 4, stated)
    scheme = "int8-convrot" if stated.get("convrot") else name.partition("_")[0]
    return Quantized(scheme, helpers, shape, 8, stated)


def _description(layer: Layer, helpers: dict[str, str]) -> Mapping[str, Any]:
    if "descriptor" in helpers:
        return layer.read_json(helpers["descriptor"])
    layers, segments = layer.settings.comfy_layers, layer.module.split(".")
    # The metadata leaves out the prefix under which a whole pipeline keeps the model.
    names = (".".join(segments[start:]) for start in range(len(segments)))
    stated = next((layers[name] for name in names if name in layers), None)
    if stated is None and layers and all(each == next(iter(layers.values())) for each in layers.values()):
        stated = next(iter(layers.values()))  # the layers were renamed, but all are alike
    return stated if isinstance(stated, dict) else {"format": stated}


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    stated, name = weight.config, str(weight.config.get("format"))
    require(weight.shape, f"ComfyUI's description of it, {dict(stated)!r:.100}, names no known format")
    shape = weight.shape or ()
    require(stated.keys() <= _FIELDS, f"its description has {', '.join(sorted(stated.keys() - _FIELDS))!s:.100}")
    require(layer.record.dtype == _DTYPES[name], f"it is {layer.record.dtype}, and described as {name}")
    require(stated.get("orig_shape", list(shape)) == list(shape), "it is padded or reshaped")
    require(("scale_2" in weight.helpers) == (name == "nvfp4"), f"its scales are not those of {name}")
    require(not stated.get("convrot") or name == "int8_tensorwise", f"{name} is rotated")
    if group := _GROUPS.get(name):
        require(
            len(shape) == 2 and shape[1] % group == 0 and stated.get("group_size", group) == group,
            "its groups do not fit it",
        )
        tiled = -(-shape[0] // 128) * 128, -(-shape[1] // group // 4) * 4
        scales = layer.helper(weight, "scale", tiled)
        require(
            scales.dtype in ("uint8", "float8_e8m0fnu" if name == "mxfp8" else "float8_e4m3fn"),
            f"its scales are {scales.dtype}",
        )
        require(
            name == "mxfp8" or layer.helper(weight, "scale_2", dtype="real").numel == 1, "it has several global scales"
        )
        return _decode_mxfp8 if name == "mxfp8" else _decode_nvfp4
    cover = cover_of(shape, layer.helper(weight, "scale", dtype="real").shape, ((1, *shape[1:]),))
    size = stated.get("convrot_groupsize", 256) if stated.get("convrot") else None
    if size is not None:
        require(
            type(size) is int and size in _ROTATION_SIZES and shape[-1] % size == 0,
            f"it is rotated in groups of {size!r:.20}",
        )
    return partial(_decode, cover, size)


def _decode(cover: Shape, rotation_size: int | None, parts: Parts) -> TensorRecord:
    values = scaled(parts[STORED], parts["scale"], cover)
    if rotation_size is None:
        return values
    return block_record(partial(_rotate, rotation_size), "float32", values.shape, [values])


def _rotate(size: int, block: Block, values: TensorRecord) -> np.ndarray:
    """The rotation is a Kronecker power of one 4 x 4 matrix, and undoes itself. Each factor acts on one digit."""
    groups = block.read(values, block.index).reshape(-1, *[4] * _ROTATION_SIZES[size])
    for _ in range(_ROTATION_SIZES[size]):
        # The first digit comes out as the last, so that a round of all digits restores their order.
        groups = reduce(np.add, (groups[:, digit, ..., None] * _HADAMARD[digit] for digit in range(4)))
    return groups.reshape(block.out.shape)


def _decode_mxfp8(parts: Parts) -> TensorRecord:
    return scaled(parts[STORED], _untiled(as_factors(parts["scale"]), parts[STORED].shape, 32), (1, 32))


def _decode_nvfp4(parts: Parts) -> TensorRecord:
    values = float4_values(parts[STORED], high_first=True)
    scales = _untiled(viewed(parts["scale"], "float8_e4m3fn"), values.shape, 16)
    return scaled(values, times_global_scale(scales, parts["scale_2"]), (1, 16))


def _untiled(scales: TensorRecord, shape: Shape, group: int) -> TensorRecord:
    """Scales in rows, from the padded tiles of 128 x 4 that cuBLAS wants."""
    rows = block_record(_untile, scales.dtype, scales.shape, [scales], step=128)
    return rows.narrow(0, 0, shape[0]).narrow(1, 0, shape[1] // group)


def _untile(block: Block, scales: TensorRecord) -> np.ndarray:
    tiles = block.read(scales, block.index).reshape(-1, scales.shape[1] // 4, 32, 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(block.out.shape)
