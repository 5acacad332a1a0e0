"""Whether two activations are the same, each seen as positions by channels.

The positions may come in any order, and the target may hold only some: one step of a sequence, or an image without its
padding. The order of the channels is solved for.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.layouts import divisors

_ROWS_SAMPLED = 32
_MOST_ANCHORS = 64


class Likeness(NamedTuple):
    error: float
    columns: np.ndarray | None = None  # the source's channel for each of the target's; None for the same order
    factor: float = 1.0  # the source's activation over the target's


class Rows:
    def __init__(self, values: np.ndarray) -> None:
        self.values, self.width = values, values.shape[1]

    @cached_property
    def sample(self) -> np.ndarray:
        """Rows from all over that are not zero. The step is irrational, so that it does not follow an image's width."""
        live = np.flatnonzero(self.values.any(axis=1))
        if len(live) > _ROWS_SAMPLED:
            live = live[((np.arange(_ROWS_SAMPLED) * 0.6180339887 % 1) * len(live)).astype(int) - 1]
        return self.values[live].astype(np.float64)

    @cached_property
    def wide(self) -> np.ndarray:
        return self.values.astype(np.float64)

    @cached_property
    def sorted(self) -> np.ndarray:
        return np.sort(self.values, axis=1).astype(np.float64)


def _nearest(sample: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (np.einsum("ij,ij->i", rows, rows) - 2 * sample @ rows.T).argmin(axis=1)


def _error(sample: np.ndarray, found: np.ndarray) -> float:
    error = float(np.linalg.norm(sample - found) / np.linalg.norm(sample))
    return error if np.isfinite(error) else np.inf


def in_same_order(target: Rows, source: Rows) -> Likeness:
    return Likeness(_error(target.sample, source.wide[_nearest(target.sample, source.wide)]))


def among_the_rows(target: Rows, source: Rows) -> Likeness:
    """For a source that routes: its expert sees a few of the tokens or none, and the target's may see them all."""
    if len(source.values) >= len(target.values):
        return in_same_order(target, source)
    return in_same_order(source, target) if len(source.sample) else Likeness(0.0)


def up_to_a_factor(target: Rows, source: Rows) -> Likeness:
    if target.values.shape != source.values.shape:
        return Likeness(np.inf)
    factor = float(np.linalg.norm(source.wide) / np.linalg.norm(target.wide))
    if not np.isfinite(factor) or not factor or abs(factor - 1) < 0.02:  # so small a factor is another epsilon
        return Likeness(np.inf)
    sample = target.sample * factor
    return Likeness(_error(sample, source.wide[_nearest(sample, source.wide)]), None, factor)


def in_any_order(target: Rows, source: Rows, tolerance: float) -> Likeness:
    sample = target.sample
    found = _nearest(ordered := np.sort(sample, axis=1), source.sorted)
    if (error := _error(ordered, source.sorted[found])) > tolerance:
        return Likeness(np.inf)
    theirs = source.wide[found]
    radius = 30 * max(error, 1e-7) * np.linalg.norm(sample) / np.sqrt(target.width)
    for columns in _orders(sample.T, theirs.T, radius):
        if (error := _error(sample, theirs[:, columns])) <= tolerance:
            return Likeness(error, columns)
    return Likeness(np.inf)


def _orders(ours: np.ndarray, theirs: np.ndarray, radius: float) -> Iterator[np.ndarray]:
    """Channels that are alike, such as dead ones, could go either way. They follow the pattern of the others."""
    from scipy.spatial import KDTree

    count = len(ours)
    distances, found = KDTree(theirs).query(ours, k=[1, 2])
    sure = np.flatnonzero(distances[:, 1] > radius + 3 * distances[:, 0])
    nearest = found[:, 0]
    if not len(sure):
        return
    if len(sure) < count:
        anchors = sure[np.linspace(0, len(sure) - 1, _MOST_ANCHORS).astype(int)]
        for sizes, axes in _transposes(count):
            digits = np.unravel_index(anchors, [sizes[axis] for axis in axes])
            if (
                np.ravel_multi_index([digits[axes.index(n)] for n in range(len(axes))], sizes) == nearest[anchors]
            ).all():
                yield np.arange(count).reshape(sizes).transpose(axes).reshape(-1)
    columns, is_free = np.full(count, -1), np.ones(count, bool)
    columns[sure], is_free[nearest[sure]] = nearest[sure], False
    for column in np.flatnonzero(columns < 0).tolist():
        free = np.flatnonzero(is_free)
        gaps = np.linalg.norm(theirs[free] - ours[column], axis=1)
        alike = free[gaps <= gaps.min() + radius]
        columns[column] = alike[np.abs(alike - (columns[column - 1] + 1 if column else 0)).argmin()]
        is_free[columns[column]] = False
    if not is_free.any():
        yield columns


def _transposes(count: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Ways to see a flattened axis as two or three, and to flatten those in another order."""
    for first in divisors(count)[1:-1]:
        yield (first, count // first), (1, 0)
    for first in divisors(count)[1:-1]:
        for second in divisors(count // first)[1:-1]:
            for axes in list(permutations(range(3)))[1:]:
                yield (first, second, count // first // second), axes
