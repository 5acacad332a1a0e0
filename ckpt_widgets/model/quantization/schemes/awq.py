"""AWQ's GEMM layout: 4-bit fields packed along the outputs, in an interleaved order."""

from functools import partial

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.quantization.decoding import scaled, swapped
from ckpt_widgets.model.quantization.schemes.gptq import group_size, require_bits
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, Parts, Quantized, require

_HELPERS = {"qzeros": "qzeros", "scales": "scales"}
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)


def recognize(layer: Layer) -> Quantized | None:
    if layer.leaf != "qweight" or layer.record.dtype != "int32" or len(layer.record.shape) != 2:
        return None
    helpers, (inputs, words) = layer.find(layer.prefix, _HELPERS), layer.record.shape
    scales = layer.tensors[helpers["scales"]].shape if "scales" in helpers else ()
    if len(scales) != 2 or not scales[1] or (bits := 32 * words / scales[1]) not in (2, 3, 4, 8):
        return None
    return Quantized("awq", helpers, (scales[1], inputs), int(bits), layer.settings.values, layer.prefix + "weight")


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    settings, (inputs, words) = layer.settings, layer.record.shape
    layer.require_method(["awq", "auto-round", "intel/auto-round"])
    layout = settings.text("version") or settings.text("format") if settings.method in ("awq", "") else ""
    require(layout in ("", "gemm") and weight.bits == 4, f"AWQ's {weight.bits}-bit layout {layout!r:.40} is not known")
    require_bits(settings, 4)
    groups = layer.helper(weight, "scales", dtype="real").shape[0]
    layer.helper(weight, "qzeros", (groups, words), "int32")
    return partial(_decode, group_size(settings, inputs, groups))


def _decode(size: int, parts: Parts) -> TensorRecord:
    return scaled(_by_output(parts[STORED]), swapped(parts["scales"]), (1, size), _by_output(parts["qzeros"]))


def _by_output(words: TensorRecord) -> TensorRecord:
    return block_record(_unpack, "uint8", (words.shape[1] * 8, words.shape[0]), [swapped(words)], step=8)


def _unpack(block: Block, words: TensorRecord) -> None:
    rows = block.index[0]
    packed = block.read(words, (slice(rows.start // 8, rows.stop // 8),)).view(np.uint32)
    for place, shift in enumerate(_SHIFTS):
        block.out[place::8] = packed >> shift & 15
