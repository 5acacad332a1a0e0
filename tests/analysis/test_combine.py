import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets import combine


def model(seed, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    tensors = {"embed_tokens.weight": torch.randn(700, 900), "norm.bias": torch.randn(5), "gain": torch.randn(())}
    return {key: value.to(dtype) for key, value in tensors.items()} | {"steps": torch.tensor(seed)}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("weights", [None, [1, 1, -1]])
def test_the_sum_is_taken_wide_and_rounded_once(dtype, weights):
    models, wide = [model(seed, dtype) for seed in (1, 2, 3)], torch.promote_types(dtype, torch.float32)
    result = combine(models, weights)
    for key in ("embed_tokens.weight", "norm.bias", "gain"):
        expected = sum(each[key].to(wide) * w for each, w in zip(models, weights or [1 / 3] * 3, strict=True))
        assert torch.equal(result[key], expected.to(dtype))
    assert result["steps"] == 1


def test_a_mask_is_not_summed():
    mask = {"attn.causal_mask": torch.full((4, 4), -torch.inf).triu(1)}
    assert torch.equal(combine([mask] * 3, [1, 1, -1])["attn.causal_mask"], mask["attn.causal_mask"])


def test_the_folder_is_the_first_sources_and_ties_stay_across_formats(tmp_path):
    first, second = model(1), model(2)
    (tmp_path / "a").mkdir()
    save_file(first, tmp_path / "a/model.safetensors")
    (tmp_path / "a/config.json").write_text(json.dumps({"tie_word_embeddings": True}))
    (tmp_path / "a/tokenizer.json").write_text("{}")
    torch.save(second | {"lm_head.weight": second["embed_tokens.weight"]}, tmp_path / "b.pt")
    cw.Converter(combine([tmp_path / "a", tmp_path / "b.pt"])).export(tmp_path / "out", progress=False)
    assert {"config.json", "tokenizer.json"} <= {path.name for path in (tmp_path / "out").iterdir()}
    written = load_file(tmp_path / "out/model.safetensors")
    other_way = combine([tmp_path / "b.pt", tmp_path / "a"])
    assert written.keys() == first.keys()
    assert other_way.records["lm_head.weight"].identity == other_way.records["embed_tokens.weight"].identity
    assert torch.equal(other_way["lm_head.weight"], written["embed_tokens.weight"])
    assert other_way != cw.Checkpoint(tmp_path / "b.pt")


def test_a_tie_that_one_source_lacks_is_not_forced_on_it():
    one = torch.ones(2, 2)
    result = combine([{"a": one, "b": one}, {"a": one, "b": 3 * one}])
    assert (result["a"][0, 0], result["b"][0, 0]) == (1, 2)


ONES = {"w": torch.ones(2, 2)}
PACKED = {"l.weight": torch.ones(2, 2, dtype=torch.int8), "l.weight_scale": torch.ones(2, 1)}


@pytest.mark.parametrize(
    ("sources", "weights", "cause"),
    [
        ([ONES, {"v": torch.ones(2, 2)}], None, "source 2 .* lacks w and has the extra v"),
        ([ONES, {"w": torch.ones(2, 1)}], None, r"w is float32 \[2, 1\], not float32 \[2, 2\]"),
        ([ONES, {"w": torch.ones(2, 2).long()}], None, "w is int64"),
        ([PACKED, PACKED], None, "l.weight is quantized"),
        ([ONES, ONES], [1], "2 sources and 1 weight"),
        ([ONES, ONES], [1, float("nan")], "finite numbers"),
        ([ONES, ONES], 0.5, "finite numbers"),
        ([], None, "at least one"),
        ("run", None, "list of sources"),
    ],
)
def test_what_does_not_add_up_is_refused(sources, weights, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        combine(sources, weights)


def test_an_overflow_is_named_and_a_nan_that_was_there_is_kept():
    with pytest.raises(cw.CheckpointError, match="sum of w overflows float16"):
        combine([{"w": torch.full((3,), 6e4).half()}] * 2, [1, 1])["w"]
    assert combine([{"w": torch.tensor([torch.nan, 1])}, {"w": torch.ones(2)}])["w"].isnan().tolist() == [True, False]
