import numpy as np
import pytest

from ckpt_widgets import Checkpoint, CheckpointError
from ckpt_widgets.analysis.footprint import footprint, what_if
from ckpt_widgets.analysis.modules import in_module, module_frame
from ckpt_widgets.analysis.shapes import rank_shapes
from ckpt_widgets.analysis.summary import Totals, breakdown, totals
from tests.toy_model import NBYTES, PARAMS, toy_model

FRAME = Checkpoint(toy_model()).frame


def test_tied_weights_count_once_in_any_selection():
    assert totals(FRAME) == Totals(38, PARAMS, NBYTES, 1, "parameters")
    assert totals(FRAME.loc[["lm_head.weight"]]) == Totals(1, 400, 1600, 0, "parameters")
    assert totals(FRAME.iloc[:0]) == Totals(0, 0, 0, 0, "parameters")


def test_unknown_packing_is_called_stored_elements():
    assert totals(Checkpoint({"a.qweight": np.zeros((3, 5), "u1")}).frame).unit == "stored elements"


def test_breakdowns():
    expected = {"feed-forward": 13 * 128, "attention": 12 * 64, "embedding": 400, "normalization": 96}
    assert breakdown(FRAME, "kind")["params"].head(4).to_dict() == expected
    assert breakdown(FRAME, "dtype")["nbytes"].to_dict() == {"float32": NBYTES - 192, "float16": 192}


def test_modules_hold_all_below_them():
    params = module_frame(FRAME)["params"]
    assert params[["layers", "layers.1", "layers.7", "layers.7.mlp", "lm_head"]].tolist() == [2528, 200, 328, 256, 0]


def test_shapes_rank_by_count_or_bytes():
    assert rank_shapes(FRAME)[["shape", "count"]].to_numpy().tolist()[:3] == [[(8, 8), 12], [(8,), 12], [(16, 8), 11]]
    first = rank_shapes(FRAME, "nbytes").iloc[0]
    assert (first["shape"], first["share"]) == ((16, 8), 11 * 512 / NBYTES)
    assert first["examples"] == tuple(f"layers.{layer}.mlp.up_proj.weight" for layer in range(3))


@pytest.mark.parametrize("depth", [None, 1, 2, 3, 9])
def test_footprint_covers_the_model_at_any_depth(depth):
    sums = footprint(FRAME, depth)[["nbytes", "fp32", "fp16", "int8", "int4"]].sum().tolist()
    assert sums == [NBYTES, PARAMS * 4, PARAMS * 2, PARAMS, PARAMS / 2]


def test_what_if():
    whole = what_if(FRAME, 0.5, "int8")
    assert (whole.params, whole.nbytes, whole.compression) == (PARAMS / 2, PARAMS / 2, NBYTES / (PARAMS / 2))
    assert what_if(FRAME, 0.25, "stored", in_module(FRAME, "layers.1")).params == PARAMS - 50
    assert what_if(FRAME, 0.5, "stored", in_module(FRAME, "lm_head")).nbytes == NBYTES - 800
    with pytest.raises(CheckpointError, match="from 0 to 1"):
        what_if(FRAME, 50, "int8")
