"""Statistics of blocks of values, in float64, and the sum of several blocks' statistics."""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core import kernels
from ckpt_widgets.core.dtypes import as_numbers

CHUNK = 2**16  # elements whose float64 copies stay in the processor's cache
_FAR_FROM_ZERO = 100  # mean² / variance, past which the variance is taken again, around the mean
_SAFE_MAGNITUDE = 1e100  # beyond it, or below its inverse, squares may leave float64's range


class Stats(NamedTuple):
    """Counts, then figures over the finite values. Complex values count by magnitude; `std` is the population's."""

    nan: int
    inf: int
    zero: int
    finite: int
    min: float
    max: float
    mean: float
    std: float
    norm: float

    @classmethod
    def from_row(cls, row: np.ndarray) -> "Stats":
        return cls._make([*map(int, row[:MIN]), *row[MIN:].tolist()])


NAN, INF, ZERO, FINITE, MIN, MAX, MEAN, STD, NORM = range(len(Stats._fields))
NO_VALUES = np.array([0, 0, 0, 0, np.nan, np.nan, np.nan, np.nan, 0])


def row_stats(array: np.ndarray, *, skip_zeros: bool = False) -> np.ndarray:
    """A row of `Stats`' fields for each `array[i]`. With `skip_zeros`, zeros are counted and otherwise left out."""
    height, width = len(array), prod(array.shape[1:])
    if not array.size:
        return np.tile(NO_VALUES, (height, 1))
    rows, step = array.reshape(height, width), max(CHUNK // width, 1)
    parts = [
        _chunk_stats(as_reals(rows[row : row + step, column : column + CHUNK]), skip_zeros)
        for row in range(0, height, step)
        for column in range(0, width, CHUNK)
    ]
    return merge_stats(np.concatenate(parts), np.arange(height) * -(-width // CHUNK))


def compiled_row_stats(rows: np.ndarray) -> np.ndarray:
    """`row_stats` in one pass of machine code, for a 2-D array whose rows are no longer than a block."""
    if not rows.size or rows.dtype.names or (rows.itemsize > 2 and rows.dtype != np.float32):
        return row_stats(rows)
    nans, zeros, count, low, high, total, squares = kernels.row_sums(rows, np.zeros(len(rows), np.float32))
    out = np.empty((len(rows), len(NO_VALUES)))
    out[:, NAN], out[:, INF], out[:, ZERO], out[:, FINITE] = nans, rows.shape[1] - count - nans, zeros, count
    out[:, MIN], out[:, MAX], out[:, NORM] = low, high, np.sqrt(squares)
    with np.errstate(invalid="ignore"):
        mean = total / count
        variance = squares / count - mean * mean
    if (far := mean * mean > _FAR_FROM_ZERO * variance).any():
        origins = mean[far].astype(np.float32)
        total, squares = kernels.row_sums(rows[far], origins)[-2:] / count[far]
        mean[far], variance[far] = origins + total, np.maximum(squares - total * total, 0)
    out[:, MEAN], out[:, STD] = mean, np.sqrt(variance)
    out[count == 0, MIN:] = NO_VALUES[MIN:]
    return out


def as_reals(array: np.ndarray) -> np.ndarray:
    """A new float64 array of the values, or of their magnitudes if they are complex."""
    numbers = as_numbers(array)
    with np.errstate(all="ignore"):
        if numbers.dtype.kind == "c":
            return np.where(np.isnan(numbers), np.nan, np.abs(numbers.astype(np.complex128)))
        return numbers.astype(np.float64)


@cache
def pattern_values(dtype: np.dtype) -> np.ndarray:
    """The value of each bit pattern of an 8- or 16-bit type."""
    return as_reals(np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype))


def merge_stats(parts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """One row for each run of rows in `parts`; `starts` holds the first row of each run."""
    if len(starts) == len(parts):
        return parts
    merged, lengths = np.empty((len(starts), parts.shape[1])), np.diff(starts, append=len(parts))
    merged[:, :MIN] = np.add.reduceat(parts[:, :MIN], starts)
    low = merged[:, MIN] = np.fmin.reduceat(parts[:, MIN], starts)
    high = merged[:, MAX] = np.fmax.reduceat(parts[:, MAX], starts)
    with np.errstate(all="ignore"):
        shares = parts[:, FINITE] / np.repeat(merged[:, FINITE], lengths)
        means, stds = np.nan_to_num(parts[:, MEAN]), np.nan_to_num(parts[:, STD])
        merged[:, MEAN] = np.clip(np.add.reduceat(shares * means, starts), low, high)
        # hypot adds squares without forming them, and halves keep the gap between two means in range.
        half_gaps = means / 2 - np.repeat(merged[:, MEAN], lengths) / 2
        merged[:, STD] = 2 * np.hypot.reduceat(np.sqrt(shares) * np.hypot(stds / 2, half_gaps), starts)
        merged[:, NORM] = np.hypot.reduceat(parts[:, NORM], starts)
    return merged


def safe_units(largest: np.ndarray) -> np.ndarray | None:
    """Powers of two to divide rows by before squaring them, or None where no row needs it."""
    is_extreme = (largest > _SAFE_MAGNITUDE) | ((largest < 1 / _SAFE_MAGNITUDE) & (largest > 0))
    return np.where(is_extreme, np.ldexp(0.5, np.frexp(largest)[1]), 1.0) if is_extreme.any() else None


def row_dot(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # Not BLAS, whose rounding depends on its number of threads, which differs on a cluster's workers.
    return np.einsum("ij,ij->i", left, right)


@np.errstate(all="ignore")
def _chunk_stats(values: np.ndarray, skip_zeros: bool) -> np.ndarray:
    values = values.reshape(len(values), -1)
    out = np.zeros((len(values), len(NO_VALUES)))
    out[:, ZERO] = (values == 0).sum(axis=1)
    low, high = values.min(axis=1), values.max(axis=1)
    count, left_out = np.full(len(values), values.shape[1]), None
    if skip_zeros or not (np.isfinite(low) & np.isfinite(high)).all():
        out[:, NAN], out[:, INF] = np.isnan(values).sum(axis=1), np.isinf(values).sum(axis=1)
        left_out = ~np.isfinite(values) | ((values == 0) & skip_zeros)
        count -= left_out.sum(axis=1)
        values[left_out] = np.nan
        low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
        values[left_out] = 0
    units = safe_units(np.maximum(-low, high))
    unit = 1.0 if units is None else units
    if units is not None:
        values /= units[:, np.newaxis]
    out[:, NORM] = np.sqrt(row_dot(values, values)) * unit
    mean = np.clip(values.sum(axis=1) / count, low / unit, high / unit)
    values -= mean[:, np.newaxis]
    if left_out is not None:
        values[left_out] = 0
    out[:, STD] = np.sqrt(row_dot(values, values) / count) * unit
    out[:, FINITE], out[:, MIN], out[:, MAX], out[:, MEAN] = count, low, high, mean * unit
    return out
