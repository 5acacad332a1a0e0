import numpy as np
import pytest

import ckpt_widgets as cw
from ckpt_widgets.assist.fixes import row_fixes

MODEL = {
    "pos_embed": (1, 17, 8),
    "patch_embed.proj.weight": (8, 3, 4, 4),
    "text.embed_tokens.weight": (50, 8),
    "head.weight": (1000, 8),
    "head.bias": (1000,),
}


def plan_for(changes, model=MODEL):
    sides = ({key: np.zeros(shape, np.float32) for key, shape in side.items()} for side in (model, model | changes))
    return cw.Converter(*sides).as_plan()


@pytest.mark.parametrize(
    ("key", "shape", "op"),
    [
        ("pos_embed", (1, 37, 8), "resize_grid 1 6x6 tokens=1"),
        ("patch_embed.proj.weight", (8, 1, 4, 4), "channels 1 1"),
        ("patch_embed.proj.weight", (8, 6, 4, 4), "channels 1 6"),
        ("text.embed_tokens.weight", (53, 8), "grow 0 53"),
    ],
)
def test_an_everyday_change_gets_its_op(key, shape, op):
    plan = plan_for({key: shape})
    row = plan.find(key)
    assert row.hint.startswith(f"Try {op}")
    fix = row_fixes(plan, row.folded, key)[0]
    assert fix.text.endswith(op)
    assert plan.with_rules(fix.text).counts["ok"] == len(MODEL)


@pytest.mark.parametrize(("name", "classes"), [("head", 10), ("fc", 500), ("classifier.3", 2000), ("2", 10)])
@pytest.mark.parametrize("leaf", ["weight", "bias"])
def test_a_head_with_other_classes_is_dropped_whole_and_not_split(name, classes, leaf):
    model = {"body.weight": (8, 8), f"{name}.weight": (1000, 8), f"{name}.bias": (1000,)}
    plan = plan_for({f"{name}.weight": (classes, 8), f"{name}.bias": (classes,)}, model)
    row = plan.find(f"{name}.{leaf}")
    assert row.hint.startswith("Try drop")
    assert "split" not in row.hint
    assert [fix.text for fix in row_fixes(plan, row.folded, row.key)] == [f"^{name} | drop"]
