"""The same op on a quantized weight and on its scales, which may still put them out of step."""

import pytest
import torch

import ckpt_widgets as cw

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")


def quantized(*scale_shape):
    torch.manual_seed(0)
    return {"fc.weight": torch.randn(8, 8).to(torch.float8_e4m3fn), "fc.weight_scale": torch.rand(scale_shape) + 1}


def dense(source, rules=""):
    return cw.Converter(source, rules=f"^ | dequantize\n{rules}").state_dict()


@pytest.mark.parametrize(
    ("scale_shape", "rule", "stays_right"),
    [
        ((4, 4), "fc | rope_to_halves 1", False),
        ((4, 4), "fc | slice 0 1:3", False),
        ((4, 4), "fc -> {a,b} | deinterleave 0", False),
        ((8, 4), "fc -> {a,b} | deinterleave 1", False),
        ((4, 4), "fc.weight | slice 0 0:4\nfc.weight_scale | slice 0 2:4", False),
        ((4, 4), "fc.weight -> other.weight | copy", False),
        ((4, 4), "fc -> other | copy", True),
        ((4, 4), "fc | transpose", True),
        ((8, 1), "fc | transpose", True),
        ((4, 4), "fc -> {a,b} | split 0 groups=1", True),
        ((8, 1), "fc | rope_to_halves 2", True),
        ((8, 4), "fc | slice 0 1:", True),
        ((8, 1), "fc -> {a,b} | split 0 groups=2", True),
        ((8, 4), "fc -> {a,b} | deinterleave 0", True),
    ],
)
def test_an_op_warns_if_the_real_values_change(scale_shape, rule, stays_right):
    source = quantized(*scale_shape)
    converter = cw.Converter(source, rules=rule)
    assert any("quantized" in message for message in converter.warnings) is not stays_right
    got, wanted = dense(converter.state_dict()), dense(source, rule)
    assert all(torch.equal(got[key].float(), wanted[key]) for key in wanted) is stays_right


@pytest.mark.parametrize("missing", ["skip", "target"])
@pytest.mark.parametrize("key", ["fc.weight", "fc.weight_scale"])
def test_a_weight_and_scales_from_different_sides_warn(key, missing):
    target = quantized(4, 4)
    with pytest.warns(UserWarning, match="will not belong together"):
        cw.Converter({key: target[key]}, target).state_dict(missing=missing)


def parts(*shapes_and_scales):
    source = {}
    for name, (shape, scales) in zip("qk", shapes_and_scales, strict=True):
        source |= {
            f"{name}.weight": torch.randn(shape).to(torch.float8_e4m3fn),
            f"{name}.weight_scale": torch.rand(scales),
        }
    return source


@pytest.mark.parametrize("scales", [(1,), (1, 1)])
@pytest.mark.parametrize("rows", [8, 32])
def test_parts_with_one_scale_each_are_not_joined(scales, rows):
    with pytest.raises(cw.CheckpointError, match="scales of another meaning"):
        cw.Converter(parts(((rows, 8), scales), ((8, 8), scales)), rules="{q,k} -> qk | concat 0").state_dict()


@pytest.mark.parametrize(("width", "stays_right"), [(8, True), (24, False)])
def test_parts_whose_scales_cover_unequal_shares_warn(width, stays_right):
    source, rule = parts(((4, width), (4, 1)), ((4, 8), (4, 1))), "{q,k} -> qk | concat 1"
    converter = cw.Converter(source, rules=rule)
    assert any("quantized" in message for message in converter.warnings) is not stays_right
    assert torch.equal(dense(converter.state_dict())["qk.weight"], dense(source, rule)["qk.weight"]) is stays_right
