import numpy as np
import pytest
from matplotlib import pyplot

import ckpt_widgets as cw
from tests.toy_model import PARAMS, toy_model


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def widths(ax):
    return [bar.get_width() for bar in ax.patches]


def test_bars_hold_the_numbers_of_the_widgets():
    model = toy_model()
    assert sum(widths(cw.plots.breakdown(model))) == PARAMS
    assert widths(cw.plots.shape_histogram(model, top=3)) == [12, 12, 11]
    assert widths(cw.plots.footprint(model, depth=1, top=1)) == [2528 * 4, 2528 * 2, 2528, 1264]
    assert sum(widths(cw.plots.icicle(model, levels=1))) == pytest.approx(1)


def test_a_selection_is_drawn_on_given_axes():
    ax = pyplot.subplots()[1]
    assert cw.plots.breakdown(cw.Checkpoint(toy_model()).frame.iloc[:1], by="dtype", ax=ax) is ax
    assert widths(ax) == [400]


def test_values():
    tensors = {"w": np.array([[0.0, 1.0], [np.nan, 1.0]])}
    ax = cw.plots.value_histogram(tensors, "w", bins=2)
    assert (ax.patches[0].get_data().values.tolist(), "1 NaN" in ax.get_xlabel()) == ([1, 2], True)
    np.testing.assert_array_equal(
        cw.plots.slice_heatmap(tensors, "w").images[0].get_array().filled(np.nan), tensors["w"]
    )


@pytest.mark.parametrize("rows", [0, 1])
@pytest.mark.parametrize("name", ["breakdown", "footprint", "icicle", "shape_histogram"])
def test_an_empty_selection_and_a_key_like_a_formula_draw(name, rows):
    ax = getattr(cw.plots, name)(cw.Checkpoint({r"$\nosuch{$.w": np.zeros(2)}).frame.iloc[:rows])
    ax.figure.canvas.draw()
    assert bool(ax.patches) == bool(rows)
