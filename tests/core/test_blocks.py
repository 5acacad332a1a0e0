import io
import pickle
import tracemalloc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_widgets.core.blobs import ArrayBlob, Blob
from ckpt_widgets.core.computed import blocks, streaming, sums
from ckpt_widgets.core.computed.blocks import block_record, in_c_order
from ckpt_widgets.core.computed.casts import wiped_out
from ckpt_widgets.core.computed.joins import assembled, concatenated, stacked
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import open_values, read_array
from ckpt_widgets.formats.writers import base
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.rules.ops.numeric import Add, Cast


def record_of(array):
    return TensorRecord(array.dtype.name, array.shape, ArrayBlob(array))


def written(records):
    file = io.BytesIO()
    sink = Sink(file, lambda _: None)
    try:
        sink.write_tensors(records)
    finally:
        sink.release()
    return file.getvalue()


class Counted(Blob):
    """Stands for a download: it counts the bytes that are read."""

    name = "counted"

    def __init__(self, array):
        self.inner, self.size, self.count = ArrayBlob(array), array.nbytes, 0

    def open(self):
        reader = self.inner.open()
        read_into = reader.read_into

        def counting(position, buffer):
            self.count += len(buffer)
            read_into(position, buffer)

        reader.read_into = counting
        return reader


@contextmanager
def tiny_blocks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_ELEMENTS", 16)
        patch.setattr(blocks, "STRIP_BYTES", 256)
        patch.setattr(base, "STRIP_BYTES", 256)
        patch.setattr(base, "_WORTH_A_THREAD", 32)
        patch.setattr(streaming, "_CHUNK_BYTES", 64)
        yield


@st.composite
def chains(draw):
    """A computed tensor, and the array that it must equal."""
    shape = tuple(draw(st.lists(st.integers(1, 7), min_size=1, max_size=3)))
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    record = record_of(array)
    for step in draw(
        st.lists(st.sampled_from(["permute", "add", "concat", "stack", "pad", "slice", "cast"]), max_size=5)
    ):
        axis = draw(st.integers(0, array.ndim - 1))
        other = Add(1).apply(record)
        if step == "permute":
            order = draw(st.permutations(range(array.ndim)))
            record, array = record.permute(order), array.transpose(order)
        elif step == "add":
            record, array = other, array + 1
        elif step == "concat":
            record, array = concatenated([record, other], axis), np.concatenate([array, array + 1], axis)
        elif step == "stack":
            record, array = stacked([other, record]), np.stack([array + 1, array])
        elif step == "pad":
            array = np.pad(array, 1)
            record = assembled([record], [(1,) * array.ndim], array.shape)
        elif step == "slice":
            record, array = record.narrow(axis, 0, 99, 2), array[(slice(None),) * axis + (slice(0, 99, 2),)]
        else:
            record, array = Cast("float64").apply(record), array.astype(np.float64)
    return record, array


@settings(max_examples=150, deadline=None, derandomize=True)
@given(chains(), st.data())
def test_a_chain_gives_the_same_bytes_whole_streamed_and_in_any_range(chain, data):
    record, expected = pickle.loads(pickle.dumps(chain[0])), chain[1].tobytes()
    with tiny_blocks():
        assert read_array(record).tobytes() == expected
        assert written([record, record]) == expected * 2
        if (flat := in_c_order(record)).position == 0:
            with open_values(flat) as reader:
                for _ in range(3):
                    start, stop = sorted(data.draw(st.integers(0, len(expected))) for _ in range(2))
                    assert reader.read(start, stop - start) == expected[start:stop]


def test_blocks_keep_to_the_step_and_the_whole_axes():
    def row_numbers(seen, block):
        seen.append(block.index)
        block.out[...] = np.arange(block.index[1].start, block.index[1].stop)[:, None]

    seen = []
    with tiny_blocks():
        record = block_record(partial(row_numbers, seen), "int64", (2, 21, 3), [], step=4)
        assert read_array(record.narrow(1, 5, 21).select(2, 0)).tolist() == [list(range(5, 21))] * 2
    assert all(rows.start % 4 == 0 and (rows.stop % 4 == 0 or rows.stop == 21) for _, rows, _ in seen)
    assert all(columns == slice(0, 3) for *_, columns in seen)


def test_a_row_of_a_computed_tensor_reads_one_row_of_its_input():
    source = Counted(np.ones((1024, 1024), np.float32))
    part = TensorRecord("float32", (1024, 1024), source)
    read_array(Cast("float16").apply(stacked([part, part])).select(0, 1).select(0, 7))
    assert source.count == 4096


def test_a_large_transposed_download_is_fetched_once():
    array = np.arange(64 * 48, dtype=np.float32).reshape(64, 48)
    source = Counted(array)
    with tiny_blocks():
        assert written([TensorRecord("float32", array.shape, source).permute((1, 0))]) == array.T.tobytes()
    assert source.count == array.nbytes


def test_memory_does_not_follow_the_size_of_the_tensor():
    part = record_of(np.ones((512, 1024), np.float32))
    sink = Sink(io.BytesIO(), lambda _: None)
    record = Cast("float16").apply(stacked([part] * 256))
    read_array(record.select(0, 0))  # loads the compiler
    tracemalloc.start()
    try:
        total = sum(map(len, sink.blocks(record)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        sink.release()
    assert total == 2**28
    assert peak < total / 4


def test_an_overflow_on_a_thread_reaches_the_caller():
    values = np.ones(2**22, np.float32)
    values[-5] = 1e6
    with pytest.raises(CheckpointError, match=r"w: cast float16 overflows.*1000000"):
        written([Cast("float16").apply(record_of(values), "w")])


@pytest.mark.parametrize("is_read", [False, True])
def test_a_cast_that_leaves_one_value_is_found_under_later_ops(is_read):
    late = np.zeros(2**16, np.float32)
    late[-1] = 3
    given = {"small": [0.1, -0.2], "close": [7.1, 7.2], "ones": [1, 1], "zeros": [0, -0.0], "late": late, "eps": [1e-9]}
    casts = {key: Cast("int8").apply(record_of(np.array(each, np.float32))) for key, each in given.items()}
    casts["joined"] = concatenated([casts["late"], casts["small"]], 0)
    if is_read:
        written(casts.values())
    assert wiped_out(casts) == ["small", "close", "eps", "joined"]


@pytest.mark.parametrize(("shape", "axis"), [((9,), 0), ((21, 5), 0), ((3, 7, 4), 1)])
def test_a_mean_is_taken_over_every_band(shape, axis):
    array = np.random.default_rng(0).integers(0, 99, shape).astype(np.float32)
    with tiny_blocks(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sums, "BLOCK_ELEMENTS", 16)
        found = read_array(sums.repeated_mean(record_of(array), axis, 6))
    np.testing.assert_allclose(found, array.mean(axis, keepdims=True).repeat(6, axis), rtol=1e-6)
