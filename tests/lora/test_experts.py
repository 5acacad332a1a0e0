import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.lora import has_experts, rank_checks, read_adapter, scan_experts
from tests.lora.adapters import PREFIX, fused_with_nan_in_column_1, noise, pair, save_adapter, stacked


def flagged(source, **options):
    frame = cw.lora_experts(source, **options)
    rows = frame[(frame["flag"] != "") & (frame["matrix"] != "BA")]
    return {group: own["expert"].tolist() for group, own in rows.groupby(["module", "matrix", "flag"])}


def notes(source):
    return [note.text for note in scan_experts(read_adapter(source)).notes]


def norms(source, matrix="BA", **options):
    frame = cw.lora_experts(source, **options)
    return frame["norm"][frame["matrix"] == matrix].to_numpy()


def test_the_sample_names_its_bad_experts_and_clears_the_layout(tmp_path):
    path = cw.samples.moe_lora(tmp_path)
    assert flagged(path) == {("gate", "B", "non-finite"): list(range(17, 25)), ("down", "B", "dead"): [5]}
    first, dead, view, layout = notes(path)
    assert (first, dead) == ("gate_lora_b: experts 17–24 hold NaN", "down_lora_b: expert 5 is dead (all zero)")
    assert view.startswith("up_lora_b is a transposed view")
    assert layout.startswith("gate_lora_b is contiguous, so memory layout is not to blame")


def test_the_outside_dump_and_adapter(shared):
    assert flagged(shared / "corpus/lora-moe-dump/debug_data.pt") == {("gate", "B", "non-finite"): list(range(17, 25))}
    assert flagged(shared / "corpus/lora-peft/adapter") == {}


@settings(max_examples=30)
@given(
    sizes=st.tuples(st.integers(2, 5), st.integers(1, 4), st.integers(5, 9), st.integers(5, 9)),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2]),
    is_deficient=st.booleans(),
)
def test_figures_agree_with_forming_the_update(sizes, dtype, is_deficient):
    experts, rank, inputs, outputs = sizes
    a, b = noise(experts, rank, inputs, size=1), noise(experts, outputs, rank, seed=1, size=1)
    a[0, 0, :2] = 0
    if is_deficient:
        a[:, -1] = a[:, 0]
    a, b = a.to(dtype), b.to(dtype)
    frame = cw.lora_experts({"up_lora_a": a, "up_lora_b": b, "lora_alpha": 3 * rank}).set_index(["matrix", "expert"])
    for expert in range(experts):
        values = a[expert].double()
        kept = values[values != 0]
        expected = [values.numel() - len(kept), len(kept), kept.min(), kept.max(), kept.mean(), values.norm()]
        found = frame.loc["A", expert][["zero", "nonzero", "min", "max", "mean", "norm"]]
        np.testing.assert_allclose(found.to_numpy(float), np.array(expected, float), atol=1e-12)
        singular = torch.linalg.svdvals(3 * b[expert].double() @ values)
        rank_by_entropy = torch.special.entr(singular / singular.sum()).sum().exp()
        found = frame.loc["BA", expert][["norm", "effective_rank"]].to_numpy(float)
        np.testing.assert_allclose(found, [singular.norm(), rank_by_entropy], rtol=1e-6)


def test_each_fault_is_told_apart():
    tensors = stacked()
    tensors["gate_lora_a"][3, 0, 0] = -torch.inf
    tensors["up_lora_b"][[7, 9]] *= 50
    tensors["up_lora_a"][11] *= 1e-3
    tensors["down_lora_b"][30] = 0
    assert flagged(tensors) == {
        ("gate", "A", "non-finite"): [3],
        ("up", "B", "outlier"): [7, 9],
        ("up", "A", "outlier"): [11],
        ("down", "B", "dead"): [30],
    }
    said = "\n".join(notes(tensors))
    assert "gate_lora_a: expert 3 holds infinity" in said
    assert "up_lora_b: experts 7, 9 are outliers" in said


@pytest.mark.parametrize(("experts", "spread"), [(2, 0.5), (4, 0.5), (8, 0.3), (8, 0.6), (128, 1.0)])
def test_uneven_but_healthy_experts_are_not_flagged(experts, spread):
    tensors = {}
    for layer in range(24):
        traffic = noise(experts, 1, 1, seed=layer, size=spread).exp() * (1 + layer / 4)
        for key, values in stacked(experts).items():
            tensors[f"layers.{layer}.{key}"] = values * traffic if key.endswith("b") else values
    assert set(cw.lora_experts(tensors)["flag"]) == {""}


def test_a_fresh_adapter_is_untrained_and_garbage_in_it_is_blamed():
    tensors = {key: values * key.endswith("a") for key, values in stacked().items()}
    assert set(cw.lora_experts(tensors)["flag"]) == {"", "untrained"}
    assert notes(tensors)[0].startswith("The adapter is untrained")
    tensors["gate_lora_b"][17:25] = 1e30
    bad = {group: experts for group, experts in flagged(tensors).items() if group[2] != "untrained"}
    assert bad == {("gate", "B", "outlier"): list(range(17, 25))}


def test_a_pair_of_zeros_can_never_learn():
    assert {flag for _, _, flag in flagged({key: 0 * value for key, value in pair("q").items()})} == {"dead"}


def test_layers_with_the_same_fault_share_a_sentence():
    tensors = {f"layers.{layer}.{key}": value for layer in range(12) for key, value in stacked().items()}
    for layer in (2, 3, 4, 10):
        tensors[f"layers.{layer}.up_lora_b"][6] = torch.nan
    assert notes(tensors)[0] == "layers.{2–4, 10}.up_lora_b: expert 6 holds NaN"


def test_a_layer_far_from_the_others_is_an_outlier():
    tensors = {key: value for layer in range(8) for key, value in pair(f"layers.{layer}.q", seed=layer).items()}
    tensors["layers.5.q.lora_B.weight"] *= 300
    assert list(flagged(tensors)) == [("layers.5.q", "B", "outlier")]


def test_column_order_decides_which_expert_is_blamed(tmp_path):
    folder = fused_with_nan_in_column_1(tmp_path)
    bad = ("layers.0.mlp.experts.down_proj", "B", "non-finite")
    assert flagged(folder) == {bad: [1]}
    assert flagged(folder, order="blocks") == {bad: [0]}
    assert any("PEFT's order" in note for note in notes(folder))


def test_fused_experts_of_unknown_number_ask_for_it():
    tensors = pair("mlp.experts", inputs=16, outputs=16, rank=8)
    assert any("Pass experts=" in note for note in notes(tensors))
    assert len(norms(tensors, experts=4)) == len(norms(tensors, base={"mlp.experts.w": noise(4, 16, 16)})) == 4


def test_every_layout_of_the_same_factors_gives_the_same_update():
    a, b = noise(6, 2, 10), noise(6, 12, 2, seed=1)
    expected = (b @ a).flatten(1).norm(dim=1)
    by_expert = {f"experts.{e}.w1.lora_{role}.weight": each[e] for e in range(6) for role, each in (("A", a), ("B", b))}
    layouts = [
        ({"w_lora_a": a.mT.contiguous(), "w_lora_b": b.mT.contiguous()}, {}),
        ({"w_lora_a": a, "w_lora_b": b.mT.contiguous()}, {}),
        ({"w_lora_a": a.flatten(0, 1), "w_lora_b": b}, {}),
        ({"experts.lora_A.weight": a, "experts.lora_B.weight": b}, {}),
        ({"w_lora_a": a.flatten(0, 1), "w_lora_b": b.permute(1, 2, 0).flatten(1)}, {"experts": 6}),
        ({"up_lora_a": a.flatten(0, 1), "up_lora_b": torch.cat(list(b), 1), "expert_num": 6}, {"order": "blocks"}),
        (by_expert, {}),
    ]
    for tensors, options in layouts:
        np.testing.assert_allclose(norms(tensors, **options), expected, rtol=1e-5)


def test_orientation_can_be_stated_where_shapes_allow_both():
    a, b = noise(3, 4, 4), noise(3, 4, 4, seed=1)
    found = norms({"w_lora_a": a, "w_lora_b": b}, orientation="transposed")
    np.testing.assert_allclose(found, (a @ b).flatten(1).norm(dim=1), rtol=1e-5)


def test_a_shared_factor_serves_every_expert():
    a, b = noise(2, 10), noise(6, 12, 2, seed=1)
    expected = (b @ a).flatten(1).norm(dim=1)
    fused = {"experts.lora_A.weight": a, "experts.lora_B.weight": b.permute(1, 2, 0).flatten(1)}
    np.testing.assert_allclose(norms({"w_lora_a": a, "w_lora_b": b}), expected, rtol=1e-5)
    np.testing.assert_allclose(norms(fused, shared="A"), expected, rtol=1e-5)
    assert "has rank 2, but" in notes(fused)[0]
    assert notes({"w_lora_a": a[None] * torch.nan, "w_lora_b": b})[0] == "w_lora_a (shared by all experts) holds NaN"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"up_lora_b": None}, "up_lora_b is absent"),
        ({"up_lora_a": torch.empty(0)}, "up_lora_a is empty"),
        ({"up_lora_a": torch.empty(32, 4, 16, device="meta")}, "up_lora_a has no values"),
        ({"up_lora_b": noise(32, 24, 8)}, "up_lora_a has rank 4, but up_lora_b has rank 8"),
        ({"up_lora_b": noise(30, 24, 4)}, "up_lora_a has 32, but up_lora_b has 30"),
    ],
)
def test_a_broken_pair_is_named(change, words):
    tensors = {key: value for key, value in (stacked() | change).items() if value is not None}
    frame = cw.lora_experts(tensors)
    assert words in notes(tensors)[0]
    assert set(frame["module"][frame["flag"] != ""]) == {"up"}


def test_ranks_are_checked_against_each_other():
    checks = rank_checks(cw.Checkpoint(stacked() | {"up_lora_b": noise(32, 24, 8)}))
    assert checks[~checks["ok"]].to_numpy().tolist() == [["up_lora_a", "up_lora_b", 4, 8, False]]


def test_scales_come_from_the_config_or_the_file(tmp_path):
    tensors = pair(f"{PREFIX}layers.0.q") | pair(f"{PREFIX}layers.0.v", rank=4) | pair(f"{PREFIX}layers.0.qv")
    patterns = {"rank_pattern": {"v": 4}, "alpha_pattern": {r"layers\.\d\.v": 6}}
    folder = save_adapter(tmp_path, tensors, use_rslora=True, **patterns)
    scales = cw.lora_experts(folder).groupby("module")["scale"].first().to_dict()
    assert scales == pytest.approx({"layers.0.q": 4 / 2**0.5, "layers.0.qv": 4 / 2**0.5, "layers.0.v": 3})

    kohya = {"lora_unet_c.lora_down.weight": noise(4, 3, 3, 3), "lora_unet_c.lora_up.weight": noise(5, 4, 1, 1)}
    assert set(cw.lora_experts(kohya | {"lora_unet_c.alpha": torch.tensor(2.0)})["scale"]) == {0.5}
    settings = '{"transformer.r": 2, "transformer.lora_alpha": 8}'
    save_file(pair("transformer.q"), tmp_path / "d.safetensors", {"lora_adapter_metadata": settings})
    assert set(cw.lora_experts(tmp_path / "d.safetensors")["scale"]) == {4}


def test_a_pair_with_no_alpha_has_an_unknown_scale():
    tensors = pair("q", rank=4)
    assert cw.lora_experts(tensors)["scale"].isna().all()
    assert any("scale unknown" in note for note in notes(tensors))
    assert norms(tensors, scale=2) == pytest.approx(2 * norms(tensors))


@pytest.mark.parametrize("shape", [(12, 8), (600, 500)])
def test_plain_experts_are_read_by_key_or_stacked(shape):
    weights = noise(6, *shape)
    weights[2, 1, 1], weights[4], weights[0, 0], weights[1] = torch.nan, 0, 0, weights[1].relu()
    by_key = {f"mlp.experts.{e}.w1.weight": weights[e] for e in range(6)} | {"mlp.gate.weight": noise(6, 8)}
    for tensors, name in ((by_key, "mlp.experts.#.w1"), ({"mlp.experts.w1": weights}, "mlp.experts.w1")):
        assert flagged(tensors) == {(name, "W", "non-finite"): [2], (name, "W", "dead"): [4]}
        np.testing.assert_allclose(norms(tensors, "W"), weights.double().nan_to_num().flatten(1).norm(dim=1))
        kept = [values[values != 0].double() for values in weights[:2]]
        expected = [[len(values), values.min(), values.mean()] for values in kept]
        np.testing.assert_allclose(cw.lora_experts(tensors)[["nonzero", "min", "mean"]][:2].to_numpy(float), expected)


def test_quantized_experts_are_measured_with_their_scales():
    tensors = {}
    for expert, factor in enumerate([1, 1, 100, 1]):
        tensors[f"experts.{expert}.w1.weight"] = noise(8, 8, seed=expert, size=1).to(torch.float8_e4m3fn)
        tensors[f"experts.{expert}.w1.weight_scale_inv"] = torch.full((2, 2), float(factor))
    assert flagged(tensors) == {("experts.#.w1", "W", "outlier"): [2]}


def test_bad_input_is_refused_in_words(tmp_path):
    dense = cw.Checkpoint({"conv.weight": noise(4, 4, 3), "shared_expert.up_proj.weight": noise(4, 4)})
    assert not has_experts(dense)
    with pytest.raises(cw.CheckpointError, match="no LoRA factors or experts"):
        cw.lora_experts(dense)
    with pytest.raises(cw.CheckpointError, match="auto, peft, blocks"):
        cw.lora_experts(stacked(), order="rows")
    with pytest.raises(cw.CheckpointError, match="pattern"):
        cw.lora_experts(save_adapter(tmp_path, pair("q"), rank_pattern={"(": 2}))


@pytest.mark.slow
def test_a_scan_runs_in_other_processes_and_without_torch(tmp_path):
    path = cw.samples.moe_lora(tmp_path)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pd.testing.assert_frame_equal(cw.lora_experts(path, executor=pool), cw.lora_experts(path))
    code = f"import sys, ckpt_widgets as cw; cw.lora_experts({str(path)!r}); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
