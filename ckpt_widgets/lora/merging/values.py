"""The arithmetic of a merge. Sums are taken in float32, or float64 for such a base, and rounded once."""

from collections.abc import Iterator, Sequence

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.lora.merging.placing import Patch

Place = tuple[int | None, slice]  # an expert, if the tensor is a stack, and rows

_BLOCK_ELEMENTS = 2**20


def wide_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def merged_values(key: str, weight: TensorRecord, patches: Sequence[Patch], dtype: str) -> np.ndarray:
    stored = read_array(weight)
    values = stored.astype(NUMPY[dtype], copy=False)
    with np.errstate(all="ignore"):
        for place, before, after in _merged_blocks(stored, patches):
            block = _rows(values, place)
            block[...] = after
            if (np.isfinite(before) & ~np.isfinite(block)).any():
                raise CheckpointError(
                    f"Merging makes values of {key} non-finite in {dtype}. Check the adapter's scale, or export with "
                    "dtype='float32'."
                )
    return values


def rounding_error(weight: TensorRecord, patches: Sequence[Patch], dtype: str) -> tuple[float, float]:
    """The sums of squares of what rounding to `dtype` adds to the merged weight, and of the update itself."""
    error = update = 0.0
    with np.errstate(all="ignore"):
        for _, before, after in _merged_blocks(read_array(weight), patches):
            error += _squares(after.astype(NUMPY[dtype]).astype(after.dtype) - after)
            update += _squares(after - before)
    return error, update


def _rows(values: np.ndarray, place: Place) -> np.ndarray:
    expert, rows = place
    matrix = values if expert is None else values[expert]
    return matrix.reshape(len(matrix), -1)[rows]


def _merged_blocks(stored: np.ndarray, patches: Sequence[Patch]) -> Iterator[tuple[Place, np.ndarray, np.ndarray]]:
    """Each block of rows that changes, before and after. Tied layers may put several patches on one piece."""
    wide = NUMPY[wide_dtype(stored.dtype.name)]
    by_piece: dict[tuple[int | None, int, int], list[Patch]] = {}
    for patch in patches:
        by_piece.setdefault(patch.piece[1:], []).append(patch)
    for (expert, start, rows), own in by_piece.items():
        factors = [[_matrix(factor, wide) for factor in (patch.left, patch.right)] for patch in own]
        # DoRA on a transposed weight scales columns, and a column's length needs every row.
        needs_all = any(patch.magnitude is not None and patch.is_transposed for patch in own)
        step = rows if needs_all else max(_BLOCK_ELEMENTS // factors[0][1].shape[1], 1)
        for first in range(0, rows, step):
            span = slice(first, min(first + step, rows))
            place = expert, slice(start + span.start, start + span.stop)
            before = after = _rows(stored, place).astype(wide)
            for patch, (left, right) in zip(own, factors, strict=True):
                update = left[span] @ right
                update *= patch.scale
                after = np.add(update, after, out=update)
                if patch.magnitude is not None:
                    lengths = read_array(patch.magnitude).astype(wide).reshape(-1)
                    lengths = lengths[None, :] if patch.is_transposed else lengths[span, None]
                    after *= lengths / np.linalg.norm(after, axis=0 if patch.is_transposed else 1, keepdims=True)
            yield place, before, after


def _matrix(record: TensorRecord, dtype: np.dtype) -> np.ndarray:
    return read_array(record).astype(dtype).reshape(record.shape[0], -1)


def _squares(values: np.ndarray) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())
