import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.core.values import read_array
from ckpt_widgets.lora import fit_adapter, read_adapter
from tests.lora.adapters import PREFIX, noise, pair, save_adapter, stacked


def merged(base, adapter, **options):
    return cw.Converter(base, adapter=adapter, **options).state_dict()


def update(tensors, path):
    return tensors[f"{path}.lora_B.weight"] @ tensors[f"{path}.lora_A.weight"]


def fit(adapter, base):
    return fit_adapter(read_adapter(adapter), cw.Checkpoint(base))


def fused_update(tensors, path):
    """[experts, B's rows, A's columns], for two experts in PEFT's order."""
    a, b = tensors[f"{path}.lora_A.weight"], tensors[f"{path}.lora_B.weight"]
    return torch.stack([b[:, expert::2] @ a[2 * expert : 2 * expert + 2] for expert in range(2)])


@pytest.mark.parametrize(("inputs", "outputs"), [(6, 8), (8, 6)])
def test_both_sides_of_fused_factors_are_read_by_the_bases_shape(tmp_path, inputs, outputs):
    tensors, base = pair("mlp.experts", inputs, outputs, rank=4), {"mlp.experts.gate_up_proj": noise(2, 6, 8)}
    folder = save_adapter(tmp_path, tensors, target_parameters=["experts.gate_up_proj"], peft_version="0.22.0")
    change = fused_update(tensors, "mlp.experts")
    expected = base["mlp.experts.gate_up_proj"] + 2 * (change if inputs == 8 else change.mT)
    torch.testing.assert_close(merged(base, folder)["mlp.experts.gate_up_proj"], expected)


@pytest.mark.parametrize(("version", "is_transposed"), [(None, True), ("0.18.1", True), ("0.19.0", False)])
def test_the_peft_version_decides_for_square_experts(tmp_path, version, is_transposed):
    tensors, base = pair("mlp.experts", rank=4), {"mlp.experts.down_proj": torch.zeros(2, 8, 8)}
    folder = save_adapter(tmp_path, tensors, target_parameters=["experts.down_proj"], peft_version=version)
    change = 2 * fused_update(tensors, "mlp.experts")
    torch.testing.assert_close(merged(base, folder)["mlp.experts.down_proj"], change.mT if is_transposed else change)


def test_square_experts_with_no_version_need_the_orientation():
    tensors, base = pair("mlp.experts", rank=4), {"mlp.experts.down_proj": torch.zeros(2, 8, 8)}
    with pytest.raises(cw.CheckpointError, match="square"):
        merged(base, tensors, adapter_scale=1)
    found = merged(base, tensors, adapter_scale=1, adapter_layout={"orientation": "transposed"})
    torch.testing.assert_close(found["mlp.experts.down_proj"], fused_update(tensors, "mlp.experts").mT)


def test_stacked_and_per_expert_factors_land_on_either_kind_of_base():
    factors = stacked(experts=3)
    changes = {name: factors[f"{name}_lora_b"] @ factors[f"{name}_lora_a"] for name in ("gate", "up", "down")}
    names = {"gate": "w1", "up": "w3", "down": "w2"}
    by_key = {f"mlp.experts.{e}.{names[name]}.weight": each[e] for name, each in changes.items() for e in range(3)}
    fused = {"mlp.experts.gate_up_proj": torch.cat([changes["gate"], changes["up"]], 1)}
    fused["mlp.experts.down_proj"] = changes["down"]
    per_expert = {
        f"block_sparse_moe.experts.{e}.{names[key[:-7]]}.lora_{key[-1].upper()}.weight": values[e]
        for key, values in factors.items()
        for e in range(3)
    }
    for adapter in ({f"mlp.{key}": values for key, values in factors.items()}, per_expert):
        for expected in (by_key, fused):
            base = {key: torch.zeros_like(values) for key, values in expected.items()}
            torch.testing.assert_close(merged(base, adapter, adapter_scale=1), expected)


@pytest.mark.parametrize(
    ("adapter_prefix", "base_prefix", "rule"),
    [
        (f"_orig_mod.{PREFIX}model.", "model.", "^_orig_mod ->"),
        (f"{PREFIX}_orig_mod.model.", "model.", "_orig_mod ->"),
        ("transformer.", "", "^transformer ->"),
        (PREFIX, "model.", "^base_model.model -> base_model.model.model"),
    ],
)
def test_a_wrapper_prefix_matches_nothing_and_gets_its_rule(tmp_path, adapter_prefix, base_prefix, rule):
    base = {f"{base_prefix}layers.{layer}.q.weight": torch.zeros(8, 8) for layer in range(2)}
    tensors = pair(f"{adapter_prefix}layers.0.q") | pair(f"{adapter_prefix}layers.1.q", seed=1)
    folder = save_adapter(tmp_path, tensors)
    assert fit(folder, base).rule == rule
    with pytest.raises(cw.CheckpointError, match="0 of 2 modules match") as refusal:
        merged(base, folder)
    assert rule in str(refusal.value)
    found = merged(base, folder, adapter_rules=rule)[f"{base_prefix}layers.1.q.weight"]
    torch.testing.assert_close(found, 2 * update(tensors, f"{adapter_prefix}layers.1.q"))


def test_an_unknown_scale_must_be_stated():
    tensors, base = pair("q", rank=4), {"q.weight": torch.zeros(8, 8)}
    with pytest.raises(cw.CheckpointError, match=r"scale unknown.*adapter_scale="):
        merged(base, tensors)
    torch.testing.assert_close(merged(base, tensors, adapter_scale=0.5)["q.weight"], update(tensors, "q") / 2)


def test_kohya_names_find_their_weights():
    down, up = noise(2, 3, 3, 3), noise(5, 2, 1, 1)
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(1.0)}
    tensors = {f"lora_unet_down_blocks_0_conv_in.{key}": values for key, values in tensors.items()}
    found = merged({"down_blocks.0.conv_in.weight": torch.zeros(5, 3, 3, 3)}, tensors)
    expected = (up.flatten(1) @ down.flatten(1)).reshape(5, 3, 3, 3) / 2
    torch.testing.assert_close(found["down_blocks.0.conv_in.weight"], expected)


def test_a_small_update_is_added_in_float32_and_its_loss_reported(tmp_path):
    weight, tensors = noise(64, 64, seed=5, size=1).bfloat16(), pair("q", 64, 64)
    scale = float(0.001 * weight.float().norm() / update(tensors, "q").norm())
    exact = weight.float() + scale * update(tensors, "q")
    converter = cw.Converter({"q.weight": weight}, adapter=tensors, adapter_scale=scale)

    report = converter.export(tmp_path / "narrow.safetensors", progress=False)
    assert torch.equal(load_file(tmp_path / "narrow.safetensors")["q.weight"], exact.bfloat16())
    loss = (exact.bfloat16().float() - exact).norm() / (exact - weight.float()).norm()
    assert report.merge.rounding_loss == pytest.approx(float(loss), rel=1e-3)
    assert f"lost {loss:.1%}" in str(report)
    assert "dtype='float32'" in str(report)

    assert converter.export(tmp_path / "wide.safetensors", dtype="float32", progress=False).merge.rounding_loss == 0
    torch.testing.assert_close(load_file(tmp_path / "wide.safetensors")["q.weight"], exact, rtol=1e-6, atol=1e-7)


def test_a_float8_base_is_dequantized_first():
    weight, scales = noise(256, 256, size=1).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    tensors = pair("w", 256, 256)
    expected = weight.float() * scales.kron(torch.ones(128, 128)) + update(tensors, "w")
    torch.testing.assert_close(merged({"w": weight, "w_scale_inv": scales}, tensors, adapter_scale=1), {"w": expected})


@pytest.mark.parametrize(
    ("adapter_change", "base_change", "config", "words"),
    [
        ({"q.lora_B.weight": None}, {}, {}, "q.lora_B.weight is absent"),
        ({"q.lora_B.weight": torch.full((8, 2), torch.nan)}, {}, {}, "q.lora_B holds NaN"),
        ({"q.lora_B.weight": torch.zeros(8, 2)}, {}, {}, "would change nothing"),
        ({"embed.weight": torch.empty(0)}, {}, {"modules_to_save": ["embed"]}, "embed.weight: it is empty"),
        ({"embed.weight": noise(4, 8) * torch.nan}, {}, {"modules_to_save": ["embed"]}, "NaN in embed.weight"),
        ({"q.lora_magnitude_vector": torch.full((8,), torch.inf)}, {}, {}, "vector holds NaN or infinity"),
        ({}, {}, {"modules_to_save": ["embed"]}, "modules_to_save lists embed"),
        ({"stray": torch.ones(2)}, {}, {}, "stray: the base has no such tensor"),
        ({"q.dora_scale": torch.ones(8)}, {}, {}, "dora_scale"),
        (pair("k"), {}, {}, "1 of 2 modules match"),
        ({}, {}, {"r": 4}, "config gives rank 4"),
        ({}, {}, {"use_dora": True}, "no lora_magnitude_vector"),
        ({}, {"q.weight": noise(8, 9)}, {}, r"update is \[8, 8\], and q.weight needs \[8, 9\]"),
        ({}, {"q.weight": torch.ones(8, 8, dtype=torch.int8)}, {}, "q.weight is int8"),
        ({}, {"q.weight": torch.ones(8, 8).half()}, {"lora_alpha": 1e10}, "non-finite in float16"),
    ],
)
def test_a_merge_that_would_be_wrong_is_refused(tmp_path, adapter_change, base_change, config, words):
    tensors = {key: values for key, values in (pair("q") | adapter_change).items() if values is not None}
    base = {"q.weight": noise(8, 8), "embed.weight": noise(4, 8)} | base_change
    with pytest.raises(cw.CheckpointError, match=words):
        merged(base, save_adapter(tmp_path, tensors, **config))


def test_a_merge_is_lazy_picklable_and_leaves_its_inputs_alone(tmp_path):
    weight, tensors = noise(3000, 400), pair("q", 400, 3000)
    save_file({"q.weight": weight}, tmp_path / "base.safetensors")
    base = cw.Checkpoint(tmp_path / "base.safetensors")
    checkpoint = cw.Converter(base, adapter=tensors, adapter_scale=1).source
    assert checkpoint != base
    values = read_array(pickle.loads(pickle.dumps(checkpoint.records["q.weight"])))
    torch.testing.assert_close(torch.from_numpy(values), weight + update(tensors, "q"))
    merged({"q.weight": weight}, tensors, adapter_scale=1)
    assert torch.equal(weight, base["q.weight"])


def test_patterns_keep_their_modules_when_rules_rename_them(tmp_path):
    tensors = pair(f"{PREFIX}transformer.h.0.q")
    folder = save_adapter(tmp_path, tensors, alpha_pattern={"transformer.h.0.q": 20})
    found = merged({"h.0.q.weight": torch.zeros(8, 8)}, folder, adapter_rules="transformer ->")
    torch.testing.assert_close(found["h.0.q.weight"], 10 * update(tensors, f"{PREFIX}transformer.h.0.q"))


@pytest.mark.parametrize("outputs", [4, 6])
def test_a_paddle_linear_gets_the_update_transposed(outputs):
    paddle = pytest.importorskip("paddle")
    base = paddle.nn.Sequential(paddle.nn.Linear(4, outputs, bias_attr=False))
    adapter = {"0.lora_A.weight": torch.randn(2, 4), "0.lora_B.weight": torch.randn(outputs, 2)}
    expected = torch.tensor(base[0].weight.numpy()) + update(adapter, "0").T
    torch.testing.assert_close(merged(base, adapter, adapter_scale=1)["0.weight"], expected)
