"""The best factors of a given rank: of a product of factors, or of the difference of two weights."""

from collections.abc import Iterator
from math import sqrt
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.kernels import converted
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array

_BLOCK_ELEMENTS = 2**21
_KEPT_ELEMENTS = 2**24  # a difference up to this size is read once; a larger one, once for each pass
_SPARE_COLUMNS = 8
_MOST_PASSES = 30
_SETTLED = 2e-4  # a pass that takes less than this share off the squared error is the last


class Spectrum(NamedTuple):
    """The leading singular vectors and values of a matrix."""

    left: np.ndarray  # [rows, k]
    values: np.ndarray
    right: np.ndarray  # [k, columns]
    squares: float  # the sum of squares of the whole matrix

    def lost(self, rank: int) -> float:
        """The sum of squares of what the best matrix of this rank leaves out."""
        return max(self.squares - float(np.square(self.values[:rank]).sum()), 0.0)

    def factors(self, rank: int, scale: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Left and right, of equal size and padded with zeros, such that `scale * left @ right` is that matrix."""
        roots, padding = np.sqrt(self.values[:rank] / abs(scale)), max(rank - len(self.values), 0)
        left, right = self.left[:, :rank] * roots * np.sign(scale), roots[:, None] * self.right[:rank]
        return np.pad(left, ((0, 0), (0, padding))), np.pad(right, ((0, padding), (0, 0)))


def relative_error(spectra: list[Spectrum], rank: int) -> float:
    total = sum(each.squares for each in spectra)
    return sqrt(sum(each.lost(rank) for each in spectra) / total) if total else 0.0


def of_product(left: np.ndarray, right: np.ndarray) -> Spectrum:
    """Exact, and the product is never formed."""
    (q_left, r_left), (q_right, r_right) = np.linalg.qr(left), np.linalg.qr(right.T)
    u, values, vt = np.linalg.svd(r_left @ r_right.T, full_matrices=False)
    return Spectrum(q_left @ u, values, vt @ q_right.T, float(np.square(values).sum()))


def of_difference(after: TensorRecord, before: TensorRecord, rank: int) -> Spectrum:
    """By subspace iteration, on blocks of rows. Axes after the first count as one. `squares` may be non-finite."""
    rows = after.shape[0]
    columns = after.numel // rows
    after, before = reshaped(after, (rows, columns)), reshaped(before, (rows, columns))
    kept = list(_blocks(after, before)) if after.numel <= _KEPT_ELEMENTS else None
    width = min(2 * rank + _SPARE_COLUMNS, rows, columns)
    direction, lost = np.random.default_rng(0).standard_normal((columns, width)), np.inf
    for _ in range(_MOST_PASSES):
        basis = np.linalg.qr(direction)[0]
        direction, images, squares = np.zeros_like(basis), [], 0.0
        for block in kept or _blocks(after, before):
            images.append(block @ basis)
            direction += (images[-1].T @ block).T
            squares += float(np.vdot(block, block))
        if not 0 < squares < np.inf:
            return Spectrum(np.zeros((rows, 0)), np.zeros(0), np.zeros((0, columns)), squares)
        u, values, vt = np.linalg.svd(np.concatenate(images), full_matrices=False)
        spectrum = Spectrum(u, values, vt @ basis.T, squares)
        previous, lost = lost, spectrum.lost(rank)
        if previous - lost <= _SETTLED * lost + np.finfo(float).eps * squares:
            break
    return spectrum


def _blocks(after: TensorRecord, before: TensorRecord) -> Iterator[np.ndarray]:
    step = max(_BLOCK_ELEMENTS // after.shape[1], 1)
    for start in range(0, after.shape[0], step):
        new, old = (converted(read_array(each.narrow(0, start, start + step)), "float64") for each in (after, before))
        with np.errstate(invalid="ignore"):
            yield new - old
