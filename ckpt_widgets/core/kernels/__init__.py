"""Arithmetic on blocks. Each function gives numpy's result, bit for bit."""

import numpy as np


def convert(values: np.ndarray, out: np.ndarray) -> bool:
    """`out[...] = values`, for a floating `out`. Tells whether all of it is finite."""
    # ml_dtypes has no casts between its own types, and float32 holds every value of each.
    out[...] = values.astype(np.float32) if values.dtype.name.startswith(("bfloat", "float8")) else values
    return bool(np.isfinite(out).all())


def scale_groups(
    values: np.ndarray, factors: np.ndarray, group: int, out: np.ndarray, zeros: np.ndarray | None = None
) -> None:
    """`out[r, c] = (values[r, c] - zeros[r, c // group]) * factors[r, c // group]`, in float32.

    `factors` and `zeros` broadcast to one for each row and group. The last group of a row may be short.
    """
    height, width = values.shape
    shape, columns = (height, -(-width // group)), np.arange(width) // group
    out[...] = values
    if zeros is not None:
        out -= np.broadcast_to(zeros.astype(np.float32), shape)[:, columns]
    out *= np.broadcast_to(factors.astype(np.float32), shape)[:, columns]
