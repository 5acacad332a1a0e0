import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.analysis.diff import summarize_diff
from ckpt_widgets.analysis.diff.tree import DiffTree
from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.scanning import batches


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def compare(a, b):
    return cw.diff({"w": a}, {"w": b}).loc["w"]


def test_every_status_across_formats(tmp_path):
    w = randn(4, 6)
    torch.save({"state_dict": {"same": w, "changed": w, "reshaped": w, "removed": w}}, tmp_path / "a.pt")
    after = {"added": w, "changed": w + randn(4, 6, seed=1), "reshaped": w.reshape(3, 8), "same": w.double()}
    save_file({key: value.clone() for key, value in after.items()}, tmp_path / "b.safetensors")
    frame = cw.diff(tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert list(frame.index) == list(frame["status"]) == ["same", "changed", "reshaped", "removed", "added"]
    assert frame.loc["same", ["max_abs", "rel_l2", "cosine"]].tolist() == [0, 0, 1]
    assert frame.loc["reshaped":, ["max_abs", "rel_l2", "cosine"]].isna().all(axis=None)
    assert summarize_diff(frame) == "5 tensors: 1 changed, 1 reshaped, 1 added, 1 removed, 1 same."


@pytest.mark.parametrize("is_view", [False, True])
def test_figures_agree_with_float64_across_blocks_and_tasks(tmp_path, monkeypatch, is_view):
    monkeypatch.setattr(batches, "TASK_BYTES", 5 * 2**20)
    a = randn(1100, 1301)
    b = a.clone()
    b[700:] += 0.1 * randn(400, 1301, seed=1)
    torch.save({"w": a}, tmp_path / "a.pt")
    torch.save({"w": b.T.contiguous().T if is_view else b}, tmp_path / "b.pt")
    row = cw.diff(tmp_path / "a.pt", tmp_path / "b.pt").loc["w"]
    a, b = a.double().flatten(), b.double().flatten()
    expected = [(b - a).abs().max(), (b - a).norm() / a.norm(), a @ b / a.norm() / b.norm(), (a != b).sum()]
    assert row[["max_abs", "rel_l2", "cosine", "differing"]].tolist() == pytest.approx([*map(float, expected)], 1e-11)
    assert row["relation"] == ""


@given(arrays(np.float32, (2, 5), elements=st.sampled_from([0.0, -0.0, 1.0, 2.0**-149, np.nan, np.inf, -np.inf])))
def test_same_means_equal_values(pair):
    a, b = pair
    assert (compare(a, b)["status"] == "same") == np.array_equal(a, b, equal_nan=True)
    assert compare(a, a.astype(np.float64))["status"] == "same"


@pytest.mark.parametrize("dtype", NUMPY)
def test_one_flipped_bit_shows_in_every_dtype(dtype):
    raw = np.zeros(8 * NUMPY[dtype].itemsize, np.uint8)
    flipped = raw.copy()
    flipped[0] = 1
    row = compare(raw.view(NUMPY[dtype]), flipped.view(NUMPY[dtype]))
    assert (row["status"], row["differing"], row["max_abs"] > 0) == ("changed", 1, True)


def test_integers_beyond_float64_are_compared_exactly():
    row = compare(np.array([2**62, -(2**62)]), np.array([2**62 + 1, -(2**62)]))
    assert (row["status"], row["max_abs"]) == ("changed", 1)
    assert compare(np.array([2**62 + 1]), np.array([2.0**62]))["status"] == "changed"
    assert compare(np.array([2**63], np.uint64), np.array([2.0**63]))["status"] == "same"


def test_extreme_and_complex_values():
    assert compare(np.array([3e200, 0]), np.array([3e200, 4e200]))["rel_l2"] == pytest.approx(4 / 3)
    assert compare(np.array([1j, 0]), np.array([1j, 3 + 4j]))["max_abs"] == 5
    assert compare(np.array([1j, 2]), np.array([-1j, 2]))["status"] == "changed"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "relation", "amount"),
    [
        (lambda w: w + 1, "offset", 1),
        (lambda w: w - 0.25, "offset", -0.25),
        (lambda w: w * 0.3, "factor", 0.3),
        (lambda w: -w, "factor", -1),
        (lambda w: w * 0, "factor", 0),
        (lambda w: w.T, "transposed", np.nan),
        (lambda w: w * 2 + 1, "", np.nan),
        (lambda w: w.flip(0), "", np.nan),
        (lambda w: torch.where(w == w[-1, -1], 5, w * 2), "", np.nan),
    ],
)
def test_simple_causes_are_named(dtype, change, relation, amount):
    w = randn(300, 300).to(dtype)
    w[0, :3] = 0
    row = compare(w, change(w))
    assert (row["status"], row["relation"]) == ("changed", relation)
    assert row["amount"] == pytest.approx(amount, nan_ok=True, rel=0, abs=0)


def test_casts_transposes_and_small_steps():
    w = randn(40, 30) * 0.01
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        assert compare(w, w.to(dtype))["relation"] == compare(w.to(dtype), w)["relation"] == "rounding"
    assert compare(w, (w * 3).bfloat16())[["relation", "amount"]].tolist() == ["factor", 3]
    assert compare(w, w.T.half())[["status", "relation"]].tolist() == ["reshaped", "transposed"]
    assert compare(w, w.reshape(30, 40))["relation"] == ""
    assert compare(w, w.nextafter(w + 1))["relation"] == ""
    assert compare(torch.ones(9), torch.zeros(9))[["relation", "amount"]].tolist() == ["offset", -1]
    assert compare(torch.tensor(5), torch.tensor(9))["relation"] == ""


def test_a_new_nan_is_the_largest_change():
    a = randn(5)
    row = compare(a, a.index_fill(0, torch.tensor(2), torch.nan))
    assert row[["status", "relation", "max_abs", "rel_l2"]].tolist() == ["changed", "non-finite", np.inf, np.inf]


def test_a_quantized_weight_is_compared_in_real_numbers():
    w = randn(16, 16) * 0.01
    scale = w.abs().max() / 448
    frame = cw.diff({"fc.weight": w}, {"fc.weight": (w / scale).to(torch.float8_e4m3fn), "fc.weight_scale": scale})
    assert frame.loc["fc.weight", "rel_l2"] < 0.05
    assert frame.loc["fc.weight", "dtype_b"] == "float8_e4m3fn, dequantized"


def test_empty_sides_and_absent_values():
    assert compare(torch.ones(0, 3), torch.ones(0, 3).half())["status"] == "same"
    assert "No key is on both sides" in summarize_diff(cw.diff({"a": torch.ones(1)}, {"b": torch.ones(1)}))
    with pytest.raises(cw.CheckpointError, match="no values to compare"):
        cw.diff(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, device="meta"))


def test_through_rules():
    w = randn(4, 4)
    converter = cw.Converter({"old.fc.weight": w}, rules="^old -> new\nweight | transpose")
    assert cw.diff(converter.checkpoint(), {"new.fc.weight": w.T.contiguous()})["status"].tolist() == ["same"]
    assert cw.diff(converter.checkpoint(), {"new.fc.weight": w})["relation"].tolist() == ["transposed"]


def test_the_tree_adds_up():
    a = {f"model.layers.{n}.{name}": randn(3, seed=n) for n in (10, 2) for name in ("w", "b")} | {"model": randn(1)}
    b = a | {"model.layers.10.w": a["model.layers.10.w"] + 0.5, "head.fc.w": randn(2)}
    tree = DiffTree(cw.diff(a, b))
    paths = [node.path for node in tree.visible(tree.first_open)]
    assert paths == [
        *("head.fc.w", "model", "model.layers.", "model.layers.2."),
        *("model.layers.10.", "model.layers.10.b", "model.layers.10.w"),
    ]
    layers = tree.module("model.layers.")
    before = torch.cat([value for key, value in a.items() if "layers" in key])
    assert (layers.counts["changed"], layers.counts["same"]) == (1, 3)
    assert [layers.rel_l2, layers.max_abs] == pytest.approx([0.5 * 3**0.5 / before.norm().item(), 0.5], 1e-6)
    assert tree.module("model.layers.2.").rel_l2 == 0


def test_a_quantized_weight_changes_with_its_scale():
    a = {"fc.weight": randn(4, 4).to(torch.float8_e4m3fn), "fc.weight_scale": torch.tensor(1.0)}
    row = cw.diff(a, a | {"fc.weight_scale": torch.tensor(2.0)}).loc["fc.weight"]
    assert (row["status"], row["relation"], row["amount"]) == ("changed", "factor", 2)
    assert set(cw.diff(a, dict(a))["status"]) == {"same"}


def test_a_weight_that_cannot_be_unpacked_changes_with_its_scale_too():
    a = {"fc.W_q": torch.ones(4, 4, dtype=torch.uint8), "fc.scale": torch.ones(4)}
    frame = cw.diff(a, a | {"fc.scale": torch.full((4,), 2.0)})
    assert frame.loc["fc.W_q", "status"] == "changed" and np.isnan(frame.loc["fc.W_q", "rel_l2"])
    assert "2 changed" in summarize_diff(frame)


def test_a_few_values_that_move_by_one_step_are_no_offset():
    a = torch.ones(128, dtype=torch.bfloat16)
    b = a.clone()
    b[:20] += 2**-7
    assert compare(a, b)[["status", "relation"]].tolist() == ["changed", ""]


@pytest.mark.parametrize("size", [1.0, 0.02])
def test_values_that_go_both_ways_are_no_offset_and_no_factor(size):
    a = torch.full((128,), 1.5 * size).bfloat16()
    a[0] = size / 2
    steps = torch.ones(128, dtype=torch.int16)
    steps[0], steps[-20:] = 2, -1
    b = (a.view(torch.int16) + steps).view(torch.bfloat16)
    assert compare(a, b)[["status", "relation"]].tolist() == ["changed", ""]


def test_rounding_is_exact():
    gain = 1 + randn(64) * 0.1
    assert compare(gain, gain.bfloat16().float())["relation"] == "rounding"
    assert compare(gain, (gain + 0.002 * randn(64, seed=1)).bfloat16())["relation"] == ""


def test_a_filter_changes_no_verdict_of_a_module():
    a = {f"h.{n}.{name}": randn(8, seed=n) for n in (0, 1, 10) for name in "abc"}
    b = {key: value.bfloat16() for key, value in (a | {"h.1.c": a["h.1.c"] * 2}).items()}
    frame = cw.diff(a, b)
    tree = DiffTree(frame, (frame["relation"] == "rounding").to_numpy())
    assert [tree.module(f"h.{n}.").is_frozen for n in (0, 1, 10)] == [True, False, True]
    assert tree.module("h.1.") == DiffTree(frame).module("h.1.")
    assert tree.module("h.1.").counts == {"changed": 1, "rounding": 2}
    assert summarize_diff(frame).startswith("9 tensors: 1 changed, 8 changed only by rounding.")


@pytest.mark.parametrize("head", [lambda w: w, torch.clone])
def test_a_tied_key_or_a_dropped_mask_is_no_change(head):
    w = randn(6, 4)
    old = {"wte.weight": w, "h.0.attn.bias": torch.ones(1, 1, 4, 4).tril().bool()}
    new = {"wte.weight": w, "lm_head.weight": head(w)}
    for frame in (cw.diff(old, new), cw.diff(new, old)):
        assert set(frame["status"]) == {"same"}
        assert frame["relation"].to_dict() == {"wte.weight": "", "h.0.attn.bias": "mask", "lm_head.weight": "tied"}
        assert "leaves out 1 tied key and 1 mask" in summarize_diff(frame)


def test_a_head_of_its_own_or_a_pruning_mask_is_a_change():
    w = randn(6, 4)
    frame = cw.diff({"wte.weight": w, "attn.weight_mask": torch.ones(4, 4)}, {"wte.weight": w, "lm_head.weight": -w})
    assert frame["status"].tolist() == ["same", "removed", "added"]
    trained = w + 1
    frame = cw.diff({"wte.weight": w}, {"wte.weight": trained, "lm_head.weight": trained})
    assert frame["status"].tolist() == ["changed", "changed"]


def test_a_cast_that_wipes_a_tensor_out_is_no_rounding():
    before = {"small": torch.full((4, 4), 1e-5), "usual": torch.full((4, 4), 0.3)}
    found = cw.diff(before, {key: each.to(torch.float8_e4m3fn) for key, each in before.items()})
    assert (found["relation"] == "rounding").to_dict() == {"small": False, "usual": True}
