"""Fields of a config that depend on the order of layers, on the number of experts or on the rows of tokens."""

import json

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.model.config_fit.check import config_mismatches
from tests.export.test_ledger import LLAMA, config_in, export, folder_with, llama_weights

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.CheckpointWarning")

WITHOUT_FIRST = "layers.0 | drop\nlayers.{i} -> layers.{i-1}"


def exported(tmp_path, rules, fields, tensors=None, files=None):
    report = export(folder_with(tmp_path / "in", files or {}, tensors, LLAMA | fields), tmp_path / "out", rules)
    return config_in(report.path), " ".join(report.notes)


@pytest.mark.parametrize("name", ["layer_types", "attention_window"])
@pytest.mark.parametrize(("rules", "order"), [("layers.{i} -> layers.{2-i}", "cba"), (WITHOUT_FIRST, "bc")])
def test_a_list_by_layer_follows_the_layers(tmp_path, name, rules, order):
    assert exported(tmp_path, rules, {name: list("abc")})[0][name] == list(order)


def test_a_list_of_layer_numbers_is_named(tmp_path):
    config, notes = exported(tmp_path, WITHOUT_FIRST, {"fullatt_block_indexes": [0, 1, 2]})
    assert config["fullatt_block_indexes"] == [0, 1, 2] and "fullatt_block_indexes in config.json may be stale" in notes


def test_whispers_alignment_heads_are_named(tmp_path):
    tensors = {f"model.decoder.layers.{n}.fc.weight": torch.ones(2, 2) for n in range(3)}
    files = {"generation_config.json": json.dumps({"alignment_heads": [[2, 0]]})}
    assert "alignment_heads in" in exported(tmp_path, "layers.2 | drop", {"decoder_layers": 3}, tensors, files)[1]


def test_a_dropped_layer_of_another_sort_is_not_missed(tmp_path):
    tensors = llama_weights() | {"model.layers.0.conv.weight": torch.ones(2, 2)}
    assert "make up" not in exported(tmp_path, WITHOUT_FIRST, {}, tensors)[1]


@pytest.mark.parametrize(
    ("router_rule", "stale"), [("gate | slice 0 0:2", "num_experts_per_tok, n_group"), ("", "num_local_experts")]
)
def test_the_routing_of_fewer_experts_is_named(tmp_path, router_rule, stale):
    block = {f"experts.{n}.w1.weight": (6, 4) for n in range(4)} | {"gate.weight": (4, 4)}
    tensors = llama_weights() | {f"model.layers.0.block_sparse_moe.{key}": torch.ones(block[key]) for key in block}
    fields = {"num_local_experts": 4, "num_experts_per_tok": 3, "n_group": 2}
    _, notes = exported(tmp_path, "experts.{e} | where e>=2 | drop\n" + router_rule, fields, tensors)
    assert f"{stale} in config.json may be stale" in notes


@pytest.mark.parametrize(("op", "has_moved"), [("prepend 0 2", True), ("slice 0 2:10", True), ("slice 0 0:8", False)])
def test_token_ids_are_named_once_their_rows_have_moved(tmp_path, op, has_moved):
    _, notes = exported(tmp_path, "{embed_tokens,lm_head} | " + op, {"eos_token_id": 3})
    assert ("eos_token_id in config.json may be stale" in notes) == has_moved


@pytest.mark.parametrize(
    ("field", "value", "shapes"),
    [
        ("depths", [2], {"stages.0.layers.0.fc.weight": (2, 2)}),
        ("num_mel_bins", 128, {"encoder.conv1.weight": (4, 80, 3)}),
        ("cross_attention_dim", 20, {"block.attn2.to_k.weight": (4, 12)}),
        ("tie_word_embeddings", False, {"wte.weight": (12, 4), "h.0.attn.c_attn.bias": (12,)}),
    ],
)
def test_a_field_that_contradicts_the_weights_is_found(tmp_path, field, value, shapes):
    config = {"architectures": ["SomeLMHeadModel"], "tie_word_embeddings": True, field: value}
    folder = folder_with(tmp_path, {}, {key: torch.ones(shape) for key, shape in shapes.items()}, config)
    assert [each.field.partition(".")[0] for each in config_mismatches(cw.Checkpoint(folder))] == [field]
