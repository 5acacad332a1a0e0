"""Cutting work on many tensors into tasks of like cost, and reading many small tensors at once.

The cuts depend on the tensors alone, never on the executor, so that every executor rounds alike.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing

import msgspec
import numpy as np

from ckpt_widgets.core.blobs import Blob, ComputedBlob
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import Progress, run_tasks
from ckpt_widgets.core.values import open_values, read_array, split_rows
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
    sizes = [sum(record.nbytes for record in whole) for whole in wholes]
    done, total = 0, sum(sizes)
    batches, batch_sizes, starts = _make_batches(wholes, sizes, max(TASK_BYTES, total // _MAX_TASKS))
    if progress:
        progress(0, total)
    results: dict[int, np.ndarray] = {}
    with closing(run_tasks(work, batches, executor)) as finished:  # type: ignore[type-var]
        for position, rows in finished:
            results[position] = rows
            done += batch_sizes[position]
            if progress:
                progress(done, total)
    return np.concatenate([results[position] for position in range(len(batches))]), np.array(starts)


def group_small(pieces: Sequence[Piece]) -> tuple[list[tuple[list[int], list[np.ndarray]]], list[int]]:
    """Read the small pieces, those of one size and dtype as the rows of one array for each side.

    Returns each group's positions and arrays, and the positions of the large pieces, which are left unread.
    """
    groups: defaultdict[tuple[object, ...], list[int]] = defaultdict(list)
    large = []
    for position, piece in enumerate(pieces):
        if piece[0].nbytes > SMALL_BYTES or piece[-1].nbytes > SMALL_BYTES:
            large.append(position)
        else:
            groups[piece[0].numel, piece[0].dtype, piece[-1].dtype].append(position)
    small = [pieces[position] for positions in groups.values() for position in positions]
    sides = [iter(_read_small(records)) for records in zip(*small, strict=True)]

    def stack(side: Iterator[memoryview], height: int, record: TensorRecord) -> np.ndarray:
        joined = bytearray().join([next(side) for _ in range(height)])
        return np.frombuffer(joined, NUMPY[record.dtype]).reshape(height, record.numel)

    return [
        (positions, [stack(side, len(positions), each) for side, each in zip(sides, pieces[positions[0]], strict=True)])
        for positions in groups.values()
    ], large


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
    # Each piece of a computed tensor would compute all of it, and of one in memory would send all of it to a worker.
    is_cheap = all(each.blob and each.blob.name and not isinstance(each.blob, ComputedBlob) for each in whole)
    width = sum(ITEMSIZE[record.dtype] for record in whole)
    for record in whole:
        if is_cheap and not record.is_contiguous:
            open_values(record).close()  # refuses a vast broadcast, whose pieces would each pass
    pieces = zip(*(split_rows(record, limit // width) for record in whole), strict=True) if is_cheap else [whole]
    return [(piece, piece[0].numel * width) for piece in pieces]


def _read_small(records: Sequence[TensorRecord]) -> list[memoryview]:
    """The C-order bytes of each record. Neighbours in a file share one read."""
    found = [memoryview(b"")] * len(records)
    by_blob: defaultdict[Blob | None, list[tuple[int, int, int]]] = defaultdict(list)
    for row, record in enumerate(records):
        if nbytes := record.nbytes:
            by_blob[record.blob].append((record.position, nbytes, row))
    for places in by_blob.values():
        with open_values(records[places[0][2]]) as reader:
            runs: list[list[tuple[int, int, int]]] = []
            end = -_LARGEST_GAP - 1
            for position, nbytes, row in sorted(places):
                if not records[row].is_contiguous:
                    found[row] = as_bytes(read_array(records[row], reader)).data
                    continue
                if position > end + _LARGEST_GAP:
                    runs.append([])
                end = max(end, position + nbytes)
                runs[-1].append((position, position + nbytes, row))
            for run in runs:
                base = run[0][0]
                data = memoryview(bytearray(max(stop for _, stop, _ in run) - base))
                reader.read_into(base, data)
                for start, stop, row in run:
                    found[row] = data[start - base : stop - base]
    return found
