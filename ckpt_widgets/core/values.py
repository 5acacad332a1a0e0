"""Reading a record's values: whole, or a block at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from ckpt_widgets.core import kernels, strides
from ckpt_widgets.core.blobs import Blob, ComputedBlob, Reader
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.limits import check_expansion
from ckpt_widgets.core.record import TensorRecord

BLOCK_BYTES = 4 * 2**20
_ALWAYS_READ_SPAN = 64 * 2**10
_LARGEST_READ_SPAN = 2 * 2**20
_CHEAP_GAP = 32 * 2**10  # reading through this many unwanted bytes costs no more than a second read


def open_values(record: TensorRecord) -> Reader:
    """A reader for the record and for any view of it."""
    return check_readable(record).open()


def check_readable(record: TensorRecord) -> Blob:
    """The record's blob. Refuses a tensor without values, and a broadcast past the limit."""
    if record.blob is None:
        raise CheckpointError(
            f"This {record.dtype} tensor of shape {list(record.shape)} has no values: it is on the meta device, "
            "or was saved from there. Use a model or a file that holds the weights."
        )
    if record.stride is not None:
        check_expansion(record.blob.name or "This tensor", _span_bytes(record), record.nbytes)
    return record.blob


def read_array(record: TensorRecord, reader: Reader | None = None) -> np.ndarray:
    """The values as a new C-order array. Pass a reader from `open_values` to read many views of one tensor."""
    if 0 in record.shape:
        return np.empty(record.shape, NUMPY[record.dtype])
    if reader is None:
        blob = record.blob
        if isinstance(blob, ComputedBlob) and record.is_contiguous and record.nbytes == blob.size:
            return _owned(blob.compute(), record)
        with open_values(record) as reader:
            return read_array(record, reader)
    values = np.empty(record.shape, NUMPY[record.dtype])
    gather(record, reader, values, _new_bytes)
    return values


def iter_blocks(record: TensorRecord, block_bytes: int = BLOCK_BYTES) -> Iterator[np.ndarray]:
    """The values in C order, as flat arrays of at most `block_bytes`. Each is valid until the next is asked for."""
    if 0 in record.shape:
        return
    itemsize = ITEMSIZE[record.dtype]
    count = max(block_bytes // itemsize, 1)
    with open_values(record) as reader:
        if not record.is_contiguous:
            for part in split_rows(record, count):
                yield read_array(part, reader).reshape(-1)
            return
        buffer = np.empty(min(count, record.numel), NUMPY[record.dtype])
        for done in range(0, record.numel, count):
            block = buffer[: record.numel - done]
            reader.read_into(record.position + done * itemsize, as_bytes(block).data)
            yield block


def iter_in_step(records: Sequence[TensorRecord], count: int) -> Iterator[list[np.ndarray]]:
    """The same `count` or fewer elements of several tensors of one shape, valid until the next are asked for."""
    if not records[0].numel:
        return
    buffers = [np.empty(min(count, record.numel), NUMPY[record.dtype]) for record in records]
    with ExitStack() as stack:
        readers = [stack.enter_context(open_values(record)) for record in records]
        for parts in zip(*(split_rows(record, count) for record in records), strict=True):
            blocks = [buffer[: parts[0].numel] for buffer in buffers]
            for part, reader, block in zip(parts, readers, blocks, strict=True):
                gather(part, reader, block.reshape(part.shape), _new_bytes)
            yield blocks


def split_rows(record: TensorRecord, count: int) -> Iterator[TensorRecord]:
    """Views of at most `count` elements that cover the record in C order. Equal shapes split alike."""
    if record.numel <= count:
        yield record
    elif rows := count // (record.numel // record.shape[0]):
        for row in range(0, record.shape[0], rows):
            yield record.narrow(0, row, row + rows)
    else:
        for row in range(record.shape[0]):
            yield from split_rows(record.select(0, row), count)


def _span_bytes(record: TensorRecord) -> int:
    return strides.span(record.shape, record.strides) * ITEMSIZE[record.dtype]


def _owned(computed: np.ndarray, record: TensorRecord) -> np.ndarray:
    # A computation may hand back a view of the user's own memory, which a write must never reach.
    if not (computed.flags.owndata and computed.flags.writeable):
        computed = computed.copy()
    return as_bytes(computed).view(NUMPY[record.dtype]).reshape(record.shape)


def _new_bytes(count: int) -> np.ndarray:
    return np.empty(count, np.uint8)


def gather(record: TensorRecord, reader: Reader, out: np.ndarray, scratch: Callable[[int], np.ndarray]) -> None:
    """Read a view that is not empty into `out`, which may be strided. `scratch` lends that many bytes."""
    if out.flags.c_contiguous and record.is_contiguous:
        reader.read_into(record.position, as_bytes(out).data)
        return
    span, itemsize = _span_bytes(record), out.itemsize
    steps = [step * itemsize if size > 1 else 0 for size, step in zip(record.shape, record.strides, strict=True)]
    slowest = max(steps)
    has_cheap_gaps = span <= 4 * record.nbytes or slowest <= _CHEAP_GAP
    if span <= (_LARGEST_READ_SPAN if has_cheap_gaps else _ALWAYS_READ_SPAN):
        storage = scratch(span)
        reader.read_into(record.position, storage.data)
        # Plain bits, because a float copy may alter a NaN.
        bits = np.dtype(f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}")
        kernels.copy(np.ndarray(record.shape, bits, storage, 0, steps), out.view(bits))
        return
    axis = steps.index(slowest)
    length = record.shape[axis]
    count = (_LARGEST_READ_SPAN if has_cheap_gaps else _ALWAYS_READ_SPAN) // slowest
    count = max(min(count - count % 64 or count, length - 1), 1)  # a round number of rows transposes fastest
    for start in range(0, length, count):
        place = out[(slice(None),) * axis + (slice(start, start + count),)]
        gather(record.narrow(axis, start, start + count), reader, place, scratch)
