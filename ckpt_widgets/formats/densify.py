"""The dense values of torch's sparse and quantized tensors, without torch."""

from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes, limits
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.files.location import damaged

_MALFORMED = (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError)


@np.errstate(all="ignore")  # a stored scale may be NaN or vast; the scan reports that
def dequantize_affine(integers: TensorRecord, scale: Any, zero_point: Any, axis: Any = None) -> np.ndarray:
    """Per tensor, or per channel along `axis`."""
    try:
        scale, zero_point = (_along(factor, axis, len(integers.shape)) for factor in (scale, zero_point))
        centred = read_array(integers).astype(np.float32)
        centred -= zero_point.astype(np.float32)
        # torch multiplies by a per-channel scale in double precision, and by a single scale in single.
        return np.multiply(centred, scale if axis is not None else scale.astype(np.float32), out=centred)
    except _MALFORMED as error:
        raise damaged(_file(integers), f"a quantized tensor's scales do not fit it ({error})") from error


def unpack_bits(bits: int, packed: np.ndarray) -> np.ndarray:
    """A column of bytes as rows of their `bits`-wide fields, lowest first."""
    return packed >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)


def _along(factor: Any, axis: int | None, ndim: int) -> np.ndarray:
    if isinstance(factor, list) and not all(isinstance(item, int | float) for item in factor):
        raise ValueError("they are no numbers")
    values = (
        read_array(factor)
        if isinstance(factor, TensorRecord)
        else np.array(factor if isinstance(factor, list) else float(factor))
    )
    return values.reshape([-1 if position == axis else 1 for position in range(ndim)])


@np.errstate(all="ignore")
def sparse_to_dense(layout: str, parts: tuple[TensorRecord, ...], shape: Shape) -> np.ndarray:
    """`parts` are the indices and values, as torch saves them for that layout."""
    file, dtype = _file(parts[-1]), parts[-1].dtype
    limits.check_expansion(
        file, sum(min(part.nbytes, part.blob.size) for part in parts if part.blob), prod(shape) * dtypes.ITEMSIZE[dtype]
    )
    *indices, values = map(read_array, parts)
    dense = np.zeros(shape, dtypes.NUMPY[dtype])
    try:
        if any(index.dtype.kind != "i" or (index < 0).any() for index in indices):
            raise ValueError("an index is negative or no integer")
        if layout == "sparse_coo":
            if indices[0].shape[1:] != values.shape[:1] or values.shape[1:] != shape[len(indices[0]) :]:
                raise ValueError("they do not match its values")
            np.add.at(dense[None], (np.zeros(len(values), int), *indices[0]), values)
        else:
            for batch in np.ndindex(indices[0].shape[:-1] if dense.size else 0):
                _scatter_compressed(layout, dense[batch], indices[0][batch], indices[1][batch], values[batch])
    except _MALFORMED as error:
        raise damaged(file, f"a sparse tensor's indices do not fit it ({error})") from error
    return dense


def _scatter_compressed(
    layout: str, dense: np.ndarray, starts: np.ndarray, minor: np.ndarray, values: np.ndarray
) -> None:
    if minor.shape != values.shape[:1]:
        raise ValueError("they do not match its values")
    if starts[0] != 0 or starts[-1] != len(values) or (np.diff(starts) < 0).any():
        raise ValueError("the compressed indices are out of order")
    major = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    if layout in ("sparse_bsr", "sparse_bsc"):
        height, width = values.shape[1:3]
        rows, columns, *rest = dense.shape
        dense = dense.reshape(rows // height, height, columns // width, width, *rest).swapaxes(1, 2)
    np.add.at(dense, (major, minor) if layout.endswith("r") else (minor, major), values)


def _file(record: TensorRecord) -> str:
    return record.blob.name if record.blob else "The checkpoint"
