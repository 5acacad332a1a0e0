"""The bytes of many tensors in order, with later blocks computed on every core while earlier ones are written."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.computed.blocks import BlockBlob, Readers
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import thread_count

MEMORY_BYTES = 172 * 2**20  # for all the chunks that are under way
THREAD_BYTES = 20 * 2**20  # about what a thread holds for blocks of the usual size
_CHUNK_BYTES = 4 * 2**20
_MOST_QUEUED = 256


class Chunk(NamedTuple):
    """A range of a blob, as a record of bytes, or all of a small tensor."""

    record: TensorRecord
    memory: int = 0  # what computing it on another thread holds; 0 to read it on the caller's thread, in its turn


def computed_chunks(record: TensorRecord, *, ahead: bool) -> Iterator[Chunk]:
    """A contiguous view of a computed tensor, cut between its blocks."""
    blob = record.blob
    assert isinstance(blob, BlockBlob)
    itemsize, start, end = ITEMSIZE[blob.dtype], record.position, record.position + record.nbytes
    least = max(_CHUNK_BYTES * 3 // 4, blob.grain * itemsize)
    # An input with large blocks holds one of them beside the chunk.
    held = max(
        [0, *(each.blob.grain * ITEMSIZE[each.dtype] for each in blob.inputs if isinstance(each.blob, BlockBlob))]
    )
    for span in blob.spans(start // itemsize, -(-end // itemsize)):
        stop = min(span.stop * itemsize, end)
        if stop - start >= least or stop == end:
            yield Chunk(TensorRecord("uint8", (stop - start,), blob, start), stop - start + held if ahead else 0)
            start = stop


class _Started(NamedTuple):
    chunk: Chunk
    filled: "Future[np.ndarray] | None" = None
    memory: int = 0


class Stream:
    """For one caller. It keeps its threads, buffers and open files until `close`."""

    def __init__(self) -> None:
        self._own, self._own_buffer = Readers(), np.empty(0, np.uint8)
        self._idle: list[Readers] = []
        self._spare: list[np.ndarray] = []
        self._pool: ThreadPoolExecutor | None = None
        self._threads = thread_count()

    def read(self, chunks: Iterable[Chunk]) -> Iterator[memoryview]:
        """Each chunk's bytes, valid until the next is asked for."""
        queue: deque[_Started] = deque()
        memory = running = 0
        for chunk in chunks:
            if not queue and not chunk.memory:
                yield self._read_here(chunk.record)
                continue
            while queue and (
                not running
                or running > self._threads + 2
                or memory + chunk.memory > MEMORY_BYTES
                or len(queue) >= _MOST_QUEUED
            ):
                first = queue.popleft()
                yield from self._finish(first)
                memory, running = memory - first.memory, running - bool(first.filled)
            queue.append(self._start(chunk, MEMORY_BYTES - memory))
            memory, running = memory + queue[-1].memory, running + bool(chunk.memory)
        while queue:
            yield from self._finish(queue.popleft())

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        for readers in (self._own, *self._idle):
            readers.close()
        self._pool, self._idle, self._spare = None, [], []

    def _start(self, chunk: Chunk, room: int) -> _Started:
        if not chunk.memory:
            return _Started(chunk)
        self._pool = self._pool or ThreadPoolExecutor(self._threads, "ckpt-widgets-blocks")
        held = chunk.memory - chunk.record.nbytes
        buffer = self._buffer(chunk.record.nbytes, room - held)
        return _Started(chunk, self._pool.submit(self._fill_on_a_thread, chunk, buffer), buffer.size + held)

    def _finish(self, started: _Started) -> Iterator[memoryview]:
        record = started.chunk.record
        if started.filled is None:
            yield self._read_here(record)
            return
        buffer = started.filled.result()
        yield buffer[: record.nbytes].data
        self._spare.append(buffer)

    def _read_here(self, record: TensorRecord) -> memoryview:
        if self._own_buffer.size < record.nbytes:
            self._own_buffer = np.empty(record.nbytes, np.uint8)
        return _fill(self._own, record, self._own_buffer)[: record.nbytes].data

    def _fill_on_a_thread(self, chunk: Chunk, buffer: np.ndarray) -> np.ndarray:
        if chunk.memory > THREAD_BYTES:  # a large block needs the memory that idle threads hold
            with suppress(IndexError):
                while True:
                    self._idle.pop().close()
            with closing(Readers()) as readers:
                return _fill(readers, chunk.record, buffer)
        try:
            readers = self._idle.pop()
        except IndexError:
            readers = Readers()
        try:
            return _fill(readers, chunk.record, buffer)
        finally:
            self._idle.append(readers)

    def _buffer(self, nbytes: int, room: int) -> np.ndarray:
        """A spare buffer if one fits, since new memory is slow. Spares go where they and it would outgrow `room`."""
        size = max(nbytes, _CHUNK_BYTES)
        fitting = [number for number, spare in enumerate(self._spare) if size <= spare.size <= min(4 * size, room)]
        buffer = (
            self._spare.pop(min(reversed(fitting), key=lambda number: self._spare[number].size)) if fitting else None
        )
        taken = size if buffer is None else buffer.size
        while self._spare and taken + sum(spare.size for spare in self._spare) > room:
            del self._spare[0]
        return np.empty(size, np.uint8) if buffer is None else buffer


def _fill(readers: Readers, record: TensorRecord, buffer: np.ndarray) -> np.ndarray:
    readers.turn_to(record)
    readers.read(record, buffer[: record.nbytes].view(NUMPY[record.dtype]).reshape(record.shape))
    return buffer
