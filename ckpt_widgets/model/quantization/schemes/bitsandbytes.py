"""bitsandbytes: 4-bit codes into a table, scaled in blocks of the flattened weight; or int8 scaled by row."""

from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.decoding import look_up_pairs, scaled, unfit, viewed
from ckpt_widgets.model.quantization.settings import is_block
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, NotUnderstood, Parts, Quantized, require

_STATES = ("quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4")
_AFTER_KEY = {role: f".{role}" for role in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", *_STATES)}
_IN_MODULE = {"SCB": "SCB", "format": "weight_format"}
_STATE_FIELDS = {"quant_type", "blocksize", "dtype", "shape", "nested_blocksize", "nested_dtype", "nested_offset"}


def recognize(layer: Layer) -> Quantized | None:
    if layer.leaf == "weight" and layer.prefix + "SCB" in layer.tensors:
        helpers = layer.find(layer.prefix, _IN_MODULE)
        return Quantized("bitsandbytes-int8", helpers, layer.record.shape, 8, layer.settings.values)
    if layer.key + ".absmax" not in layer.tensors:
        return None
    helpers, count = layer.find(layer.key, _AFTER_KEY), layer.record.nbytes * 2
    role = next((role for role in _STATES if role in helpers), None)
    state: dict[str, Any] = {}
    with suppress(NotUnderstood):
        state = layer.read_json(helpers[role]) if role else {}
    if not is_block(state.get("shape")) or count - prod(state["shape"]) not in (0, 1):
        state = {}
    return Quantized(
        f"bitsandbytes-{role[-3:] if role else '4bit'}", helpers, tuple(state.get("shape", [count])), 4, state
    )


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    layer.require_method(["bitsandbytes"])
    if weight.bits == 8:
        require(layer.record.dtype == "int8" and len(layer.record.shape) == 2, "it is no int8 matrix")
        layer.helper(weight, "SCB", layer.record.shape[:1], "real")
        return _decode_int8
    state, is_nested = weight.config, "nested_absmax" in weight.helpers
    sizes = [state.get("blocksize"), state.get("nested_blocksize") if is_nested else 1]
    require(is_block(sizes) and state.keys() <= _STATE_FIELDS, "it has no quant_state that is understood and fits it")
    require(state["blocksize"] % 2 == 0, "its blocks end inside a byte")
    count = -(-(weight.params or 0) // state["blocksize"])
    layer.helper(weight, "absmax", (count,), "uint8" if is_nested else "real")
    layer.helper(weight, "quant_map", (16,), "real")
    if is_nested:
        layer.helper(weight, "nested_absmax", (-(-count // state["nested_blocksize"]),), "real")
        layer.helper(weight, "nested_quant_map", (256,), "real")
        require(isinstance(state.get("nested_offset"), int | float), "its quant_state has no nested_offset")
    return partial(_decode_4bit, weight.shape or (), dict(state))


def _decode_4bit(shape: Shape, state: dict[str, Any], parts: Parts) -> TensorRecord:
    absmax, size = parts["absmax"], state["blocksize"]
    if "nested_absmax" in parts:
        nested = partial(_nested_absmax, state["nested_blocksize"], state["nested_offset"])
        inputs = [absmax, parts["nested_absmax"], parts["nested_quant_map"]]
        absmax = block_record(nested, "float32", absmax.shape, inputs, whole_axes=0)
    # It may keep its bytes in a wider dtype, for FSDP's sake.
    pairs = viewed(reshaped(parts[STORED], (parts[STORED].numel,)), "uint8")
    inputs = [pairs, absmax, parts["quant_map"]]
    flat = block_record(partial(_look_up, size), "float32", (pairs.numel * 2,), inputs, whole_axes=0, step=size)
    return reshaped(flat.narrow(0, 0, prod(shape)), shape)


def _nested_absmax(
    size: int, offset: float, block: Block, codes: TensorRecord, outer: TensorRecord, table: TensorRecord
) -> np.ndarray:
    factors = block.kept(outer, "float32")[np.arange(block.index[0].start, block.index[0].stop) // size]
    return block.kept(table, "float32")[block.read(codes, block.index)] * factors + np.float32(offset)


def _look_up(size: int, block: Block, pairs: TensorRecord, absmax: TensorRecord, table: TensorRecord) -> None:
    span, values, codes = block.index[0], block.kept(table, "float32"), np.arange(256)
    by_byte = np.stack([values[codes >> 4], values[codes & 15]], axis=1)
    look_up_pairs(by_byte, block.read(pairs, (slice(span.start // 2, span.stop // 2),)), block.out)
    factors = block.read(absmax, (slice(span.start // size, -(-span.stop // size)),)).astype(np.float32)
    block.out *= np.repeat(factors, min(size, block.out.size))[: block.out.size]


def _decode_int8(parts: Parts) -> TensorRecord:
    inputs = [parts[role] for role in _IN_MODULE if role in parts]
    scales = block_record(_row_scales, "float32", parts["SCB"].shape, inputs)
    return scaled(parts[STORED], scales, (1, parts[STORED].shape[1]))


def _row_scales(block: Block, maxima: TensorRecord, layout: TensorRecord | None = None) -> np.ndarray:
    if layout is not None and block.read(layout).any():
        raise unfit(layout, "its rows are tiled for one GPU generation")
    return block.read(maxima).astype(np.float32) / 127
