"""The ops that other frameworks' conventions need, against torch."""

import pytest
import torch
from torch import nn

import ckpt_widgets as cw

GRID = torch.arange(24.0).reshape(8, 3)


def converted(source, rules):
    return cw.Converter(source, rules=rules).state_dict()


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("flip 0 -1", GRID.flip(0, 1)),
        ("reorder 0 1 0 2 3", GRID[[2, 3, 0, 1, 4, 5, 6, 7]]),
        ("reorder 0 1 0 groups=2", GRID[[2, 3, 0, 1, 6, 7, 4, 5]]),
        ("reorder 1 0 0 1 2 of=3", GRID[:, [0, 0, 1, 2]]),
        ("prepend 0 2", torch.cat([torch.zeros(2, 3), GRID])),
    ],
)
def test_an_order_is_changed_and_changed_back(op, expected):
    converter = cw.Converter({"w": GRID}, rules=f"w | {op}")
    assert torch.equal(converter.state_dict()["w"], expected)
    assert torch.equal(converted({"w": expected}, converter.inverse())["w"], GRID)


def test_far_blocks_of_a_large_tensor_are_reordered():
    large = torch.randn(4096, 1024)
    assert torch.equal(
        converted({"w": large}, "w | reorder 0 7 0 of=16")["w"], torch.cat([large[1792:2048], large[:256]])
    )


def test_a_bias_is_made_from_nothing_and_two_become_one():
    state = converted({"w": GRID, "a": GRID[0], "b": GRID[1]}, "w -> bias | copy | zeros 8\n{a,b} -> c | sum")
    assert torch.equal(state["bias"], torch.zeros(8)) and torch.equal(state["c"], GRID[0] + GRID[1])
    assert torch.equal(converted({"w": GRID, "g": GRID[1]}, "{w,g} -> w | multiply 1")["w"], GRID * GRID[1])


def test_a_row_is_added_to_every_row():
    assert torch.equal(converted({"w": GRID, "row": GRID[1:2]}, "{w,row} -> w | sum")["w"], GRID + GRID[1])


def test_a_batch_norm_folds_as_torch_folds_it():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=1e-3)).eval()
    for tensor in list(model[1].state_dict().values())[:4]:
        tensor.uniform_(0.5, 2)
    rules = """
    {0.weight,1.weight,1.running_var} -> kernel | copy | fold_norm 0 1e-3
    {1.bias,1.weight,1.running_mean,1.running_var,0.bias} -> bias | fold_norm_bias 1e-3
    """
    state, fused = converted(model, rules), nn.utils.fuse_conv_bn_eval(*model)
    torch.testing.assert_close((state["kernel"], state["bias"]), (fused.weight, fused.bias))


@pytest.mark.parametrize("axis", [0, 2, None])
def test_a_weight_norm_folds_and_unfolds(axis):
    layer, stated = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 2), dim=axis), "" if axis is None else axis
    layer.parametrizations.weight.original0.data.uniform_(0.5, 2)
    state = converted(layer, f"{{original1,original0}} -> w | weight_norm {stated}\nw -> g | copy | lengths {stated}")
    torch.testing.assert_close(state["parametrizations.weight.w"], layer.weight)
    torch.testing.assert_close(state["parametrizations.weight.g"], layer.parametrizations.weight.original0)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("w | reorder 0 0 2", "each block from 0 once"),
        ("w | reorder 0 1 0 2", "does not divide"),
        ("{v,w} -> w | sum", "cannot join the shapes"),
        ("{w,v} -> w | fold_norm 1 1e-5", "has 2 parts"),
        ("w | cast int32 | lengths", "does not fit"),
    ],
)
def test_what_does_not_fit_is_refused(rules, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        converted({"w": GRID, "v": GRID[0]}, rules)
