import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpt_widgets.assist.shapes import shape_fixes, shape_hint
from ckpt_widgets.plan.plan import Plan

shapes = st.lists(st.sampled_from([1, 2, 3, 4, 5, 8]), max_size=4).map(tuple)


def text(fix):
    return " | ".join(map(str, fix.ops))


@pytest.mark.parametrize(
    ("shape", "target", "kind", "op"),
    [
        ((3, 4), (4, 3), "transpose", "transpose"),
        ((2, 3, 4), (4, 3, 2), "transpose", "transpose 0 2"),
        ((3, 3, 8, 16), (16, 8, 3, 3), "permute", "permute 3 2 0 1"),
        ((8, 8, 1, 1), (8, 8), "squeeze", "squeeze"),
        ((1, 5, 8), (5, 8), "squeeze", "squeeze 0"),
        ((5, 8), (1, 5, 8), "unsqueeze", "unsqueeze 0"),
        ((4, 8), (8, 4, 1, 1), "transpose", "transpose | reshape 8 4 1 1"),
        ((2, 4, 8), (8, 8), "reshape", "reshape 8 8"),
        ((50257, 8), (50304, 8), "pad", "pad 0 50304"),
        ((32064, 8), (32000, 8), "slice", "slice 0 0:32000"),
        ((8, 100), (104, 8), "pad", "transpose | pad 0 104"),
        ((24, 8), (8, 8), "split", ""),
        ((8, 8), (16, 8), "concat", ""),
        ((4, 8, 2), (8, 2), "unstack", ""),
    ],
)
def test_the_likeliest_fix_comes_first(shape, target, kind, op):
    first = shape_fixes(shape, target)[0]
    assert (first.kind, "" if first.needs_other_keys else text(first)) == (kind, op)
    assert kind in shape_hint(shape, target)


def test_unrelated_shapes_get_no_fix():
    assert shape_fixes((5,), (7, 3)) == ()
    assert "belong together" in shape_hint((5,), (7, 3))


def test_many_axes_of_one_size_give_few_fixes():
    assert len(shape_fixes((2,) * 30 + (3,), (3,) + (2,) * 30)) < 10


@given(st.data(), shapes)
def test_every_op_offered_gives_the_target_shape(data, shape):
    target = tuple(data.draw(st.permutations(shape) | shapes))
    plan = Plan({"w": np.zeros(shape)}, {"w": np.zeros(target)})
    fixes = shape_fixes(shape, target)
    assert fixes or shape == target or np.prod(shape) != np.prod(target)
    for fix in fixes:
        assert fix.needs_other_keys or plan.with_rules(f"w | {text(fix)}").counts["ok"] == 1, fix
