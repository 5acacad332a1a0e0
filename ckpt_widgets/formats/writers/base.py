"""The file that every writer streams into."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

from msgspec.structs import replace

from ckpt_widgets.core import strides
from ckpt_widgets.core.blobs import ArrayBlob, Blob, ComputedBlob, Reader
from ckpt_widgets.core.computed.blocks import BLOCK_ELEMENTS, STRIP_BYTES, BlockBlob, in_c_order
from ckpt_widgets.core.computed.streaming import MEMORY_BYTES, THREAD_BYTES, Chunk, Stream, computed_chunks
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import thread_count
from ckpt_widgets.core.values import check_readable
from ckpt_widgets.formats.files.archive import MemberBlob
from ckpt_widgets.formats.files.derived_blobs import DecodedBlob, JoinedBlob
from ckpt_widgets.formats.files.location import FileBlob
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.in_memory import StorageBlob

_BLOCK_BYTES = 8 * 2**20
_CACHED_BLOCK_BYTES = 2**20  # from a local file: still in the processor's cache when it is written
_WORTH_A_THREAD = 2**17  # bytes


class Sink:
    """A new, seekable file. `advance` hears of each run of tensor bytes, and stops the work by raising."""

    def __init__(self, file: BinaryIO, advance: Callable[[int], None]) -> None:
        self.write, self.tell, self.seek, self.flush = file.write, file.tell, file.seek, file.flush
        self._advance, self._stream = advance, Stream()
        name = getattr(file, "name", None)
        self._folder = os.path.dirname(name) if isinstance(name, str | os.PathLike) else None

    def write_tensors(self, records: Iterable[TensorRecord]) -> None:
        """Write each tensor's bytes in C order, back to back."""
        for block in self._blocks(_join_neighbours(records)):
            self.write(block)

    def blocks(self, record: TensorRecord) -> Iterator[memoryview]:
        """The tensor's bytes in C order. Each block is valid until the next is asked for."""
        return self._blocks([record])

    def release(self) -> None:
        """Stop the threads, and let go of the sources."""
        self._stream.close()

    def _blocks(self, records: Iterable[TensorRecord]) -> Iterator[memoryview]:
        for block in self._stream.read(self._chunks(records, self.tell())):
            yield block
            self._advance(len(block))

    def _chunks(self, records: Iterable[TensorRecord], position: int) -> Iterator[Chunk]:
        for record in records:
            if (size := record.nbytes) >= _WORTH_A_THREAD:
                check_readable(record)
                yield from _cut(in_c_order(self._local_copy(record) if _needs_copy(record) else record), position)
            elif size:
                yield Chunk(record)
            position += size

    def _local_copy(self, record: TensorRecord) -> TensorRecord:
        """The same tensor, in a temporary file beside the output."""
        order = strides.storage_order(record.strides)
        stored = in_c_order(record.permute(order))
        blob, stream = _CopyBlob(self._folder, stored.nbytes), Stream()
        try:
            for block in stream.read(_cut(stored, 0)):
                blob.file.write(block)
                self._advance(0)
        finally:
            stream.close()
        copy = replace(stored, blob=blob, start=0, offset=0, stride=None)
        return copy.permute([order.index(axis) for axis in range(len(order))])


class _CopyBlob(Blob):
    name = ""

    def __init__(self, folder: str | None, size: int) -> None:
        self.file, self.size, self.lock = tempfile.TemporaryFile(dir=folder), size, threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def open(self) -> Reader:
        return _CopyReader(self)


class _CopyReader(Reader):
    def __init__(self, blob: _CopyBlob) -> None:
        self._blob = blob

    def read_into(self, position: int, buffer: memoryview) -> None:
        with self._blob.lock:
            self._blob.file.seek(position)
            self._blob.file.readinto(buffer)


def _cut(record: TensorRecord, position: int) -> Iterator[Chunk]:
    """A contiguous record that will be written at `position`."""
    blob, done = record.blob, 0
    if isinstance(blob, BlockBlob):
        yield from computed_chunks(record, ahead=_reads_anywhere(blob))
        return
    step = _CACHED_BLOCK_BYTES if isinstance(blob, FileBlob) else _BLOCK_BYTES
    while done < record.nbytes:
        # Writes that end on a round position fill whole runs of pages, which is much faster.
        size = min(record.nbytes - done, step - (position + done) % step)
        yield Chunk(TensorRecord("uint8", (size,), blob, record.position + done))
        done += size


def _reads_anywhere(blob: Blob) -> bool:
    """Whether any range is cheap, on any thread. Not so for a hook, a download, or a member with a checksum."""
    if isinstance(blob, BlockBlob):
        return all(map(_reads_anywhere, blob.sources()))
    if isinstance(blob, JoinedBlob):
        return all(map(_reads_anywhere, blob.parts))
    if isinstance(blob, MemberBlob):
        return blob.is_seekable and not blob.is_checked and _reads_anywhere(blob.file)
    if isinstance(blob, Window | DecodedBlob):
        return _reads_anywhere(blob.inner if isinstance(blob, Window) else blob.source)
    return isinstance(blob, FileBlob | ArrayBlob | StorageBlob | _CopyBlob)


def _needs_copy(record: TensorRecord) -> bool:
    """A large transposed tensor takes several passes, which must not each download or inflate it."""
    if record.stride is None or record.blob is None:
        return False
    is_large = strides.reordered_elements(record.shape, record.stride) * ITEMSIZE[record.dtype] > STRIP_BYTES
    is_cheap = all(isinstance(each, ComputedBlob) or _reads_anywhere(each) for each in record.blob.sources())
    return is_large and not is_cheap


def bytes_held(record: TensorRecord) -> int:
    """About the most memory that a sink needs for this tensor, beside its usual buffers."""
    blob = in_c_order(record).blob
    if blob is None:
        return 0
    whole = sum(2 * each.size for each in blob.sources() if isinstance(each, ComputedBlob))
    if not isinstance(blob, BlockBlob) or record.nbytes < _WORTH_A_THREAD:
        return whole
    return whole + (MEMORY_BYTES if blob.grain > 4 * BLOCK_ELEMENTS else thread_count() * THREAD_BYTES)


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
