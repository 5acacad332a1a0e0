"""A run that is exported whole, with its modules renamed, fused and transposed, goes on as the untouched one does."""

import argparse
import copy
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch import nn

import ckpt_widgets as cw

RULES = "^{q,k,v} -> qkv | concat 0\n^out.weight -> head.kernel | transpose\n^out.bias -> head.bias\n^norm -> bn"
BACK = "^qkv -> {q,k,v} | split 0\n^head.kernel -> out.weight | transpose\n^head.bias -> out.bias\n^bn -> norm"
BATCHES = torch.randn(8, 5, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(4, 4) for _ in range(3))
        self.norm, self.out = nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.double()

    def forward(self, x):
        return self.out(self.norm(self.q(x) * self.k(x).tanh() + self.v(x).sin())).square().mean()


class Fused(nn.Module):
    """With its modules in another order, if `head_first`."""

    def __init__(self, head_first=False):
        super().__init__()
        head = nn.ParameterDict([("kernel", torch.zeros(4, 4)), ("bias", torch.zeros(4))])
        modules = [("qkv", nn.Linear(4, 12)), ("bn", nn.BatchNorm1d(4)), ("head", head)]
        for name, module in modules[::-1] if head_first else modules:
            self.add_module(name, module)
        self.double()

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return (self.bn(q * k.tanh() + v.sin()) @ self.head.kernel + self.head.bias).square().mean()


def two_groups(model):
    matrices, vectors = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], 0.05)


OPTIMIZERS = {
    "Adam": lambda model: torch.optim.Adam(model.parameters(), 0.05, amsgrad=True),
    "SGD": lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
    "NAdam with names": lambda model: torch.optim.NAdam(model.named_parameters(), 0.05),
    "two groups": two_groups,
}


class Run:
    def __init__(self, model, optimizer="Adam"):
        self.model, self.optimizer = model, OPTIMIZERS[optimizer](model)
        self.ema = torch.optim.swa_utils.AveragedModel(model)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5], 0.5)

    def parts(self):
        return {"model": self.model, "ema": self.ema, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def train(self, batches):
        losses = []
        for batch in batches:
            self.optimizer.zero_grad()
            (loss := self.model(batch)).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.ema.update_parameters(self.model)
            losses += [loss.item(), self.ema(batch).item()]
        return losses

    def save(self, path, **others):
        torch.save({name: part.state_dict() for name, part in self.parts().items()} | {"epoch": 3} | others, path)
        return path

    def resume(self, path):
        saved = torch.load(path)
        for name, part in self.parts().items():
            part.load_state_dict(saved[name])
        return self


def trained(model, optimizer="Adam"):
    run = Run(model, optimizer)
    run.train(BATCHES[:3])
    return run


def export(source, path, rules=RULES, target=None, **options):
    return cw.Converter(source, target, rules).export(path, whole=True, progress=False, **options)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("has_target", [False, True])
def test_plain_torch_resumes_there_and_back(tmp_path, optimizer, has_target):
    run = trained(Apart(), optimizer)
    report = export(run.save(tmp_path / "a.pt"), tmp_path / "b.pt", target=Fused(True) if has_target else None)
    export(tmp_path / "b.pt", tmp_path / "c.pt", BACK, Apart() if has_target else None)
    expected = pytest.approx(run.train(BATCHES[3:]), rel=1e-7)
    assert Run(Fused(has_target), optimizer).resume(tmp_path / "b.pt").train(BATCHES[3:]) == expected
    assert Run(Apart(), optimizer).resume(tmp_path / "c.pt").train(BATCHES[3:]) == expected
    assert "left behind" not in str(report) and "Only the group" not in str(report)
    assert ("taken to be in the model's order" in str(report)) == ("names" not in optimizer)
    assert torch.load(tmp_path / "b.pt")["model"]._metadata["bn"] == {"version": 2}


def test_everything_else_is_kept_and_nothing_is_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    others = {
        "args": argparse.Namespace(lr=0.1, root=tmp_path, blob=bytes(range(256)) * 2, table=np.arange(99)),
        "rng": {"numpy": np.random.get_state(), "torch": torch.get_rng_state()},
        "history": [(1, 0.5), {2, 3}, torch.float16, None],
    }
    source = trained(Apart()).save(tmp_path / "a.pt", **others)
    loaded = torch.load(export(source, tmp_path / "b.pt").path, weights_only=False)
    assert list(loaded) == list(torch.load(source, weights_only=False))
    assert loaded["history"] == others["history"]
    np.testing.assert_equal(vars(loaded["args"]), vars(others["args"]))
    np.random.set_state(loaded["rng"]["numpy"])
    assert torch.equal(loaded["rng"]["torch"], others["rng"]["torch"])

    report = export(trained(Apart()).save(tmp_path / "c.pt", trap=Trap()), tmp_path / "d.pt")
    assert "names code" in str(report) and not (tmp_path / "sprung").exists()


def test_in_place_keeps_no_second_copy(tmp_path):
    path = trained(Apart()).save(tmp_path / "a.pt")
    export(path, path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path]


def test_a_live_run_and_a_dropped_layer(tmp_path):
    run = trained(Apart())
    saved = torch.load(export(run.parts(), tmp_path / "a.pt", "^k | drop").path)
    model = copy.deepcopy(run.model)
    del model.k
    resumed = Run(model).resume(tmp_path / "a.pt")
    assert torch.equal(
        resumed.optimizer.state[model.v.weight]["exp_avg"], run.optimizer.state[run.model.v.weight]["exp_avg"]
    )
    assert len(saved["optimizer"]["state"]) == 8


def test_copies_among_flat_keys_and_in_nested_dicts(tmp_path):
    weights = {"net.fc.weight": torch.arange(6.0).reshape(2, 3), "net.fc.bias": torch.ones(2)}
    squashed = {f"model_ema.{key[4:].replace('.', '')}": -tensor for key, tensor in weights.items()}
    torch.save({"state_dict": weights | squashed, "epoch": 1}, tmp_path / "flat.ckpt")
    rules = "fc.weight -> head.weight | transpose\nfc.bias -> head.bias"
    saved = torch.load(export(tmp_path / "flat.ckpt", tmp_path / "a.ckpt", rules).path)["state_dict"]
    assert list(saved) == ["net.head.weight", "net.head.bias", "model_ema.headweight", "model_ema.headbias"]
    assert torch.equal(saved["model_ema.headweight"], -weights["net.fc.weight"].T)

    torch.save({"G": weights, "D": {"w": torch.ones(1)}, "step": 4}, tmp_path / "gan.pt")
    saved = torch.load(export(tmp_path / "gan.pt", tmp_path / "b.pt", "^G.net -> generator").path)
    assert {name: value if name == "step" else list(value) for name, value in saved.items()} == {
        "generator": ["fc.weight", "fc.bias"],
        "D": ["w"],
        "step": 4,
    }


def frozen_k(saved):
    """q or k was frozen, and nothing says which."""
    state, (group,) = saved["optimizer"]["state"], saved["optimizer"]["param_groups"]
    saved["optimizer"]["state"] = dict(enumerate(entry for index, entry in state.items() if index not in (2, 3)))
    group["params"] = group["params"][:-2]


def with_shadows(saved):
    saved["ema"] = {"shadow_params": [tensor.clone() for tensor in saved["model"].values()][::2]}


def factored(saved):
    saved["optimizer"]["state"][0]["exp_avg_sq"] = torch.ones(4)


def pickled(saved):
    saved["ema"] = nn.Linear(2, 2)


def behind(saved):
    saved["optimizer"]["state"][2]["step"] = torch.tensor(1.0)


@pytest.mark.parametrize(
    ("rules", "change", "name", "words"),
    [
        ("q.weight | scale 2", None, "b.pt", r"`scale 2.*` on q.weight has no meaning"),
        ("q.weight | scale 2\n^{q,k} -> qk | concat 0", None, "b.pt", "has no meaning"),
        (RULES, frozen_k, "b.pt", "order of the parameters in optimizer is unknown"),
        (RULES, with_shadows, "b.pt", r"shadow_params\.0.* follows the weights"),
        (RULES, factored, "b.pt", "exp_avg_sq of qkv.weight"),
        ("", pickled, "b.pt", "ema is a pickled object"),
        (RULES, behind, "b.pt", "differ in their step"),
        (RULES, None, "b.safetensors", "only a single torch file"),
        (RULES, None, "folder", "only a single torch file"),
    ],
)
def test_refusals(tmp_path, rules, change, name, words):
    saved = torch.load(trained(Apart()).save(tmp_path / "a.pt"))
    if change:
        change(saved)
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(cw.CheckpointError, match=words):
        export(tmp_path / "a.pt", tmp_path / name, rules)
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_layers_that_swap_places_need_a_target(tmp_path):
    def layers():
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))

    model = layers()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).square().sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(cw.CheckpointError, match="new order is unknown"):
        export(tmp_path / "a.pt", tmp_path / "b.pt", "^{i} -> {1-i}")
    state = torch.load(export(tmp_path / "a.pt", tmp_path / "b.pt", "^{i} -> {1-i}", layers()).path)["optimizer"][
        "state"
    ]
    assert torch.equal(state[0]["exp_avg"], optimizer.state[model[1].weight]["exp_avg"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, net, rate=0.05):
            super().__init__()
            self.save_hyperparameters(ignore="net")
            self.net, self.losses = net, []

        def training_step(self, batch, _):
            self.losses.append((loss := self.net(batch)).item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def fit(net, epochs, start=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, enable_checkpointing=False, accelerator="cpu", **quiet)
        trainer.fit(module := Module(net), torch.utils.data.DataLoader(BATCHES[:3], None), ckpt_path=start)
        return trainer, module.losses

    fit(Apart(), 1)[0].save_checkpoint(tmp_path / "a.ckpt")
    export(tmp_path / "a.ckpt", tmp_path / "b.ckpt", RULES.replace("^", ""))
    expected = fit(Apart(), 3, tmp_path / "a.ckpt")[1]
    assert len(expected) == 6
    assert fit(Fused(), 3, tmp_path / "b.ckpt")[1] == pytest.approx(expected, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("is_live", [False, True])
def test_trainer_resumes_a_llama_as_the_same_model_with_fused_layers(tmp_path, is_live):
    transformers = pytest.importorskip("transformers")
    from tests.export.zoo import TEXT

    class InputsFirst(nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.weight = nn.Parameter(linear.weight.T.contiguous())

        def forward(self, x):
            return x @ self.weight

    def phi():
        model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**settings))
        for layer in model.model.layers if is_live else ():
            layer.self_attn.o_proj = InputsFirst(layer.self_attn.o_proj)
        return model

    def train(model, name, start=None):
        steps = {"max_steps": 6, "save_steps": 3, "logging_steps": 1, "per_device_train_batch_size": 2}
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True}
        arguments = transformers.TrainingArguments(
            tmp_path / name, learning_rate=0.01, weight_decay=0.1, **steps, **quiet
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in ids]
        )
        trainer.train(start and str(start))
        return [step["loss"] for step in trainer.state.log_history if "loss" in step]

    settings = TEXT | {"rms_norm_eps": 1e-6, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    ids = torch.randint(3, 48, (12, 6), generator=torch.manual_seed(0))
    expected = train(transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings)), "llama")
    rules = "{q_proj,k_proj,v_proj} -> qkv_proj | concat 0\n{gate_proj,up_proj} -> gate_up_proj | concat 0"
    phi().save_pretrained(tmp_path / "blank")
    target, turn = (phi(), "\no_proj | transpose") if is_live else (tmp_path / "blank", "")
    report = export(tmp_path / "llama/checkpoint-3", tmp_path / "checkpoint-3", rules + turn, target)
    assert {path.name for path in report.files} == {path.name for path in (tmp_path / "llama/checkpoint-3").iterdir()}
    assert train(phi(), "phi", report.path) == pytest.approx(expected, rel=1e-5)


def test_a_defaultdict_keeps_its_factory(tmp_path):
    source = trained(Apart()).save(tmp_path / "a.pt", history=defaultdict(list, loss=[0.5]), seen=defaultdict(int))
    loaded = torch.load(export(source, tmp_path / "b.pt").path, weights_only=False)
    assert (loaded["history"]["loss"], loaded["history"]["new"], loaded["seen"]["new"]) == ([0.5], [], 0)


@pytest.mark.parametrize("peer", ["teacher", "critic"])
def test_another_network_in_the_file_leaves_the_optimizer_known(tmp_path, peer):
    run, critic = trained(Apart()), Run(nn.Sequential(nn.Linear(4, 4)).double())
    critic.model(BATCHES[0]).sum().backward()
    critic.optimizer.step()
    others = {
        "teacher": {"teacher": copy.deepcopy(run.model).state_dict()},
        "critic": {"critic": critic.model.state_dict(), "optimizer_d": critic.optimizer.state_dict()},
    }
    export(run.save(tmp_path / "a.pt", **others[peer]), tmp_path / "b.pt")
    assert Run(Fused()).resume(tmp_path / "b.pt").train(BATCHES[3:]) == pytest.approx(run.train(BATCHES[3:]), rel=1e-7)
