"""Networks ported each way give equal outputs in real torch and real Paddle."""

import warnings

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets import paddle_to_torch, torch_to_paddle

pytestmark = pytest.mark.slow

paddle = pytest.importorskip("paddle")

IMAGE = np.random.default_rng(0).standard_normal((2, 3, 2, 3)).astype("float32")
TOKENS = np.array([[1, 7, 3, 0, 2, 5], [4, 4, 6, 2, 1, 0]])


class TorchNet(torch.nn.Module):
    """Every matrix that could hide a missing or a needless transpose is square, and no name gives it away."""

    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.PReLU(8))
        self.style = nn.InstanceNorm2d(8, affine=True)
        self.table = nn.Embedding(8, 8)
        self.embed_mixer = nn.Linear(8, 8, bias=False)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True) for _ in range(2))
        self.lstm = nn.LSTM(8, 3, 2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(6, 6, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 2, kdim=6, vdim=6, batch_first=True)
        self.head = nn.Linear(8, 5)

    def forward(self, image, tokens):
        features = self.stem(image)
        hidden = (features + self.style(features)).flatten(2).transpose(1, 2) + self.embed_mixer(self.table(tokens))
        for block in self.blocks:
            hidden = block(hidden)
        memory = self.gru(self.lstm(hidden)[0])[0]
        return self.head(hidden + self.cross(hidden, memory, memory)[0])


class PaddleNet(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        nn = paddle.nn
        self.stem = nn.Sequential(nn.Conv2D(3, 8, 3, padding=1), nn.BatchNorm2D(8), nn.PReLU(8))
        self.style = nn.InstanceNorm2D(8)
        self.table = nn.Embedding(8, 8)
        self.embed_mixer = nn.Linear(8, 8, bias_attr=False)
        self.blocks = nn.LayerList(nn.TransformerEncoderLayer(8, 2, 8, 0.0) for _ in range(2))
        self.lstm = nn.LSTM(8, 3, 2, direction="bidirect")
        self.gru = nn.GRU(6, 6)
        self.cross = nn.MultiHeadAttention(8, 2, kdim=6, vdim=6)
        self.head = nn.Linear(8, 5)

    def forward(self, image, tokens):
        features = self.stem(image)
        hidden = (features + self.style(features)).flatten(2).transpose([0, 2, 1])
        hidden = hidden + self.embed_mixer(self.table(tokens))
        for block in self.blocks:
            hidden = block(hidden)
        memory = self.gru(self.lstm(hidden)[0])[0]
        return self.head(hidden + self.cross(hidden, memory, memory))


def randomized(model):
    """No bias stays zero and no gain stays one, so that a swapped or a skipped vector shows."""
    generator = np.random.default_rng(1)
    for key, tensor in model.state_dict().items():
        low = 0.5 if "_var" in key else -0.7
        values = np.array(generator.uniform(low, 0.7, tuple(tensor.shape)), "float32")
        tensor.copy_(torch.from_numpy(values)) if isinstance(tensor, torch.Tensor) else tensor.set_value(values)
    return model


def assert_equal_outputs(torch_model, paddle_model, inputs=(IMAGE, TOKENS)):
    torch_model.eval(), paddle_model.eval()
    ours, theirs = torch_model(*map(torch.from_numpy, inputs)), paddle_model(*map(paddle.to_tensor, inputs))
    ours, theirs = (each[0] if isinstance(each, tuple) else each for each in (ours, theirs))
    np.testing.assert_allclose(ours.detach().numpy(), theirs.numpy(), atol=2e-5)


def saved(model, folder):
    if isinstance(model, torch.nn.Module):
        torch.save(model.state_dict(), path := folder / "model.pth")
    else:
        paddle.save(model.state_dict(), str(path := folder / "model.pdparams"))
    return path


def port_to_paddle(converter, model, folder):
    converter.export(folder / "out.pdparams")
    assert model.set_state_dict(paddle.load(str(folder / "out.pdparams"))) == ([], [])


def port_to_torch(converter, model, folder):
    converter.export(folder / "out.pth", missing="target" if converter.target is not None else None)
    model.load_state_dict(torch.load(folder / "out.pth"), strict=True)


@pytest.mark.parametrize("given", ["files", "models", "no target"])
def test_torch_to_paddle(tmp_path, given):
    ours, theirs = randomized(TorchNet()), PaddleNet()
    sides = {
        "files": (saved(ours, tmp_path), saved(theirs, tmp_path)),
        "models": (ours, theirs),
        "no target": (ours, None),
    }
    rules = torch_to_paddle(*sides[given])
    assert "check" not in rules
    assert "^blocks.{i}.linear1.weight$ | transpose" in rules
    if given == "no target":  # only a target tells of these two
        rules += "style.weight -> style.scale\nstem.2.weight -> stem.2._weight"
    converter = cw.Converter(*sides[given], rules)
    assert converter.warnings == []
    port_to_paddle(converter, theirs, tmp_path)
    assert_equal_outputs(ours, theirs)


@pytest.mark.parametrize("given", ["files", "models", "no target"])
def test_paddle_to_torch(tmp_path, given):
    ours, theirs = TorchNet(), randomized(PaddleNet())
    file = saved(theirs, tmp_path)
    sides = {"files": (file, saved(ours, tmp_path)), "models": (theirs, ours), "no target": (file, None)}
    converter = cw.Converter(*sides[given], paddle_to_torch(*sides[given]))
    assert converter.warnings == []
    assert set(converter.plan.query("status == 'missing'")["key"]) <= {"stem.1.num_batches_tracked"}
    port_to_torch(converter, ours, tmp_path)
    assert_equal_outputs(ours, theirs)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("make_torch", "make_paddle"),
    [
        (lambda: torch.nn.LSTM(3, 4, proj_size=2, batch_first=True), lambda: paddle.nn.LSTM(3, 4, proj_size=2)),
        (lambda: torch.nn.RNN(3, 3, 2, batch_first=True), lambda: paddle.nn.SimpleRNN(3, 3, 2)),
        (lambda: torch.nn.Linear(3, 3), lambda: paddle.nn.Linear(3, 3)),
    ],
    ids=["projected LSTM", "RNN", "Linear"],
)
def test_a_bare_layer_each_way(tmp_path, make_torch, make_paddle):
    ours, theirs = randomized(make_torch()), make_paddle()
    port_to_paddle(cw.Converter(ours, theirs, torch_to_paddle(ours, theirs)), theirs, tmp_path)
    assert_equal_outputs(ours, theirs, [IMAGE[0]])
    port_to_torch(cw.Converter(theirs, back := make_torch(), paddle_to_torch(theirs, back)), back, tmp_path)
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_a_file_alone_marks_its_guesses(tmp_path):
    rules = torch_to_paddle(saved(TorchNet(), tmp_path))
    guesses = [line for line in rules.splitlines() if "# check" in line]
    assert [line.split("$")[0] for line in guesses] == ["^table.weight", "# ^embed_mixer.weight"]
    assert "^head.weight$ | transpose\n" in rules


def test_a_source_already_in_paddles_layout_is_doubted():
    """transformers' GPT-2 stores its Linear layers as [in, out]."""
    source = {"wide.weight": torch.zeros(4, 8), "square.weight": torch.zeros(4, 4)}
    target = paddle.nn.LayerDict({"wide": paddle.nn.Linear(4, 8), "square": paddle.nn.Linear(4, 4)})
    assert torch_to_paddle(source, target) == "^square.weight$ | transpose  # check: taken for a Linear\n"


def test_separate_projections_stay_separate_where_torch_has_them():
    theirs = paddle.nn.MultiHeadAttention(4, 2)
    ours = torch.nn.ModuleDict({f"{name}_proj": torch.nn.Linear(4, 4) for name in ("q", "k", "v", "out")})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ours.load_state_dict(cw.Converter(theirs, ours, paddle_to_torch(theirs, ours)).state_dict())
    np.testing.assert_array_equal(ours["k_proj"].weight.detach().T, theirs.k_proj.weight.numpy())
