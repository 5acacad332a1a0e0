"""Faults that shapes hide."""

import json

import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.core.errors import CheckpointWarning

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")


def model(**shapes):
    return {f"h.{i}.{name}.weight": torch.randn(shape) for i in range(2) for name, shape in shapes.items()}


def kinds(converter, level="warning"):
    return [notice.kind for notice in converter.as_plan().notices if notice.level == level]


def accept(converter):
    """Take the first notice's offer, as the editor's click does."""
    converter.rules = converter.as_plan().notices[0].fix.applied_to(converter.rules)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("absent -> x", r"no key\.$"),
        ("norm -> x", "whole segments"),
        ("h.#.layernorm -> x", "in place of #"),
        ("h | where ndim=3 | drop", "where excludes"),
        ("h -> g\nh -> x", "already renamed"),
    ],
)
def test_a_rule_that_matches_nothing_is_flagged(rules, cause):
    converter = cw.Converter(model(layernorm=(2,)), rules=rules)
    with pytest.warns(CheckpointWarning, match=cause):
        assert len(converter.plan) == 2
    with pytest.warns(CheckpointWarning, match=cause):
        converter.state_dict()


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("a -> b\nb -> a", ["swap"]),
        ("^h ->\n^{i}.a -> {i}.b\n^{i}.b -> {i}.a", ["swap"]),
        ("h.0 -> h.1\nh.1 -> h.2", ["swap"]),
        ("{a,b} -> {b,a}", []),
        ("a -> t\nb -> a\nt -> b", []),
        ("a -> t\n{t,b} -> {x,y}", []),
        ("a -> attn.a\nb -> attn.b\nattn -> x", []),
        ("a | transpose\nweight | transpose", ["transposed-twice"]),
        ("a -> {x,y} | split 0", ["even-split"]),
        ("a -> {x,y} | split 0 2 2", []),
    ],
)
def test_rules_that_do_not_do_what_they_seem_to(rules, expected):
    assert kinds(cw.Converter(model(a=(4, 2), b=(4, 3)), rules=rules)) == expected


@pytest.mark.parametrize("rules", ["", "{up,down} | transpose", "{up,down} | transpose\nh.0.out | transpose"])
def test_a_square_weight_among_transposed_siblings(rules):
    source = model(up=(4, 8), down=(8, 4), out=(4, 4)) | {"wpe.weight": torch.randn(4, 4)}
    target = {key: weight if "wpe" in key else weight.T for key, weight in source.items()}
    converter = cw.Converter(source, target, rules)
    assert kinds(converter) == ["square"]
    assert "square" in converter.plan.set_index("key").loc["h.1.out.weight", "hint"]
    accept(converter)
    converter.rules += "" if rules else "\n{up,down} | transpose"
    assert converter.warnings == []
    torch.testing.assert_close(converter.state_dict(), target)


def test_a_square_weight_is_let_be_where_its_nearest_siblings_are_plain_or_it_was_checked():
    source = model(up=(4, 8), out=(4, 4)) | {"projection": torch.randn(4, 9)}
    assert kinds(cw.Converter(source, rules="projection | transpose")) == []
    assert kinds(cw.Converter(source, rules="up | transpose")) == ["square"]
    assert kinds(cw.Converter(source, rules="up | transpose\nout | permute 0 1")) == []


def test_a_bias_with_an_axis_for_the_heads_is_no_square_weight():
    source = model(up=(4, 8)) | {"h.0.query.bias": torch.randn(4, 4)}
    assert kinds(cw.Converter(source, rules="up | transpose")) == []


def test_a_qkv_that_is_stored_head_by_head(tmp_path):
    source, target = model(query_key_value=(24, 8)), model(q=(8, 8), k=(8, 8), v=(8, 8))
    save_file(source, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_neox", "num_attention_heads": 2}))
    converter = cw.Converter(tmp_path, target, "query_key_value -> {q,k,v} | split 0  # why")
    assert kinds(converter) == ["fused-order"]
    accept(converter)
    assert (converter.rules, kinds(converter)) == ("query_key_value -> {q,k,v} | split 0 groups=2  # why", [])
    assert kinds(cw.Converter(target, source, "{q,k,v} -> query_key_value | concat 0")) == ["fused-order"]
    assert kinds(cw.Converter(source, target, "query_key_value -> {q,k,v} | split 0 groups=1")) == []
    unknown = cw.Converter(model(qkv=(24, 8)), target, "qkv -> {q,k,v} | split 0")
    assert (kinds(unknown), kinds(unknown, "note")) == ([], ["fused-order"])
    assert "head by head" in unknown.plan["hint"][0]


def test_a_gate_and_up_that_are_interleaved():
    source = {"experts.gate_up_proj": torch.randn(2, 4, 6), "experts.gate_up_proj_bias": torch.randn(2, 6)}
    converter = cw.Converter(source, rules="gate_up_proj -> {gate,up} | split -1 3 3")
    assert kinds(converter) == ["fused-order"]
    accept(converter)
    assert torch.equal(converter.state_dict()["experts.up"], source["experts.gate_up_proj"][..., 1::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("ours", "theirs", "offer"), [(1, 0, "add -1"), (0, 1, "add 1"), (1, 1, ""), (0, 0, "")])
def test_a_norm_gain_that_is_offset_by_one(ours, theirs, offer, dtype):
    keys = ["h.0.input_layernorm.weight", "h.1.input_layernorm.weight", "h.0.fc.bias"]
    source = {key: (ours + torch.linspace(-0.1, 0.1, 8)).to(dtype) for key in keys}
    converter = cw.Converter(source, {key: torch.full((8,), theirs, dtype=dtype) for key in keys})
    assert [offer in message for message in converter.warnings] == [True] * bool(offer)
    if offer:
        accept(converter)
    assert converter.warnings == []
    assert [round(each.mean().item()) for each in converter.state_dict().values()] == [theirs, theirs, ours]


def test_gains_that_training_has_shrunk_in_the_first_layer_are_no_offset():
    gains = {"h.0.norm.weight": 0.02, "h.1.norm.weight": 0.4, "h.2.norm.weight": 0.7, "norm.weight": 1.8}
    source = {key: gain + torch.linspace(-0.1, 0.1, 8) for key, gain in gains.items()}
    assert cw.Converter(source, dict.fromkeys(gains, torch.ones(8))).warnings == []


def test_a_stack_that_is_shorter_than_the_one_beside_it():
    source = {f"experts.{e}.w{n}": torch.zeros(2) for e in range(3) for n in (1, 2) if (e, n) != (2, 2)}
    rules = "experts.{e}.w1 -> experts.up | stack e\nexperts.{e}.w2 -> experts.down | stack e"
    assert kinds(cw.Converter(source, rules=rules)) == ["uneven-stacks"]


def test_integers_that_a_broad_cast_would_round():
    source = {"w": torch.ones(2), "position_ids": torch.arange(512)}
    assert kinds(cw.Converter(source, rules="| cast bfloat16")) == ["integer-cast"]


def test_a_mixtral_target_says_which_of_its_keys_are_used(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}
    mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    mixtral.save_pretrained(tmp_path)
    live, saved = cw.Converter(tmp_path, mixtral), cw.Converter(tmp_path, tmp_path)
    assert "model in memory, which load_state_dict takes" in live.as_plan().notices[-1].message
    assert "saved on disk" in saved.as_plan().notices[-1].message
    assert set(saved.plan["status"]) == {"ok"}
    assert set(live.plan.dropna(subset="target_shape")["key"]) == set(mixtral.state_dict())


@pytest.fixture
def packed():
    weights = {f"h.{i}.fc.weight": torch.randn(256, 256).to(torch.float8_e4m3fn) for i in range(2)}
    scales = {f"h.{i}.fc.weight_scale_inv": torch.rand(2, 2) for i in range(2)}
    return weights | scales | {"h.0.fc.bias": torch.randn(256)}


@pytest.mark.parametrize("rules", ["^ | dequantize", "weight | dequantize", "weight_scale_inv | drop\nfc | dequantize"])
def test_dequantize_folds_the_scales_into_the_weight(packed, rules):
    converter = cw.Converter(packed, rules=f"{rules}\nweight | transpose")
    scales = packed["h.1.fc.weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    converted = converter.state_dict()
    assert list(converted) == ["h.0.fc.weight", "h.1.fc.weight", "h.0.fc.bias"]
    assert torch.equal(converted["h.1.fc.weight"], (packed["h.1.fc.weight"].float() * scales).T)
    assert converter.plan["sources"][1] == ("h.1.fc.weight", "h.1.fc.weight_scale_inv")
    assert converter.warnings == []


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("weight | cast bfloat16", "Put dequantize before it"),
        ("weight | scale 2", "Put dequantize before it"),
        ("h.1.fc.weight_scale_inv | drop", "scales are dropped"),
        ("weight | transpose | dequantize", "must come before"),
        ("weight_scale_inv | scale 2\nweight | dequantize", "must come before"),
    ],
)
def test_a_rule_that_would_spoil_a_quantized_weight_is_an_error(packed, rules, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        cw.Converter(packed, rules=rules).state_dict()


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("fc -> linear\nh.{i} -> h.{i+1}", []),
        ("fc | transpose", []),
        ("h.{i}.fc.weight{,_scale_inv} -> fc.weight{,_scale_inv} | stack i", []),
        ("h.1 | drop", []),
        ("fc.weight -> linear.weight", ["quantized"]),
        ("weight -> kernel", ["quantized"]),
        ("h.{i}.fc.weight -> h.{1-i}.fc.weight", ["quantized"]),
        ("weight | transpose", ["quantized"]),
    ],
)
def test_a_quantized_weight_is_not_parted_from_its_scales_unnoticed(packed, rules, expected):
    assert kinds(cw.Converter(packed, rules=rules)) == expected


def test_options_and_hooks_do_not_cast_or_part_a_quantized_weight_unnoticed(packed):
    with pytest.warns(CheckpointWarning, match="were not cast"):
        converted = cw.Converter(packed).state_dict(dtype="bfloat16")
    assert [key for key in packed if converted[key].dtype != packed[key].dtype] == ["h.0.fc.bias"]
    dense = {key: each.bfloat16() for key, each in packed.items() if "scale" not in key}
    with pytest.raises(cw.CheckpointError, match="would part it from"):
        cw.Converter(packed, dense).state_dict(unexpected="drop", dtype="target")
    assert kinds(cw.Converter(packed, transfer_weight=lambda key, weight: weight.float())) == ["quantized"]
