"""Binding packed and scaled weights to their helper tensors, and counting their parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from operator import attrgetter
from typing import Any

import msgspec

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import read_array

_STEM_HELPERS = (
    *("_scale_inv", "_scale", "_scale_2", "_zero_point", "_g_idx", "_shape", "_global_scale", "_format"),
    *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map"),
    *(".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"),
)
_MODULE_HELPERS = ("qzeros", "scales", "g_idx", "biases", "SCB", "scale_weight", "scale")
_ACTIVATION_HELPERS = ("input_scale", "scale_input", "input_zero_point", "input_global_scale")
# HQQ and ExLlamaV2 name their packed weights so, and we know no more of them than their helpers.
_OPAQUE_HELPERS = {"W_q": ("scale", "zero"), "q_weight": ("q_scale", "q_scale_max", "q_groups", "q_invperm", "q_perm")}
_PACKING_DTYPES = ("int8", "uint8", "int16", "int32", "uint32", "float8", "float4")
_BIT_WIDTHS = (2, 3, 4, 8)
_MAX_STATE_BYTES = 4096


@dataclass(frozen=True)
class Quantized:
    """A weight that means nothing without its helpers."""

    scheme: str  # gptq, awq, bitsandbytes-nf4, bitsandbytes-fp4, bitsandbytes-int8, mxfp4, float8, int8, packed, ...
    helpers: dict[str, str]  # role ("scales", "absmax", "scale_inv") to key
    shape: Shape | None  # of the dequantized weight; None where the packing is unknown
    bits: int | None = None
    config: Mapping[str, Any] = field(default_factory=dict)  # the settings that the file or its config.json state

    @property
    def params(self) -> int | None:
        return None if self.shape is None else prod(self.shape)


def bind_quantized(tensors: Mapping[str, TensorRecord], config: Mapping[str, Any]) -> dict[str, Quantized]:
    """The quantized weights by key. `config` is the model's `quantization_config`, which may be empty."""
    bound: dict[str, Quantized] = {}
    packing = {name for name in set(map(attrgetter("dtype"), tensors.values())) if name.startswith(_PACKING_DTYPES)}
    if not packing:
        return bound
    candidates = [key for key, record in tensors.items() if record.dtype in packing]
    # bitsandbytes may keep its nibbles in a floating type, for FSDP's sake; its state is still uint8.
    candidates += [key.removesuffix(".absmax") for key in tensors if key.endswith(".absmax")]
    for key in candidates:
        if key in tensors and (weight := _bind(key, tensors, config)):
            bound[key] = weight
    helpers = {helper for weight in bound.values() for helper in weight.helpers.values()}
    return {key: weight for key, weight in bound.items() if key not in helpers}


def _bind(key: str, tensors: Mapping[str, TensorRecord], config: Mapping[str, Any]) -> Quantized | None:
    record, (module, dot, leaf) = tensors[key], key.rpartition(".")
    if key.endswith(("_blocks", ".blocks")):
        scales = key.removesuffix("blocks") + "scales"
        if scales in tensors and len(record.shape) >= 2 and record.dtype == "uint8":
            *rows, blocks, width = record.shape
            return Quantized("mxfp4", {"scales": scales}, (*rows, blocks * width * 2), 4, config)
    if leaf in _OPAQUE_HELPERS:
        helpers = {role: name for role in _OPAQUE_HELPERS[leaf] if (name := module + dot + role) in tensors}
        return Quantized("packed", helpers, None) if helpers else None
    stem = key.removesuffix("_packed")
    helpers = {suffix[1:]: name for suffix in _STEM_HELPERS if (name := stem + suffix) in tensors}
    if leaf in ("weight", "qweight", "weight_packed"):
        roles = (*_MODULE_HELPERS, *_ACTIVATION_HELPERS)
        helpers |= {role: name for role in roles if (name := module + dot + role) in tensors}
    if leaf == "qweight":
        return _bind_qweight(record, helpers, tensors, config)
    if "absmax" in helpers:
        return _bind_bitsandbytes(record, helpers, tensors)
    if not helpers:
        is_packed = leaf == "weight_packed"
        return Quantized("packed", helpers, None) if is_packed else None
    if "SCB" in helpers:
        return Quantized("bitsandbytes-int8", helpers, record.shape, 8, config)
    if record.dtype.startswith("float8") or (record.dtype == "int8" and stem == key):
        return Quantized("int8" if record.dtype == "int8" else "float8", helpers, record.shape, 8, config)
    return _bind_packed(record, helpers, tensors, config)


def _bind_qweight(
    record: TensorRecord, helpers: dict[str, str], tensors: Mapping[str, TensorRecord], config: Mapping[str, Any]
) -> Quantized:
    shapes = {role: tensors[key].shape for role, key in helpers.items()}
    scales, zeros, groups = shapes.get("scales", ()), shapes.get("qzeros", ()), shapes.get("g_idx", ())
    unknown = Quantized("packed", helpers, None, config=config)
    if record.dtype != "int32" or len(record.shape) != 2 or len(scales) != 2 or 0 in record.shape + scales:
        return unknown
    (rows, columns), outputs = record.shape, scales[1]
    if columns < outputs:  # AWQ packs along the outputs
        bits = 32 * columns / outputs
        return Quantized("awq", helpers, (outputs, rows), int(bits), config) if bits in _BIT_WIDTHS else unknown
    if len(groups) == 1 and groups[0]:  # GPTQ packs along the inputs, which g_idx counts
        bits = 32 * rows / groups[0]
    elif len(zeros) == 2:
        bits = 32 * zeros[1] / outputs
    else:
        bits = config.get("bits", 0)
    if columns != outputs or bits not in _BIT_WIDTHS:
        return unknown
    return Quantized("gptq", helpers, (outputs, rows * 32 // int(bits)), int(bits), config)


def _bind_bitsandbytes(record: TensorRecord, helpers: dict[str, str], tensors: Mapping[str, TensorRecord]) -> Quantized:
    role = next((role for role in helpers if role.startswith("quant_state")), None)
    scheme = f"bitsandbytes-{role[-3:] if role else '4bit'}"
    count = record.nbytes * 2
    try:
        state = msgspec.json.decode(_read_small(tensors[helpers[role]]).tobytes(), type=dict) if role else {}
        shape = msgspec.convert(state.get("shape", (count,)), tuple[int, ...])
    except (CheckpointError, ValueError, msgspec.MsgspecError):
        state, shape = {}, (count,)
    fits = count - prod(shape) in (0, 1) and min(shape, default=0) > 0
    return Quantized(scheme, helpers, shape if fits else (count,), 4, state if fits else {})


def _bind_packed(
    record: TensorRecord, helpers: dict[str, str], tensors: Mapping[str, TensorRecord], config: Mapping[str, Any]
) -> Quantized:
    """Layouts that pack along the last axis: compressed-tensors, NVFP4, MLX."""
    bits = config.get("bits")
    if record.dtype == "float4_e2m1fn_x2" or "scale_2" in helpers or "global_scale" in helpers:
        bits = 4
    if "shape" in helpers:
        try:
            shape = tuple(int(size) for size in _read_small(tensors[helpers["shape"]]).reshape(-1))
        except (CheckpointError, ValueError, TypeError, OverflowError):
            shape = ()
        if shape and min(shape) > 0 and prod(shape) <= record.nbytes * 8:
            return Quantized("packed", helpers, shape, record.nbytes * 8 // prod(shape), config)
    if isinstance(bits, int) and bits in _BIT_WIDTHS and record.shape:
        width = record.shape[-1] * ITEMSIZE[record.dtype] * 8 // bits
        return Quantized("packed", helpers, (*record.shape[:-1], width), bits, config)
    return Quantized("packed", helpers, None, config=config)


def _read_small(record: TensorRecord) -> Any:
    """A helper that describes its weight. It is part of the index in all but place."""
    if record.nbytes > _MAX_STATE_BYTES:
        raise ValueError("too large to be a description")
    return read_array(record)
