"""A rule is right, or it has a mark."""

import re
import tracemalloc

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.assist.suggest.structure import batches, structural_links
from ckpt_widgets.assist.suggest.structure.sides import Problem, Side
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Joined

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.CheckpointWarning")


@pytest.mark.parametrize(
    ("shapes", "order"),
    [
        ([(8, 3, 3, 3), (8, 8, 3, 3)], (2, 3, 1, 0)),
        ([(3, 5, 3, 3), (3, 3, 3, 3)], (2, 3, 1, 0)),
        ([(2, 4, 5, 5), (2, 2, 5, 5)], (2, 3, 1, 0)),
        ([(8, 2, 3), (8, 8, 3)], (2, 1, 0)),
        ([(4, 2, 3, 3, 3), (4, 4, 3, 3, 3)], (2, 3, 4, 1, 0)),
    ],
)
def test_a_kernel_with_equal_channels_is_permuted_like_its_sibling(tensors, port, shapes, order):
    source = tensors({f"conv{n + 1}.weight": shape for n, shape in enumerate(shapes)})
    expected = {f"Conv_{n}.kernel": tensor.permute(order) for n, tensor in enumerate(source.values())}
    assert not port(source, expected).wrong
    assert not port(expected, source).wrong


def test_a_kernel_with_equal_channels_and_no_sibling_is_marked(tensors, port):
    source = tensors({"conv.weight": (8, 8, 3, 3)})
    result = port(source, {"conv.kernel": source["conv.weight"].permute(2, 3, 1, 0)})
    assert (result.wrong, result.marked) == (set(), {"conv.kernel"})


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (("0", "2"), ("b", "a")),
        (("lin_b", "lin_a"), ("dense_a", "dense_b")),
        (("w1", "w2", "w3"), ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_mlp_matrices_are_not_crossed_and_transposed_in_silence(tensors, port, ours, theirs):
    shapes = {f"h.{{i}}.ff.{name}.weight": (16, 4) for name in ours} | {f"h.{{i}}.ff.{ours[-1]}.weight": (4, 16)}
    source, names = tensors(shapes | {"h.{i}.attn.q.weight": (4, 4)}), dict(zip(ours, theirs, strict=True))
    expected = {re.sub(r"(?<=ff\.)\w+", lambda name: names[name[0]], key): t for key, t in source.items()}
    result = port(source, expected)
    assert result.wrong <= result.marked
    assert not any("attn" in key for key in result.wrong)


def test_the_numbered_variables_of_a_keras_file_move_with_their_layers(tensors, port):
    expected, source = {}, {}
    for n, (suffix, shape) in enumerate([("", (6, 4)), ("_1", (6, 6)), ("_2", (6, 6))]):
        norm = {f"bn{n}.{leaf}": (6,) for leaf in ("weight", "bias", "running_mean", "running_var")}
        dense, norm = tensors({f"fc{n}.weight": shape, f"fc{n}.bias": (6,)}), tensors(norm)
        expected |= dense | norm
        for name, layer in (("dense", dense), ("batch_normalization", norm)):
            source |= {f"layers.{name}{suffix}.vars.{at}": t.t() for at, t in enumerate(layer.values())}
    assert not port(dict(sorted(source.items())), expected).wrong


def test_a_bias_is_not_taken_from_another_layer(tensors, port):
    source = tensors({"{i}.0.weight": (4, 2, 3, 3), "{i}.1.weight": (4,), "{i}.1.bias": (4,)})
    result = port(source, tensors({"convs.{i}.weight": (4, 2, 3, 3), "convs.{i}.bias": (4,)}))
    plan = result.converter.plan
    assert set(plan[plan["status"] == "missing"]["key"]) == {f"convs.{n}.bias" for n in range(3)}


def test_the_numbered_matrices_of_an_onnx_graph_go_by_the_names_that_it_implies(tensors, port):
    expected = tensors({f"layer.{{i}}.{name}.weight": (4, 4) for name in ("query", "key", "value")})
    stored = cw.Checkpoint({key: tensor.T.contiguous() for key, tensor in expected.items()}).records
    numbers = np.random.default_rng(0).permutation(90)
    records = {
        f"onnx::MatMul_{number}": TensorRecord(each.dtype, each.shape, each.blob, backend="onnx", native_name=key)
        for number, (key, each) in sorted(zip(numbers, stored.items(), strict=False))
    }
    assert not port(cw.Checkpoint(Contents({MAIN_GROUP: records})), expected).wrong


def test_unrelated_layers_that_share_only_a_vague_word_are_marked(tensors, port):
    body = tensors({"bert.layer.{i}.output.dense.weight": (4, 8)})
    source = body | tensors({"cls.transform.dense.weight": (4, 4), "cls.decoder.weight": (50, 4)})
    assert port(source, body | tensors({"bert.pooler.dense.weight": (4, 4)})).marked == {"bert.pooler.dense.weight"}


@pytest.mark.parametrize("name", ["attention.wqkv", "attn.query_key_value", "attn.linear_qkv", "attn.Wqkv", "attn.qkv"])
@pytest.mark.parametrize("rows", [8, 256])
def test_a_fusion_is_cut_as_its_mark_says_and_the_plan_agrees(tensors, port, name, rows):
    apart = tensors({f"h.{{i}}.attn.{part}_proj.weight": (rows, 4) for part in "qkv"})
    fused = tensors({f"h.{{i}}.{name}.weight": (3 * rows, 4)})
    for result in (port(fused, apart), port(apart, fused)):
        assert not result.converter.warnings
        assert ("assumes rows stored head by head" in result.rules) == ("groups=4" in result.rules)


@pytest.mark.parametrize(
    "comment", ["# dequantize?", "# fc | transpose", "^x | drop  # {i+1} | transpose | dequantize"]
)
def test_a_comment_changes_no_suggestion(comment):
    source = {"a.fc.weight": torch.ones(8, 8).to(torch.float8_e4m3fn), "a.fc.weight_scale": torch.tensor(2.0)}
    source["a.up.weight"] = torch.ones(4, 8)
    target = {"b.fc.weight": torch.empty(8, 8, device="meta"), "b.up.weight": torch.empty(8, 4, device="meta")}
    plain = cw.Converter(source, target).suggest()
    assert "dequantize" in plain
    assert cw.Converter(source, target, comment).suggest() == f"{comment}\n{plain}"


def test_numbered_blocks_move_whole_and_then_their_layers(tensors, port):
    source, expected = {}, {}
    blocks = [(stage, block) for stage, depth in enumerate([2, 3, 2, 4]) for block in range(depth)]
    for n, (stage, block) in enumerate(blocks, 1):
        for at, (conv, norm) in enumerate([("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")]):
            for place, name, shape in ((0, conv, (n + 1, at + 2, 3, 3)), (1, norm, (3 * n + at,))):
                source[f"features.{n}.block.{at}.{place}.weight"] = tensor = torch.randn(shape)
                expected[f"blocks.{stage}.{block}.{name}.weight"] = tensor
    result = port(source, expected, values=True)
    assert not result.wrong
    assert len(result.lines) <= 8
    assert result.converter.plan["rules"].map(len).max() == 2


def test_a_new_head_does_not_spoil_the_rule_for_a_wrapper(tensors, port):
    source = tensors({"module.0.weight": (8, 4), "module.1.weight": (8, 8), "module.2.weight": (1000, 8)})
    result = port(source, tensors({"0.weight": (8, 4), "1.weight": (8, 8), "2.weight": (10, 8)}))
    assert result.lines == ["^module.2 | drop", "^module ->"]


def test_a_key_that_fits_stays_though_its_weight_does_not(tensors, port):
    source = tensors({"stem.weight": (8, 3, 1, 1), "stem.bias": (8,)})
    assert port(source, source | tensors({"stem.weight": (8, 1, 1, 1)})).wrong == {"stem.weight"}


def test_a_fused_tensor_joined_from_ranks_is_cut_rank_by_rank(tensors, port):

    apart = tensors({"mlp.gate_proj.weight": (8, 3), "mlp.up_proj.weight": (8, 3)})
    whole = torch.cat([tensor.view(2, 4, 3) for tensor in apart.values()], 1).reshape(16, 3)
    source = cw.Checkpoint({"mlp.gate_up_proj.weight": whole})
    source.contents.joined[source.records["mlp.gate_up_proj.weight"]] = Joined(axis=0, pieces=2)
    assert not port(source, apart).wrong


def unpatterned(count, seed):
    letters = np.random.default_rng(seed).choice(list("abcdefghijklmnopqrstuvwxyz"), (count, 2, 7))
    return {
        f"{''.join(a)}.{''.join(b)}.weight": TensorRecord("float32", (2, n % 3 + 2)) for n, (a, b) in enumerate(letters)
    }


@pytest.mark.slow
def test_memory_is_linear_in_keys_that_share_no_pattern(monkeypatch):

    monkeypatch.setattr(batches, "_MOST_FAMILIES", 15)
    monkeypatch.setattr(batches, "_BATCH", 15)
    peaks = []
    for count in (30, 120):
        tracemalloc.start()
        links = structural_links(Problem(Side(unpatterned(count, 1)), Side(unpatterned(count, 2))), [])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert all(link.grounds.check for link in links)
    assert peaks[1] < 5 * peaks[0]


def test_very_many_different_names_still_find_their_namesakes(monkeypatch):
    monkeypatch.setattr("ckpt_widgets.assist.suggest.structure.batches._MOST_FAMILIES", 20)
    source = unpatterned(60, 1)
    target = {f"net.{key}": record for key, record in sorted(source.items())}
    sides = (cw.Checkpoint(Contents({MAIN_GROUP: records})) for records in (source, target))
    assert cw.Converter(*sides).suggest() == "^ -> net\n"
