"""Figures on how two blocks of values differ, in float64, and the sum of several blocks' figures."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cache

import numpy as np

from ckpt_widgets.core import strides
from ckpt_widgets.core.dtypes import ITEMSIZE, as_bytes, as_numbers, name_of
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning import statistics
from ckpt_widgets.core.scanning.batches import Batch, Piece, group_small, map_pieces
from ckpt_widgets.core.scanning.scan import fastest_row_stats
from ckpt_widgets.core.scanning.statistics import CHUNK, row_dot, safe_units
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import open_values, read_array, split_rows

# The columns of a row of figures. Those from MAX_ABS on are over the places where both values are finite.
DIFFERING, NON_FINITE, MAX_ABS, NORM_A, NORM_B, NORM_GAP, COSINE = range(7)
# The offsets and the factors that turn every value of a into that of b, within rounding; none if low > high.
OFFSET_LOW, OFFSET_HIGH, FACTOR_LOW, FACTOR_HIGH = range(7, 11)
_NOTHING = np.array([0, 0, 0, 0, 0, 0, 0, -np.inf, np.inf, -np.inf, np.inf])

_BLOCK_BYTES = 2 * 2**20
_STRIDED_BLOCK_BYTES = 8 * 2**20  # a strided block is read along with the gaps in it, so fewer blocks read less
_SAMPLE = 16  # values that rule out an offset or a factor for nearly every changed tensor


def compare_records(
    pairs: Sequence[tuple[TensorRecord, TensorRecord]], executor: Executor | None, progress: Progress | None
) -> np.ndarray:
    """A row of figures for each pair of tensors of one shape."""
    if not pairs:
        return np.empty((0, len(_NOTHING)))
    ordered = [pair if pair[0].is_contiguous and pair[1].is_contiguous else _in_reading_order(*pair) for pair in pairs]
    return _merge(*map_pieces(_compare_batch, ordered, executor, progress))


def _in_reading_order(a: TensorRecord, b: TensorRecord) -> Piece:
    order = strides.storage_order(a.strides)
    if order != strides.storage_order(b.strides):  # strips across the longest axis have the fewest gaps
        order = tuple(sorted(order, key=lambda axis: -a.shape[axis]))
    return a.permute(order), b.permute(order)


def _compare_batch(batch: Batch) -> np.ndarray:
    rows = np.empty((len(batch.pieces), len(_NOTHING)))
    groups, large = group_small(batch.pieces)
    for positions, (left, right) in groups:
        rows[positions] = _compare_rows(left, right)
    for position in large:
        a, b = batch.pieces[position]
        block_bytes = _BLOCK_BYTES if a.is_contiguous and b.is_contiguous else _STRIDED_BLOCK_BYTES
        count = block_bytes // max(ITEMSIZE[a.dtype], ITEMSIZE[b.dtype])
        with open_values(a) as reader_a, open_values(b) as reader_b:
            parts = [
                _compare_rows(read_array(part_a, reader_a).reshape(1, -1), read_array(part_b, reader_b).reshape(1, -1))
                for part_a, part_b in zip(split_rows(a, count), split_rows(b, count), strict=True)
            ]
        rows[position] = _merge(np.concatenate(parts), np.zeros(1, int))
    return rows


def _compare_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    height, width = a.shape
    if a.dtype == b.dtype and np.array_equal(as_bytes(a), as_bytes(b)):
        out = np.tile(_NOTHING, (height, 1))
        stats = fastest_row_stats()(a)
        out[:, NORM_A] = out[:, NORM_B] = stats[:, statistics.NORM]
        out[stats[:, statistics.FINITE] > 0, OFFSET_LOW : OFFSET_HIGH + 1] = 0
        for column in (COSINE, FACTOR_LOW, FACTOR_HIGH):
            out[out[:, NORM_A] > 0, column] = 1
        return out
    if not width:
        return np.tile(_NOTHING, (height, 1))
    step = max(CHUNK // width, 1)
    chunks = [
        np.s_[row : row + step, column : column + CHUNK]
        for row in range(0, height, step)
        for column in range(0, width, CHUNK)
    ]
    parts = [_compare_chunk(a[chunk], b[chunk]) for chunk in chunks]
    return _merge(np.concatenate(parts), np.arange(height) * -(-width // CHUNK))


@np.errstate(all="ignore")
def _compare_chunk(stored_a: np.ndarray, stored_b: np.ndarray) -> np.ndarray:
    out = np.tile(_NOTHING, (len(stored_a), 1))
    numbers = [as_numbers(each).reshape(len(each), -1) for each in (stored_a, stored_b)]
    is_complex = any(each.dtype.kind == "c" for each in numbers)
    # A complex value becomes its two parts, side by side.
    a, b = (each.astype(np.complex128 if is_complex else np.float64).view(np.float64) for each in numbers)
    gap = b - a
    for sign, stored, rounded in ((-1, stored_a, a), (1, stored_b, b)):
        if stored.dtype.kind in "iu" and stored.itemsize == 8 and not is_complex:
            gap += sign * _lost_in_float64(stored, rounded)
    differs, left_out = gap != 0, None
    if not np.isfinite(gap.sum()):
        left_out = ~(np.isfinite(a) & np.isfinite(b))
        differs &= ~(left_out & ((a == b) | (np.isnan(a) & np.isnan(b))))
        out[:, NON_FINITE] = (differs & left_out).sum(axis=1)
        a[left_out] = b[left_out] = np.nan

    relative, absolute = np.maximum(_rounding(stored_a.dtype), _rounding(stored_b.dtype))
    for columns, bounds in (([OFFSET_LOW, OFFSET_HIGH], _offsets), ([FACTOR_LOW, FACTOR_HIGH], _factors)):
        found = bounds(a[:, :_SAMPLE], b[:, :_SAMPLE], relative, absolute)
        if (possible := found[:, 0] <= found[:, 1]).any():
            found[possible] = bounds(a[possible], b[possible], relative, absolute)
        out[:, columns] = (np.inf, -np.inf) if is_complex and bounds is _offsets else found

    if left_out is not None:
        a[left_out] = b[left_out] = gap[left_out] = 0
    out[:, DIFFERING] = (differs[:, ::2] | differs[:, 1::2] if is_complex else differs).sum(axis=1)
    out[:, MAX_ABS] = np.abs(gap.view(np.complex128) if is_complex else gap).max(axis=1)
    may_be_extreme = max(stored_a.itemsize, stored_b.itemsize) >= 8
    lengths = []
    for column, values in ((NORM_A, a), (NORM_B, b), (NORM_GAP, gap)):
        units = safe_units(np.abs(values).max(axis=1)) if may_be_extreme else None
        if units is not None:
            values /= units[:, np.newaxis]
        lengths.append(np.sqrt(row_dot(values, values)))
        out[:, column] = lengths[-1] * (1 if units is None else units)
    out[:, COSINE] = np.nan_to_num(row_dot(a, b) / lengths[0] / lengths[1])
    return out


def _lost_in_float64(integers: np.ndarray, rounded: np.ndarray) -> np.ndarray:
    return ((integers >> 32).astype(np.float64) * 2.0**32 - rounded) + (integers & 0xFFFFFFFF)


@cache
def _rounding(dtype: np.dtype) -> tuple[float, float]:
    """The step between neighbouring values: relative to their size, and the least that it gets."""
    if dtype.kind in "biu" or np.issubdtype(dtype, np.inexact):
        limits = np.finfo(np.float64 if dtype.kind in "biu" else dtype)
    else:
        import ml_dtypes

        packed = {"complex32": np.float16, "float4_e2m1fn_x2": ml_dtypes.float4_e2m1fn}
        limits = ml_dtypes.finfo(packed.get(str(name_of(dtype)), dtype))
    return float(limits.eps), float(limits.smallest_subnormal)


def _offsets(a: np.ndarray, b: np.ndarray, relative: float, absolute: float) -> np.ndarray:
    gap, slack = b - a, relative * np.maximum(np.abs(a), np.abs(b)) + absolute
    return _overlap(gap - slack, gap + slack)


def _factors(a: np.ndarray, b: np.ndarray, relative: float, absolute: float) -> np.ndarray:
    slack = relative * np.abs(b) + absolute
    ends = (b - slack) / a, (b + slack) / a
    return _overlap(np.minimum(*ends), np.maximum(*ends))


def _overlap(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return np.stack([np.fmax.reduce(lows, axis=1, initial=-np.inf), np.fmin.reduce(highs, axis=1, initial=np.inf)], 1)


@np.errstate(all="ignore")
def _merge(parts: np.ndarray, starts: np.ndarray) -> np.ndarray:
    if len(starts) == len(parts):
        return parts
    merged = np.empty((len(starts), len(_NOTHING)))
    for combine, columns in (
        (np.add, [DIFFERING, NON_FINITE]),
        (np.hypot, [NORM_A, NORM_B, NORM_GAP]),
        (np.maximum, [MAX_ABS, OFFSET_LOW, FACTOR_LOW]),
        (np.minimum, [OFFSET_HIGH, FACTOR_HIGH]),
    ):
        merged[:, columns] = combine.reduceat(parts[:, columns], starts)
    totals = np.repeat(merged[:, [NORM_A, NORM_B]], np.diff(starts, append=len(parts)), axis=0)
    shares = np.nan_to_num(parts[:, [NORM_A, NORM_B]] / totals).prod(axis=1)
    merged[:, COSINE] = np.add.reduceat(parts[:, COSINE] * shares, starts)
    return merged
