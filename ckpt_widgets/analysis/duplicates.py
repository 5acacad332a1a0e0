"""Tensors that are stored apart and hold the same bits."""

import hashlib
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.batches import Batch, group_small, map_pieces
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_blocks


def find_duplicates(
    checkpoint: Checkpoint, table: pd.DataFrame, executor: Executor | None, progress: Progress | None
) -> list[list[str]]:
    """Groups of identical tensors among the rows of `table`, a frame joined with its statistics.

    Only tensors whose statistics agree are read again, so a healthy file costs nothing more.
    """
    # The norm's last digits depend on the order of storage.
    figures = table[["dtype", "shape", "nan", "inf", "zero", "min", "max"]].assign(
        norm=np.float32(np.log(table["norm"]))
    )
    keys = list(table.index[figures.duplicated(keep=False)])
    if not keys:
        return []
    records = [checkpoint.records[key] for key in keys]
    digests, starts = map_pieces(_digest_batch, [(record,) for record in records], executor, progress)
    groups: dict[object, list[str]] = {}
    for key, record, parts in zip(keys, records, np.split(digests, starts[1:]), strict=True):
        groups.setdefault((record.dtype, record.shape, parts.tobytes()), []).append(key)
    return [group for group in groups.values() if len(group) > 1]


def _digest_batch(batch: Batch) -> np.ndarray:
    digests = [hashlib.sha256() for _ in batch.pieces]
    groups, large = group_small(batch.pieces)
    for positions, (rows,) in groups:
        for position, row in zip(positions, rows, strict=True):
            digests[position].update(as_bytes(row).data)
    for position in large:
        for block in iter_blocks(batch.pieces[position][0]):
            digests[position].update(as_bytes(block).data)
    return np.frombuffer(b"".join(digest.digest() for digest in digests), np.uint8).reshape(len(digests), -1)
