import io
import os
import pickle

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.errors import CheckpointWarning

pytestmark = pytest.mark.slow

paddle = pytest.importorskip("paddle")

INPUTS = torch.linspace(-1, 1, 32).reshape(8, 4)


class Net(cw.MixModule):
    def __init__(self, seed=0, width=3):
        super().__init__()
        torch.manual_seed(seed)
        paddle.seed(seed)
        self.encoder = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width))
        self.head = paddle.nn.Sequential(paddle.nn.Linear(width, 3), paddle.nn.BatchNorm1D(3), paddle.nn.Dropout(0.1))
        self.gain = torch.nn.Parameter(torch.rand(()) + 1)
        self.shift = paddle.create_parameter([3], "float32")

    def forward(self, inputs):
        self.hidden = self.encoder(inputs) * self.gain
        self.handed_over = paddle.to_tensor(self.hidden.detach().numpy(), stop_gradient=False)
        return self.head(self.handed_over) + self.shift


def values(model):
    return {key: np.array(tensor.detach().numpy()) for key, tensor in model.state_dict().items()}


def outputs(model):
    return model.eval()(INPUTS).numpy()


def test_train_with_both_optimizers_save_and_reload(tmp_path):
    model = Net()
    start, losses = values(model), []
    for_torch = torch.optim.SGD(model.parameters(backend="torch"), lr=0.1)
    for_paddle = paddle.optimizer.SGD(0.1, parameters=model.parameters(backend="paddle"))
    assert model.to("cpu").train() is model
    for _ in range(10):
        for_torch.zero_grad()
        for_paddle.clear_grad()
        loss = ((model(INPUTS) - 1) ** 2).mean()
        loss.backward()
        model.hidden.backward(torch.from_numpy(model.handed_over.grad.numpy()))
        for_torch.step()
        for_paddle.step()
        losses.append(float(loss))
    assert losses[-1] < losses[0] / 2
    assert all((values(model)[key] != start[key]).any() for key in ("encoder.1.weight", "head.0.weight", "shift"))

    for _ in range(2):  # the second replaces the first
        model.save_state_dict_to_file(tmp_path / "new" / "model")
    fresh = Net(seed=1)
    assert not np.allclose(outputs(fresh), outputs(model))
    assert fresh.load_state_dict_from_file(tmp_path / "new" / "model") == ([], [])
    np.testing.assert_array_equal(outputs(fresh.to("cpu")), outputs(model))


def test_the_file_has_the_layout_of_fastnlp(tmp_path):
    (model := Net()).save_state_dict_to_file(tmp_path / "model.pkl")
    saved = pickle.loads((tmp_path / "model.pkl").read_bytes())
    torch.testing.assert_close(torch.load(io.BytesIO(saved["torch"])), model.state_dict("torch"))
    np.testing.assert_array_equal(saved["paddle"]["head.0.weight"], model.head[0].weight.numpy())


def test_a_conversion_onto_one_sorts_its_tensors_by_framework(tmp_path):
    model = Net()
    cw.Converter(values(model), model).export(tmp_path / "model.pkl")
    saved = pickle.loads((tmp_path / "model.pkl").read_bytes())["paddle"]
    assert saved.pop("StructuredToParameterName@@")["shift"] == model.shift.name
    assert list(saved) == list(model.state_dict("paddle"))


def test_names_and_backends():
    model = Net()
    model.again = model.encoder
    assert [name for name, _ in model.named_parameters("m", recurse=False)] == ["m.gain", "m.shift"]
    assert [name for name, _ in model.named_parameters(backend="torch")] == [
        *(f"encoder.{layer}.{leaf}" for layer in (0, 1) for leaf in ("weight", "bias")),
        "gain",
    ]
    backends = cw.Checkpoint(model).frame["backend"]
    for backend in ("torch", "paddle"):
        assert list(backends.index[backends == backend]) == list(model.state_dict(backend))
    with pytest.raises(ValueError, match="no backend"):
        model.state_dict("jax")


def test_nested_models_containers_and_averaged_copies(tmp_path):
    def build(seed):
        model = cw.MixModule()
        model.net, model.ema_net = Net(seed), Net(seed + 10)
        model.extra = {"layers": [paddle.nn.LSTM(2, 2), paddle.nn.Linear(2, 2).to(dtype="bfloat16")], "size": 2}
        model.net.owner = model
        return model

    (model := build(0)).save_state_dict_to_file(tmp_path / "model.pkl")
    (fresh := build(1)).load_state_dict_from_file(tmp_path / "model.pkl", strict=True)
    assert {"net.gain", "ema_net.shift", "extra.layers.1.weight"} <= set(values(fresh))
    np.testing.assert_equal(values(fresh), values(model))
    model.eval()
    assert not (model.net.training or model.net.encoder.training or model.extra["layers"][0].training)


def test_a_size_mismatch_names_every_key_and_loads_nothing():
    model = Net()
    before = values(model)
    with pytest.raises(
        RuntimeError, match=r"(?s)size mismatch for encoder.0.weight: \[5, 4\].*head.0.weight"
    ) as caught:
        model.load_state_dict(Net(seed=1, width=5).state_dict())
    assert isinstance(caught.value, cw.CheckpointError)
    np.testing.assert_equal(values(model), before)


def test_missing_and_unexpected_keys():
    model, given = Net(), values(Net(seed=1)) | {"spare": np.ones(1)}
    given["shift"] = np.arange(3.0)
    del given["head.0.bias"], given["gain"]
    with pytest.raises(cw.CheckpointError, match="Missing keys"):
        model.load_state_dict(given, strict=True)
    with pytest.warns(CheckpointWarning, match=r"Missing keys: head.0.bias, gain\. Unexpected keys: spare"):
        assert model.load_state_dict(given) == (["head.0.bias", "gain"], ["spare"])
    assert model.shift.tolist() == [0, 1, 2]


def test_a_file_is_never_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"gain": np.array(5, "float32"), "extra": MakesAFolder()}))
    with pytest.warns(CheckpointWarning, match="Missing"):
        (model := Net()).load_state_dict_from_file(tmp_path / "model.pkl")
    assert model.gain == 5
    assert not (tmp_path / "ran").exists()


def test_devices(monkeypatch):
    model, moves = Net(), []
    with pytest.raises(ValueError, match="no device"):
        model.to("tpu")
    if not torch.cuda.is_available():
        with pytest.raises(cw.CheckpointError, match="no GPU"):
            model.to("cuda")
    for owner in (torch.cuda, paddle.device.cuda):
        monkeypatch.setattr(owner, "device_count", lambda: 2)
    for owner in (torch.nn.Module, paddle.nn.Layer):
        monkeypatch.setattr(owner, "to", lambda self, device: moves.append(device))
    model.to("gpu:1").to(torch.device("cuda"))
    assert moves == ["cuda:1", "gpu:1"] * 2 + ["cuda", "gpu"] * 2


@pytest.mark.parametrize("given", ["weights.pkl", None])
def test_what_is_no_state_dict_is_refused(given):
    with pytest.raises(cw.CheckpointError, match="load_state_dict_from_file"):
        Net().load_state_dict(given)
