"""A head that the source's file leaves out, when the rules change the embedding or the head."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpt_widgets as cw

pytestmark = pytest.mark.filterwarnings("error::ckpt_widgets.core.errors.CheckpointWarning")

EMBEDDING = torch.arange(24.0).reshape(6, 4)
DOUBLINGS = [
    {"rules": "wte | scale 2"},
    {"rules": "^ | cast float64 | cast float32\nwte | scale 2"},
    {"transfer_weight": lambda key, weight: weight * 2 if "wte" in key else weight},
]


@pytest.fixture
def source(tmp_path):
    save_file({"wte.weight": EMBEDDING}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": True}))
    return tmp_path


def language_model(*, tied):
    model = nn.ModuleDict({"wte": nn.Embedding(6, 4), "lm_head": nn.Linear(4, 6, bias=False)})
    if tied:
        model.lm_head.weight = model.wte.weight
    return model


@pytest.mark.parametrize("doubling", DOUBLINGS)
@pytest.mark.parametrize("tied", [True, False])
def test_the_head_follows_the_embedding_only_where_the_target_ties_them(source, doubling, tied):
    model = language_model(tied=tied)
    model.load_state_dict(cw.Converter(source, model, **doubling).state_dict())
    assert torch.equal(model.wte.weight, EMBEDDING * 2)
    assert torch.equal(model.lm_head.weight, EMBEDDING * (2 if tied else 1))


def test_a_rule_on_a_tied_head_alone_is_not_ignored(source):
    with pytest.warns(UserWarning, match="different values"):
        cw.Converter(source, language_model(tied=True), "lm_head | scale 2").state_dict()


@pytest.mark.parametrize(("ops", "stays_tied"), [("copy", True), ("copy | scale 1", True), ("copy | scale 2", False)])
def test_an_exported_config_does_not_tie_a_head_with_its_own_values(source, ops, stays_tied):
    report = cw.Converter(source, rules=f"wte -> lm_head | {ops}").export(source / "out", progress=False)
    assert json.loads((source / "out" / "config.json").read_text())["tie_word_embeddings"] is stays_tied
    assert any("no longer ties" in note for note in report.notes) is not stays_tied
