import hashlib
import pickle
import sys
import types

import ml_dtypes
import numpy as np
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.export import export_tensors
from tests.formats.readers.checks import assert_holds, random

ARRAYS = {
    **{code: random(3, 50, dtype=code) for code in ("?", "i1", "u2", "i8", "f2", "f4", "f8", "c8", ">f4", ">c16")},
    "fortran": np.asfortranarray(random(7, 30, 2)),
    "big fortran": np.asfortranarray(random(7, 30, dtype=">i2")),
    "permuted": random(4, 5, 6).transpose(1, 0, 2),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), np.float32),
    "long/name": random(300, 1000),
    "bfloat16": random(200, dtype=ml_dtypes.bfloat16),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "w.npz", **ARRAYS, note="text", config={"depth": 2}, when=np.zeros(2, "M8[s]"))
    checkpoint = assert_holds(tmp_path / "w.npz", ARRAYS)
    assert (checkpoint.meta["note"], checkpoint.meta["config"]) == ("text", {"depth": 2})
    assert "when.npy" in checkpoint.problems[0]


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.filterwarnings("ignore:Stored array in format")
def test_npy(tmp_path, version):
    with open(tmp_path / "w.npy", "wb") as file:
        np.lib.format.write_array(file, ARRAYS["fortran"], version)
    assert_holds(tmp_path / "w.npy", {"tensor": ARRAYS["fortran"]})


def test_a_changed_value_fails_the_checksum_as_it_does_in_numpy(tmp_path):
    np.savez(path := tmp_path / "w.npz", w=np.ones(10_000, np.uint8))
    path.write_bytes(path.read_bytes().replace(b"\1" * 10_000, b"\1" * 9999 + b"\2"))
    checkpoint = cw.Checkpoint(path)
    with pytest.raises(cw.CheckpointError, match="checksum"):
        checkpoint["w"]


def test_a_dict_saved_as_npy(tmp_path):
    np.save(tmp_path / "vgg.npy", {"conv": [random(30, 30), random(3)]})
    assert not assert_holds(tmp_path / "vgg.npy", {"conv.0": random(30, 30), "conv.1": random(3)}).problems


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_arrays(tmp_path, protocol):
    arrays = {key: value for key, value in ARRAYS.items() if protocol or value.size < 1000}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"model": arrays, "loss": np.float32(0.5)}, protocol))
    checkpoint = assert_holds(tmp_path / "w.pkl", arrays)
    assert (checkpoint.meta, checkpoint.problems, checkpoint.files["format"][0]) == ({"loss": 0.5}, [], "pickle")


def test_only_the_same_array_is_tied(tmp_path):
    large, small = random(100), np.array(True)
    saved = {"a": large, "b": large, "c": large.copy(), "d": small, "e": small, "f": small.copy()}
    (tmp_path / "w.pkl").write_bytes(pickle.dumps(saved))
    assert list(cw.Checkpoint(tmp_path / "w.pkl").frame["tied_to"]) == [None, "a", None, None, "d", None]


def save_as_jittor(path, saved):
    body = pickle.dumps(saved, 4)
    path.write_bytes(body + hashlib.sha1(body).digest() + b"HCAJSLHD")
    return path


def test_jittor_arrays_and_variables(tmp_path, monkeypatch):
    module = types.ModuleType("jittor_core")
    reduce = {"__module__": "jittor_core", "__reduce__": lambda self: (module.Var, (random(9, 9),))}
    module.Var = type("Var", (), reduce)
    monkeypatch.setitem(sys.modules, "jittor_core", module)
    path = save_as_jittor(tmp_path / "w.pkl", {"a": random(3), "b": module.Var()})
    checkpoint = assert_holds(path, {"a": random(3), "b": random(9, 9)})
    assert (set(checkpoint.frame["backend"]), checkpoint.problems) == ({"jittor"}, [])


def test_jittors_checksum_guards_the_values(tmp_path):
    path = save_as_jittor(tmp_path / "w.pkl", {"w": np.ones(1000, np.uint8)})
    path.write_bytes(path.read_bytes().replace(b"\1" * 1000, b"\1" * 999 + b"\2"))
    checkpoint = cw.Checkpoint(path)
    with pytest.raises(cw.CheckpointError, match="checksum"):
        checkpoint["w"]


def test_numpy_loads_an_exported_npz(tmp_path):
    arrays = {key: value for key, value in ARRAYS.items() if key != "bfloat16"}
    export_tensors(cw.Checkpoint(arrays).records, tmp_path / "w.npz", progress=False)
    with np.load(tmp_path / "w.npz") as loaded:
        assert_holds(dict(loaded), arrays)
    assert_holds(tmp_path / "w.npz", arrays)


def test_npz_refuses_a_dtype_that_numpy_lacks(tmp_path):
    with pytest.raises(cw.CheckpointError, match="bfloat16"):
        export_tensors(cw.Checkpoint({"w": torch.ones(2).bfloat16()}).records, tmp_path / "w.npz", progress=False)
    assert not list(tmp_path.iterdir())
