import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.model.optimizer import optimizer_groups


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2))


def stepped(model, optimizer):
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    return optimizer


def names(checkpoint):
    (group,) = optimizer_groups(checkpoint.contents)
    frame = checkpoint.groups[group].frame
    return {int(key.split(".")[-2]): name for key, name in frame["parameter"].items()}


def truth(model, optimizer):
    keys = {each: key for key, each in model.named_parameters()}
    flat = [each for group in optimizer.param_groups for each in group["params"]]
    return {index: keys[each] for index, each in enumerate(flat) if each in optimizer.state}


def reopened(tmp_path, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "run.pt")
    return cw.Checkpoint(tmp_path / "run.pt")


@pytest.mark.parametrize("kind", ["Adam", "Adagrad", "Adafactor", "RMSprop"])
@pytest.mark.parametrize("grouping", ["one", "by axes", "named and reversed"])
def test_entries_are_named_by_record_or_by_order_and_shapes(tmp_path, kind, grouping):
    model = network()
    parameters = {
        "one": model.parameters(),
        "by axes": [{"params": [each for each in model.parameters() if each.ndim == axes]} for axes in (2, 1)],
        "named and reversed": list(model.named_parameters())[::-1],
    }[grouping]
    optimizer = stepped(model, getattr(torch.optim, kind)(parameters))
    checkpoint = reopened(tmp_path, model, optimizer)
    assert names(checkpoint) == truth(model, optimizer) and "parameter" not in checkpoint.frame


def test_a_frozen_parameter_keeps_its_place(tmp_path):
    model = network()
    model[2].requires_grad_(False)
    optimizer = stepped(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    assert names(reopened(tmp_path, model, optimizer)) == truth(model, optimizer)


def test_two_readings_are_unknown_until_the_live_objects_settle_them(tmp_path):
    model = network()
    optimizer = stepped(model, torch.optim.Adam([model[3].weight, model[4].weight]))
    assert names(reopened(tmp_path, model, optimizer)) == {0: "unknown", 1: "4.weight"}
    assert names(cw.Checkpoint({"model": model, "optimizer": optimizer})) == {0: "3.weight", 1: "4.weight"}


def test_the_sorted_keys_of_safetensors_are_not_taken_for_the_model_s_order(tmp_path):
    layers = [nn.ParameterDict([("v", torch.ones(2)), ("k", torch.ones(2)), ("up", torch.ones(3))]) for _ in range(11)]
    model = nn.ModuleList(layers)
    optimizer = stepped(model, torch.optim.Adam(model.parameters()))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    expected = {index: key if key.endswith("up") else "unknown" for index, key in truth(model, optimizer).items()}
    assert names(cw.Checkpoint(tmp_path)) == expected


@pytest.mark.slow
def test_transformers_knows_the_order_of_a_trainer_s_folder(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    groups = [{"params": [each for each in model.parameters() if each.ndim == axes]} for axes in (2, 1)]
    optimizer = stepped(model, torch.optim.AdamW(groups))
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert names(cw.Checkpoint(tmp_path)) == truth(model, optimizer)


@pytest.mark.parametrize("entry", ["optimizer.state.0.{}", "state.0.{}", "optim.fc.weight.{}", "fc.weight.{}"])
def test_entries_among_flat_keys_are_a_group(tmp_path, entry):
    state = {entry.format("exp_avg"): torch.ones(2, 3), entry.format("step"): torch.tensor(1.0)}
    save_file({"fc.weight": torch.ones(2, 3), "fc.bias": torch.ones(2), **state}, tmp_path / "run.safetensors")
    checkpoint = cw.Checkpoint(tmp_path / "run.safetensors")
    assert checkpoint.frame["params"].sum() == 8
    (group,) = optimizer_groups(checkpoint.contents)
    assert checkpoint.groups[group].frame["parameter"].tolist() == ["fc.weight"] * 2


@pytest.mark.slow
def test_paddle_s_moments_spell_their_parameter(tmp_path):
    paddle = pytest.importorskip("paddle")
    model = paddle.nn.Linear(2, 2)
    optimizer = paddle.optimizer.Adam(parameters=model.parameters())
    model(paddle.ones([1, 2])).sum().backward()
    optimizer.step()
    paddle.save(model.state_dict(), str(tmp_path / "model.pdparams"))
    paddle.save(optimizer.state_dict(), str(tmp_path / "model.pdopt"))
    column = cw.Checkpoint(tmp_path).groups["model.pdopt"].frame["parameter"]
    assert len(column) and all(name == ("weight" if ".w_" in key else "bias") for key, name in column.items())
