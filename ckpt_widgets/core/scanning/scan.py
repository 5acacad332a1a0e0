"""The statistics of many tensors, streamed, on any executor."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np
import pandas as pd

from ckpt_widgets.core import kernels
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.batches import Batch, group_small, map_pieces, require_values
from ckpt_widgets.core.scanning.statistics import (
    FINITE,
    MIN,
    NO_VALUES,
    Stats,
    compiled_row_stats,
    merge_stats,
    row_stats,
)
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import check_readable, iter_blocks

_BLOCK_BYTES = 2 * 2**20
_FAILED = np.array([0, 0, 0, -(2**60), *NO_VALUES[MIN:]])  # its count stays negative when other pieces are added


class Scan(NamedTuple):
    stats: pd.DataFrame  # a row for each tensor that was read
    unread: dict[str, str]  # for each other key, the reason


def stats_frame(
    records: Mapping[str, TensorRecord], *, executor: Executor | None = None, progress: Progress | None = None
) -> pd.DataFrame:
    """Counts of NaN, infinity and zero by key, and figures over the finite values. Every tensor must be readable."""
    require_values(records, "scan")
    return _as_frame(records, _scan(_scan_batch, list(records.values()), executor, progress))


def scan_records(
    records: Mapping[str, TensorRecord], *, executor: Executor | None = None, progress: Progress | None = None
) -> Scan:
    """As `stats_frame`, but it goes on past a tensor that cannot be read. A fault of a whole file still stops it."""
    unread = {key: reason for key, record in records.items() if (reason := _refusal(record))}
    readable = {key: record for key, record in records.items() if key not in unread} if unread else records
    rows = _scan(_scan_what_reads, list(readable.values()), executor, progress)
    keys = list(readable)
    for position in np.flatnonzero(rows[:, FINITE] < 0).tolist():
        try:  # again, to learn why
            rows[position] = _scan(_scan_batch, [readable[keys[position]]], None, None)[0]
        except CheckpointError as error:
            unread[keys[position]] = str(error)
    return Scan(_as_frame(readable, rows)[rows[:, FINITE] >= 0], unread)


def record_stats(record: TensorRecord, progress: Progress | None = None) -> Stats:
    return Stats.from_row(_scan(_scan_batch, [record], None, progress)[0])


def _refusal(record: TensorRecord) -> str:
    try:
        if (record.blob is None or record.stride is not None) and record.numel:
            check_readable(record)
    except CheckpointError as error:
        return str(error)
    return ""


def _as_frame(keys: Iterable[str], rows: np.ndarray) -> pd.DataFrame:
    columns = {name: rows[:, n].astype(np.int64 if n < MIN else np.float64) for n, name in enumerate(Stats._fields)}
    del columns["finite"]
    return pd.DataFrame(columns, pd.Index(list(keys), dtype=object, name="key"))


def _scan(
    work: Callable[[Batch], np.ndarray],
    records: Sequence[TensorRecord],
    executor: Executor | None,
    progress: Progress | None,
) -> np.ndarray:
    """Tied tensors are read once."""
    if not records:
        return np.empty((0, len(NO_VALUES)))
    with gc_paused():
        places: dict[Hashable, int] = {}
        rows = [places.setdefault(record.identity, len(places)) for record in records]
        distinct = [(record.in_storage_order(),) for record in dict(zip(rows, records, strict=True)).values()]
    return merge_stats(*map_pieces(work, distinct, executor, progress))[rows]


def _scan_what_reads(batch: Batch) -> np.ndarray:
    try:
        return _scan_batch(batch)
    except CheckpointError:
        if len(batch.pieces) > 1:
            half = len(batch.pieces) // 2
            return np.concatenate(
                [_scan_what_reads(Batch(part)) for part in (batch.pieces[:half], batch.pieces[half:])]
            )
        blob = batch.pieces[0][0].blob
        if blob is None or blob.stamp is not None or "://" in blob.name:
            raise  # the file has changed or is out of reach, so its other tensors would fail too, and slowly
        return _FAILED[np.newaxis]


def _scan_batch(batch: Batch) -> np.ndarray:
    summarize = fastest_row_stats()
    rows = np.empty((len(batch.pieces), len(NO_VALUES)))
    groups, large = group_small(batch.pieces)
    for positions, (values,) in groups:
        rows[positions] = summarize(values)
    for position in large:
        parts = [summarize(block[np.newaxis]) for block in iter_blocks(batch.pieces[position][0], _BLOCK_BYTES)]
        rows[position] = merge_stats(np.concatenate(parts), np.zeros(1, int))
    return rows


def fastest_row_stats() -> Callable[[np.ndarray], np.ndarray]:
    return compiled_row_stats if kernels.can_compile() else row_stats
