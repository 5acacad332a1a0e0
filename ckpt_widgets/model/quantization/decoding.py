"""Dequantizing, and the steps that schemes make it of. Each step is a lazy tensor, computed a block at a time."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.blocks import Block, block_record, in_c_order
from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.quantization.weight import STORED, Quantized

EXPONENT = "float8_e8m0fnu"
_FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_BYTES = np.arange(256)
_FLOAT4_PAIRS = np.stack([_FLOAT4[_BYTES & 15], _FLOAT4[_BYTES >> 4]], axis=1)


def dequantized(key: str, tensors: Mapping[str, TensorRecord], weight: Quantized) -> TensorRecord:
    """The float32 weight, outputs first. One that is not wholly understood is refused."""
    if weight.decoder is None:
        raise CheckpointError(weight.refusal)
    return weight.decoder({STORED: tensors[key]} | {role: tensors[name] for role, name in weight.helpers.items()})


def viewed(record: TensorRecord, dtype: str) -> TensorRecord:
    """The same bytes as a dtype that is no wider. The last axis grows to hold them."""
    if (ratio := ITEMSIZE[record.dtype] // ITEMSIZE[dtype]) == 1:
        return replace(record, dtype=dtype)
    record = in_c_order(record)
    shape = (*record.shape[:-1], record.shape[-1] * ratio)
    return replace(record, dtype=dtype, shape=shape, start=record.position, offset=0, stride=None, encoding=None)


def as_factors(scales: TensorRecord) -> TensorRecord:
    """Scales that are stored as bytes are exponents of two."""
    return viewed(scales, EXPONENT) if scales.dtype == "uint8" else scales


def unpack(words: np.ndarray, bits: int) -> np.ndarray:
    """The `bits`-wide fields along the last axis, lowest first, as bytes. A field may straddle two words."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    *rows, width = stream.shape
    if 8 % bits:
        single = np.unpackbits(stream, axis=-1, count=width * 8 // bits * bits, bitorder="little")
        return np.packbits(single.reshape(*rows, -1, bits), axis=-1, bitorder="little")[..., 0]
    fields = np.empty((*rows, width, 8 // bits), np.uint8)
    for place in range(8 // bits):
        np.bitwise_and(stream >> place * bits, 2**bits - 1, out=fields[..., place])
    return fields.reshape(*rows, -1)


def unpacked(words: TensorRecord, bits: int, length: int, offset: int = 0) -> TensorRecord:
    """The first `length` fields of each row. With an `offset` they are signed: it is taken from each."""
    shape = (*words.shape[:-1], length)
    return block_record(partial(_unpack_block, bits, offset), "int8" if offset else "uint8", shape, [words])


def _unpack_block(bits: int, offset: int, block: Block, words: TensorRecord) -> None:
    fields = unpack(block.read(words, block.index[:-1]), bits)[..., : block.out.shape[-1]]
    np.subtract(fields, np.uint8(offset), out=block.out.view(np.uint8))


def float4_values(pairs: TensorRecord, *, high_first: bool = False) -> TensorRecord:
    """Two E2M1 numbers from each byte."""
    pairs = viewed(pairs, "uint8")
    shape = (*pairs.shape[:-1], pairs.shape[-1] * 2)
    return block_record(partial(_float4_block, high_first), "float32", shape, [pairs])


def _float4_block(high_first: bool, block: Block, pairs: TensorRecord) -> None:
    look_up_pairs(
        _FLOAT4_PAIRS[:, ::-1] if high_first else _FLOAT4_PAIRS, block.read(pairs, block.index[:-1]), block.out
    )


def look_up_pairs(table: np.ndarray, codes: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` with the two float32 values that the table has for each byte, moved as one word."""
    words = np.ascontiguousarray(table).view(np.uint64).reshape(-1)
    words.take(codes.reshape(-1), out=out.reshape(-1).view(np.uint64), mode="wrap")


def scaled(values: TensorRecord, scales: TensorRecord, cover: Shape, zeros: TensorRecord | None = None) -> TensorRecord:
    """`(values - zeros) * scales`. `cover` is how many elements along each axis share one scale."""
    counts = tuple(-(-size // step) for size, step in zip(values.shape, cover, strict=True))
    factors = [reshaped(each, counts) for each in (scales, zeros) if each is not None]
    return block_record(partial(_scale_block, cover), "float32", values.shape, [values, *factors])


def _scale_block(cover: Shape, block: Block, values: TensorRecord, *factors: TensorRecord) -> None:
    width = values.shape[-1]
    scales, *zeros = (by_row(block, each, cover) for each in factors)
    codes = block.read(values, block.index).reshape(-1, width)
    kernels.scale_groups(codes, scales, cover[-1], block.out.reshape(-1, width), *zeros)


def by_row(block: Block, factors: TensorRecord, cover: Shape) -> np.ndarray:
    """The float32 factors of each of a block's rows."""
    spans = list(zip(block.index[:-1], cover[:-1], strict=True))
    needed = tuple(slice(span.start // step, -(-span.stop // step)) for span, step in spans)
    rows = block.read(factors, needed).astype(np.float32)
    for axis, (span, step) in enumerate(spans):
        if step > 1:
            rows = rows.take(np.arange(span.start, span.stop) // step - span.start // step, axis)
    return rows.reshape(-1, factors.shape[-1])


def scaled_by_index(
    values: TensorRecord, scales: TensorRecord, groups: TensorRecord, zeros: TensorRecord | None = None
) -> TensorRecord:
    """Like `scaled` with a scale for each row and group, where `groups` names the group of each column."""
    inputs = [values, groups, *(each for each in (scales, zeros) if each is not None)]
    return block_record(_scale_block_by_index, "float32", values.shape, inputs)


def _scale_block_by_index(block: Block, values: TensorRecord, groups: TensorRecord, *factors: TensorRecord) -> None:
    index = block.kept(groups)
    if index.min() < 0 or index.max() >= factors[0].shape[-1]:
        raise unfit(groups, "a g_idx names a group that has no scale")
    scales, *zeros = (block.read(each, block.index[:-1]).astype(np.float32).take(index, -1) for each in factors)
    block.out[...] = block.read(values, block.index)
    if zeros:
        block.out -= zeros[0]
    block.out *= scales


def unfit(record: TensorRecord, cause: str) -> CheckpointError:
    """For what shows only in the values."""
    file = record.blob.name if record.blob else ""
    return CheckpointError(
        f"A weight of {file or 'the checkpoint'} cannot be dequantized: {cause}. "
        "Dequantize it with the library that wrote it, and open the result."
    )


def swapped(record: TensorRecord) -> TensorRecord:
    """With the last two axes exchanged."""
    *leading, rows, columns = range(len(record.shape))
    return record.permute((*leading, columns, rows))
