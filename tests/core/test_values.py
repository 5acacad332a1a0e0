import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.core import dtypes, values
from ckpt_widgets.model import templates


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=4))
    stride = [draw(st.integers(0, 40)) for _ in shape]
    return torch.arange(1000, dtype=torch.int32).as_strided(shape, stride, draw(st.integers(0, 99)))


@given(views(), st.integers(4, 200))
def test_any_view_reads_as_torch_indexes_it(view, block_bytes):
    record = cw.Checkpoint({"view": view}).records["view"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "_ALWAYS_READ_SPAN", 16)  # so that small views take the path of large ones
        assert np.array_equal(values.read_array(record), view.numpy())
        blocks = [block.copy() for block in values.iter_blocks(record, block_bytes)]
    assert max(block.nbytes for block in blocks) <= block_bytes
    assert np.array_equal(np.concatenate(blocks), view.numpy().reshape(-1))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("name", sorted(dtypes.NUMPY.keys() - {"bool"}))
def test_every_bit_pattern_survives_a_transposed_read(name):
    raw = torch.randint(0, 256, (8, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    tensor = raw.view(getattr(torch, name))
    read = cw.Checkpoint({"t": tensor.T})["t"]
    expected = raw.reshape(8, -1, tensor.itemsize).transpose(0, 1)
    assert read.dtype == tensor.dtype
    assert torch.equal(read.view(torch.uint8).reshape(expected.shape), expected)


@given(st.lists(st.text("ab01.\n", max_size=8), max_size=6))
def test_folding_many_keys_equals_folding_each(names):
    assert templates.fold_all(names) == [templates.fold(name) for name in names]
