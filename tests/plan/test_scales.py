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
