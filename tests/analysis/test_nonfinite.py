import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_widgets import Checkpoint
from ckpt_widgets.analysis import nonfinite
from ckpt_widgets.analysis.nonfinite import locate_nonfinite
from ckpt_widgets.analysis.slices import read_slice


def broken(shape, where, value=np.nan):
    values = np.zeros(shape, np.float32)
    values[where] = value
    return Checkpoint({"w": values}).records["w"]


@pytest.mark.parametrize(
    ("shape", "where", "sentence"),
    [
        ((900, 700), np.s_[801, 3], "1 NaN, at [801, 3]."),
        ((900, 700), np.s_[17], "700 NaN, in all of row 17."),
        ((900, 700), np.s_[:, 3:5], "1,800 NaN, in all of columns 3–4."),
        ((9, 7), np.s_[2:6, 4], "4 NaN, in rows 2–5 and column 4, first at [2, 4]."),
        ((8, 5, 6), np.s_[3], "30 NaN, in all of index 3 of axis 0."),
        ((50, 50), np.s_[::2, ::2], "625 NaN, scattered, first at [0, 0]."),
        ((50,), np.s_[10:20], "10 NaN, at indices 10–19."),
        ((), (), "1 NaN, in every element."),
        ((4,), np.s_[0:0], ""),
    ],
)
def test_the_place_in_words(shape, where, sentence):
    assert locate_nonfinite(broken(shape, where)).sentence == sentence


def test_nan_and_infinity_apart():
    record = broken((3, 3), ([0, 2], [1, 2]), [np.nan, -np.inf])
    assert locate_nonfinite(record).sentence == "1 NaN and 1 Inf, at [0, 1], [2, 2]."
    assert locate_nonfinite(record, "inf").elements() == [(2, 2)]
    assert locate_nonfinite(record.permute((1, 0)), "nan").elements() == [(1, 0)]


@given(st.lists(st.sampled_from([1, 3, 130, 200]), min_size=1, max_size=2), st.booleans(), st.data())
def test_a_sampled_slice_shows_a_lone_nan_at_its_true_index(shape, is_stacked, data):
    shape = [2, *shape] if is_stacked else shape
    element = tuple(data.draw(st.integers(0, size - 1)) for size in shape)
    record = broken(shape, element)
    plane = read_slice(record, bad=locate_nonfinite(record))
    (cell,) = np.argwhere(np.isnan(plane.values))
    shown = [*plane.index, 0]
    for side, axis in enumerate(plane.axes):
        shown[axis] += cell[side] * plane.steps[side] + plane.shifts[(*cell, side)]
    assert tuple(shown[:-1]) == element


def test_a_lone_value_shows_after_more_than_can_be_remembered(monkeypatch):
    monkeypatch.setattr(nonfinite, "_KEPT_POSITIONS", 10)
    record = broken((900, 700), ([1] * 20 + [899], [*range(20), 699]))
    bad = locate_nonfinite(record)
    assert len(bad.positions) < bad.count
    assert np.isnan(read_slice(record, bad=bad).values[-1, -1])


def test_a_nan_comes_before_an_earlier_infinity():
    values = np.zeros((3, 2, 2), "f4")
    values[1, 0, 0], values[2, 1, 1] = np.inf, np.nan
    bad = locate_nonfinite(Checkpoint({"w": values}).records["w"])
    assert bad.gravest() == (2, 1, 1) and bad.sentence == "1 NaN and 1 Inf, at [2, 1, 1], [1, 0, 0]."
