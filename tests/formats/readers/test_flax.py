import ml_dtypes
import numpy as np
import pytest
from flax import serialization

import ckpt_widgets as cw
from tests.formats.readers.checks import assert_holds, random

LAYER = {
    "bias": random(3, dtype=ml_dtypes.bfloat16),
    "empty": np.zeros((0, 2), np.int8),
    "kernel": random(200, 101),
    "scalar": np.array(1, np.int32),
}
FLAT = {f"Dense_0.{key}": value for key, value in LAYER.items()}


def save(path, tree):
    path.write_bytes(serialization.to_bytes(tree))
    return path


def test_a_train_state_opens_on_its_parameters(tmp_path):
    state = {"step": np.int64(7), "params": {"Dense_0": LAYER}, "opt_state": ({"mu": random(2)},), "z": 1j, "n": -300}
    checkpoint = assert_holds(save(tmp_path / "checkpoint_7", state), FLAT)
    assert checkpoint.meta == {"step": 7, "z": 1j, "n": -300}
    assert_holds(checkpoint.groups["opt_state"], {"0.mu": random(2)})


def test_a_part_named_model_is_not_taken_for_the_whole(tmp_path):
    path = save(tmp_path / "m.msgpack", {"lm_head": {"kernel": random(2)}, "model": {"norm": {"weight": random(3)}}})
    assert_holds(path, {"lm_head.kernel": random(2), "model.norm.weight": random(3)})


def test_chunked_arrays_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 3000)
    path = save(tmp_path / "flax_model.msgpack", {"Dense_0": dict(LAYER)})
    assert b"__msgpack_chunked_array__" in path.read_bytes()
    assert_holds(path, FLAT)


@pytest.mark.parametrize("count", [1, 16, 70_000])
def test_every_width_of_length(tmp_path, count):
    tree = {"w": random(count), "text": "x" * count, "many": dict.fromkeys(map(str, range(count)), 1.5)}
    checkpoint = assert_holds(save(tmp_path / "m.msgpack", tree), {"w": random(count)})
    assert (len(checkpoint.meta["text"]), len(checkpoint.meta["many"])) == (count, count)


def test_a_bare_array(tmp_path):
    assert_holds(save(tmp_path / "m.msgpack", random(30)), {"tensor": random(30)})


def test_cut_short(tmp_path):
    path = save(tmp_path / "m.msgpack", {"w": random(100)})
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(cw.CheckpointError, match="cut short"):
        cw.Checkpoint(path)
