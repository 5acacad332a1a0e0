"""How far one layer's output is from another's, where the two models may lay it out differently."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
from scipy.spatial import KDTree

from ckpt_widgets.core.dtypes import as_numbers

_SKETCH_WIDTH = 8
_MOST_PERMUTED_AXES = 5
_SMALLEST_FILL, _FILL_GAP = 900, 10  # and it is this many times the largest other value


def relative_error(reference: np.ndarray, actual: np.ndarray) -> float:
    """|actual - reference| / |reference|. Masks may hold infinities, which must be alike; NaN never agrees."""
    reference, actual = _wide(reference), _wide(actual)
    finite = np.isfinite(reference) & np.isfinite(actual)
    if not np.array_equal(reference[~finite], actual[~finite]):
        return float("inf")
    reference, actual = reference[finite], actual[finite]
    # A mask may fill with a large finite number, beside which any error in the other values would vanish.
    if reference.size and (sizes := np.abs(reference)).max() >= _SMALLEST_FILL:
        is_fill = sizes >= _SMALLEST_FILL
        if 0 < sizes[~is_fill].max(initial=0) < sizes[is_fill].min() / _FILL_GAP:
            return max(_error(reference[part], actual[part]) for part in (is_fill, ~is_fill))
    return _error(reference, actual)


def _error(reference: np.ndarray, actual: np.ndarray) -> float:
    difference, size = np.linalg.norm(actual - reference), np.linalg.norm(reference)
    return float(difference / size) if size else float(difference)


def closest_layout(reference: np.ndarray | None, actual: np.ndarray | None) -> tuple[float, np.ndarray] | None:
    """The reference in `actual`'s shape, with its axes in the order that fits best; None if the sizes differ."""
    if reference is None or actual is None or reference.size != actual.size or not actual.size:
        return None
    best: tuple[float, np.ndarray] | None = None
    for view in _layouts(reference, actual.shape):
        error = relative_error(view, actual)
        if best is None or error < best[0]:
            best = error, view
        if error < 0.1:  # no wrong order of axes comes this close, unless it is as good as the right one
            break
    return best


def _layouts(reference: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    yield reference.reshape(shape)
    reference, wanted = reference.squeeze(), tuple(size for size in shape if size != 1)
    if reference.ndim <= _MOST_PERMUTED_AXES:
        for axes in list(permutations(range(reference.ndim)))[1:]:
            turned = reference.transpose(axes)
            if turned.shape == wanted or (turned.ndim != len(wanted) and turned.shape[-1] == wanted[-1]):
                yield turned.reshape(shape)


def channel_error(references: Sequence[np.ndarray], actual: np.ndarray) -> float | None:
    """The error once each channel is paired with its likest: for split, fused, padded and reordered projections.

    A wrong order of channels passes here, and shows in the input of the next layer.
    """
    errors = []
    for axis in (-1, 1) if actual.ndim > 2 else (-1,):
        if any(array.ndim < (2 if axis == 1 else 1) or not array.size for array in (*references, actual)):
            continue
        ours, *parts = (
            _wide(np.moveaxis(each, axis, 0)).reshape(each.shape[axis], -1) for each in (actual, *references)
        )
        if ours.shape[1] < 2 or any(part.shape[1] != ours.shape[1] for part in parts):
            continue  # a single value a channel would match by chance
        few, many = sorted((ours, np.concatenate(parts)), key=len)
        sketch = np.random.default_rng(0).standard_normal((ours.shape[1], _SKETCH_WIDTH))
        points, queries = (np.nan_to_num(channels.real, posinf=0, neginf=0) @ sketch for channels in (many, few))
        errors.append(relative_error(few, many[KDTree(points).query(queries)[1]]))
    return min(errors, default=None)


def _wide(array: np.ndarray) -> np.ndarray:
    array = as_numbers(array)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)
