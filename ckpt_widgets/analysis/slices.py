"""A small 2-D window onto a tensor of any size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.dtypes import as_numbers
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array

MAX_CELLS = (64, 96)


@dataclass(frozen=True)
class Slice:
    """Cell (r, c) is the element at `index`, moved by r and c times `steps` along `axes`."""

    values: np.ndarray
    shape: tuple[int, int]
    axes: tuple[int, int]  # -1 for one that the tensor lacks
    index: tuple[int, ...]
    steps: tuple[int, int]
    domain: tuple[float, float]  # colour limits that outliers cannot stretch


def read_slice(
    record: TensorRecord, axes: Sequence[int] | None = None, index: Sequence[int] | None = None, *, zoom: bool = False
) -> Slice:
    """Evenly spaced elements of the plane through `index`; with `zoom`, all those around `index`."""
    ndim = len(record.shape)
    rows, columns = _longest_axes(record.shape) if axes is None else axes
    at = [0] * ndim if index is None else list(index)
    if len(at) != ndim or 0 in record.shape or (rows == columns != -1) or not {rows, columns} <= {*range(-1, ndim)}:
        raise CheckpointError(f"A tensor of shape {list(record.shape)} has no such slice.")
    at = [min(max(position, 0), size - 1) for position, size in zip(at, record.shape, strict=True)]
    view, steps = record, [1, 1]
    for axis, size in enumerate(record.shape):
        if axis not in (rows, columns):
            view = view.narrow(axis, at[axis], at[axis] + 1)
            continue
        side = int(axis == columns)
        most = MAX_CELLS[side]
        at[axis] = max(min(at[axis] - most // 2, size - most), 0) if zoom else 0
        steps[side] = 1 if zoom else -(-size // most)
        view = view.narrow(axis, at[axis], at[axis] + most * steps[side], steps[side])
    shape, stride = ((*sizes, 1) for sizes in (view.shape, view.strides))
    plane = replace(view, shape=(shape[rows], shape[columns]), stride=(stride[rows], stride[columns]))
    values = _as_real(read_array(plane))
    return Slice(
        values, (shape[rows], shape[columns]), (rows, columns), tuple(at), (steps[0], steps[1]), _domain(values)
    )


def _longest_axes(shape: tuple[int, ...]) -> list[int]:
    longest = sorted(sorted(range(len(shape)), key=lambda axis: -shape[axis])[:2])
    return [-1] * (2 - len(longest)) + longest


def _as_real(array: np.ndarray) -> np.ndarray:
    """Complex values count by magnitude, and a packed pair by its first."""
    numbers = as_numbers(array)
    numbers = numbers[..., 0] if numbers.ndim > array.ndim else numbers
    with np.errstate(all="ignore"):
        return (np.abs(numbers) if numbers.dtype.kind == "c" else numbers).astype(np.float64)


def _domain(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 0.0
    low, high = np.quantile(finite, [0.01, 0.99], method="nearest").tolist()
    low, high = (float(finite.min()), float(finite.max())) if low == high else (low, high)
    return (-max(-low, high), max(-low, high)) if low < 0 <= high else (low, high)
