"""Tensors that are stored apart and hold the same bits."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import Executor

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.findings.finding import LEARNT, NOTE, WARNING, Finding
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.scanning.batches import Batch, group_small, map_pieces
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.model.names import roles
from ckpt_widgets.model.names.kinds import EMBEDDING

_FEWEST_TO_DUPLICATE = 8  # fewer values than this agree by chance


def duplicates(
    checkpoint: Checkpoint, table: pd.DataFrame, executor: Executor | None, progress: Progress | None
) -> Iterator[Finding]:
    table = table[table["role"].isin(LEARNT) & (table["min"] < table["max"]) & (table["numel"] >= _FEWEST_TO_DUPLICATE)]
    role_of, kind_of = table["role"], table["kind"]
    for first, *copies in _identical_groups(checkpoint, table, executor, progress):
        has_embedding = any(kind_of[key] == EMBEDDING for key in (first, *copies))
        for key in copies:
            severity, cause = NOTE, ""
            if has_embedding:
                cause = ", as when tied weights are saved apart"
            elif _is_same_place(first, key):
                cause = ", as in a copy of the model"
            elif role_of[key] in (roles.MATRIX, roles.UPDATE):
                severity = WARNING
            others = f" {len(copies):,} tensors repeat it." if len(copies) > 1 else ""
            yield Finding(key, "duplicate", severity, f"Has the same bits as {first}{cause}.{others}")


def _is_same_place(first: str, second: str) -> bool:
    """Whether the keys name one weight in two models, as `teacher.blocks.0.w` and `student.blocks.0.w` do."""
    (model, _, inside), (other_model, _, other_inside) = first.partition("."), second.partition(".")
    is_numbered = model.rstrip("0123456789") == other_model.rstrip("0123456789")
    is_renamed = inside == other_inside and "." in inside and not is_numbered
    return is_renamed or first == other_inside or second == inside


def _identical_groups(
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
