"""GPTQ: fields packed along the inputs, with a scale and a zero point for each output and group of inputs."""

from enum import Enum
from functools import partial

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.quantization.decoding import scaled, scaled_by_index, swapped, unfit, unpack, unpacked
from ckpt_widgets.model.quantization.settings import Settings
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, NotUnderstood, Parts, Quantized, require

HELPERS = {role: role for role in ("qzeros", "scales", "g_idx")}
_OVERRIDES = ("dynamic", "extra_config")  # settings for single layers


class _Zeros(Enum):
    """How the zero points are stored."""

    AS_THEY_ARE = 0
    EACH_LESS_ONE = 1
    WORD_LESS_ONES = 2  # so a zero point of 0 borrows from its neighbour


_ZEROS_BY_FORMAT = {
    "gptq": _Zeros.EACH_LESS_ONE,
    "gptq_v2": _Zeros.AS_THEY_ARE,
    "gptq_p": _Zeros.AS_THEY_ARE,
    "auto_round": _Zeros.AS_THEY_ARE,
    "auto_round:gptqmodel": _Zeros.AS_THEY_ARE,
    "auto_round:auto_gptq": _Zeros.EACH_LESS_ONE,
}


def recognize(layer: Layer) -> Quantized | None:
    if layer.leaf != "qweight" or layer.record.dtype != "int32" or len(layer.record.shape) != 2:
        return None
    helpers, (rows, outputs) = layer.find(layer.prefix, HELPERS), layer.record.shape
    scales, zeros, groups = (
        layer.tensors[helpers[role]].shape if role in helpers else () for role in ("scales", "qzeros", "g_idx")
    )
    if len(groups) == 1 and groups[0]:
        bits = 32 * rows / groups[0]
    elif len(zeros) == 2:
        bits = 32 * zeros[1] / outputs
    else:
        bits = layer.settings.values.get("bits", 0)
    if scales[1:] != (outputs,) or bits not in range(2, 9):
        return None
    shape = outputs, rows * 32 // int(bits)
    return Quantized("gptq", helpers, shape, int(bits), layer.settings.values, layer.prefix + "weight")


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    settings, bits, (outputs, inputs) = layer.settings, weight.bits or 0, weight.shape or ()
    layer.require_method(["gptq", "auto-round", "intel/auto-round"])
    groups = layer.helper(weight, "scales", dtype="real").shape[0]
    layer.helper(weight, "qzeros", (groups, -(-outputs * bits // 32)), "int32")
    size = None
    if "g_idx" in weight.helpers and layer.helper(weight, "g_idx").numel:
        layer.helper(weight, "g_idx", (inputs,), "int")
    else:
        require(not settings.values.get("desc_act"), "its g_idx is absent")
        size = group_size(settings, inputs, groups)
    require_bits(settings, bits)
    is_symmetric = settings.values.get("sym", True) is True
    return partial(_decode, bits, size, _zeros_stored(settings, bits), is_symmetric)


def require_bits(settings: Settings, bits: int) -> None:
    stated = settings.values.get("bits", bits)
    require(stated == bits or _has_overrides(settings), f"it has {bits} bits, and the config says {stated!r:.20}")


def group_size(settings: Settings, inputs: int, groups: int) -> int:
    require(groups, "it has no scales")
    stated = settings.values.get("group_size")
    size = inputs if stated == -1 else stated
    if type(size) is int and size > 0 and -(-inputs // size) == groups:
        return size
    is_free = stated is None or _has_overrides(settings)
    require(is_free and inputs % groups == 0, f"its {inputs} inputs are not {groups} groups of the stated size")
    return inputs // groups


def _has_overrides(settings: Settings) -> bool:
    return any(settings.values.get(name) for name in _OVERRIDES)


def _zeros_stored(settings: Settings, bits: int) -> _Zeros:
    if "auto-round" in settings.method:
        name = settings.text("packing_format") or settings.text("backend") or "auto_round:auto_gptq"
    else:
        name = settings.text("checkpoint_format") or settings.text("format") or "gptq"
    if name not in _ZEROS_BY_FORMAT or settings.values.get("is_marlin_format"):
        raise NotUnderstood(f"the format {'marlin' if name in _ZEROS_BY_FORMAT else name!r:.60} is not known")
    is_gptqmodel = name == "gptq" and "gptqmodel" in settings.text("meta")
    # Fields that straddle words are one stream of bits, but for these.
    require(32 % bits == 0 or not (is_gptqmodel or name == "gptq_p"), f"{bits} bits in this format are not known")
    return _Zeros.WORD_LESS_ONES if is_gptqmodel else _ZEROS_BY_FORMAT[name]


def _decode(bits: int, size: int | None, stored: _Zeros, is_symmetric: bool, parts: Parts) -> TensorRecord:
    words, scales = swapped(parts[STORED]), swapped(parts["scales"])
    values = unpacked(words, bits, words.shape[1] * 32 // bits)
    read_zeros = partial(_zero_points, bits, stored, is_symmetric)
    zeros = block_record(read_zeros, "uint8", scales.shape, [parts["qzeros"]], whole_axes=2)
    if size is None:
        return scaled_by_index(values, scales, parts["g_idx"], zeros)
    return scaled(values, scales, (1, size), zeros)


def _zero_points(bits: int, stored: _Zeros, is_symmetric: bool, block: Block, qzeros: TensorRecord) -> np.ndarray:
    words, mask = block.read(qzeros).view(np.uint32), 2**bits - 1
    if stored is _Zeros.WORD_LESS_ONES:
        words = words + np.uint32(0xFFFFFFFF // mask)
    zeros = unpack(words, bits)[:, : block.out.shape[0]]
    if stored is _Zeros.EACH_LESS_ONE:
        zeros = (zeros + np.uint8(1)) & mask
    if is_symmetric and abs(int(zeros[0, 0]) - 2 ** (bits - 1)) == 1 and (zeros == zeros[0, 0]).all():
        raise unfit(qzeros, "all its zero points are one step off the middle, so the config misstates their format")
    return zeros.T
