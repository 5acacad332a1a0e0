"""The arithmetic of a merge. Sums are taken in float32, or float64 for such a base, and rounded once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import concatenated, reshaped
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import open_values, read_array
from ckpt_widgets.lora.merging.placing import Patch

# Up to this size a product is left to BLAS, whole. Beyond it, BLAS's own threads would fight those of the blocks.
_SMALL_ELEMENTS = 2**20
_MEASURED_BANDS = 8


class _Run(NamedTuple):
    """Consecutive rows of a weight, as a matrix, and the patches cut to those rows. Tied layers may have several."""

    weight: TensorRecord
    patches: list[Patch]


def wide_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def merged_record(key: str, weight: TensorRecord, patches: Sequence[Patch], dtype: str) -> TensorRecord:
    file = weight.blob.name if weight.blob else ""
    if not patches or not weight.numel:
        return block_record(_convert, dtype, weight.shape, [weight], whole_axes=0, file=file)
    parts = [_run_record(key, run, dtype, file) for run in _runs(weight, patches)]
    return reshaped(parts[0] if len(parts) == 1 else concatenated(parts, 0, file=file), weight.shape)


@np.errstate(all="ignore")
def rounding_error(weight: TensorRecord, patches: Sequence[Patch], dtype: str) -> tuple[float, float]:
    """The sums of squares of what rounding to `dtype` adds to the merged weight, and of the update itself.

    For a large matrix they are estimated from evenly spaced bands of rows.
    """
    totals = np.zeros(2)
    for run in _runs(weight, patches):
        if not run.patches:
            continue
        sums, (height, width) = _run_record(None, run, wide_dtype(weight.dtype)), run.weight.shape
        band = max(_SMALL_ELEMENTS // width, 1)
        starts = range(0, height, max(band, -(-height // _MEASURED_BANDS)))
        share = sum(min(band, height - start) for start in starts) / height
        with open_values(sums) as reader:
            for start in starts:
                before = read_array(run.weight.narrow(0, start, start + band))
                after = read_array(sums.narrow(0, start, start + band), reader)
                rounded = kernels.converted(after, dtype)
                totals += _squared_distance(after, rounded) / share, _squared_distance(before, after) / share
    return float(totals[0]), float(totals[1])


def _runs(weight: TensorRecord, patches: Sequence[Patch]) -> Iterator[_Run]:
    """All the rows of the weight, or of each of its experts in turn, cut wherever a patch starts or stops."""
    by_expert: defaultdict[int | None, list[Patch]] = defaultdict(list)
    for patch in patches:
        by_expert[patch.piece.expert].append(patch)
    for expert in [None] if None in by_expert else range(weight.shape[0]):
        own = weight if expert is None else weight.select(0, expert)
        matrix, placed = _as_matrix(own), by_expert[expert]
        edges = {edge for patch in placed for edge in (patch.piece.start, patch.piece.start + patch.piece.rows)}
        for start, stop in pairwise(sorted({0, *edges, own.shape[0]})):
            covering = [patch for patch in placed if 0 <= start - patch.piece.start < patch.piece.rows]
            yield _Run(matrix.narrow(0, start, stop), [_cut(patch, start, stop) for patch in covering])


def _cut(patch: Patch, start: int, stop: int) -> Patch:
    start, stop, magnitude = start - patch.piece.start, stop - patch.piece.start, patch.magnitude
    if magnitude is not None and patch.is_transposed:
        magnitude = reshaped(magnitude, (1, magnitude.numel))
    elif magnitude is not None:
        magnitude = reshaped(magnitude, (magnitude.numel, 1)).narrow(0, start, stop)
    left = _as_matrix(patch.left).narrow(0, start, stop)
    return patch._replace(left=left, right=_as_matrix(patch.right), magnitude=magnitude)


def _as_matrix(record: TensorRecord) -> TensorRecord:
    return reshaped(record, (record.shape[0], prod(record.shape[1:])))


def _run_record(key: str | None, run: _Run, dtype: str, file: str = "") -> TensorRecord:
    """Without a `key` to name, values that overflow are let through."""
    weight, patches = run
    if not patches:
        return block_record(_convert, dtype, weight.shape, [weight], whole_axes=0, file=file)
    # DoRA on a transposed weight scales columns, and a column's length needs every row.
    needs_all = any(patch.magnitude is not None and patch.is_transposed for patch in patches)
    is_whole = needs_all or weight.numel <= _SMALL_ELEMENTS
    step = max(_SMALL_ELEMENTS // weight.shape[1], 1) if weight.dtype == "float64" else 1  # BLAS rounds by the cut
    factors = [each for patch in patches for each in (patch.left, patch.right, patch.magnitude) if each is not None]
    compute = partial(_merge, key, patches, is_whole)
    return block_record(
        compute, dtype, weight.shape, [weight, *factors], whole_axes=2 if is_whole else 1, step=step, file=file
    )


def _convert(block: Block, weight: TensorRecord) -> None:
    kernels.convert(block.read(weight, block.index), block.out)


def _merge(
    key: str | None, patches: Sequence[Patch], is_whole: bool, block: Block, weight: TensorRecord, *_: TensorRecord
) -> None:
    wide, rows, before = wide_dtype(weight.dtype), block.index[0], block.read(weight, block.index)
    factors = [
        (kernels.converted(block.read(each.left, (rows,)), wide), block.kept(each.right, wide)) for each in patches
    ]
    is_plain = not is_whole and len(patches) == 1 and patches[0].magnitude is None
    can_fuse = is_plain and kernels.can_add_product(weight.dtype, block.out.dtype.name)
    if can_fuse and kernels.add_product(before, *factors[0], patches[0].scale, block.out):
        return
    sums = block.scratch(before.shape, wide)
    kernels.convert(before, sums)
    for patch, (left, right) in zip(patches, factors, strict=True):
        if not is_whole and kernels.can_add_product(wide, wide):
            kernels.add_product(sums, left, right, patch.scale, sums)
        else:
            update = np.matmul(left, right, out=block.scratch(sums.shape, wide))
            update *= patch.scale
            sums += update
        if patch.magnitude is not None:
            lengths = block.kept(patch.magnitude, wide)
            lengths = lengths if patch.is_transposed else lengths[rows]
            sums *= lengths / np.linalg.norm(sums, axis=0 if patch.is_transposed else 1, keepdims=True)
    is_finite = kernels.convert(sums, block.out)
    if key is not None and not is_finite and (np.isfinite(before) & ~np.isfinite(block.out)).any():
        raise CheckpointError(
            f"Merging makes values of {key} non-finite in {block.out.dtype.name}. Check the adapter's scale, or "
            "export with dtype='float32'."
        )


def _squared_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Over the places where it is finite."""
    if sums := kernels.pair_sums(a.reshape(1, -1), b.reshape(1, -1), None):
        return float(sums.squares_gap[0])
    gaps = b.astype(np.float64) - a.astype(np.float64)
    return float(np.square(gaps[np.isfinite(gaps)]).sum())
