"""The exact histogram of a tensor's finite values, streamed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.blobs import ArrayBlob
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, name_of
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.scan import record_stats
from ckpt_widgets.core.scanning.statistics import CHUNK, Stats, as_reals, pattern_values
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_blocks


class Histogram(NamedTuple):
    edges: np.ndarray  # one more than there are counts
    counts: np.ndarray
    stats: Stats


def value_histogram(
    values: TensorRecord | np.ndarray, bins: int = 64, *, progress: Progress | None = None
) -> Histogram:
    """At most `bins` equal bins: none without a finite value, one for a constant, one an integer in a small range.

    The values are read twice, and `progress` counts the bytes of both passes.
    """
    if isinstance(values, np.ndarray):
        values = TensorRecord(str(name_of(values.dtype)), values.shape, ArrayBlob(values))
    report = progress or (lambda _done, _total: None)
    stats = record_stats(values, lambda done, total: report(done, 2 * total))
    low, high = stats.min, stats.max
    if not stats.finite:
        return Histogram(np.zeros(1), np.zeros(0, np.int64), stats)
    if low == high:
        return Histogram(np.array([low, high]), np.array([stats.finite]), stats)
    if NUMPY[values.dtype].kind in "biu" and high - low < bins:
        low, high, bins = low - 0.5, high + 0.5, int(high - low) + 1
    unit = max(-low, high)  # in this unit the range is neither too wide for float64 nor too narrow
    start, width = low / unit, high / unit - low / unit
    counts = np.zeros(bins, np.int64)
    for numbers, repeats in _weighted_values(values.in_storage_order(), report):
        finite = np.isfinite(numbers)
        places = ((numbers[finite] / unit - start) / width * bins).clip(0, bins - 1).astype(np.intp)
        counts += np.bincount(places, None if repeats is None else repeats[finite], bins).astype(np.int64)
    shares = np.linspace(0, 1, bins + 1)
    return Histogram(low * (1 - shares) + high * shares, counts, stats)


def _blocks(record: TensorRecord, progress: Progress) -> Iterator[np.ndarray]:
    done = record.nbytes
    for block in iter_blocks(record):
        yield block
        progress(done := done + block.nbytes, 2 * record.nbytes)


def _weighted_values(record: TensorRecord, progress: Progress) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Values, with how often each occurs where that is not once."""
    itemsize = ITEMSIZE[record.dtype]
    if itemsize > 2 or record.numel < CHUNK:
        for block in _blocks(record, progress):
            for start in range(0, len(block), CHUNK):
                yield as_reals(block[start : start + CHUNK]), None
        return
    repeats = np.zeros(256**itemsize, np.int64)
    for block in _blocks(record, progress):
        repeats += np.bincount(block.view(f"u{itemsize}"), minlength=len(repeats))
    numbers = pattern_values(NUMPY[record.dtype]).reshape(len(repeats), -1)
    numbers, repeats = numbers[repeats > 0], repeats[repeats > 0]
    yield numbers, np.broadcast_to(repeats[:, np.newaxis], numbers.shape)
