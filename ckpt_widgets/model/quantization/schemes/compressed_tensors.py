"""compressed-tensors' packed integers: signed fields of a few bits along the inputs, in int32 words."""

from contextlib import suppress
from functools import partial

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.covers import cover_of
from ckpt_widgets.model.quantization.decoding import scaled, scaled_by_index, swapped, unpacked
from ckpt_widgets.model.quantization.weight import STORED, Decoder, Layer, NotUnderstood, Parts, Quantized, require

_AFTER_STEM = {"scale": "_scale", "zero_point": "_zero_point", "g_idx": "_g_idx", "shape": "_shape"}
_FORMATS = ("", "pack-quantized", "mixed-precision")


def recognize(layer: Layer) -> Quantized | None:
    if not layer.key.endswith("_packed") or layer.record.dtype != "int32":
        return None
    stem, settings, (*rows, words) = layer.key.removesuffix("_packed"), layer.settings, layer.record.shape
    helpers, shape = layer.find(stem, _AFTER_STEM), []
    if "shape" in helpers and layer.tensors[helpers["shape"]].dtype.startswith("int"):
        with suppress(NotUnderstood):
            shape = layer.read_numbers(helpers["shape"]).tolist()
    widths = [bits for bits in range(1, 9) if shape and shape[:-1] == rows and _words(shape[-1], bits) == words]
    if len(widths) > 1:
        widths = [bits for bits in widths if any(group.get("num_bits") == bits for group in settings.groups)]
    if len(widths) != 1:
        return Quantized("packed", helpers, None, config=settings.values, plain_key=stem)
    return Quantized(f"packed-int{widths[0]}", helpers, tuple(shape), widths[0], settings.values, stem)


def decoder(layer: Layer, weight: Quantized) -> Decoder:
    settings, shape, bits = layer.settings, weight.shape or (), weight.bits or 0
    require(len(shape) > 1, "it has no weight_shape that fits it")
    layer.require_method(["compressed-tensors"])
    require(settings.text("format") in _FORMATS, f"the config's format is {settings.text('format')!r:.60}")
    # Early releases left the spare bits of each word unused.
    require(32 % bits == 0 or -(-shape[-1] // (32 // bits)) != layer.record.shape[-1], "two packings fit it")
    alike = [group for group in settings.groups if (group.get("num_bits"), group.get("type", "int")) == (bits, "int")]
    require(alike or not settings.groups, f"the config has no group of {bits}-bit integers")
    scales = layer.helper(weight, "scale", dtype="real")
    cover = cover_of(shape, scales.shape, settings.blocks)
    if "zero_point" in weight.helpers or (alike and all(group.get("symmetric") is False for group in alike)):
        if layer.helper(weight, "zero_point").dtype == "int32" and len(scales.shape) == len(shape):
            *leading, outputs, groups = scales.shape
            layer.helper(weight, "zero_point", (*leading, _words(outputs, bits), groups))
        else:
            layer.helper(weight, "zero_point", scales.shape, "int8")
    if "g_idx" in weight.helpers:
        layer.helper(weight, "g_idx", shape[-1:], "int")
        require(scales.shape[:-1] == shape[:-1], "it has a g_idx, and no scales for each row")
    else:
        require(
            not alike or any(group.get("actorder") not in ("group", True) for group in alike), "its g_idx is absent"
        )
    return partial(_decode, shape[-1], bits, cover)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _decode(inputs: int, bits: int, cover: Shape, parts: Parts) -> TensorRecord:
    offset, scales, zeros = 2 ** (bits - 1), parts["scale"], parts.get("zero_point")
    if zeros is not None and zeros.dtype == "int32":  # packed along the outputs
        zeros = swapped(unpacked(swapped(zeros), bits, scales.shape[-2], offset))
    values = unpacked(parts[STORED], bits, inputs, offset)
    if "g_idx" in parts:
        return scaled_by_index(values, scales, parts["g_idx"], zeros)
    return scaled(values, scales, cover, zeros)
