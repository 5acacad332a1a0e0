"""Figures on how two blocks of values differ, in float64, and the sum of several blocks' figures."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cache

import numpy as np

from ckpt_widgets.core import kernels, strides
from ckpt_widgets.core.dtypes import ITEMSIZE, as_bytes, as_numbers, is_floating, name_of
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning import statistics
from ckpt_widgets.core.scanning.batches import Batch, Piece, group_small, map_pieces
from ckpt_widgets.core.scanning.scan import fastest_row_stats
from ckpt_widgets.core.scanning.statistics import CHUNK, row_dot, safe_units
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_in_step

# The columns of a row of figures. Those from MAX_ABS on are over the places where both values are finite.
DIFFERING, NON_FINITE, MAX_ABS, NORM_A, NORM_B, NORM_GAP, COSINE = range(7)
# The offsets and the factors that turn every value of a into that of b, within rounding; none if low > high.
OFFSET_LOW, OFFSET_HIGH, FACTOR_LOW, FACTOR_HIGH = range(7, 11)
# The least and the greatest b - a. Then whether any |b| is above |a|, or below; both are 1 where no factor fits.
MIN_GAP, MAX_GAP, GREW, SHRANK = range(11, 15)
# Bits for the roundings that explain every difference: to the other side's dtype, to bfloat16, and to float16.
ROUNDED = 15
TO_OTHER_DTYPE, TO_BFLOAT16, TO_FLOAT16 = 1, 2, 4
_NOTHING = np.array([0, 0, 0, 0, 0, 0, 0, -np.inf, np.inf, -np.inf, np.inf, np.inf, -np.inf, 0, 0, 7])

_BLOCK_BYTES = 4 * 2**20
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
        rows[positions] = compare_rows(left, right)
    for position in large:
        a, b = batch.pieces[position]
        block_bytes = _BLOCK_BYTES if a.is_contiguous and b.is_contiguous else _STRIDED_BLOCK_BYTES
        count = block_bytes // max(ITEMSIZE[a.dtype], ITEMSIZE[b.dtype])
        parts: list[np.ndarray] = []
        for left, right in iter_in_step((a, b), count):
            parts.append(compare_rows(left[np.newaxis], right[np.newaxis], parts[-1][0] if parts else _NOTHING))
        rows[position] = _merge(np.concatenate(parts), np.zeros(1, int))
    return rows


@np.errstate(all="ignore")
def compare_rows(a: np.ndarray, b: np.ndarray, before: np.ndarray = _NOTHING) -> np.ndarray:
    """The figures of each row of two matrices.

    `before` has those of an earlier block of the same pair: what that ruled out is not looked for again.
    """
    height, width = a.shape
    if a.dtype == b.dtype and _same_bits(a, b):
        out = np.tile(_NOTHING, (height, 1))
        stats = fastest_row_stats()(a)
        out[:, NORM_A] = out[:, NORM_B] = stats[:, statistics.NORM]
        out[stats[:, statistics.FINITE] > 0, OFFSET_LOW : OFFSET_HIGH + 1] = 0
        out[stats[:, statistics.FINITE] > 0, MIN_GAP : MAX_GAP + 1] = 0
        for column in (COSINE, FACTOR_LOW, FACTOR_HIGH):
            out[out[:, NORM_A] > 0, column] = 1
        return out
    if not width:
        return np.tile(_NOTHING, (height, 1))
    compiled = _compiled_figures(a, b, before)
    out = _plain_figures(a, b) if compiled is None else compiled
    out[:, ROUNDED] = _roundings(a, b, int(before[ROUNDED]))
    out[out[:, FACTOR_LOW] > out[:, FACTOR_HIGH], GREW : SHRANK + 1] = 1
    return out


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    left, right = (as_bytes(each).view(np.uint8 if each.nbytes % 8 else np.uint64) for each in (a, b))
    return np.array_equal(left[:_SAMPLE], right[:_SAMPLE]) and np.array_equal(left, right)


def _compiled_figures(a: np.ndarray, b: np.ndarray, before: np.ndarray) -> np.ndarray | None:
    rounding = _coarser_rounding(a.dtype, b.dtype)
    may_fit = before[OFFSET_LOW] <= before[OFFSET_HIGH] or before[FACTOR_LOW] <= before[FACTOR_HIGH]
    if may_fit and (sample := kernels.pair_sums(a[:, :_SAMPLE], b[:, :_SAMPLE], rounding)):
        may_fit = ((sample.offset_low <= sample.offset_high) | (sample.factor_low <= sample.factor_high)).any()
    if not (sums := kernels.pair_sums(a, b, rounding if may_fit else None)):
        return None
    out = np.zeros((len(a), len(_NOTHING)))
    out[:, DIFFERING], out[:, MIN_GAP], out[:, MAX_GAP] = sums.differing, sums.least_gap, sums.greatest_gap
    out[:, MAX_ABS] = np.maximum(np.abs(sums.least_gap), np.abs(sums.greatest_gap))
    out[:, NORM_A : NORM_GAP + 1] = np.sqrt([sums.squares_a, sums.squares_b, sums.squares_gap]).T
    lengths = out[:, NORM_A] * out[:, NORM_B]
    np.divide(sums.products, lengths, out=out[:, COSINE], where=lengths > 0)
    if may_fit:
        out[:, OFFSET_LOW], out[:, OFFSET_HIGH] = sums.offset_low, sums.offset_high
        out[:, FACTOR_LOW], out[:, FACTOR_HIGH] = sums.factor_low, sums.factor_high
        out[:, GREW], out[:, SHRANK] = sums.greatest_growth > 0, sums.least_growth < 0
    else:
        out[:, OFFSET_LOW : FACTOR_HIGH + 1] = np.inf, -np.inf, np.inf, -np.inf
    return out


def _roundings(a: np.ndarray, b: np.ndarray, possible: int) -> np.ndarray:
    """The column ROUNDED, for the bits that are still `possible`."""
    found = np.zeros(len(a), int)
    name_a, name_b = str(name_of(a.dtype)), str(name_of(b.dtype))
    if a.dtype.names or b.dtype.names or not (possible and is_floating(name_a) and is_floating(name_b)):
        return found
    ways = [(TO_BFLOAT16, a, "bfloat16", b), (TO_FLOAT16, a, "float16", b)]
    if name_a != name_b:
        ways += [(TO_OTHER_DTYPE, a, name_b, b), (TO_OTHER_DTYPE, b, name_a, a)]
    for bit, exact, dtype, other in ways:
        if possible & bit and _is_rounded(exact[:, :_SAMPLE], dtype, other[:, :_SAMPLE]).any():
            found[_is_rounded(exact, dtype, other)] |= bit
    return found


def _is_rounded(exact: np.ndarray, dtype: str, other: np.ndarray) -> np.ndarray:
    """For each row, whether every finite value of `other` is that of `exact`, or that rounded to `dtype`."""
    rounded = exact if name_of(exact.dtype) == dtype else kernels.converted(exact, dtype)
    if rounded.dtype == other.dtype and _same_bits(rounded, other):
        return np.ones(len(exact), bool)
    wide = "float64" if max(exact.itemsize, other.itemsize) == 8 else "float32"
    exact, rounded, other = (kernels.converted(each, wide) for each in (exact, rounded, other))
    return ((other == rounded) | (other == exact) | ~np.isfinite(exact) | ~np.isfinite(other)).all(axis=1)


def _plain_figures(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    height, width = a.shape
    step = max(CHUNK // width, 1)
    chunks = [
        np.s_[row : row + step, column : column + CHUNK]
        for row in range(0, height, step)
        for column in range(0, width, CHUNK)
    ]
    parts = [_compare_chunk(a[chunk], b[chunk]) for chunk in chunks]
    return _merge(np.concatenate(parts), np.arange(height) * -(-width // CHUNK))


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

    relative, absolute = _coarser_rounding(stored_a.dtype, stored_b.dtype)
    for columns, bounds in (([OFFSET_LOW, OFFSET_HIGH], _offsets), ([FACTOR_LOW, FACTOR_HIGH], _factors)):
        found = bounds(a[:, :_SAMPLE], b[:, :_SAMPLE], relative, absolute)
        if (possible := found[:, 0] <= found[:, 1]).any():
            found[possible] = bounds(a[possible], b[possible], relative, absolute)
        out[:, columns] = (np.inf, -np.inf) if is_complex and bounds is _offsets else found

    finite_gaps = gap if left_out is None else np.where(left_out, np.nan, gap)
    out[:, [MAX_GAP, MIN_GAP]] = _overlap(finite_gaps, finite_gaps)
    out[:, GREW], out[:, SHRANK] = (np.abs(b) > np.abs(a)).any(axis=1), (np.abs(b) < np.abs(a)).any(axis=1)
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
def _coarser_rounding(a: np.dtype, b: np.dtype) -> tuple[float, float]:
    (relative_a, absolute_a), (relative_b, absolute_b) = _rounding(a), _rounding(b)
    return max(relative_a, relative_b), max(absolute_a, absolute_b)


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
        (np.maximum, [MAX_ABS, OFFSET_LOW, FACTOR_LOW, MAX_GAP, GREW, SHRANK]),
        (np.minimum, [OFFSET_HIGH, FACTOR_HIGH, MIN_GAP]),
    ):
        merged[:, columns] = combine.reduceat(parts[:, columns], starts)
    merged[:, ROUNDED] = np.bitwise_and.reduceat(parts[:, ROUNDED].astype(int), starts)
    totals = np.repeat(merged[:, [NORM_A, NORM_B]], np.diff(starts, append=len(parts)), axis=0)
    shares = np.nan_to_num(parts[:, [NORM_A, NORM_B]] / totals).prod(axis=1)
    merged[:, COSINE] = np.add.reduceat(parts[:, COSINE] * shares, starts)
    return merged
