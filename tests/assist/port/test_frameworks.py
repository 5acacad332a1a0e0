"""Keras, Flax NNX and Paddle, as sources and as targets."""

import os

import numpy as np
import pytest
import torch
from torch import nn

import ckpt_widgets as cw
from tests.assist.port.models import Recurrent, assert_ports, noise, tokens, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")]

IMAGES, SEQUENCES = noise(2, 3, 6, 6), noise(2, 4, 6)


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


@pytest.fixture(scope="module")
def nnx():
    return pytest.importorskip("flax.nnx")


def channels_last(images):
    return images.permute(0, 2, 3, 1).numpy()


def convolutions():
    first = [nn.Conv2d(3, 6, 3, groups=3), nn.BatchNorm2d(6, eps=1e-3), nn.ReLU()]
    return nn.Sequential(*first, nn.ConvTranspose2d(6, 6, 2, 2), nn.Flatten(), nn.Linear(384, 4)).eval()


def encoder():
    return nn.TransformerEncoderLayer(6, 2, 10, batch_first=True).eval()


def there_and_back(make, other, draw, convert):
    before = {key: value.clone() for key, value in cw.Checkpoint(other).items()}
    cw.port(trained(make()), other, draw(0), target_inputs=convert(draw(0)))
    torch.testing.assert_close(dict(cw.Checkpoint(other)), before, rtol=0, atol=0)
    assert_ports(trained(make()), other, draw, as_target=convert)
    return assert_ports(other, make(), draw, as_source=convert)


def test_keras_convolutions_and_the_keys_of_its_file(keras, tmp_path):
    layers = keras.layers
    first = [layers.DepthwiseConv2D(3, depth_multiplier=2), layers.BatchNormalization(), layers.ReLU()]
    rest = [layers.Conv2DTranspose(6, 2, 2), layers.Flatten(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((6, 6, 3)), *first, *rest])
    converter = there_and_back(convolutions, model, IMAGES, channels_last)
    model.save_weights(tmp_path / "model.weights.h5")
    from_file = cw.Converter(tmp_path / "model.weights.h5", convolutions(), converter.rules)
    torch.testing.assert_close(from_file.state_dict(), converter.state_dict())


def test_keras_gates(keras):
    recurrent = keras.layers.GRU(8, return_sequences=True)
    model = keras.Sequential([keras.Input((4, 6)), recurrent, keras.layers.Dense(3)])
    assert "reorder 0 1 0 2" in there_and_back(lambda: Recurrent(nn.GRU), model, SEQUENCES, np.asarray).rules


def test_flax_attention_and_a_wrong_rule(nnx):
    class Encoder(nnx.Module):
        def __init__(self, rngs):
            self.attention = nnx.MultiHeadAttention(2, 6, decode=False, rngs=rngs)
            self.first, self.second = (nnx.LayerNorm(6, epsilon=1e-5, rngs=rngs) for _ in range(2))
            self.up, self.down = nnx.Linear(6, 10, rngs=rngs), nnx.Linear(10, 6, rngs=rngs)

        def __call__(self, x):
            x = self.first(x + self.attention(x))
            return self.second(x + self.down(nnx.relu(self.up(x))))

    model = Encoder(nnx.Rngs(0))
    converter = there_and_back(encoder, model, SEQUENCES, np.asarray)
    converter.rules += "\nlinear1.weight | scale 2"
    report = converter.verify(model, encoder(), SEQUENCES(0))
    assert report.first_divergence == "linear1" and "makes the port agree" in str(report)


def test_paddle():
    paddle = pytest.importorskip("paddle")
    layers, matmul = paddle.nn, paddle._C_ops.matmul

    class Network(layers.Layer):
        def __init__(self):
            super().__init__()
            self.gru, self.head = layers.GRU(6, 8, direction="bidirect"), layers.Linear(16, 3)

        def forward(self, x):
            return self.head(self.gru(x)[0])

    first = [layers.Conv2D(3, 6, 3, groups=3), layers.BatchNorm2D(6, epsilon=1e-3), layers.ReLU()]
    for make, model, draw in [
        (
            convolutions,
            layers.Sequential(*first, layers.Conv2DTranspose(6, 6, 2, 2), layers.Flatten(), layers.Linear(384, 4)),
            IMAGES,
        ),
        (encoder, layers.TransformerEncoderLayer(6, 2, 10), SEQUENCES),
        (lambda: Recurrent(nn.GRU, bidirectional=True), Network(), SEQUENCES),
    ]:
        model.eval()
        there_and_back(make, model, draw, lambda x: paddle.to_tensor(x.numpy()))
    assert paddle._C_ops.matmul is matmul


def test_paddle_runs_an_lstm_over_the_columns_of_an_image():
    paddle = pytest.importorskip("paddle")

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.lstm, self.out = nn.Conv2d(3, 4, 3), nn.LSTM(16, 5, batch_first=True), nn.Linear(5, 3)

        def forward(self, x):
            return self.out(self.lstm(self.conv(x).relu().permute(0, 3, 1, 2).flatten(2))[0])

    class PaddleReader(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = paddle.nn.Conv2D(3, 4, 3), paddle.nn.LSTM(16, 5), paddle.nn.Linear(5, 3)

        def forward(self, x):
            return self.c(self.b(paddle.nn.functional.relu(self.a(x)).transpose([0, 3, 2, 1]).flatten(2))[0])

    there_and_back(Reader, PaddleReader(), IMAGES, lambda x: paddle.to_tensor(x.numpy()))


def test_a_proof_covers_what_paddle_runs_under_other_names():
    paddle = pytest.importorskip("paddle")
    layers = paddle.nn
    pooled = layers.Sequential(layers.Conv2D(3, 4, 3), layers.AdaptiveAvgPool2D(1), layers.Flatten())
    for source, target, draw in [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()), pooled, IMAGES),
        (encoder(), layers.TransformerEncoderLayer(6, 2, 10), SEQUENCES),
    ]:
        assert cw.port(trained(source), target, draw(0)).verification.proven_keys == set(target.state_dict())


def test_the_experts_that_transformers_runs_as_one_product():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    source, target = (
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, experts_implementation=each))
        for each in ("grouped_mm", "eager")
    )
    assert cw.port(trained(source), target, tokens(0)).verification.proven_keys == set(target.state_dict())
