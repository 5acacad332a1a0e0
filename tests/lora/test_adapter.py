"""`cw.Adapter`, judged by what merging it gives."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from tests.lora.adapters import PREFIX, noise, pair, save_adapter, stacked


def updates(base, adapter, **options):
    merged = cw.Converter(base, adapter=adapter, **options).state_dict()
    return {key: merged[key].double() - weight.double() for key, weight in base.items()}


def assert_close(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=1e-4, atol=1e-6)


def block():
    """Attention with shared key heads, two experts and a convolution; and an adapter on most of it."""
    shapes = {"q": (8, 8), "k": (4, 8), "v": (4, 8), "o": (8, 8), "experts.0.w1": (6, 8), "experts.1.w1": (6, 8)}
    base = {f"m.{name}.weight": noise(*shape, seed=seed, size=1) for seed, (name, shape) in enumerate(shapes.items())}
    base |= {"m.q.bias": noise(8), "m.conv.weight": noise(6, 4, 3, 3, size=1)}
    tensors = {f"{PREFIX}m.conv.lora_A.weight": noise(2, 4, 3, 3), f"{PREFIX}m.conv.lora_B.weight": noise(6, 2, 1, 1)}
    for seed, (name, (outputs, inputs)) in enumerate(shapes.items()):
        tensors |= {} if name == "k" else pair(f"{PREFIX}m.{name}", inputs, outputs, seed=seed)
    return base, cw.Adapter({key: 10 * values for key, values in tensors.items()}, scale=1.5)


# Each may follow those before it.
RULES = [
    "q.weight | rope_to_halves 2",
    "v.weight | scale 0.5",
    "o.weight | transpose",
    "o.weight | add 1",
    "conv.weight | permute 1 0 2 3",
    "m.o -> m.{a,b} | split 1 4 4",
    "m.{q,k,v}.weight -> m.qkv.weight | concat 0 groups=2",
    "experts.{e}.w1.weight -> experts.gate_proj | stack e",
    "experts.{e}.w1.weight | pad 0 7",
    "weight | where ndim=2 | slice 1 0:3",
    "weight | cast float64",
    "^m -> model.layers.0",
]


@settings(max_examples=25)
@given(st.sets(st.sampled_from(range(len(RULES)))))
@pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")
def test_merging_and_porting_commute(chosen):
    base, adapter = block()
    rules = "\n".join(RULES[number] for number in sorted(chosen))
    converter = cw.Converter(base, rules=rules)
    expected = cw.Converter(base, rules=rules, adapter=adapter).state_dict()
    assert_close(cw.Converter(converter.state_dict(), adapter=adapter.through(converter)).state_dict(), expected)


def test_porting_keeps_the_factors_of_a_renamed_weight_and_adds_up_fused_ranks():
    base, adapter = block()
    rules = "m.o -> m.out\nm.{q,k,v}.weight -> m.qkv.weight | concat 0 groups=1"
    ported = adapter.through(cw.Converter(base, rules=rules))
    assert torch.equal(ported[f"{PREFIX}m.out.lora_B.weight"], adapter[f"{PREFIX}m.o.lora_B.weight"])
    assert ported.modules.loc[["m.out", "m.qkv"], ["rank", "scale"]].to_numpy().tolist() == [[2, 1.5], [4, 1.5]]


def test_porting_follows_hooks_and_a_rounding_cast_adds_no_noise():
    base, adapter = block()
    flip = {"transfer_weight": lambda key, weight: weight.flip(0)}
    ported = adapter.through(cw.Converter(base, rules="weight | cast bfloat16", **flip))
    assert_close(updates(base, ported), {key: values.flip(0) for key, values in updates(base, adapter).items()})


def test_rules_that_spoil_the_rank_are_refused():
    base, adapter = block()
    with pytest.raises(cw.CheckpointError, match=r"m\.o\.weight.*no low rank"):
        adapter.through(cw.Converter(base, rules="o.weight | reshape 4 2 4 2 | permute 0 2 1 3 | reshape 8 8"))


def test_stacked_experts_are_unstacked():
    base = {"experts.gate_proj": noise(4, 6, 8, size=1)}
    adapter = cw.Adapter({"experts.gate_lora_a": noise(4, 2, 8), "experts.gate_lora_b": noise(4, 6, 2)}, scale=50)
    converter = cw.Converter(base, rules="gate_proj -> {e}.w1.weight | unstack e")
    expected = cw.Converter(base, rules=converter.rules, adapter=adapter).state_dict()
    assert_close(cw.Converter(converter.state_dict(), adapter=adapter.through(converter)).state_dict(), expected)


def experts_as(layout, folder):
    """Four experts of rank 2 in one layout, in bfloat16, with NaN in expert 1."""
    a, b = noise(4, 2, 8).bfloat16(), noise(4, 6, 2, seed=1).bfloat16()
    a[1, 0, 0] = torch.nan
    if layout == "fused":
        factors = {"A": a.reshape(8, 8), "B": b.permute(1, 2, 0).reshape(6, 8)}
        tensors = {f"{PREFIX}experts.lora_{role}.weight": values for role, values in factors.items()}
        return save_adapter(folder, tensors, target_parameters=["experts.down_proj"], peft_version="0.22.0")
    if layout == "per-expert":
        roles = (("A", a), ("B", b))
        return save_adapter(folder, {f"experts.{e}.w2.lora_{r}.weight": v[e] for e in range(4) for r, v in roles})
    a, b = (a.mT, b.mT) if layout == "transposed" else (a, b)
    return save_adapter(folder, {"experts.down_lora_a": a, "experts.down_lora_b": b})


@pytest.mark.parametrize("layout", ["fused", "per-expert", "stacked", "transposed"])
def test_without_zeroes_those_experts_and_keeps_every_other_bit(tmp_path, layout):
    adapter = cw.Adapter(experts_as(layout, tmp_path / "a"))
    repaired = adapter.without(experts=[1])
    for key in adapter:
        is_kept = repaired[key].view(torch.int16) == adapter[key].view(torch.int16)
        assert (is_kept | (repaired[key] == 0)).all()
    assert sum(int((repaired[key] != 0).sum()) for key in repaired) == 3 * (16 + 12)
    expected = 2 * noise(4, 6, 2, seed=1).bfloat16().double() @ noise(4, 2, 8).bfloat16().double()
    expected[1] = 0
    for style in (None, "peft", "diffusers"):
        path = repaired.export(tmp_path / str(style), style).path
        rules = "^transformer ->" if style == "diffusers" else ""
        found = updates({"experts.down_proj": torch.zeros(4, 6, 8)}, path, adapter_rules=rules)
        assert_close(found, {"experts.down_proj": expected})


def test_without_takes_modules_and_refuses_what_is_not_there():
    base, adapter = block()
    expected = updates(base, adapter) | {"m.q.weight": torch.zeros(8, 8).double()}
    assert_close(updates(base, adapter.without(modules=["q"])), expected)
    with pytest.raises(cw.CheckpointError, match=r"no expert 2\. Its experts are 0–1"):
        adapter.without(experts=[1, 2])
    with pytest.raises(cw.CheckpointError, match="no module 'gate'"):
        adapter.without(modules=["gate"])


def test_combine_gives_the_weighted_sum_across_styles_ranks_and_modules(tmp_path):
    base, first = block()
    second = save_adapter(
        tmp_path / "b", pair(f"{PREFIX}m.q", rank=3, seed=7) | pair(f"{PREFIX}m.k", 8, 4, rank=3), r=3
    )
    third = first.export(tmp_path / "c.safetensors", "kohya").path
    parts = [updates(base, each) for each in (first, second, third)]
    found = updates(base, cw.Adapter.combine([first, second, third], [1, -20, 0.5]))
    assert_close(found, {key: parts[0][key] - 20 * parts[1][key] + 0.5 * parts[2][key] for key in base})
    assert_close(updates(base, cw.Adapter.combine([first, first])), parts[0])


def best_error(matrix, rank):
    values = torch.linalg.svdvals(matrix.flatten(1).double())
    return float(values[rank:].norm() / values.norm())


@pytest.mark.parametrize("rank", [1, 2, 5])
def test_resize_reaches_the_best_error_and_reports_it(rank):
    base, adapter = block()
    resized, exact = adapter.resize(rank), updates(base, adapter)
    found = updates(base, resized)
    assert set(resized.modules["rank"]) == {rank}
    for module, reported in resized.modules["error"].items():
        key = f"{module}.weight"
        assert float((found[key] - exact[key]).norm() / exact[key].norm()) == pytest.approx(reported, abs=1e-4)
        assert reported == pytest.approx(best_error(exact[key], rank), abs=1e-4)


@pytest.mark.parametrize("decay", [0, 0.1, 0.5, 2])
def test_extract_is_within_a_percent_of_the_best(monkeypatch, decay):
    monkeypatch.setattr("ckpt_widgets.lora.editing.low_rank._KEPT_ELEMENTS", 0)
    monkeypatch.setattr("ckpt_widgets.lora.editing.low_rank._BLOCK_ELEMENTS", 5000)
    u, _, vt = torch.linalg.svd(noise(150, 200), full_matrices=False)
    change = u * torch.arange(1, 151) ** -float(decay) @ vt
    base = {"fc.weight": noise(150, 200, seed=1), "fc.bias": noise(150), "same.weight": noise(4, 4)}
    tuned = base | {"fc.weight": base["fc.weight"] + change, "fc.bias": base["fc.bias"] + 1}
    adapter = cw.Adapter.extract(base, tuned, 8)
    found = updates(base, adapter)
    error = float((found["fc.weight"] - change).norm() / change.norm())
    assert error <= 1.01 * best_error(change, 8)
    assert adapter.modules["error"].to_dict() == {"fc": pytest.approx(error, rel=1e-3)}
    assert_close({"bias": found["fc.bias"]}, {"bias": torch.ones(150).double()})


def test_extract_refuses_models_with_other_keys():
    with pytest.raises(cw.CheckpointError, match=r"only state_dict has a\.weight"):
        cw.Adapter.extract({"a.weight": noise(4, 4)}, {"b.weight": noise(4, 4)}, 2)


def test_an_unknown_scale_stays_unknown(tmp_path):
    adapter = cw.Adapter(stacked()).without(experts=[0]).resize(2)
    assert adapter.modules["scale"].isna().all()
    with pytest.raises(cw.CheckpointError, match=r"Adapter\(source, scale="):
        adapter.export(tmp_path)
    assert cw.lora_experts(adapter.export(tmp_path / "a.safetensors", None).path)["scale"].isna().all()


def test_a_pattern_for_one_path_does_not_catch_a_longer_one(tmp_path):
    tensors = {key: value for path in ("a.q", "b.a.q", "c.q") for key, value in pair(path).items()}
    adapter = cw.Adapter(
        tensors | {f"{path}.alpha": torch.tensor(alpha) for path, alpha in (("a.q", 8), ("b.a.q", 2), ("c.q", 2))}
    )
    assert cw.Adapter(adapter.export(tmp_path).path).modules["scale"].to_dict() == {"a.q": 4, "b.a.q": 1, "c.q": 1}


def test_training_metadata_gives_no_scale(tmp_path):
    save_file(pair("q"), tmp_path / "a.safetensors", {"ss_network_alpha": "1", "ss_network_dim": "2"})
    assert cw.lora_experts(tmp_path / "a.safetensors")["scale"].isna().all()


def test_each_part_of_a_pipeline_keeps_its_alpha(tmp_path):
    header = {"unet.r": 2, "unet.lora_alpha": 8, "text_encoder.r": 2, "text_encoder.lora_alpha": 1}
    header["text_encoder.alpha_pattern"] = {"k": 6}
    tensors = pair("unet.q") | pair("text_encoder.q") | pair("text_encoder.k")
    save_file(tensors, tmp_path / "a.safetensors", {"lora_adapter_metadata": json.dumps(header)})
    adapter, expected = (
        cw.Adapter(tmp_path / "a.safetensors"),
        {"unet.q": 4, "text_encoder.q": 0.5, "text_encoder.k": 3},
    )
    assert adapter.modules["scale"].to_dict() == expected
    assert cw.Adapter(adapter.export(tmp_path / "b", "diffusers").path).modules["scale"].to_dict() == expected
    adapter.export(tmp_path / "peft")
    assert cw.Adapter(tmp_path / "peft" / "text_encoder").modules["scale"].to_dict() == {"q": 0.5, "k": 3}


def test_rules_on_an_adapter_keep_its_config_true(tmp_path):
    tensors = {key: value for name in "qkv" for key, value in pair(f"{PREFIX}attn.{name}_proj").items()}
    folder = save_adapter(
        tmp_path / "a", tensors, target_modules=["q_proj", "k_proj", "v_proj"], alpha_pattern={"k_proj": 1}
    )
    converter = cw.Converter(folder, rules="{q,k,v}_proj -> w{q,k,v}")
    for path in (tmp_path / "folder", tmp_path / "file.safetensors"):
        converter.export(path, progress=False)
        assert cw.Adapter(path).modules["scale"].to_dict() == {"attn.wq": 2, "attn.wk": 0.5, "attn.wv": 2}
    config = json.loads((tmp_path / "folder" / "adapter_config.json").read_text())
    assert sorted(config["target_modules"]) == ["attn.wk", "attn.wq", "attn.wv"]
    assert cw.Adapter(converter.checkpoint()).modules["scale"]["attn.wk"] == 0.5
    with pytest.raises(cw.CheckpointError, match=r"rank 6.*through"):
        cw.Converter(folder, rules="{q,k,v}_proj -> qkv | concat 0").state_dict()


@pytest.mark.parametrize("adapted", [1, 2])
def test_towers_with_other_prefixes_merge_and_are_named(tmp_path, adapted):
    towers = {"model.language_model": "language_model.model", "model.visual": "vision_tower.vision_model"}
    base = {f"{new}.layers.{n}.q.weight": torch.zeros(8, 8) for new in towers.values() for n in range(2)}
    tensors, expected = {}, {}
    for seed, (old, new) in enumerate(list(towers.items())[-adapted:]):
        a, b = (own := pair(f"{PREFIX}{old}.layers.1.q", seed=seed)).values()
        tensors, expected = tensors | own, expected | {f"{new}.layers.1.q.weight": 2 * b @ a}
    report = cw.Converter(base, adapter=save_adapter(tmp_path, tensors)).export(
        tmp_path / "m.safetensors", progress=False
    )
    assert_close(load_file(report.path), base | expected)
    assert "model.visual. as vision_tower.vision_model." in str(report)


def test_a_tower_that_the_base_lacks_is_not_put_on_another(tmp_path):
    base = {f"{tower}.layers.0.q.weight": torch.zeros(8, 8) for tower in ("text_model", "vision_model")}
    tensors = pair("text_model.layers.0.q") | pair("audio_model.layers.0.q")
    with pytest.raises(cw.CheckpointError, match="1 of 2 modules match"):
        cw.Converter(base, adapter=save_adapter(tmp_path, tensors))


def test_plain_differences_are_added():
    base = {"l.weight": noise(8, 8), "l.bias": noise(8), "norm.weight": noise(8)}
    factors = pair("lora_unet_l")
    changes = {"lora_unet_l.diff_b": noise(8, seed=1), "lora_unet_norm.diff": noise(8, seed=2)}
    (a, b), (bias, gain) = factors.values(), changes.values()
    expected = {"l.weight": b @ a, "l.bias": bias, "norm.weight": gain}
    assert_close(
        updates(base, factors | changes, adapter_scale=1), {key: each.double() for key, each in expected.items()}
    )


@pytest.mark.parametrize(("bad", "word"), [(torch.nan, "NaN"), (torch.inf, "infinity")])
def test_a_saved_head_that_is_not_finite_is_an_error(tmp_path, bad, word):
    folder = save_adapter(tmp_path, pair("q") | {"head.weight": torch.full((2, 8), bad)}, modules_to_save=["head"])
    assert cw.LoraExpertHeatmap(folder).summary[0].startswith(f"There is {word} in head.weight")
    with pytest.raises(cw.CheckpointError, match=f"{word} in head"):
        cw.Converter({"q.weight": noise(8, 8), "head.weight": noise(2, 8)}, adapter=folder)


def test_a_class_with_lm_in_its_name_gets_no_head(tmp_path):
    base = {"roberta.embeddings.word_embeddings.weight": noise(9, 8), "roberta.q.weight": noise(8, 8)}
    save_file(base, tmp_path / "model.safetensors")
    config = {"architectures": ["XLMRobertaForSequenceClassification"], "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = pair("roberta.q") | {"roberta.embeddings.word_embeddings.weight": noise(9, 8, seed=1)}
    adapter = save_adapter(tmp_path / "adapter", tensors, modules_to_save=["word_embeddings"])
    assert cw.Converter(tmp_path / "model.safetensors", adapter=adapter).state_dict().keys() == base.keys()


def test_the_report_names_an_assumed_layout_and_counts_tensors(tmp_path):
    base = {f"experts.{expert}.w2.weight": torch.zeros(6, 8) for expert in range(4)}
    adapter = cw.Adapter(experts_as("fused", tmp_path / "a")).without(experts=[1])
    report = cw.Converter(base, adapter=adapter).export(tmp_path / "m.safetensors", progress=False)
    assert "4 fused experts of rank 2, in PEFT's order" in str(report)
    assert (report.merge.modules, report.merge.tensors) == (1, 4)


def test_experts_that_peft_cannot_fuse_are_named(tmp_path):
    tensors = pair(f"{PREFIX}mlp.experts.0.w1") | pair(f"{PREFIX}mlp.experts.1.w1")
    with pytest.warns(cw.CheckpointWarning, match="not so for mlp.experts.gate_up_proj"):
        cw.Adapter(tensors, scale=1).export(tmp_path)
