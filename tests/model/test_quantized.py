import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.core.values import read_array
from ckpt_widgets.model.quantization.decoding import dequantized


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def values_of(checkpoint, key):
    return torch.from_numpy(read_array(dequantized(key, checkpoint.records, checkpoint.quantized[key])))


def pack_columns(integers, bits, order=None):
    fields = integers.numpy().astype(np.uint32).reshape(len(integers), -1, 32 // bits)
    fields = fields[..., order] if order else fields
    return torch.from_numpy((fields << np.arange(0, 32, bits, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32))


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gptq_counts_its_parameters_and_leaves_helpers_out(bits):
    integers, zeros = torch.randint(2**bits, (64, 64)), torch.randint(1, 2**bits, (2, 64))
    scales, groups = torch.rand(2, 64).half(), torch.randperm(64).int() // 32
    parts = {"qweight": pack_columns(integers.T, bits).T, "qzeros": pack_columns(zeros - 1, bits)}
    checkpoint = cw.Checkpoint({"fc": parts | {"scales": scales, "g_idx": groups}})
    assert checkpoint.frame["params"].tolist() == [4096, 0, 0, 0]
    assert checkpoint.frame["helper_of"].tolist() == [None, *["fc.qweight"] * 3]
    assert torch.equal(values_of(checkpoint, "fc.qweight"), ((integers - zeros[groups]) * scales[groups].float()).T)


def test_awq_packs_along_the_outputs():
    integers, zeros, scales = torch.randint(16, (64, 32)), torch.randint(16, (2, 32)), torch.rand(2, 32).half()
    qweight, qzeros = (pack_columns(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (integers, zeros))
    checkpoint = cw.Checkpoint({"fc": {"qweight": qweight, "qzeros": qzeros, "scales": scales}})
    groups = torch.arange(64) // 32
    assert checkpoint.frame["params"].sum() == 64 * 32
    assert torch.equal(values_of(checkpoint, "fc.qweight"), ((integers - zeros[groups]) * scales[groups].float()).T)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", False)])
def test_bitsandbytes_agrees_with_its_library(tmp_path, kind, nested):
    functional = pytest.importorskip("bitsandbytes.functional")
    packed, state = functional.quantize_4bit(torch.randn(48, 128), quant_type=kind, compress_statistics=nested)
    helpers = {f"fc.weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    save_file({"fc.weight": packed, **helpers}, tmp_path / "model.safetensors")
    checkpoint = cw.Checkpoint(tmp_path)
    assert checkpoint.frame["params"].sum() == 48 * 128
    torch.testing.assert_close(values_of(checkpoint, "fc.weight"), functional.dequantize_4bit(packed, state))


def test_bitsandbytes_int8_scales_by_row():
    rows, maxima = torch.randint(-127, 128, (4, 8), dtype=torch.int8), torch.rand(4)
    checkpoint = cw.Checkpoint({"fc.weight": rows, "fc.SCB": maxima, "fc.weight_format": torch.tensor(0)})
    assert checkpoint.frame["params"].sum() == 32
    torch.testing.assert_close(values_of(checkpoint, "fc.weight"), rows * maxima[:, None] / 127)


def test_mxfp4_agrees_with_transformers():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, (2, 6, 3), dtype=torch.uint8)
    checkpoint = cw.Checkpoint({"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales})
    assert checkpoint.frame["params"].sum() == 2 * 6 * 96
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(values_of(checkpoint, "experts.down_proj_blocks"), expected.transpose(1, 2))


@pytest.mark.parametrize(("size", "stated", "block"), [(256, None, 128), (192, None, 128), (192, [96, 96], 96)])
def test_float8_scales_cover_blocks(tmp_path, size, stated, block):
    weight, scales = torch.randn(size, size).to(torch.float8_e4m3fn), torch.rand(2, 2)
    save_file({"w": weight, "w_scale_inv": scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"weight_block_size": stated}}))
    checkpoint = cw.Checkpoint(tmp_path)
    assert checkpoint.frame["params"].sum() == size * size
    spread = torch.kron(scales, torch.ones(block, block))[:size, :size]
    assert torch.equal(values_of(checkpoint, "w"), weight.float() * spread)


def test_an_unknown_packing_counts_stored_elements_and_is_not_dequantized():
    checkpoint = cw.Checkpoint({"fc.qweight": torch.zeros(8, 64, dtype=torch.int32), "fc.scales": torch.ones(1, 64)})
    assert checkpoint.frame["params"].sum() == 512 and "stored elements" in checkpoint.problems[0]
    with pytest.raises(cw.CheckpointError, match=r"fc\.qweight .* cannot be dequantized"):
        values_of(checkpoint, "fc.qweight")


def test_a_plain_scale_is_no_helper():
    assert cw.Checkpoint({"norm.weight": torch.ones(4), "norm.scale": torch.ones(4)}).frame["params"].sum() == 8


def test_a_packing_known_only_by_name_is_counted_as_stored_elements():
    checkpoint = cw.Checkpoint({"fc.W_q": torch.ones(4, 8, dtype=torch.uint8), "fc.scale": torch.ones(8)})
    assert checkpoint.frame["params"].tolist() == [32, 0] and "stored elements" in checkpoint.problems[0]
