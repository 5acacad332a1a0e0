"""Weighted sums of tensors, and means along an axis."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.blocks import BLOCK_ELEMENTS, Block, block_record, in_c_order
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord


def weighted_sum(key: str, terms: Sequence[TensorRecord], weights: Sequence[float]) -> TensorRecord:
    """In the first term's dtype. The terms are added in order, in float32 or wider, and rounded once."""
    first = terms[0]
    if first.dtype.startswith("complex"):
        wide = "complex128" if first.dtype == "complex128" else "complex64"
    else:
        wide = "float64" if first.dtype == "float64" else "float32"
    compute, file = partial(_add, key, tuple(weights), wide), first.blob.name if first.blob else ""
    return block_record(compute, first.dtype, first.shape, terms, whole_axes=0, file=file)


def _add(key: str, weights: Sequence[float], wide: str, block: Block, *terms: TensorRecord) -> None:
    total = block.scratch(block.out.shape, wide)
    total[...] = -0.0  # adding to it changes nothing, not even the sign of a zero
    buffers = {dtype: block.scratch(total.shape, dtype) for dtype in dict.fromkeys(term.dtype for term in terms)}
    counted = [(term, weight) for term, weight in zip(terms, weights, strict=True) if weight]
    for term, weight in counted:
        kernels.accumulate(block.read(term, block.index, buffers[term.dtype]), weight, total)
    if kernels.convert(total, block.out):
        return
    is_new = ~np.isfinite(block.out)
    for term, _ in counted:
        is_new &= np.isfinite(block.read(term, block.index, buffers[term.dtype]))
    if is_new.any():
        raise CheckpointError(
            f"The weighted sum of {key} overflows {terms[0].dtype}. Check the weights, or give a first source of a "
            "wider dtype."
        )


def repeated_mean(record: TensorRecord, axis: int, count: int) -> TensorRecord:
    """`count` indices along `axis`, each the mean of all the record's, which is taken in float64."""
    order = [axis, *(other for other in range(len(record.shape)) if other != axis)]
    rows = in_c_order(record.permute(order))
    mean = block_record(_mean_row, record.dtype, rows.shape[1:], [rows], whole_axes=len(order))
    repeats = block_record(_repeat, record.dtype, (count, *mean.shape), [mean], whole_axes=len(mean.shape))
    return repeats.permute([order.index(each) for each in range(len(order))])


def _mean_row(block: Block, rows: TensorRecord) -> np.ndarray:
    height, band = rows.shape[0], max(BLOCK_ELEMENTS // block.out.size, 1)
    buffer, total = block.scratch((min(band, height), *block.out.shape), rows.dtype), np.zeros(block.out.shape)
    for start in range(0, height, band):
        values = block.read(rows, (slice(start, start + band),), buffer[: height - start])
        total += (values if rows.dtype == "float64" else kernels.converted(values)).sum(axis=0, dtype=np.float64)
    return np.asarray(total / height)


def _repeat(block: Block, mean: TensorRecord) -> None:
    block.out[...] = block.kept(mean)
