"""Folding a quantized weight's scales into it."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY, as_bytes, as_numbers
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.core.values import read_array
from ckpt_widgets.model.quantization.binding import Quantized

Helpers = dict[str, np.ndarray]

_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_USUAL_BLOCKS = (128, 64, 32, 16, 256)
_SCALE_ROLES = ("scale_inv", "scale", "scale_weight")


def dequantized(key: str, tensors: Mapping[str, TensorRecord], weight: Quantized) -> TensorRecord:
    """The float32 weight, in the orientation of an unquantized layer. A scheme that we cannot undo is refused."""
    family = weight.scheme if weight.scheme in _DECODERS else weight.scheme.partition("-")[0]
    if family not in _DECODERS or weight.shape is None or not _is_supported(weight):
        bits = f"{weight.bits}-bit " if weight.bits else ""
        raise CheckpointError(
            f"{key} is quantized as {bits}{weight.scheme} with {', '.join(weight.helpers) or 'no helpers'}, which "
            "cannot be dequantized here. Dequantize it with the library that wrote it, and open the result."
        )
    record, helpers = tensors[key], {role: tensors[name] for role, name in weight.helpers.items()}
    compute = partial(_decode, key, family, record, helpers, weight)
    return computed_record(compute, "float32", weight.shape, file=record.blob.name if record.blob else "")


def _is_supported(weight: Quantized) -> bool:
    roles = weight.helpers.keys()
    if weight.scheme in ("gptq", "awq"):
        layout = str(weight.config.get("version") if weight.scheme == "awq" else "").lower()
        return "qzeros" in roles and weight.bits in (2, 4, 8) and "gemv" not in layout and layout != "marlin"
    if weight.scheme in ("float8", "int8"):
        return sum(role in roles for role in _SCALE_ROLES) == 1 and "g_idx" not in roles
    return weight.scheme in ("mxfp4", "bitsandbytes-int8") or "blocksize" in weight.config


def _decode(
    key: str, family: str, record: TensorRecord, helpers: dict[str, TensorRecord], weight: Quantized
) -> np.ndarray:
    try:
        values = _DECODERS[family](
            read_array(record), {role: read_array(each) for role, each in helpers.items()}, weight
        )
        return np.ascontiguousarray(values, np.float32).reshape(weight.shape or ())
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise CheckpointError(
            f"The helpers of {key} do not fit it as {weight.scheme} ({error}). "
            "Dequantize it with the library that wrote it."
        ) from error


def _scaled(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    values = stored.astype(np.float32)
    scale = next(helpers[role] for role in _SCALE_ROLES if role in helpers)
    if scale.dtype == np.uint8:  # exponents alone
        scale = scale.view(NUMPY["float8_e8m0fnu"])
    if "zero_point" in helpers:
        values -= _spread(helpers["zero_point"], values.shape, weight)
    values *= _spread(scale, values.shape, weight)
    return values


def _spread(factors: np.ndarray, shape: tuple[int, ...], weight: Quantized) -> np.ndarray:
    """One factor per tensor, row or block, as an array that broadcasts to the weight."""
    factors = factors.astype(np.float32)
    if factors.size == 1:
        return factors.reshape(())
    factors = factors.reshape(factors.shape + (1,) * (len(shape) - factors.ndim))
    stated = list(weight.config.get("weight_block_size") or ())
    counts: tuple[int, ...] = factors.shape
    for axis, (size, count) in enumerate(zip(shape, counts, strict=True)):
        if count in (1, size):
            continue
        from_config = stated[axis - len(shape) :][:1] if len(shape) - axis <= len(stated) else []
        # The last block may be short, so the size does not follow from the count alone.
        sizes = from_config or [*_USUAL_BLOCKS, *([size // count] if size % count == 0 else [])]
        block = next((block for block in sizes if -(-size // block) == count), None)
        if block is None:
            raise ValueError(f"no block size gives {count} scales for {size} values")
        factors = factors.take(np.arange(size) // block, axis)
    return factors


def _unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """Each row's int32 words as its `bits`-wide fields, lowest first."""
    fields = as_bytes(words).reshape(len(words), -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return (fields & (2**bits - 1)).reshape(len(words), -1)


def _gptq(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    bits, scales = weight.bits or 0, helpers["scales"].astype(np.float32)
    values = _unpack(stored.T, bits).astype(np.float32)
    zeros = _unpack(helpers["qzeros"], bits).astype(np.int16)
    if "gptq_v2" not in (weight.config.get("checkpoint_format"), weight.config.get("format")):
        zeros = (zeros + 1) & (2**bits - 1)  # the first format stores each zero point less one
    inputs, groups = values.shape[1], helpers.get("g_idx")
    if groups is None or not groups.size:
        size = weight.config.get("group_size", -1)
        groups = np.arange(inputs) // (size if size > 0 else inputs // len(scales))
    values -= zeros.T[:, groups]
    values *= scales.T[:, groups]
    return values


def _awq(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    if weight.bits != 4:
        raise ValueError("AWQ has an order for four bits alone")
    scales = helpers["scales"].astype(np.float32)
    values, zeros = (
        _unpack(words, 4).reshape(-1, 8)[:, _AWQ_ORDER].reshape(len(scales), -1, scales.shape[1]).astype(np.float32)
        for words in (stored, helpers["qzeros"])
    )
    values -= zeros
    values *= scales[:, None]
    return values.reshape(len(stored), -1).T


def _bitsandbytes_4bit(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    state, packed, absmax = weight.config, as_bytes(stored), helpers["absmax"]
    if "nested_absmax" in helpers:
        outer = helpers["nested_absmax"][np.arange(absmax.size) // state["nested_blocksize"]]
        absmax = helpers["nested_quant_map"][absmax] * outer + np.float32(state["nested_offset"])
    codes = np.stack([packed >> 4, packed & 15], axis=-1).reshape(-1)[: weight.params]
    values = helpers["quant_map"].astype(np.float32)[codes]
    if absmax.size != -(-values.size // state["blocksize"]):
        raise ValueError("there is not one maximum a block")
    values *= np.repeat(absmax, min(state["blocksize"], values.size))[: values.size]
    return values


def _bitsandbytes_int8(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    if "format" in helpers and helpers["format"].any():
        raise ValueError("its rows are tiled for one GPU generation")
    return stored * (helpers["SCB"].astype(np.float32)[:, None] / 127)


def _mxfp4(stored: np.ndarray, helpers: Helpers, weight: Quantized) -> np.ndarray:
    values = as_numbers(stored.view([("pair", "u1")])).reshape(*stored.shape[:-1], -1)
    return np.ldexp(values, helpers["scales"].view(np.uint8).astype(np.int32)[..., None] - 127, out=values)


_DECODERS = {
    "float8": _scaled,
    "int8": _scaled,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes_4bit,
    "bitsandbytes-int8": _bitsandbytes_int8,
    "mxfp4": _mxfp4,
}
