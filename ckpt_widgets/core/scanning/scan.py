"""The statistics of many tensors, streamed, on any executor."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor
from functools import cache

import numpy as np
import pandas as pd

from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.batches import Batch, group_small, map_pieces, require_values
from ckpt_widgets.core.scanning.statistics import MIN, NO_VALUES, Stats, merge_stats, row_stats
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_blocks

_BLOCK_BYTES = 2 * 2**20


def stats_frame(
    records: Mapping[str, TensorRecord], *, executor: Executor | None = None, progress: Progress | None = None
) -> pd.DataFrame:
    """Counts of NaN, infinity and zero by key, and figures over the finite values. Tied tensors are read once."""
    require_values(records, "scan")
    rows = _scan(list(records.values()), executor, progress)
    columns = {name: rows[:, n].astype(np.int64 if n < MIN else np.float64) for n, name in enumerate(Stats._fields)}
    del columns["finite"]
    return pd.DataFrame(columns, pd.Index(list(records), dtype=object, name="key"))


def record_stats(record: TensorRecord, progress: Progress | None = None) -> Stats:
    return Stats.from_row(_scan([record], None, progress)[0])


def _scan(records: Sequence[TensorRecord], executor: Executor | None, progress: Progress | None) -> np.ndarray:
    if not records:
        return np.empty((0, len(NO_VALUES)))
    with gc_paused():
        places: dict[Hashable, int] = {}
        rows = [places.setdefault(record.identity, len(places)) for record in records]
        distinct = [(record.in_storage_order(),) for record in dict(zip(rows, records, strict=True)).values()]
    return merge_stats(*map_pieces(_scan_batch, distinct, executor, progress))[rows]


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


@cache
def fastest_row_stats() -> Callable[[np.ndarray], np.ndarray]:
    """The compiled loop, which is loaded only now, or numpy's where the system forbids compiling."""
    try:
        from llvmlite.binding import check_jit_execution

        from ckpt_widgets.core.scanning.compiled import compiled_row_stats

        check_jit_execution()
    except (ImportError, OSError):
        return row_stats
    return compiled_row_stats
