"""`row_stats` as a compiled loop, for types of up to 32 bits, whose squares always fit float64.

Importing this module imports numba, so only a large scan does. The machine code is cached on disk.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from ckpt_widgets.core.dtypes import NUMPY, as_bytes
from ckpt_widgets.core.statistics import NO_VALUES, pattern_values, row_stats

_STEP = 2048  # elements decoded at a time, which then stay in the first-level cache
_BFLOAT16, _FLOAT32, _INT32, _UINT32, _TABLE8, _TABLE16 = range(6)
_DECODERS = {NUMPY["bfloat16"]: _BFLOAT16, NUMPY["float32"]: _FLOAT32, NUMPY["int32"]: _INT32, NUMPY["uint32"]: _UINT32}
_NO_TABLE = np.empty(0)


def compiled_row_stats(rows: np.ndarray) -> np.ndarray:
    decoder, table = _DECODERS.get(rows.dtype), _NO_TABLE
    if not rows.size or rows.dtype.names or (decoder is None and rows.itemsize > 2):
        return row_stats(rows)
    if decoder is None:
        decoder, table = _TABLE8 if rows.itemsize == 1 else _TABLE16, pattern_values(rows.dtype)
    out = np.empty((len(rows), len(NO_VALUES)))
    _summarize(as_bytes(rows), rows.shape[1], rows.itemsize, decoder, table, np.empty(_STEP), out)
    return out


def _compile(*fastmath: str) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        options = {"nogil": True, "error_model": "numpy", "fastmath": set(fastmath) or False}
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # no folder that it may write a cache to
            return numba.njit(**options)(function)

    return decorate


@_compile("contract")
def _decode(raw: np.ndarray, decoder: int, table: np.ndarray, values: np.ndarray) -> None:
    if decoder == _BFLOAT16:
        halves = raw.view(np.uint16)
        for i in range(len(values)):
            values[i] = np.uint32(np.uint32(halves[i]) << 16).view(np.float32)
    elif decoder == _FLOAT32:
        floats = raw.view(np.float32)
        for i in range(len(values)):
            values[i] = floats[i]
    elif decoder == _INT32:
        signed = raw.view(np.int32)
        for i in range(len(values)):
            values[i] = signed[i]
    elif decoder == _UINT32:
        unsigned = raw.view(np.uint32)
        for i in range(len(values)):
            values[i] = unsigned[i]
    elif decoder == _TABLE8:
        for i in range(len(values)):
            values[i] = table[raw[i]]
    else:
        halves = raw.view(np.uint16)
        for i in range(len(values)):
            values[i] = table[halves[i]]


@_compile("reassoc", "contract")
def _moments(values: np.ndarray, origin: float) -> tuple[float, float]:
    total = squares = 0.0
    for i in range(len(values)):
        gap = values[i] - origin
        total += gap
        squares += gap * gap
    return total, squares


@_compile("nnan", "ninf", "nsz")
def _extremes(values: np.ndarray) -> tuple[float, float, int]:
    low = high = values[0]
    zeros = 0
    for i in range(len(values)):
        value = values[i]
        low = value if value < low else low
        high = value if value > high else high
        zeros += value == 0
    return low, high, zeros


@_compile("contract")
def _keep_finite(values: np.ndarray) -> tuple[int, int]:
    """Move the finite values to the front. Returns their count, and that of the NaNs."""
    kept = nans = 0
    for i in range(len(values)):
        value = values[i]
        values[kept] = value
        kept += abs(value) < np.inf
        nans += value != value
    return kept, nans


@_compile()
def _summarize(
    raw: np.ndarray, width: int, itemsize: int, decoder: int, table: np.ndarray, scratch: np.ndarray, out: np.ndarray
) -> None:
    for row in range(len(out)):
        count = nans = zeros = 0
        low, high, mean, spread = np.inf, -np.inf, 0.0, 0.0
        for start in range(row * width, (row + 1) * width, _STEP):
            size = min(_STEP, (row + 1) * width - start)
            values = scratch[:size]
            _decode(raw[start * itemsize : (start + size) * itemsize], decoder, table, values)
            # Sums of gaps from one of the values lose nothing to a mean that is far from zero.
            total, squares = _moments(values, values[0])
            if not squares < np.inf:
                size, found = _keep_finite(values)
                nans += found
                if not size:
                    continue
                values = scratch[:size]
                total, squares = _moments(values, values[0])
            least, most, found = _extremes(values)
            low, high, zeros = min(low, least), max(high, most), zeros + found
            gap, share = values[0] + total / size - mean, size / (count + size)
            spread += max(squares - total * total / size, 0.0) + gap * gap * count * share
            mean, count = mean + gap * share, count + size
        norm = np.sqrt(spread + count * mean * mean)
        if not count:
            low = high = mean = np.nan
        out[row, 0], out[row, 1], out[row, 2], out[row, 3] = nans, width - count - nans, zeros, count
        out[row, 4], out[row, 5], out[row, 6], out[row, 7], out[row, 8] = low, high, mean, np.sqrt(spread / count), norm
