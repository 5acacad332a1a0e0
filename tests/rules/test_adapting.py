import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.model.inputs import stem_axis


def through(op, tensor):
    return cw.Converter({"w": tensor}, rules=f"w | {op}").state_dict()["w"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grow_keeps_the_old_rows_and_adds_their_mean(dtype):
    table = torch.randn(300, 4).to(dtype) + 1
    grown = through("grow 0 303", table)
    assert torch.equal(grown[:300], table)
    torch.testing.assert_close(grown[300:], table.double().mean(0).to(dtype).expand(3, 4))
    assert torch.equal(through("grow -1 303", table.T), grown.T)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "tokens"),
    [((14, 14), (24, 24), 1), ((14, 14), (6, 6), 2), ((4, 4), (3, 9), 0), ((2, 8), (4, 4), 5), ((1, 1), (2, 2), 1)],
)
def test_resize_grid_is_timms(old, new, tokens):
    layers = pytest.importorskip("timm.layers")
    table = torch.randn(1, tokens + old[0] * old[1], 6)
    wanted = layers.resample_abs_pos_embed(table, list(new), list(old), tokens)
    op = "resize_grid 1 {}x{} from={}x{}".format(*new, *old)
    torch.testing.assert_close(through(f"{op} tokens={tokens}", table), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("count", [1, 2, 3, 4, 7])
def test_channels_is_timms(count, dtype):
    models = pytest.importorskip("timm.models")
    stem = torch.randn(4, 3, 2, 2).to(dtype)
    torch.testing.assert_close(through(f"channels 1 {count}", stem), models.adapt_input_conv(count, stem))


@pytest.mark.parametrize(
    ("op", "dtype", "cause"),
    [
        ("grow 0 3", torch.float32, "cannot shrink"),
        ("grow 0 9", torch.int8, "cast it first"),
        ("channels 0 0", torch.float32, "needs values"),
        ("resize_grid 0 3x3", torch.float32, "tokens="),
        ("resize_grid 0 3", torch.float32, "ROWSxCOLUMNS"),
        ("resize_grid 0 99999x3 tokens=1", torch.float32, "4,096"),
    ],
)
def test_an_op_that_does_not_fit_says_why(op, dtype, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        through(op, torch.ones(5, 2, dtype=dtype))


@pytest.mark.parametrize(("key", "axis"), [("conv.weight", 1), ("conv.kernel", 2), ("layers.conv2d.vars.0", 2)])
def test_a_stem_has_its_channels_where_its_framework_puts_them(key, axis):
    assert stem_axis(key, cw.Checkpoint({key: torch.ones(3, 3, 3, 3)}).records) == axis
