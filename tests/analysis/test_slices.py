import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt_widgets import Checkpoint
from ckpt_widgets.analysis.slices import read_slice
from ckpt_widgets.core.errors import CheckpointError


def record_of(values):
    return Checkpoint({"w": values}).records["w"]


@given(st.lists(st.sampled_from([1, 3, 65, 150]), max_size=3), st.booleans(), st.data())
def test_each_cell_is_the_element_that_it_names(shape, zoom, data):
    values = torch.arange(int(np.prod(shape))).reshape(shape[::-1]).permute(tuple(range(len(shape)))[::-1])
    index = [data.draw(st.integers(0, size - 1)) for size in shape]
    axes = data.draw(st.permutations(range(len(shape))))[:2] if len(shape) > 1 else None
    plane = read_slice(record_of(values), axes, index, zoom=zoom)
    for cell in [(0, 0), (plane.shape[0] - 1, plane.shape[1] // 2), (plane.shape[0] // 2, plane.shape[1] - 1)]:
        at = list(plane.index)
        for axis, step, count in zip(plane.axes, plane.steps, cell, strict=True):
            if axis >= 0:
                at[axis] += step * count
        assert plane.values[cell] == values[tuple(at)]
    assert not zoom or values[tuple(index)].item() in plane.values


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.int8])
def test_any_dtype(dtype):
    assert read_slice(record_of(torch.eye(2).to(dtype))).values.tolist() == [[1, 0], [0, 1]]


def test_an_outlier_or_a_nan_does_not_stretch_the_colours():
    values = np.linspace(-1, 1, 1600).reshape(40, 40)
    values[0, :2] = 1e9, np.nan
    assert read_slice(record_of(values)).domain == pytest.approx((-1, 1), abs=0.05)


def test_a_plane_that_is_not_there():
    with pytest.raises(CheckpointError, match="no such slice"):
        read_slice(record_of(np.zeros((2, 2))), (0, 2))
