"""Merging into weights of several blocks, which compiled loops do."""

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.values import read_array
from ckpt_widgets.lora.merging import values

SHAPE = (1101, 1030)


def merging(weight, scale, **more):
    torch.manual_seed(0)
    a, b = torch.randn(4, SHAPE[1]) / 8, torch.randn(SHAPE[0], 4) / 8
    adapter = {"l.lora_A.weight": a, "l.lora_B.weight": b} | {f"l.{name}": value for name, value in more.items()}
    converter = cw.Converter({"l.weight": weight}, adapter=adapter, adapter_scale=scale)
    return converter, weight.double() + scale * (b.double() @ a.double())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("is_dora", [False, True])
def test_the_sum_is_rounded_once_and_any_rows_read_alike(dtype, is_dora):
    lengths = {"lora_magnitude_vector": torch.linspace(20, 40, SHAPE[0])} if is_dora else {}
    converter, exact = merging(torch.randn(SHAPE).to(dtype), 2, **lengths)
    result = converter.checkpoint()
    for each in lengths.values():
        exact *= each[:, None] / exact.norm(dim=1, keepdim=True)
    torch.testing.assert_close(result["l.weight"].double(), exact, rtol=0.51 * torch.finfo(dtype).eps, atol=2e-6)
    record = result.records["l.weight"]
    assert read_array(record.narrow(0, 1017, 1020)).tobytes() == read_array(record)[1017:1020].tobytes()


def test_an_overflow_is_refused_and_a_nan_that_was_there_is_kept():
    weight = torch.randn(SHAPE).half()
    weight[-1, -1] = torch.nan
    assert merging(weight, 2)[0].state_dict()["l.weight"].isnan().sum() == 1
    with pytest.raises(cw.CheckpointError, match=r"l\.weight non-finite in float16"):
        merging(weight, 1e6)[0].state_dict()


def test_the_rounding_loss_of_a_large_weight_is_close_to_the_true_one(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_SMALL_ELEMENTS", 2**14)
    weight = torch.randn(SHAPE).bfloat16()
    converter, exact = merging(weight, 0.5)
    true = (exact.bfloat16() - exact).norm() / (exact - weight).norm()
    report = converter.export(tmp_path / "out.safetensors", progress=False)
    assert report.merge.rounding_loss == pytest.approx(float(true), rel=0.1)
