import json
import re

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


def folder_of(path, tensors, **settings):
    save_file({key: each.contiguous() for key, each in tensors.items()}, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return cw.Checkpoint(path)


def gptq_layer(zeros):
    codes = pack_columns(torch.full((32, 64), 9), 4).T
    return {"fc.qweight": codes, "fc.qzeros": zeros, "fc.scales": torch.ones(2, 32)}


def test_gptqmodel_s_first_format_borrows_across_a_word(tmp_path):
    zeros = torch.randint(3, (2, 32))
    stored = pack_columns(zeros, 4) - 0x11111111
    checkpoint = folder_of(tmp_path, gptq_layer(stored), quant_method="gptq", meta={"quantizer": ["gptqmodel:5"]})
    assert torch.equal(values_of(checkpoint, "fc.qweight"), 9.0 - zeros.T.repeat_interleave(32, 1))


def test_zero_points_that_contradict_a_symmetric_config_are_refused(tmp_path):
    checkpoint = folder_of(tmp_path, gptq_layer(pack_columns(torch.full((2, 32), 8), 4)), quant_method="gptq", sym=True)
    with pytest.raises(cw.CheckpointError, match="one step off"):
        values_of(checkpoint, "fc.qweight")


def test_int8_in_a_float8_model_is_pairs_of_float4(tmp_path):
    tensors = {"fc.weight": torch.full((2, 32), 0x72, dtype=torch.int8), "fc.scale": torch.full((2, 2), 2.0)}
    checkpoint = folder_of(tmp_path, tensors, quant_method="fp8", weight_block_size=[128, 128])
    assert torch.equal(values_of(checkpoint, "fc.weight"), torch.tensor([2.0, 12.0]).repeat(2, 32))


@pytest.mark.parametrize(
    ("method", "leaf", "whole", "factor"),
    [
        ("modelopt", "weight", "weight_scale_2", 4),
        ("compressed-tensors", "weight_packed", "weight_global_scale", 1 / 4),
    ],
)
def test_nvfp4_beside_the_scales_of_its_inputs(tmp_path, method, leaf, whole, factor):
    tensors = {leaf: torch.full((2, 8), 0x72, dtype=torch.uint8), whole: torch.tensor(4.0)}
    tensors |= {"weight_scale": torch.ones(2, 1).to(torch.float8_e4m3fn), "input_scale": torch.ones(1)}
    checkpoint = folder_of(tmp_path, {f"fc.{key}": each for key, each in tensors.items()}, quant_method=method)
    assert torch.equal(values_of(checkpoint, f"fc.{leaf}"), torch.tensor([1.0, 6.0]).repeat(2, 8) * factor)


FLOAT8, ONE = torch.ones(48, 64).to(torch.float8_e4m3fn), torch.ones(1)
SCALED = {"fc.weight": FLOAT8, "fc.weight_scale": ONE}
GPTQ = gptq_layer(torch.zeros(2, 4, dtype=torch.int32))
ROTATION = {"config_groups": {"u": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({"fc.weight": FLOAT8, "fc.dequant_factor": ONE}, {}, "with dequant_factor"),
        ({"fc.kernel": FLOAT8.view(torch.int8), "fc.kernel_scales": ONE}, {}, "int8 values with scales"),
        ({"fc.weight": FLOAT8, "fc.gain": ONE}, {}, "with gain"),
        ({"fc.weight": FLOAT8, "fc.weight.gain": ONE}, {}, "with gain"),
        ({"fc.weight": FLOAT8, "fc_factor": ONE}, {}, "with factor"),
        ({"fc.weight": FLOAT8, "fc.codec.scale": ONE}, {}, "with codec.scale"),
        ({"fc.weight": FLOAT8, "scales.fc": torch.ones(2, 2)}, {}, "with scales"),
        ({"fc.weight": FLOAT8, "gains.fc.weight": ONE}, {}, "with gains"),
        ({"fc.quant_weight": FLOAT8, "fc.scale": ONE}, {}, "with scale"),
        (
            {"fc.W_q": FLOAT8.view(torch.uint8)} | {f"fc.{name}": ONE.clone() for name in ["zero", *"abcdefghi"]},
            {},
            "with zero",
        ),
        ({"fc.weight": FLOAT8}, {"quant_method": "fp8"}, "no scales"),
        (SCALED | {"fc.pre_quant_scale": torch.ones(64)}, {}, "fc.pre_quant_scale does to it"),
        (SCALED | {"fc.weight_perm": torch.arange(64)}, {}, "fc.weight_perm does to it"),
        (SCALED | {"fc.weight_scale": torch.ones(3)}, {}, r"scales of shape \[3\]"),
        (SCALED | {"fc.weight_scale": torch.ones(3, 1)}, {}, r"scales of shape \[3, 1\]"),
        (SCALED | {"fc.weight_scale": torch.ones(3, 4)}, {"weight_block_size": [32, 32]}, "the config states"),
        (
            SCALED | {"fc.comfy_quant": torch.tensor(list(b'{"format":"new"}'), dtype=torch.uint8)},
            {},
            "no known format",
        ),
        (SCALED, {"quant_method": "novel"}, "novel"),
        (SCALED, {"quant_method": "compressed-tensors", "transform_config": ROTATION}, "transform"),
        (GPTQ, {"quant_method": "gptq", "checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ, {"quant_method": "gptq", "bits": 8}, "config says 8"),
        (GPTQ, {"quant_method": "gptq", "group_size": 128}, "stated size"),
        (GPTQ, {"quant_method": "gptq", "desc_act": True}, "g_idx is absent"),
    ],
)
def test_what_is_not_understood_is_a_problem_and_is_refused(tmp_path, tensors, settings, cause):
    checkpoint = folder_of(tmp_path, tensors, **settings)
    assert re.search(cause, " ".join(checkpoint.problems))
    for rule in ("^ | dequantize", "^ | cast bfloat16"):
        with pytest.raises(cw.CheckpointError, match="quantized"):
            cw.Converter(checkpoint, rules=rule).state_dict()


def test_narrow_tensors_that_are_no_packed_weights_stay_plain():
    buffers = {"attn.relative_position_index": torch.ones(4, 4).int(), "attn.bias": torch.ones(1, 1, 4, 4).byte()}
    assert not cw.Checkpoint(buffers | {"attn.logit_scale": ONE, "fc.weight": FLOAT8, "fc.bias": ONE}).quantized


def test_layers_with_similar_names_are_no_scales():
    others = ("fc_norm.weight", "fc_norm.scale", "head.fc.weight", "fc.lora_A.weight", "fc_bias")
    assert not cw.Checkpoint({"fc.weight": FLOAT8} | {key: torch.ones(len(FLOAT8)) for key in others}).quantized


@pytest.mark.parametrize("rules", ["^ | dequantize | quantize int8", "^ | dequantize\n^ | quantize int8"])
def test_a_new_scheme_starts_from_the_plain_name_and_orientation(tmp_path, rules):
    layer = GPTQ | {"fc.scales": torch.rand(2, 32) + 1}
    checkpoint = folder_of(tmp_path, layer, quant_method="gptq")
    cw.Converter(checkpoint, rules="^ | dequantize").export(tmp_path / "plain", progress=False)
    direct = cw.Converter(checkpoint, rules=rules).state_dict()
    in_two_steps = cw.Converter(tmp_path / "plain", rules="^ | quantize int8").state_dict()
    assert direct.keys() == {"fc.weight", "fc.weight_scale"}
    assert all(torch.equal(direct[key], value) for key, value in in_two_steps.items())


def test_any_part_of_a_stack_decodes_as_it_does_in_the_whole():
    stack, scales = torch.randn(3, 300, 2000).to(torch.float8_e4m3fn), torch.rand(3, 3, 16)
    checkpoint = cw.Checkpoint({"w": stack, "w_scale_inv": scales})
    expected = stack.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :300, :2000]
    record = dequantized("w", checkpoint.records, checkpoint.quantized["w"])
    assert np.array_equal(read_array(record), expected)
    assert np.array_equal(read_array(record.select(0, 1).narrow(0, 120, 260)), expected[1, 120:260])


def test_packed_integers_follow_their_g_idx():
    integers, scales, groups = torch.randint(-8, 8, (4, 64)), torch.rand(4, 2), torch.randperm(64).int() // 32
    parts = {"packed": pack_columns(integers + 8, 4), "scale": scales, "g_idx": groups, "shape": torch.tensor([4, 64])}
    checkpoint = cw.Checkpoint({f"fc.weight_{name}": each for name, each in parts.items()})
    assert torch.equal(values_of(checkpoint, "fc.weight_packed"), integers * scales[:, groups])


@pytest.mark.parametrize("scale", [{"fc.weight_scale": 0.01}, {"fc.quant.delta": torch.ones(1)}])
def test_a_scale_in_a_plain_number_or_a_child_module_stops_a_cast(scale):
    converter = cw.Converter({"fc.weight": torch.ones(4, 8).to(torch.float8_e4m3fn)} | scale)
    with pytest.warns(cw.CheckpointWarning, match="were not cast"):
        assert converter.state_dict(dtype="bfloat16")["fc.weight"].dtype == torch.float8_e4m3fn
