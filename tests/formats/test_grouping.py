import pytest
import torch

import ckpt_widgets as cw

WEIGHTS = {"conv.weight": torch.ones(2, 2), "conv.bias": torch.ones(2)}
OPTIMIZER = {"state": {0: {"exp_avg": torch.zeros(2, 2)}}, "param_groups": [{"lr": 0.1}]}


@pytest.fixture(params=["live", "saved"])
def open_tree(request, tmp_path):
    def open_tree(tree, **options):
        torch.save(tree, tmp_path / "run.pt")
        return cw.Checkpoint(tree if request.param == "live" else tmp_path / "run.pt", **options)

    return open_tree


@pytest.mark.parametrize("name", ["state_dict", "model", "module", "model_state_dict", "net", "my_generator"])
def test_a_training_checkpoint_opens_on_its_weights(open_tree, name):
    checkpoint = open_tree({"epoch": 3, "optimizer": OPTIMIZER, "ema": WEIGHTS, name: WEIGHTS})
    assert list(checkpoint) == list(WEIGHTS)
    assert list(checkpoint.groups) == [name, "optimizer", "ema"]
    assert checkpoint.meta == {"epoch": 3, "optimizer": {"param_groups": [{"lr": 0.1}]}}
    assert list(checkpoint.groups["optimizer"]) == ["state.0.exp_avg"]


def test_peers_flatten_with_dots_and_open_by_path(open_tree):
    tree = {"encoder": WEIGHTS, "decoder": [WEIGHTS], "optimizer": OPTIMIZER}
    assert list(open_tree(tree)) == [f"{part}.{key}" for part in ("encoder", "decoder.0") for key in WEIGHTS]
    assert list(open_tree(tree, group="decoder.0")) == list(WEIGHTS)
    with pytest.raises(cw.CheckpointError, match=r"no group 'ema'\. Pick one of: state_dict, optimizer"):
        open_tree(tree, group="ema")


def test_weights_beside_a_model_entry_stay_with_it(open_tree):
    assert list(open_tree({"model": WEIGHTS, "head.weight": torch.ones(1)}))[-2:] == ["model.conv.bias", "head.weight"]


def test_half_a_model_never_opens_without_a_word(open_tree):
    assert "lm_head.weight" in open_tree({"model": WEIGHTS, "lm_head": {"weight": torch.ones(1)}})
    checkpoint = open_tree({"model": WEIGHTS, "discriminator": WEIGHTS, "epoch": 1})
    assert list(checkpoint) == list(WEIGHTS) and "more under 'discriminator'" in checkpoint.problems[0]


def test_loose_tensors_of_a_run_are_a_group(open_tree):
    checkpoint = open_tree({"model": {"state_dict": WEIGHTS}, "best_loss": torch.tensor(0.5)})
    assert list(checkpoint) == list(WEIGHTS)
    assert checkpoint.groups["other"]["best_loss"] == 0.5


@pytest.mark.parametrize("spelling", ["ema_a_conv_weight", "model_ema.convweight", "ema.module.a.conv.weight"])
def test_averaged_copies_among_the_weights_are_a_group(open_tree, spelling):
    checkpoint = open_tree({"state_dict": {"a.conv.weight": torch.ones(2, 2), spelling: torch.zeros(2, 2)}})
    assert checkpoint.frame["params"].sum() == 4
    assert torch.equal(checkpoint.groups["ema"]["a.conv.weight"], torch.zeros(2, 2))


def test_a_layer_that_is_only_named_ema_stays(open_tree):
    assert len(open_tree({"ema.gate.weight": torch.ones(3), "fc.weight": torch.ones(3)})) == 2


def test_keys_that_flatten_alike_are_both_kept(open_tree):
    checkpoint = open_tree({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}})
    assert [float(tensor) for tensor in checkpoint.values()] == [1, 0]
    assert "flatten to a.b" in checkpoint.problems[0]


@pytest.mark.parametrize(
    "run",
    [
        {"model": None, "ema": WEIGHTS, "best_fitness": torch.ones(1), "optimizer": OPTIMIZER},
        {"generator": WEIGHTS, "optimizer": OPTIMIZER, "loss": torch.tensor(0.5), "rng_state": torch.ones(9)},
        {"netG": WEIGHTS, "optG": OPTIMIZER},
        {"state": WEIGHTS, "history": {"loss": [torch.tensor(0.5)]}, "epoch": 1},
        {"state_dict": WEIGHTS, "val.loss": torch.tensor(0.5), "pos_weight": torch.ones(3), "epoch": 1},
        {"checkpoint": {"model": WEIGHTS, "optimizer": OPTIMIZER}},
    ],
)
def test_the_state_of_a_run_is_never_taken_for_weights(open_tree, run):
    assert list(open_tree(run)) == list(WEIGHTS)


def test_an_optimizer_at_any_depth_is_not_counted(open_tree):
    for tree, path in (((WEIGHTS, OPTIMIZER), "1"), ({"g": {"model": WEIGHTS, "adam": OPTIMIZER}}, "g.adam")):
        checkpoint = open_tree(tree)
        assert len(checkpoint) == len(WEIGHTS) and list(checkpoint.groups[path]) == ["state.0.exp_avg"]


def test_a_learnt_scalar_stays_with_its_model(open_tree):
    assert "logit_scale" in open_tree({"encoder": WEIGHTS, "logit_scale": torch.tensor(2.0), "epoch": 1})


@pytest.mark.parametrize("spelling", ["net_ema.conv.weight", "ema.ema_model.conv.weight", "ema.shadow_params.0"])
def test_averaged_copies_of_wrapper_libraries_are_not_counted(open_tree, spelling):
    checkpoint = open_tree({"state_dict": {"net.conv.weight": torch.ones(2, 2), spelling: torch.zeros(2, 2)}})
    assert list(checkpoint) == ["net.conv.weight"] and len(checkpoint.groups["ema"]) == 1
