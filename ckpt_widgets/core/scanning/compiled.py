"""`row_stats` as one pass of machine code, for the types that float32 holds exactly.

The loop is `row_sums.ll`.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from string import Template

import llvmlite.binding as llvm
import numpy as np

from ckpt_widgets.core.kernels.jit import COMPILING, load_assembly
from ckpt_widgets.core.scanning.statistics import (
    FINITE,
    INF,
    MAX,
    MEAN,
    MIN,
    NAN,
    NO_VALUES,
    NORM,
    STD,
    ZERO,
    pattern_values,
)
from ckpt_widgets.core.scanning.statistics import row_stats as plain_row_stats

_LANES = 8
_FAR_FROM_ZERO = 100  # mean² / variance, past which the variance is taken again, around the mean
_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4, ctypes.c_int64, ctypes.c_int64)


def compiled_row_stats(rows: np.ndarray) -> np.ndarray:
    """Takes a 2-D array whose rows are no longer than a block."""
    if not rows.size or rows.dtype.names or (rows.itemsize > 2 and rows.dtype != np.float32):
        return plain_row_stats(rows)
    nans, zeros, count, low, high, total, squares = _row_sums(rows, np.zeros(len(rows), np.float32))
    out = np.empty((len(rows), len(NO_VALUES)))
    out[:, NAN], out[:, INF], out[:, ZERO], out[:, FINITE] = nans, rows.shape[1] - count - nans, zeros, count
    out[:, MIN], out[:, MAX], out[:, NORM] = low, high, np.sqrt(squares)
    with np.errstate(invalid="ignore"):
        mean = total / count
        variance = squares / count - mean * mean
    if (far := mean * mean > _FAR_FROM_ZERO * variance).any():
        origins = mean[far].astype(np.float32)
        total, squares = _row_sums(rows[far], origins)[-2:] / count[far]
        mean[far], variance[far] = origins + total, np.maximum(squares - total * total, 0)
    out[:, MEAN], out[:, STD] = mean, np.sqrt(variance)
    out[count == 0, MIN:] = NO_VALUES[MIN:]
    return out


def _row_sums(rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """The figures that `row_sums.ll` names, each as an array over the rows."""
    height, width = rows.shape
    if padding := -width % _LANES:
        padded = np.full((height, width + padding), np.nan, np.float32)
        with np.errstate(invalid="ignore"):
            padded[:, :width] = rows
        rows = padded
    rows, sums = np.ascontiguousarray(rows), np.empty((height, 7))
    with COMPILING:
        loop, table, _ = _compile(rows.dtype)
    loop(rows.ctypes.data, table.ctypes.data, origins.ctypes.data, sums.ctypes.data, height, width + padding)
    sums[:, 0] -= padding
    return sums.T


@cache
def _compile(dtype: np.dtype) -> tuple[Callable[..., None], np.ndarray, object]:
    """The loop for one dtype, its table of values, and the engine that keeps its code alive."""
    features = llvm.get_host_cpu_features()
    stored, table = f"i{dtype.itemsize * 8}", np.empty(0, np.float32)
    if dtype == np.float32:
        decode = "%value = bitcast <8 x i32> %bits to <8 x float>"
    elif dtype.name == "bfloat16":
        decode = """%wide = zext <8 x i16> %bits to <8 x i32>
            %shifted = shl <8 x i32> %wide, splat (i32 16)
            %value = bitcast <8 x i32> %shifted to <8 x float>"""
    elif dtype == np.float16 and features.get("f16c"):
        decode = """%half = bitcast <8 x i16> %bits to <8 x half>
            %value = fpext <8 x half> %half to <8 x float>"""
    else:
        with np.errstate(invalid="ignore"):
            table = pattern_values(dtype).astype(np.float32)
        decode = f"""%index = zext <8 x {stored}> %bits to <8 x i32>
            %entries = getelementptr float, ptr %table, <8 x i32> %index
            %value = call <8 x float> @llvm.masked.gather.v8f32.v8p0(
                <8 x ptr> %entries, i32 4, <8 x i1> splat (i1 true), <8 x float> poison)"""
    source = Template(files(__package__).joinpath("row_sums.ll").read_text()).substitute(stored=stored, decode=decode)
    engine = load_assembly(source)
    return _SIGNATURE(engine.get_function_address("row_sums")), table, engine
