"""Cutting work on many tensors into tasks of like cost, and reading many small tensors at once.

The cuts depend on the tensors alone, never on the executor, so that every executor rounds alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from itertools import chain, pairwise

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.tasks import Progress, run_tasks
from ckpt_widgets.core.values import check_readable, open_values, read_array, split_rows
from ckpt_widgets.core.wording import counted, listed

TASK_BYTES = 64 * 2**20
SMALL_BYTES = 64 * 2**10
_MAX_TASKS = 4096  # about; past it tasks grow instead, since a cluster's scheduler pays for each
_SMALL_WEIGHT = 16  # a task holds all its small tensors in memory at once, so it takes fewer of their bytes
_PIECE_COST = 2**15
_LARGEST_GAP = 4096

Piece = tuple[TensorRecord, ...]  # views of one shape that are read in step: one to scan, two to compare


class Batch(msgspec.Struct, gc=False):
    """One task. An object rather than a list, which Dask would search for futures item by item."""

    pieces: list[Piece]


def require_values(records: Mapping[str, TensorRecord], purpose: str) -> None:
    if absent := [key for key, record in records.items() if record.blob is None and record.numel]:
        raise CheckpointError(
            f"There are no values to {purpose} in {counted(len(absent), 'tensor')} ({listed(absent)}): they are on "
            "the meta device, or were saved from there. Use a model or a file that holds the weights."
        )


def map_pieces(
    work: Callable[[Batch], np.ndarray],
    wholes: Sequence[Piece],
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Cut up `wholes`, of which there is at least one, and have `work` give a row for each piece of a batch.

    Returns the rows in order, and the first row of each whole. `progress` counts bytes.
    """
    with gc_paused():
        sizes = [sum([record.nbytes for record in whole]) for whole in wholes]
        done, total = 0, sum(sizes)
        batches, batch_sizes, starts = _make_batches(wholes, sizes, max(TASK_BYTES, total // _MAX_TASKS))
    if progress:
        progress(0, total)
    results: dict[int, np.ndarray] = {}
    with closing(run_tasks(work, batches, executor)) as finished:
        for position, rows in finished:
            results[position] = rows
            done += batch_sizes[position]
            if progress:
                progress(done, total)
    return np.concatenate([results[position] for position in range(len(batches))]), np.array(starts)


def group_small(pieces: Sequence[Piece]) -> tuple[list[tuple[list[int], tuple[np.ndarray, ...]]], list[int]]:
    """Read the small pieces, those of one shape and dtype as the rows of one array for each side.

    Returns each group's positions and arrays, and the positions of the large pieces, which are left unread.
    """
    groups: defaultdict[tuple[Shape, str, str], list[int]] = defaultdict(list)
    for position, piece in enumerate(pieces):
        groups[piece[0].shape, piece[0].dtype, piece[-1].dtype].append(position)
    small, large = [], []
    for positions in groups.values():
        if max(record.nbytes for record in pieces[positions[0]]) > SMALL_BYTES:
            large += positions
        else:
            small.append(positions)
    sides = range(len(pieces[0]))
    arrays = [_read_small([[pieces[position][side] for position in each] for each in small]) for side in sides]
    return list(zip(small, zip(*arrays, strict=True), strict=True)), sorted(large)


def _make_batches(wholes: Sequence[Piece], sizes: list[int], limit: int) -> tuple[list[Batch], list[int], list[int]]:
    batches: list[Batch] = []
    batch_sizes: list[int] = []
    starts, count, room = [], 0, 0
    for whole, whole_size in zip(wholes, sizes, strict=True):
        starts.append(count)
        for piece, size in _cut(whole, limit) if whole_size > limit else [(whole, whole_size)]:
            is_small = size <= SMALL_BYTES * len(piece)
            cost = (size * _SMALL_WEIGHT + _PIECE_COST) * (limit // TASK_BYTES) if is_small else size
            if cost > room:
                batches.append(Batch([]))
                batch_sizes.append(0)
                room = limit
            batches[-1].pieces.append(piece)
            batch_sizes[-1] += size
            count, room = count + 1, room - cost
    return batches, batch_sizes, starts


def _cut(whole: Piece, limit: int) -> Iterable[tuple[Piece, int]]:
    # Each piece of a compressed tensor would decode it again, and of one in memory would send all of it.
    sources = [source for record in whole if record.blob for source in record.blob.sources()]
    is_cheap = all(source.name and source.is_seekable for source in sources)
    width = sum(ITEMSIZE[record.dtype] for record in whole)
    for record in whole:
        if is_cheap and not record.is_contiguous:
            check_readable(record)  # refuses a vast broadcast, whose pieces would each pass
    pieces = zip(*(split_rows(record, limit // width) for record in whole), strict=True) if is_cheap else [whole]
    return [(piece, piece[0].numel * width) for piece in pieces]


def _read_small(groups: list[list[TensorRecord]]) -> list[np.ndarray]:
    """For each group of like records, an array with a row for each. Neighbours in a file share one read."""
    if not groups:
        return []
    records, heights = list(chain.from_iterable(groups)), [len(group) for group in groups]
    sizes = np.repeat([group[0].nbytes for group in groups], heights)
    starts = np.array([record.position for record in records], np.int64)
    by_blob: defaultdict[Blob | None, list[int]] = defaultdict(list)
    for row in np.flatnonzero(sizes).tolist():
        by_blob[records[row].blob].append(row)

    data, places = bytearray(), np.zeros(len(records), np.int64)  # where each record's bytes are in `data`
    for rows in by_blob.values():
        with open_values(records[rows[0]]) as reader:
            packed = []
            for row in rows:
                if records[row].is_contiguous:
                    packed.append(row)
                else:
                    places[row] = len(data)
                    data += as_bytes(read_array(records[row], reader)).data
            for run, start, stop in _runs(np.array(packed, int), starts, sizes):
                places[run] = starts[run] + (len(data) - start)
                data += reader.read(start, stop - start)

    buffer, arrays = np.frombuffer(data, np.uint8), []
    for group, offsets in zip(groups, np.split(places, np.cumsum(heights)[:-1]), strict=True):
        stacked = sliding_window_view(buffer, group[0].nbytes)[offsets]
        arrays.append(stacked.reshape(-1).view(NUMPY[group[0].dtype]).reshape(len(group), group[0].numel))
    return arrays


def _runs(rows: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, int, int]]:
    """The rows that lie close together, with the bytes at which each run starts and stops."""
    if len(rows) == 1:  # as for each tensor of a model in memory
        yield rows, int(starts[rows[0]]), int(starts[rows[0]] + sizes[rows[0]])
    elif len(rows):
        rows = rows[starts[rows].argsort()]
        firsts, reach = starts[rows], np.maximum.accumulate(starts[rows] + sizes[rows])
        breaks = np.flatnonzero(firsts[1:] > reach[:-1] + _LARGEST_GAP) + 1
        for first, stop in pairwise([0, *breaks.tolist(), len(rows)]):
            yield rows[first:stop], int(firsts[first]), int(reach[stop - 1])
