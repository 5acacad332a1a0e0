"""The figures of every tensor at every step.

A task follows a few blocks through all the steps and keeps only the last step's, so each byte is read once.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning import comparison, statistics
from ckpt_widgets.core.scanning.batches import group_small
from ckpt_widgets.core.scanning.scan import fastest_row_stats
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.tasks import Progress, run_tasks
from ckpt_widgets.core.values import read_array, split_rows
from ckpt_widgets.runs.experts import expert_stacks

NAN, INF, NORM, GAP = range(4)  # GAP is the distance from the step before
_BLOCK_ELEMENTS = 2**19
_TASK_ELEMENTS = 2**24  # of one step
_MOST_PIECES = 2000

Series = list[TensorRecord | None]  # one view at each step; None where a step lacks it


class Part(NamedTuple):
    """A tensor, or one expert's share of a tensor that holds many."""

    key: str
    shape: Shape
    expert: int | None


class UnreadableStepError(CheckpointError):
    """Its arguments are the cause, and the step's position."""


@dataclass
class _Task:
    pieces: list[Series]  # of one shape, and at each step of one dtype
    height: int  # the parts in each piece, which lie along its first axis


def measure(
    steps: Sequence[Checkpoint], executor: Executor | None = None, progress: Progress | None = None
) -> tuple[list[Part], np.ndarray]:
    """The parts, and an array [step, part, figure]. It holds NaN where a step, or for GAP the one before, lacks one."""
    with gc_paused():
        parts, tasks, owners, originals = _plan(steps)
    figures = np.full((len(steps), len(parts), 4), np.nan)
    sizes = [sum(record.nbytes for piece in task.pieces for record in piece if record) for task in tasks]
    done, total = 0, sum(sizes)
    results: dict[int, np.ndarray] = {}
    with closing(run_tasks(_follow, tasks, executor)) as finished:
        for position, result in finished:
            results[position], done = result, done + sizes[position]
            if progress:
                progress(done, total)
    for position, columns in enumerate(owners):  # in order, so that every executor rounds alike
        figures[:, columns] = _add(figures[:, columns], results.pop(position))
    return parts, figures[:, originals]


def _plan(steps: Sequence[Checkpoint]) -> tuple[list[Part], list[_Task], list[list[int]], list[int]]:
    """The parts, the tasks, each task's parts, and for each part the one that is read for it: another, if tied."""
    parts: list[Part] = []
    originals: list[int] = []
    seen: dict[Hashable, int] = {}
    tasks: list[_Task] = []
    owners: list[list[int]] = []
    open_tasks: dict[Hashable, int] = {}
    for (key, shape, count), series in _tensors(steps).items():
        first = len(parts)
        parts += [Part(key, shape, expert) for expert in (range(count) if count else [None])]
        identities = tuple(record and (record.identity or key) for record in series)
        original = seen.setdefault((count, identities), first)
        originals += range(original, original + len(parts) - first)
        for piece, offset, height in _pieces(series, count) if original == first else ():
            example = next(filter(None, piece))
            likeness = example.shape, height, tuple(record and record.dtype for record in piece)
            room = min(_BLOCK_ELEMENTS // max(example.numel, 1), _MOST_PIECES)
            position = open_tasks.get(likeness)
            if position is None or len(tasks[position].pieces) >= room or first + offset in owners[position][-height:]:
                position = open_tasks[likeness] = len(tasks)
                tasks.append(_Task([], height))
                owners.append([])
            tasks[position].pieces.append(piece)
            owners[position] += range(first + offset, first + offset + height)
    return parts, tasks, owners, originals


def _tensors(steps: Sequence[Checkpoint]) -> dict[tuple[str, Shape, int], Series]:
    """By key, shape and number of experts, which is 0 for a tensor that is no stack of them."""
    found: dict[tuple[str, Shape, int], Series] = defaultdict(lambda: [None] * len(steps))
    for position, (checkpoint, stacks) in enumerate(zip(steps, expert_stacks(steps), strict=True)):
        for key, record in checkpoint.records.items():
            stack = stacks.get(key)
            found[key, record.shape, stack.shape[0] if stack else 0][position] = stack or record
    return found


def _pieces(series: Series, count: int) -> Iterator[tuple[Series, int, int]]:
    """Pieces small enough for a task, each with the first expert in it and how many it has."""
    example = next(filter(None, series))
    if not _can_cut(series):
        yield series, 0, count or 1
    elif count:
        step = max(_BLOCK_ELEMENTS * count // example.numel, 1)
        for start in range(0, count, step):
            yield (
                [record and record.narrow(0, start, start + step) for record in series],
                start,
                min(step, count - start),
            )
    else:
        for piece in _split(series, _TASK_ELEMENTS):
            yield piece, 0, 1


def _can_cut(series: Series) -> bool:
    """Each piece of a compressed tensor would decode all of it again."""
    records = list(filter(None, series))
    sources = (source for record in records if record.blob for source in record.blob.sources())
    return records[0].numel > _BLOCK_ELEMENTS and all(source.is_seekable for source in sources)


def _split(series: Series, elements: int) -> Iterator[Series]:
    for views in zip(*(split_rows(record, elements) for record in series if record), strict=True):
        remaining = iter(views)
        yield [record and next(remaining) for record in series]


def _follow(task: _Task) -> np.ndarray:
    if task.height > 1 or not _can_cut(task.pieces[0]):
        return _follow_blocks(task.pieces, task.height)
    figures = np.full((len(task.pieces[0]), 1, 4), np.nan)
    for block in _split(task.pieces[0], _BLOCK_ELEMENTS):
        figures = _add(figures, _follow_blocks([block], 1))
    return figures


def _follow_blocks(blocks: list[Series], height: int) -> np.ndarray:
    figures = np.full((len(blocks[0]), len(blocks) * height, 4), np.nan)
    before = None
    for position, records in enumerate(zip(*blocks, strict=True)):
        if records[0] is None:
            before = None
            continue
        try:
            values = _read(records).reshape(len(blocks) * height, records[0].numel // height)
        except CheckpointError as error:
            raise UnreadableStepError(str(error), position) from None
        figures[position, :, :GAP] = fastest_row_stats()(values)[:, [statistics.NAN, statistics.INF, statistics.NORM]]
        if before is not None:
            figures[position, :, GAP] = comparison.compare_rows(before, values)[:, comparison.NORM_GAP]
        before = values
    return figures


def _read(records: Sequence[TensorRecord]) -> np.ndarray:
    if len(records) == 1:
        return read_array(records[0])
    groups, _ = group_small([(record,) for record in records])
    return groups[0][1][0] if groups else np.stack([read_array(record) for record in records])


def _add(sums: np.ndarray, more: np.ndarray) -> np.ndarray:
    """The figures of two blocks together. `sums` is NaN until it has any."""
    sums = np.where(np.isnan(sums), 0, sums)
    return np.concatenate([sums[..., :NORM] + more[..., :NORM], np.hypot(sums[..., NORM:], more[..., NORM:])], axis=-1)
