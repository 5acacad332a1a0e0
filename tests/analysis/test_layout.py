import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.analysis.layout import layout_frame, summarize_layouts
from ckpt_widgets.checks import check_dimensions


@pytest.fixture
def saved(tmp_path):
    def save(contents):
        torch.save(contents, tmp_path / "m.pt")
        return cw.Checkpoint(tmp_path / "m.pt")

    return save


def counting(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def test_verdicts(saved):
    frame = layout_frame(
        saved(
            {
                "plain": torch.full((2, 3, 4), torch.nan),
                "transposed": counting(2, 4, 3).transpose(1, 2),
                "permuted": counting(2, 3, 4).permute(2, 0, 1),
                "channels": counting(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
                "strided": counting(4, 6)[1:, :3],
                "rows": counting(4, 6)[1:3],
                "broadcast": counting(4).expand(3, 4),
                "thin": counting(1, 5).T,
            }
        )
    )
    assert frame["verdict"].to_dict() == {
        "plain": "contiguous",
        "transposed": "transposed view of a [2, 4, 3] tensor, by .transpose(1, 2)",
        "permuted": "transposed view of a [2, 3, 4] tensor, by .permute(2, 0, 1)",
        "channels": "channels-last view of a [2, 4, 5, 3] tensor, by .permute(0, 3, 1, 2)",
        "strided": "strided slice of a storage of 24 elements, from element 6",
        "rows": "contiguous slice of a storage of 24 elements, from element 6",
        "broadcast": "broadcast of a [1, 4] tensor",
        "thin": "contiguous",
    }
    assert list(frame.index[frame["c_safe"]]) == ["plain", "rows", "thin"]
    assert frame.loc["transposed", ["stride", "expected_stride", "offset"]].tolist() == [(12, 1, 3), (12, 4, 1), 0]
    assert frame.loc["transposed", "c_check"] == (
        "First differs at [0, 0, 1]: the tensor holds 3.0, but base[e*12 + r*4 + c] reads 1.0, from base[1]."
    )
    assert "past the storage's end at [1, 0]" in frame.loc["broadcast", "c_check"]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 6)), min_size=1, max_size=3), st.integers(0, 3), st.data())
def test_the_first_difference_is_what_c_would_meet(axes, offset, data):
    shape, stride = zip(*axes, strict=True)
    size = offset + 1 + sum((count - 1) * step for count, step in axes)
    storage = torch.tensor(data.draw(st.lists(st.sampled_from([0.0, -0.0, torch.nan]), min_size=size, max_size=size)))
    view = storage.as_strided(shape, stride, offset)
    bits, wanted = storage.view(torch.int32)[offset:].tolist(), view.flatten().contiguous().view(torch.int32).tolist()
    first = next((n for n, value in enumerate(wanted) if n >= len(bits) or bits[n] != value), None)
    row = layout_frame({"w": view}).loc["w"]
    assert row["c_safe"] == (first is None)
    if first is not None:
        assert re.search(r"at (\[.*?\])", row["c_check"])[1] == str([*map(int, np.unravel_index(first, shape))])


def test_a_late_difference_and_a_lucky_view(saved):
    late = torch.zeros(1200, 1100)
    late[1199, 1098] = 1
    frame = layout_frame(saved({"late": late.T, "lucky": torch.zeros(3, 4).T}))
    assert frame.loc["late", "c_check"].startswith("First differs at [1098, 1199]")
    assert frame.loc["lucky", "c_safe"] and "only because of these values" in frame.loc["lucky", "c_check"]
    assert not layout_frame({"meta": torch.empty(3, 4, device="meta").T}).loc["meta", "c_safe"]


def test_a_small_view_that_drags_its_storage(saved):
    flat, big = torch.zeros(3000), torch.zeros(1000, 100)
    frame = layout_frame(saved({"q": flat[:1000], "k": flat[1000:2000], "v": flat[2000:], "a": big[0], "b": big[0]}))
    assert frame["unused_nbytes"].tolist() == [0, 0, 0, 399_600, 399_600]
    assert frame.loc["a", "note"].startswith("Drags a storage of 400 kB into the file, of which 400 B is used.")
    assert summarize_layouts(frame) == "Every tensor is contiguous. a, b drag a larger storage into the file."


def dump(**changes):
    sizes = {"expert_num": 8, "hidden_size": 16, "intermediate_size": 24, "num_experts_per_tok": 2}
    shapes = {
        "gate_lora_a": (8, 4, 16),
        "gate_lora_b": (8, 24, 4),
        "down_lora_a": (8, 4, 24),
        "down_lora_b": (8, 16, 4),
    }
    return sizes | {key: torch.ones(shape) for key, shape in shapes.items()} | changes


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"gate_lora_a": torch.ones(1, 4, 16)}, []),
        ({"hidden_size": 32}, [("gate_lora_a", "hidden_size", 32, 16), ("down_lora_b", "hidden_size", 32, 16)]),
        ({"gate_lora_b": torch.ones(8, 16, 4)}, [("gate_lora_b", "intermediate_size", 24, 16)]),
        ({"down_lora_a": torch.ones(7, 4, 24)}, [("down_lora_a", "expert_num", 8, 7)]),
        ({"gate_lora_b": torch.ones(8, 24, 2)}, [("gate_lora_b", "rank", 4, 2)]),
        ({"num_experts_per_tok": 9}, [("", "num_experts_per_tok", 9, 8)]),
        ({"expert_ids": torch.zeros(5, 3, dtype=torch.long)}, [("expert_ids", "num_experts_per_tok", 2, 3)]),
    ],
)
def test_dimensions_of_a_dump(saved, changes, expected):
    frame = check_dimensions(saved(dump(**changes)))
    assert [*frame.loc[~frame["ok"], ["tensors", "name", "stated", "found"]].itertuples(False, None)] == expected
    assert frame["ok"].sum() >= 8


def test_dimensions_of_a_real_moe_against_its_config(tmp_path):
    from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

    widths = {"intermediate_size": 40, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "num_experts_per_tok": 2}
    made = Qwen2MoeForCausalLM(Qwen2MoeConfig(vocab_size=30, hidden_size=16, num_hidden_layers=2, **widths, **heads))
    made.save_pretrained(tmp_path)
    for source in (made, tmp_path):
        frame = check_dimensions(source)
        assert frame["ok"].all() and {"hidden_size", "num_experts", "moe_intermediate_size"} <= set(frame["name"])
    made.config.num_experts = 5
    made.config.save_pretrained(tmp_path)
    assert set(check_dimensions(tmp_path).query("not ok")["name"]) == {"num_experts"}
