"""Arithmetic on blocks, as compiled loops: numpy works on 16-bit and 8-bit floats one element at a time.

Each function also has its plain numpy form, which defines the result bit for bit. That form takes small blocks, rare
dtypes, blocks whose result is not finite, and all work where the system forbids compiling.
"""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY, name_of

_WORTH_COMPILING = 2**14  # elements
_LOADED = ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8")
# For each dtype that loops can store, the float32 bits of the least magnitude that it may not hold.
_OVERFLOW = {"float32": 0x7F800000, "bfloat16": 0x7F7F8000, "float16": 0x477FF000, "float8_e4m3fn": 0x43E80000}
_TILES = 32, 64  # the larger is faster, where it fits
_LANES = 16
_NO_NUMBER = np.zeros(1, np.float32)


class PairSums(NamedTuple):
    """Figures on two matrices, each an array over the rows. The gap is b - a."""

    differing: np.ndarray
    squares_a: np.ndarray
    squares_b: np.ndarray
    squares_gap: np.ndarray
    products: np.ndarray
    least_gap: np.ndarray
    greatest_gap: np.ndarray
    offset_low: np.ndarray
    offset_high: np.ndarray
    factor_low: np.ndarray
    factor_high: np.ndarray
    greatest_growth: np.ndarray  # of |b| - |a|
    least_growth: np.ndarray


def convert(values: np.ndarray, out: np.ndarray) -> bool:
    """`out[...] = values`, for a floating `out` of the same shape. Tells whether all of it is finite."""
    if _map("copy", values, out):
        return True
    out[...] = _castable(values)
    return bool(np.isfinite(out).all())


def converted(values: np.ndarray, dtype: str = "float32") -> np.ndarray:
    """The values in a new array of a floating dtype."""
    out = np.empty(values.shape, NUMPY[dtype])
    convert(values, out)
    return out


def try_map(operation: str, values: np.ndarray, out: np.ndarray, number: float = 0) -> bool:
    """The operation "copy", "scale" or "add" in float32, rounded into `out`. False if it is left to the caller."""
    return _can_map(values, out) and _map(operation, values, out, np.array([number], np.float32))


def accumulate(values: np.ndarray, factor: float, out: np.ndarray) -> None:
    """`out += values * factor`, in the float32 or float64 of `out`."""
    if _can_map(values, out):
        _map("accumulate", values, out, np.array([factor], np.float32))
    else:
        out += _castable(values).astype(out.dtype, copy=False) * factor


def scale_groups(
    values: np.ndarray, factors: np.ndarray, group: int, out: np.ndarray, zeros: np.ndarray | None = None
) -> None:
    """`out[r, c] = (values[r, c] - zeros[r, c // group]) * factors[r, c // group]`, in float32.

    `factors` and `zeros` broadcast to one for each row and group. The last group of a row may be short.
    """
    height, width = values.shape
    shape = height, -(-width // group)
    factors = np.ascontiguousarray(np.broadcast_to(factors.astype(np.float32, copy=False), shape))
    origins = np.zeros(shape, np.float32)
    if zeros is not None:
        origins[...] = zeros
    if not _map("scale", values, out, factors, origins, group):
        columns = np.arange(width) // group
        out[...] = (values.astype(np.float32) - origins[:, columns]) * factors[:, columns]


def can_add_product(source: str, result: str) -> bool:
    return source in _LOADED and result in _OVERFLOW and can_compile()


def add_product(values: np.ndarray, left: np.ndarray, right: np.ndarray, scale: float, out: np.ndarray) -> bool:
    """`out = values + (left @ right) * scale`, for C-order matrices and float32 factors.

    Tells whether all of it is finite. If not, only a float32 `out` is right.
    """
    (rank, width), result, factor = right.shape, str(name_of(out.dtype)), np.array([scale], np.float32)
    strips = right[:, : width - width % _LANES].reshape(rank, width // _LANES, _LANES).transpose(1, 0, 2).copy()
    loop = _loop("add_product", lanes=_LANES, source=name_of(values.dtype), result=result)
    return bool(loop(*_addresses(values, out, left, right, strips, factor), len(left), rank, width) < _OVERFLOW[result])


def copy(values: np.ndarray, out: np.ndarray) -> None:
    """`out[...] = values`, for strided arrays of one dtype."""
    itemsize = out.itemsize
    if out.size >= _WORTH_COMPILING and itemsize <= 8:
        read, written = _fastest_axis(values), _fastest_axis(out)
        if read is not None and written is not None and read != written:
            height, width = out.shape[written], out.shape[read]
            if height * width >= _WORTH_COMPILING // 4 and can_compile():
                loop = _loop(
                    "transpose", itemsize=itemsize, tile=max(tile for tile in _TILES if tile <= min(height, width))
                )
                values, out = (np.moveaxis(each, (written, read), (-2, -1)) for each in (values, out))
                for index in np.ndindex(out.shape[:-2]):
                    loop(*_addresses(values[index], out[index]), height, width, values.strides[-2], out.strides[-1])
                return
    out[...] = values


def row_sums(rows: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Seven arrays over the rows, of a dtype that float32 holds exactly. It needs `can_compile()`.

    They are the counts of NaNs, zeros and finite values; then, over the finite values, the least, the greatest, and
    the sums of (value - origin) and of its square.
    """
    height, width = rows.shape
    if (padding := -width % 8) or name_of(rows.dtype) not in _LOADED:
        padded = np.full((height, width + padding), np.nan, np.float32)
        with np.errstate(invalid="ignore"):
            padded[:, :width] = rows
        rows = padded
    rows, sums = np.ascontiguousarray(rows), np.empty((height, 7))
    _loop("sum_rows", dtype=name_of(rows.dtype))(*_addresses(rows, origins, sums), *rows.shape)
    sums[:, 0] -= padding
    return sums.T


def pair_sums(a: np.ndarray, b: np.ndarray, rounding: tuple[float, float] | None) -> PairSums | None:
    """None if the pair is left to the caller. The figures from `offset_low` on need `rounding`."""
    dtypes, (height, width) = (name_of(a.dtype), name_of(b.dtype)), a.shape
    if dtypes[0] not in _LOADED or dtypes[1] not in _LOADED or width % 4 or not can_compile():
        return None
    a, b, steps = np.ascontiguousarray(a), np.ascontiguousarray(b), np.array(rounding or (0.0, 0.0))
    out = np.empty((height, len(PairSums._fields)))
    _loop("compare", dtypes=dtypes, with_bounds=rounding is not None)(*_addresses(a, b, out, steps), height, width)
    sums = PairSums(*out.T)
    return sums if np.isfinite(sums.squares_gap).all() else None


@cache
def can_compile() -> bool:
    try:
        return bool(import_module(f"{__name__}.jit").is_usable())
    except (ImportError, OSError):
        return False


@cache
def _loop(name: str, **settings: Any) -> Any:
    # Imported only now: the compiler takes longer to load than a file takes to open.
    from ckpt_widgets.core.kernels.jit import compiled

    return compiled(getattr(import_module(f"{__name__}.loops"), name), **settings)


def _can_map(values: np.ndarray, out: np.ndarray) -> bool:
    return (
        out.size >= _WORTH_COMPILING
        and values.shape == out.shape
        and name_of(values.dtype) in _LOADED
        and name_of(out.dtype) in _OVERFLOW
        and values.flags.c_contiguous
        and out.flags.c_contiguous
        and can_compile()
    )


def _map(
    operation: str,
    values: np.ndarray,
    out: np.ndarray,
    factors: np.ndarray = _NO_NUMBER,
    zeros: np.ndarray = _NO_NUMBER,
    group: int | None = None,
) -> bool:
    """Whether the loop ran and every result is finite. Without `group`, all elements are one group."""
    if not _can_map(values, out):
        return False
    result, (height, width) = str(name_of(out.dtype)), (1, out.size) if group is None else out.shape
    loop = _loop("map_groups", source=name_of(values.dtype), result=result, operation=operation)
    return bool(loop(*_addresses(values, out, factors, zeros), height, width, group or width) < _OVERFLOW[result])


def _castable(values: np.ndarray) -> np.ndarray:
    # ml_dtypes has no casts between its own types, and float32 holds every value of each.
    return values.astype(np.float32) if str(name_of(values.dtype)).startswith(("bfloat", "float8")) else values


def _fastest_axis(array: np.ndarray) -> int | None:
    """The axis whose elements lie side by side, if it is as long as a tile."""
    sizes_and_steps = enumerate(zip(array.shape, array.strides, strict=True))
    return next((axis for axis, (size, step) in sizes_and_steps if size >= _TILES[0] and step == array.itemsize), None)


def _addresses(*arrays: np.ndarray) -> list[int]:
    return [array.ctypes.data for array in arrays]
