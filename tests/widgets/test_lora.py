import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot
from safetensors.torch import load_file

import ckpt_widgets as cw
from ckpt_widgets.lora.scanning.grid import MATRICES, METRICS
from ckpt_widgets.widgets.base.wire import encode
from tests.lora.adapters import PREFIX, fused_with_nan_in_column_1, noise, pair, save_adapter, stacked


def picture(widget, across="expert", metric="norm", matrix="BA"):
    reply = widget._panel.pictures(across, False, matrix)
    return reply | vars(reply["metrics"][metric])


def test_every_metric_is_the_frames():
    tensors = stacked()
    tensors["up_lora_b"][3, 0] = torch.tensor([torch.nan, torch.inf, 0, 0])
    widget = cw.LoraExpertHeatmap(tensors)
    frame = widget.frame.set_index(["matrix", "module"]).sort_index(kind="stable")
    for metric in METRICS:
        for matrix in ["BA"] if metric == "effective_rank" else MATRICES if metric == "norm" else "AB":
            expected = frame.loc[matrix, "up"][metric].to_numpy(float).astype(np.float32)
            np.testing.assert_array_equal(picture(widget, metric=metric, matrix=matrix)["values"][1], expected)
    both = torch.cat([tensors[f"up_lora_{role}"][3].flatten() for role in "ab"]).double()
    kept = both[both.isfinite() & (both != 0)]
    for metric, expected in {"nan": 1, "zero": 2, "min": kept.min(), "mean": kept.mean()}.items():
        assert picture(widget, metric=metric)["values"][1, 3] == pytest.approx(float(expected))


def test_an_outlier_does_not_stretch_the_scale():
    tensors = stacked()
    tensors["up_lora_b"][3] *= 1000
    shown = picture(cw.LoraExpertHeatmap(tensors))
    assert shown["domain"][1] < shown["values"][1, 3] / 100


def test_dense_modules_are_layers_by_modules_beside_the_experts():
    tensors = {f"layers.0.mlp.{key}": values for key, values in stacked().items()} | pair("lm_head")
    for layer in (0, 10, 2):
        tensors |= pair(f"layers.{layer}.attn.q", seed=layer)
    del tensors["layers.2.attn.q.lora_B.weight"]
    widget = cw.LoraExpertHeatmap(tensors)
    shown = picture(widget, "layer")
    assert widget._panel.overview()["grids"] == ["layer", "expert"]
    assert (shown["columns"], [row["name"] for row in shown["rows"]]) == (
        [None, 0, 2, 10],
        ["lm_head", "layers.*.attn.q"],
    )
    assert shown["flag_names"][shown["flags"][1, 2] - 1] == "incomplete"
    assert "lora_B.weight is absent" in encode(widget._panel.detail("layer", [1, 2]), [])["problem"]
    with pytest.raises(cw.CheckpointError, match="nothing for lm_head"):
        widget._panel.detail("layer", [0, 1])


def test_an_experts_detail_has_its_matrices_and_singular_values():
    tensors = stacked(hidden=1000)
    tensors["gate_lora_a"][0, 2, 777] = torch.nan
    panel = cw.LoraExpertHeatmap(tensors, scale=2)._panel
    expected = torch.linalg.svdvals(2 * tensors["gate_lora_b"][1].double() @ tensors["gate_lora_a"][1].double())
    np.testing.assert_allclose(panel.detail("expert", [0, 1])["singular_values"], expected[:4], rtol=1e-6)
    a = panel.detail("expert", [0, 0])["matrices"][0]
    assert np.isnan(a["thumbnail"]["values"]).sum() == 1
    assert a["counts"].sum() == 3999


@pytest.mark.parametrize("shape", [(20, 30), (600, 700)])
def test_a_plain_experts_singular_values(shape):
    weights = noise(2, *shape)
    found = cw.LoraExpertHeatmap({"experts.w1": weights})._panel.detail("expert", [0, 1])["singular_values"]
    np.testing.assert_allclose(found, torch.linalg.svdvals(weights[1])[:32], rtol=1e-3)


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_storage_order_is_what_c_code_reads(tmp_path, axes):
    tensors = stacked()
    memory = tensors["gate_lora_b"].permute(axes).contiguous()
    torch.save(tensors | {"gate_lora_b": memory.permute(axes)}, tmp_path / "dump.pt")
    reply = cw.LoraExpertHeatmap(tmp_path / "dump.pt")._panel.raw("expert", [[0, 3], [0, 31]], "B", 81, 200)
    assert (reply.total, reply.rows[0]["index"]) == (96, "20, 1")
    for side, expert in enumerate((3, 31)):
        assert [row["indexed"][side] for row in reply.rows] == tensors["gate_lora_b"][expert].flatten()[81:].tolist()
        assert [row["stored"][side] for row in reply.rows] == memory.reshape(32, 96)[expert, 81:].tolist()


def test_the_order_is_shown_and_switches(tmp_path):
    widget = cw.LoraExpertHeatmap(fused_with_nan_in_column_1(tmp_path))
    assert widget.summary[0].endswith("expert 1 holds NaN")
    assert "j % E" in widget._panel.overview()["layout"].text
    widget.order = "blocks"
    assert widget.summary[0].endswith("expert 0 holds NaN")
    assert "j // r" in widget._panel.overview()["layout"].text


def test_many_tensors_are_scanned_in_the_background():
    tensors = {key: value for expert in range(600) for key, value in pair(f"experts.{expert}.w1").items()}
    widget = cw.LoraExpertHeatmap(tensors)
    assert "scan" in widget._panel.jobs
    assert len(widget.frame) == 1800


def test_the_fit_is_mended_and_the_merge_exported(tmp_path):
    tensors, base = pair(f"_orig_mod.{PREFIX}q"), {"q.weight": torch.zeros(8, 8)}
    widget = cw.LoraExpertHeatmap(save_adapter(tmp_path / "adapter", tensors), base=base)
    assert widget.fit["status"].tolist() == ["missing"]
    widget.adapter_rules = widget._panel.overview()["fit"]["rule"]
    assert widget.fit[["key", "status"]].to_numpy().tolist() == [["q.weight", "ok"]]
    widget.export(tmp_path / "merged.safetensors", progress=False)
    a, b = tensors.values()
    torch.testing.assert_close(load_file(tmp_path / "merged.safetensors")["q.weight"], 2 * b @ a)


SHAPES = st.lists(st.sampled_from([1, 2, 2, 4, 4, 4, 8, 0]), min_size=1, max_size=4) | st.lists(
    st.sampled_from([2, 4]), min_size=2, max_size=3
)


@pytest.mark.slow
@settings(max_examples=80)
@given(
    key=st.sampled_from(
        ["gate_lora_{}", "experts.lora_{}.weight", "experts.0.w1.lora_{}.weight", "w.lora_embedding_{}"]
    ),
    shapes=st.tuples(SHAPES, SHAPES | st.none(), SHAPES),
    target=st.sampled_from(["experts.gate_proj", "experts.0.w1.weight", "w.weight", "gate.weight"]),
    layout=st.fixed_dictionaries(
        {
            "experts": st.sampled_from([None, 1, 2, 3]),
            "shared": st.sampled_from(["auto", "none", "A", "B"]),
            "orientation": st.sampled_from(["auto", "standard", "transposed"]),
        }
    ),
)
def test_factors_of_any_shape_are_shown_and_merged_or_refused(key, shapes, target, layout):
    tensors = {key.format(role): noise(*shape) for role, shape in zip("AB", shapes, strict=False) if shape}
    widget = cw.LoraExpertHeatmap(tensors, base={target: noise(*shapes[2])}, scale=1, **layout)
    overview = widget._panel.overview()
    across = overview["grids"][0]
    cell = [0, len(picture(widget, across)["columns"]) - 1]
    assert widget._panel.detail(across, cell)["matrices"] or overview["notes"][0]["level"] == "error"
    widget._panel.raw(across, [[0, 0], cell], "B", 0, 80)
    if overview["fit"]["ok"]:
        assert list(widget.converter.state_dict()[target].shape) == shapes[2]
    else:
        with pytest.raises(cw.CheckpointError):
            widget.converter.state_dict()
    widget.close()


def test_the_static_summary_keeps_keys_as_text():
    tensors = {f"<img>.{key}": values * torch.nan for key, values in stacked().items()}
    html = cw.LoraExpertHeatmap(tensors)._repr_mimebundle_()[0]["text/html"]
    assert "&lt;img&gt;.gate_lora_a: experts 0–31 hold NaN" in html


def test_mistakes_are_refused():
    with pytest.raises(cw.CheckpointError, match="no LoRA factors"):
        cw.LoraExpertHeatmap({"w": torch.ones(2)})
    with pytest.raises(cw.CheckpointError, match="effective_rank"):
        cw.LoraExpertHeatmap(stacked(), metric="rank")
    with pytest.raises(cw.CheckpointError, match="no base"):
        cw.LoraExpertHeatmap(stacked()).export("merged")


def test_the_twin_draws_the_same_picture_and_marks(tmp_path):
    path = cw.samples.moe_lora(tmp_path)
    ax = cw.plots.lora_heatmap(path, metric="zero", matrix="B")
    expected = picture(cw.LoraExpertHeatmap(path), metric="zero", matrix="B")["values"]
    np.testing.assert_array_equal(ax.images[0].get_array(), expected)
    marks = {each.get_label(): each.get_offsets().tolist() for each in ax.collections}
    assert marks == {"dead (1)": [[5, 2]], "non-finite (8)": [[expert, 0] for expert in range(17, 25)]}
    pyplot.close(ax.figure)
