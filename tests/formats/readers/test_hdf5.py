import os

import h5py
import numpy as np
import pytest

import ckpt_widgets as cw
from tests.formats.readers.checks import assert_holds, random

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import keras

    return keras


def build(keras, dtype="float32"):
    layers = [keras.layers.Dense(3, name="hidden", dtype=dtype), keras.layers.Dense(2, name="out", dtype=dtype)]
    model = keras.Sequential([keras.Input((4,)), *layers], name="net")
    model.compile(optimizer="adam", loss="mse")
    model.optimizer.build(model.trainable_variables)
    return model


def by_position(model):
    keys = [f"layers.{layer}.vars.{number}" for layer in ("dense", "dense_1") for number in (0, 1)]
    return dict(zip(keys, model.get_weights(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_keras_weights_and_archive(tmp_path, keras, dtype):
    model = build(keras, dtype)
    model.save_weights(tmp_path / "m.weights.h5")
    model.save(tmp_path / "m.keras")
    for name in ("m.weights.h5", "m.keras"):
        checkpoint = assert_holds(tmp_path / name, by_position(model))
        assert len(checkpoint.groups["optimizer"]) == len(model.optimizer.variables)
    assert checkpoint.meta["config"]["class_name"] == "Sequential"


def test_keras_legacy_model(tmp_path, keras):
    model = build(keras)
    model.save(tmp_path / "m.h5")
    keys = [f"{layer}.net.{layer}.{name}" for layer in ("hidden", "out") for name in ("kernel", "bias")]
    checkpoint = assert_holds(tmp_path / "m.h5", dict(zip(keys, model.get_weights(), strict=True)))
    assert checkpoint.meta["model_config"]["class_name"] == "Sequential"
    assert "optimizer_weights" in checkpoint.groups


@pytest.mark.slow
def test_keras_shards(tmp_path, keras):
    model = build(keras)
    model.save_weights(tmp_path / "m.weights.json", max_shard_size=64 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    for source in (tmp_path / "m.weights.json", tmp_path):
        assert not assert_holds(source, by_position(model)).problems


def test_every_storage_layout(tmp_path):
    arrays = {"big": random(5, dtype=">f8"), "flag": np.array([True]), "plain": random(6), "zipped": random(50, 9)}
    with h5py.File(tmp_path / "m.h5", "w") as file:
        for key, value in arrays.items():
            file.create_dataset(key, data=value, compression="gzip" if key == "zipped" else None)
        file.create_dataset("zz_unwritten", (2,), "f4", fillvalue=3)
        file["zzz_tied"], file["loop"], file["soft"], file["text"] = file["plain"], file, h5py.SoftLink("/no"), "a"
        file.attrs["epoch"] = 3
    checkpoint = assert_holds(tmp_path / "m.h5", arrays | {"zz_unwritten": np.float32([3, 3]), "zzz_tied": random(6)})
    assert (checkpoint.frame["tied_to"]["zzz_tied"], checkpoint.meta) == ("plain", {"epoch": 3})
    assert "/text" in checkpoint.problems[0]


def test_cut_short_and_overwritten(tmp_path):
    with h5py.File(tmp_path / "m.h5", "w") as file:
        file["plain"] = random(600)
        file.create_dataset("zipped", data=random(600), compression="gzip")
    checkpoint = cw.Checkpoint(tmp_path / "m.h5")
    os.truncate(tmp_path / "m.h5", 3000)
    for key in ("plain", "zipped"):
        with pytest.raises(cw.CheckpointError, match="changed since"):
            checkpoint[key]
    with pytest.raises(cw.CheckpointError, match="cut short"):
        cw.Checkpoint(tmp_path / "m.h5")


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_data_in_another_file_is_refused(tmp_path, kind):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["w"] = random(4)
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if kind == "link":
            file["w"] = h5py.ExternalLink(other, "/w")
        elif kind == "storage":
            file.create_dataset("w", (4,), "f4", external=[(other, 0, 16)])
        else:
            layout = h5py.VirtualLayout((4,), "f4")
            layout[:] = h5py.VirtualSource(other, "w", (4,))
            file.create_virtual_dataset("w", layout)
    with pytest.raises(cw.CheckpointError, match="another file"):
        cw.Checkpoint(tmp_path / "m.h5")
