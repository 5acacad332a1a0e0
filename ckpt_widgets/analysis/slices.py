"""A small 2-D window onto a tensor of any size."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.analysis.nonfinite import NonFinite, as_real, nonfinite_blocks
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array

MAX_CELLS = (64, 96)


@dataclass(frozen=True)
class Slice:
    """Cell (r, c) is the element at `index`, moved by r and c times `steps` along `axes`, then by its `shifts`.

    A sampled cell stands for a block of elements. It shows the first, or else a NaN or infinity that the block holds.
    """

    values: np.ndarray
    shape: tuple[int, int]
    axes: tuple[int, int]  # -1 for one that the tensor lacks
    index: tuple[int, ...]
    steps: tuple[int, int]
    domain: tuple[float, float]  # colour limits that outliers cannot stretch
    shifts: np.ndarray  # for each cell, the rows and columns from its block's first element to the one shown
    digits: list[str]  # each cell in full, for integers that float64 would round; otherwise empty


def read_slice(
    record: TensorRecord,
    axes: Sequence[int] | None = None,
    index: Sequence[int] | None = None,
    *,
    zoom: bool = False,
    bad: NonFinite | None = None,
) -> Slice:
    """Evenly spaced elements of the plane through `index`; with `zoom`, all those around `index`.

    With `bad`, no NaN or infinity is sampled away, and the default plane is that of the gravest.
    """
    ndim = len(record.shape)
    rows, columns = _longest_axes(record.shape) if axes is None else axes
    if index is None:
        index = bad.gravest() if bad and bad.count else [0] * ndim
    at = list(index)
    if len(at) != ndim or 0 in record.shape or (rows == columns != -1) or not {rows, columns} <= {*range(-1, ndim)}:
        raise CheckpointError(f"A tensor of shape {list(record.shape)} has no such slice.")
    at = [min(max(position, 0), size - 1) for position, size in zip(at, record.shape, strict=True)]
    whole = plane = _plane(record, (rows, columns), at)
    steps = [1, 1]
    for side, axis in enumerate((rows, columns)):
        if axis >= 0:
            size, most = record.shape[axis], MAX_CELLS[side]
            at[axis] = max(min(at[axis] - most // 2, size - most), 0) if zoom else 0
            steps[side] = 1 if zoom else -(-size // most)
            plane = plane.narrow(side, at[axis], at[axis] + most * steps[side], steps[side])
    stored = read_array(plane)
    values, shifts = as_real(stored), np.zeros((*plane.shape, 2), np.int64)
    is_rounded = stored.dtype.kind in "iu" and np.abs(values).max() >= 2**53
    digits = [str(value) for value in stored.flat] if is_rounded else []
    if bad and bad.count and steps != [1, 1]:
        for places, found in _bad_places(bad, whole, (rows, columns), at):
            cells = places[:, 0] // steps[0], places[:, 1] // steps[1]
            values[cells], shifts[cells] = found, places % steps
    shape = values.shape[0], values.shape[1]
    return Slice(values, shape, (rows, columns), tuple(at), (steps[0], steps[1]), _domain(values), shifts, digits)


def _plane(record: TensorRecord, axes: tuple[int, int], at: list[int]) -> TensorRecord:
    for axis in range(len(at)):
        if axis not in axes:
            record = record.narrow(axis, at[axis], at[axis] + 1)
    shape, stride = (*record.shape, 1), (*record.strides, 1)  # so that axis -1 has one element
    return replace(record, shape=tuple(shape[axis] for axis in axes), stride=tuple(stride[axis] for axis in axes))


def _bad_places(
    bad: NonFinite, plane: TensorRecord, axes: tuple[int, int], at: list[int]
) -> Iterable[tuple[np.ndarray, np.ndarray]]:
    """The (row, column) pairs of the plane's bad values, and those values. It is read only where `bad` lacks some."""
    if len(bad.positions) < bad.count:
        for positions, values in nonfinite_blocks(plane):
            yield np.stack(np.divmod(positions, plane.shape[1]), axis=1), values
        return
    elements = np.stack(np.unravel_index(bad.positions, (*bad.shape, 1)), axis=1)
    fixed = [axis for axis in range(len(at)) if axis not in axes]
    in_plane = (elements[:, fixed] == np.array(at)[fixed]).all(axis=1)
    yield elements[in_plane][:, list(axes)], bad.values[in_plane]


def _longest_axes(shape: tuple[int, ...]) -> list[int]:
    longest = sorted(sorted(range(len(shape)), key=lambda axis: -shape[axis])[:2])
    return [-1] * (2 - len(longest)) + longest


def _domain(values: np.ndarray) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0.0, 0.0
    low, high = np.quantile(finite, [0.01, 0.99], method="nearest").tolist()
    low, high = (float(finite.min()), float(finite.max())) if low == high else (low, high)
    return (-max(-low, high), max(-low, high)) if low < 0 <= high else (low, high)
