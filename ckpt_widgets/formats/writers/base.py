"""What every writer shares: what it is given, and the file that it streams into."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ckpt_widgets.core.blobs import ArrayBlob, ArrayReader, Blob, Reader
from ckpt_widgets.core.dtypes import ITEMSIZE, as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import open_values, read_array, split_rows
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.files.archive import MemberBlob
from ckpt_widgets.formats.files.location import FileBlob
from ckpt_widgets.formats.in_memory import StorageBlob

_STORED_BLOBS = (ArrayBlob, MemberBlob, StorageBlob)  # as files are: reading them computes nothing
_BLOCK_BYTES = 8 * 2**20
_CACHED_BLOCK_BYTES = 2**20  # from a local file: still in the processor's cache when it is written


@dataclass(frozen=True)
class Payload:
    """The content of one file."""

    tensors: Tensors
    meta: dict[str, Any] = field(default_factory=dict)  # None, bool, int, float, str, list and dict only
    nest: tuple[str, ...] = ()  # the keys of the dicts that enclose the tensors, outermost first


@dataclass(frozen=True)
class Writer:
    name: str
    suffixes: tuple[str, ...]
    write: Callable[[Payload, "Sink"], None]  # the same payload always gives the same bytes
    dtypes: Collection[str]
    keeps_ties: bool = False  # stores tied tensors once
    keeps_meta: bool = False
    nests: bool = False
    shards: bool = False
    folder_file: str = ""  # the file's name in a folder, where that is not "model" and the first suffix


class Sink:
    """A new, seekable file. `advance` hears of each run of tensor bytes, and stops the work by raising."""

    def __init__(self, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self.write, self.tell, self.seek, self.flush = file.write, file.tell, file.seek, file.flush
        self._advance = advance
        self._open: tuple[Blob | None, Reader] | None = None
        self._buffer = memoryview(bytearray(0))

    def write_tensors(self, records: Iterable[TensorRecord]) -> None:
        """Write each tensor's bytes in C order, back to back."""
        for run in _join_neighbours(records):
            for block in self.blocks(run):
                self.write(block)

    def blocks(self, record: TensorRecord) -> Iterator[memoryview]:
        """The tensor's bytes in C order. Each block is valid until the next is asked for."""
        if 0 in record.shape:
            return
        for block in self._read(record, self._reader(record)):
            yield block
            self._advance(len(block))

    def release(self) -> None:
        """Let go of the source that was read last."""
        if self._open:
            self._open[1].close()
        self._open = None

    def _reader(self, record: TensorRecord) -> Reader:
        # Kept from one tensor to the next, so that the parts of one computed tensor compute it once.
        if self._open and self._open[0] is record.blob:
            return self._open[1]
        self.release()
        reader = open_values(record)
        self._open = record.blob, reader
        if isinstance(reader, ArrayReader) and record.blob and reader.bytes.size != record.blob.size:
            raise CheckpointError(
                f"A tensor came out at {reader.bytes.size:,} bytes where {record.blob.size:,} were planned. "
                "A hook must give the same shape and dtype each time that it is called."
            )
        return reader

    def _read(self, record: TensorRecord, reader: Reader) -> Iterator[memoryview]:
        if record.is_contiguous:
            size, done = record.nbytes, 0
            step = _CACHED_BLOCK_BYTES if isinstance(record.blob, FileBlob) else _BLOCK_BYTES
            while done < size:
                # Writes that end on a round position fill whole runs of pages, which is much faster.
                block = self._scratch(min(size - done, step - self.tell() % step))
                reader.read_into(record.position + done, block)
                done += len(block)
                yield block
        elif _is_transposed(record):
            # Each block of the result would draw on all of the source, so it is read once, whole.
            whole = as_bytes(read_array(record, reader))
            for done in range(0, whole.size, _BLOCK_BYTES):
                part = whole[done : done + _BLOCK_BYTES]
                block = self._scratch(part.size)
                block[:] = part.data
                yield block
        else:
            for rows in split_rows(record, _BLOCK_BYTES // ITEMSIZE[record.dtype]):
                yield as_bytes(read_array(rows, reader)).data

    def _scratch(self, size: int) -> memoryview:
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        return self._buffer[:size]


def tied_keys(tensors: Tensors) -> dict[str, str]:
    """For each tensor that is tied to an earlier one, the key of the first."""
    firsts: dict[Hashable, str] = {}
    return {
        key: first
        for key, record in tensors.items()
        if (identity := record.identity) is not None and (first := firsts.setdefault(identity, key)) != key
    }


def bytes_held(record: TensorRecord) -> int:
    """About the most memory that a sink needs for this tensor."""
    blob = record.blob
    computed = 0 if blob is None or blob.stamp is not None or isinstance(blob, _STORED_BLOBS) else 2 * blob.size
    return computed + (record.nbytes if _is_transposed(record) else 0)


def _is_transposed(record: TensorRecord) -> bool:
    """Whether the first axis is not the slowest in storage. A broadcast is not: it may be far larger than memory."""
    if record.is_contiguous:
        return False
    steps = [step for size, step in zip(record.shape, record.strides, strict=True) if size > 1]
    return 0 not in steps and steps[0] != max(steps)


def _join_neighbours(records: Iterable[TensorRecord]) -> Iterator[TensorRecord]:
    """The records, with each run of tensors that follow one another in a blob as one record of bytes."""
    blob, start, end = None, 0, 0
    for record in records:
        is_range = record.is_contiguous
        if is_range and record.blob is blob and record.position == end:
            end += record.nbytes
            continue
        yield TensorRecord("uint8", (end - start,), blob, start)
        if is_range:
            blob, start, end = record.blob, record.position, record.position + record.nbytes
        else:
            blob, start, end = None, 0, 0
            yield record
    yield TensorRecord("uint8", (end - start,), blob, start)
