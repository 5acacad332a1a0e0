"""Keras and Flax load what is written for them."""

import os

import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.formats.writers import flax as flax_writer

pytestmark = pytest.mark.slow
INPUTS = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "torch")
    return pytest.importorskip("keras")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keras_loads_a_torch_model(tmp_path, keras, dtype):
    source = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU(), torch.nn.Linear(3, 2))
    layers = [keras.layers.Dense(3), keras.layers.ReLU(), keras.layers.Dropout(0.5), keras.layers.Dense(2)]
    target = keras.Sequential([keras.Input((4,)), *layers])
    rules = "\n".join(
        f"^{number}.weight -> layers.{name}.vars.0 | transpose\n^{number}.bias -> layers.{name}.vars.1"
        for number, name in ((0, "dense"), (2, "dense_1"))
    )
    report = cw.Converter(source, target, rules).export(tmp_path / "a.weights.h5", dtype=dtype)
    target.load_weights(report.path)
    expected = source.to(getattr(torch, dtype)).float()(torch.from_numpy(INPUTS)).detach().numpy()
    np.testing.assert_allclose(target.predict(INPUTS, verbose=0), expected, atol=1e-6)
    assert set(cw.Checkpoint(report.path).frame["dtype"]) == {dtype}


def test_a_keras_file_goes_there_and_back(tmp_path, keras):
    def model():
        inner = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.Reshape((2, 2)), keras.layers.GRU(3)])
        return keras.Sequential([keras.Input((4,)), inner, keras.layers.Dense(2)])

    source, target = model(), model()
    source.save_weights(tmp_path / "a.weights.h5")
    cw.Converter(tmp_path / "a.weights.h5").export(tmp_path / "a.safetensors")
    target.load_weights(cw.Converter(tmp_path / "a.safetensors").export(tmp_path / "b.weights.h5").path)
    np.testing.assert_array_equal(target.predict(INPUTS, verbose=0), source.predict(INPUTS, verbose=0))


def test_many_datasets_of_every_shape(tmp_path):
    h5py = pytest.importorskip("h5py")
    shapes = [(), (0, 2), (3,), (2, 700)]
    arrays = {f"layers.l{n}.vars.0": np.full(shapes[n % 4], n, ["i4", "f2", "?"][n % 3]) for n in range(600)}
    with h5py.File(cw.Converter(arrays).export(tmp_path / "a.weights.h5").path) as file:
        for key, array in arrays.items():
            np.testing.assert_array_equal(file[key.replace(".", "/")][()], array, strict=True)


def test_linen_loads_its_variables_with_their_collection(tmp_path, monkeypatch):
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")
    from flax import serialization

    model = linen.Sequential([linen.Dense(3), linen.relu, linen.Dense(2)])
    variables, blank = (model.init(jax.random.key(seed), INPUTS) for seed in (0, 1))
    (tmp_path / "a.msgpack").write_bytes(serialization.to_bytes(variables))
    cw.Converter(tmp_path / "a.msgpack").export(tmp_path / "a.pt")
    monkeypatch.setattr(flax_writer, "_LARGEST_CHUNK", 20)
    for number, converter in enumerate([cw.Converter(tmp_path / "a.msgpack"), cw.Converter(tmp_path / "a.pt", blank)]):
        loaded = serialization.from_bytes(blank, converter.export(tmp_path / f"{number}.msgpack").path.read_bytes())
        np.testing.assert_array_equal(model.apply(loaded, INPUTS), model.apply(variables, INPUTS))


def test_nnx_loads_a_torch_model(tmp_path):
    nnx = pytest.importorskip("flax.nnx")
    from flax import serialization

    source = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    target = nnx.Sequential(nnx.Linear(4, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    rules = "^{i}.weight -> layers.{i}.kernel | transpose\n^{i}.bias -> layers.{i}.bias"
    path = cw.Converter(source, target, rules).export(tmp_path / "a.msgpack").path
    state = nnx.state(target)
    nnx.replace_by_pure_dict(state, serialization.msgpack_restore(path.read_bytes()))
    nnx.update(target, state)
    np.testing.assert_allclose(target(INPUTS), source(torch.from_numpy(INPUTS)).detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("a.weights.h5", ["fc.weight"], "Keras would not find"),
        ("a.msgpack", ["a", "a.b"], "is a tree"),
        ("a.h5", ["a"], "Use one of"),
    ],
)
def test_keys_that_the_library_could_not_load_are_refused(tmp_path, name, keys, words):
    with pytest.raises(cw.CheckpointError, match=words):
        cw.Converter({key: np.ones(2) for key in keys}).export(tmp_path / name)
    assert list(tmp_path.iterdir()) == []
