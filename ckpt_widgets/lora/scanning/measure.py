"""The figures of each expert's matrices. Those of BA come from rank-sized Gram matrices: BA is never formed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.scan import fastest_row_stats
from ckpt_widgets.core.scanning.statistics import (
    FINITE,
    INF,
    MAX,
    MEAN,
    MIN,
    NAN,
    NORM,
    ZERO,
    as_reals,
    merge_stats,
    row_stats,
)
from ckpt_widgets.core.values import open_values, read_array, split_rows
from ckpt_widgets.lora.reading.layout import Views

COUNTS = ("nan", "inf", "zero", "nonzero")
FIGURES = (*COUNTS, "min", "max", "mean", "norm", "effective_rank")
_COLUMN = {name: position for position, name in enumerate(FIGURES)}
_BLOCK_ELEMENTS = 2**21
_LARGE_ELEMENTS = 2**18
_NOISE = 1e-13  # a squared singular value below this share of the largest is rounding error


class Batch(NamedTuple):
    """Modules whose views agree in all but the number of experts."""

    views: list[Views]
    has_update: bool


def measure(batch: Batch) -> dict[str, np.ndarray]:
    """For each role, an array [experts, FIGURES]. The update is unscaled; NaN stands for unknown."""
    parts: dict[str, list[np.ndarray]] = {}
    with _Readers() as readers, np.errstate(all="ignore"):
        for chunk in _chunks(batch.views):
            if "W" in chunk[0] and chunk[0]["W"].numel > _LARGE_ELEMENTS:
                figures = {"W": _measure_large(chunk[0]["W"], readers)}
            else:
                values = {role: np.concatenate([readers.read(views[role]) for views in chunk]) for role in chunk[0]}
                figures = {role: _figures(row_stats(array, skip_zeros=True)) for role, array in values.items()}
                if batch.has_update:
                    figures["BA"] = _measure_update(values, figures)
            for role, array in figures.items():
                parts.setdefault(role, []).append(array)
    return {role: np.concatenate(arrays) for role, arrays in parts.items()}


def as_matrices(values: np.ndarray) -> np.ndarray:
    """[experts, rows, columns] in float64; a convolution's kernel joins the columns."""
    return as_reals(values).reshape(*values.shape[:2], -1)


def update_spectrum(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The norm and the singular values, largest first, of each `b @ a`. NaN where a factor is not finite."""
    grams = a @ a.swapaxes(1, 2), b.swapaxes(1, 2) @ b
    traces = [np.trace(gram, axis1=1, axis2=2) for gram in grams]
    size = np.sqrt(traces[0]) * np.sqrt(traces[1])
    usable = (np.isfinite(size) & (size > 0))[:, None, None]
    gram_a, gram_b = (np.where(usable, g / t[:, None, None], 0) for g, t in zip(grams, traces, strict=True))
    # With A Aᵀ = L Lᵀ, B A and B L have the same singular values. The jitter lets a singular A through.
    root = np.linalg.cholesky(gram_a + np.eye(a.shape[1]) * _NOISE / 10)
    squares = np.linalg.eigvalsh(root.swapaxes(1, 2) @ gram_b @ root)[:, ::-1]
    squares = np.where(squares > _NOISE * squares[:, :1], squares, 0)
    size = np.where(np.isfinite(size), size, np.nan)
    return np.sqrt(np.maximum((gram_a * gram_b).sum(axis=(1, 2)), 0)) * size, np.sqrt(squares) * size[:, None]


def effective_rank(singular_values: np.ndarray) -> np.ndarray:
    """The exponential of the entropy of the singular values' shares; 0 for a zero matrix."""
    total = singular_values.sum(axis=-1, keepdims=True)
    shares = singular_values / np.where(total == 0, 1, total)
    entropy = -(shares * np.log(np.where(shares == 0, 1, shares))).sum(axis=-1)
    return np.where(total[..., 0] == 0, 0, np.exp(entropy))


class _Readers(ExitStack):
    """Keeps the last few blobs open: one file serves many small factors, and a packed stack is decoded once."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Blob | None, Reader] = {}

    def read(self, record: TensorRecord) -> np.ndarray:
        if record.blob not in self._open:
            if len(self._open) >= 4:
                self.close()
                self._open.clear()
            self._open[record.blob] = self.enter_context(open_values(record.narrow(0, 0, 1)))
        return read_array(record, self._open[record.blob])


def _chunks(modules: Sequence[Views]) -> Iterator[list[Views]]:
    """Runs of experts small enough to hold in float64."""
    each = sum(view.numel // view.shape[0] for view in modules[0].values())
    step = max((_LARGE_ELEMENTS if "W" in modules[0] else _BLOCK_ELEMENTS) // max(each, 1), 1)
    if all(view.shape[0] == 1 for view in modules[0].values()):
        yield from (list(modules[start : start + step]) for start in range(0, len(modules), step))
        return
    for views in modules:
        for start in range(0, max(view.shape[0] for view in views.values()), step):
            narrowed = {role: view.narrow(0, start, start + step) for role, view in views.items()}
            yield [{role: view for role, view in narrowed.items() if view.shape[0]}]


def _figures(stats: np.ndarray) -> np.ndarray:
    return np.column_stack([stats[:, [NAN, INF, ZERO, FINITE, MIN, MAX, MEAN, NORM]], np.full(len(stats), np.nan)])


def _measure_large(view: TensorRecord, readers: _Readers) -> np.ndarray:
    """One expert's weight, a block at a time."""
    blocks = split_rows(view.in_storage_order(), _BLOCK_ELEMENTS)
    parts = [_nonzero_stats(readers.read(block).reshape(1, -1)) for block in blocks]
    return _figures(merge_stats(np.concatenate(parts), np.zeros(1, int)))


def _nonzero_stats(row: np.ndarray) -> np.ndarray:
    """The fast loop counts zeros in, which is easily undone unless zero is the min or the max."""
    stats = fastest_row_stats()(row)
    if stats[0, MIN] == 0 or stats[0, MAX] == 0:
        return row_stats(row, skip_zeros=True)
    stats[:, MEAN] *= stats[:, FINITE] / (stats[:, FINITE] - stats[:, ZERO])
    stats[:, FINITE] -= stats[:, ZERO]
    return stats


def _measure_update(values: dict[str, np.ndarray], factors: dict[str, np.ndarray]) -> np.ndarray:
    figures = np.full_like(factors["A"], np.nan)
    figures[(factors["A"][:, :2] + factors["B"][:, :2]).sum(axis=1) == 0, :2] = 0
    figures[:, _COLUMN["norm"]], singular_values = update_spectrum(*(as_matrices(values[role]) for role in "AB"))
    figures[:, _COLUMN["effective_rank"]] = effective_rank(singular_values)
    return figures
