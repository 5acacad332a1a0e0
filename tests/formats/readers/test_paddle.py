import io
import pickle

import ml_dtypes
import numpy as np
import paddle
import pytest
import torch
from paddle.framework import io_utils
from paddle.framework.io import _build_saved_state_dict

import ckpt_widgets as cw
from ckpt_widgets.export import export_tensors
from tests.formats.readers.checks import assert_holds, random

pytestmark = pytest.mark.slow


def build():
    return paddle.nn.Sequential(paddle.nn.Embedding(20, 20), paddle.nn.Linear(20, 20), paddle.nn.BatchNorm1D(20))


def arrays(state):
    plain = {key: value.numpy() for key, value in state.items() if isinstance(value, paddle.Tensor)}
    return {key: value.view(ml_dtypes.bfloat16) if value.dtype == np.uint16 else value for key, value in plain.items()}


def save(saved, path, **options):
    paddle.save(saved, str(path), **options)
    return path


def export(source, path, **options):
    export_tensors(source.records, path, source=source, progress=False, **options)
    return str(path)


@pytest.mark.parametrize("protocol", [2, 3, 4])
@pytest.mark.parametrize("nested", [False, True])
def test_state_dict_and_its_names(tmp_path, protocol, nested):
    state = build().state_dict()
    state["half"] = paddle.to_tensor(random(30, 9)).astype("bfloat16")
    path = save({"model": state, "epoch": 2} if nested else state, tmp_path / "unnamed", protocol=protocol)
    checkpoint = assert_holds(path, arrays(state))
    assert [record.native_name for record in checkpoint.records.values()] == [each.name for each in state.values()]
    assert (set(checkpoint.frame["backend"]), checkpoint.files["format"][0]) == ({"paddle"}, "paddle")
    assert (checkpoint.meta, checkpoint.problems) == ({"epoch": 2} if nested else {}, [])


@pytest.mark.parametrize("protocol", [2, 3])
def test_large_parameters_saved_in_slices(tmp_path, protocol, monkeypatch):
    # Paddle's own slicing code runs, with its threshold of 2**30 - 1 bytes lowered.
    code = io_utils._unpack_saved_dict.__code__
    lowered = tuple(599 if constant == 2**30 - 1 else constant for constant in code.co_consts)
    monkeypatch.setattr(io_utils._unpack_saved_dict, "__code__", code.replace(co_consts=lowered))
    state = build().state_dict()
    state["half"] = paddle.to_tensor(random(30, 30)).astype("bfloat16")
    path = save(state, tmp_path / "m.pdparams", protocol=protocol)
    assert b"1.weight@@.2" in path.read_bytes()
    checkpoint = assert_holds(path, arrays(state))
    assert (checkpoint.meta, checkpoint.records["1.weight"].native_name) == ({}, state["1.weight"].name)


def test_a_dense_tensor_is_recognized_and_eval_never_called(tmp_path):
    tensor = paddle.to_tensor(random(9, 9))
    path = save({"list": [tensor.value().get_tensor()]}, tmp_path / "m.bin")
    assert b"eval" in path.read_bytes()
    assert not assert_holds(path, {"list.0": random(9, 9)}).problems


def test_any_other_eval_is_reported(tmp_path):
    class Call:
        def __reduce__(self):
            return eval, (f"open({str(tmp_path / 'ran')!r}, 'w')", {"data": random(2)})

    (tmp_path / "m.pdparams").write_bytes(pickle.dumps({"w": random(3), "x": Call()}))
    assert "builtins.eval" in cw.Checkpoint(tmp_path / "m.pdparams").problems[0]
    assert not (tmp_path / "ran").exists()


def test_a_single_tensor(tmp_path):
    assert_holds(save(paddle.to_tensor(random(4)), tmp_path / "t"), {"tensor": random(4)})


def test_optimizer_there_and_back(tmp_path):
    model = build()
    schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    model(paddle.to_tensor([1, 2])).sum().backward()
    optimizer.step()
    state = optimizer.state_dict() | {"master_weights": {"linear_0.w_0": paddle.to_tensor(random(3))}}
    expected = arrays(state) | {"master_weights.linear_0.w_0": random(3)}
    checkpoint = assert_holds(save(state, tmp_path / "a.pdopt"), expected)
    loaded = paddle.load(export(checkpoint, tmp_path / "b.pdopt"))
    assert loaded["LR_Scheduler"] == state["LR_Scheduler"]
    assert np.array_equal(loaded.pop("master_weights")["linear_0.w_0"].numpy(), random(3))
    assert_holds(arrays(loaded), arrays(state))
    optimizer.set_state_dict(loaded)


@pytest.mark.parametrize("nest", [(), ("state_dict", "net")])
def test_paddle_loads_an_export(tmp_path, nest):
    state, fresh = build().state_dict(), build()
    loaded = paddle.load(export(cw.Checkpoint(state), tmp_path / "m.pdparams", nest=nest))
    for name in nest:
        loaded = loaded[name]
    assert [each.name for each in loaded.values()] == [each.name for each in state.values()]
    assert fresh.set_state_dict(loaded) == ([], [])
    assert_holds(fresh, arrays(state))


def test_every_dtype_and_layout_exports(tmp_path):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
    state = {name: torch.from_numpy(abs(random(3, 4))).to(getattr(torch, name)) for name in names.split()}
    state |= {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 2), "é": state["int64"].T, "tied": state["int8"]}
    path = export(cw.Checkpoint(state), tmp_path / "m.pdparams")
    assert_holds(arrays(paddle.load(path)), state)
    assert assert_holds(path, state).frame["tied_to"]["tied"] == "int8"


def test_uint16_is_refused_since_it_would_load_as_bfloat16(tmp_path):
    with pytest.raises(cw.CheckpointError, match="uint16"):
        export(cw.Checkpoint({"w": np.ones(2, np.uint16)}), tmp_path / "m.pdparams")


@pytest.mark.parametrize("zipped", [True, False])
def test_mixed_file_there_and_back(tmp_path, zipped):
    in_paddle, in_torch = build().state_dict(), torch.nn.Linear(9, 9).state_dict(prefix="head.")
    buffer = io.BytesIO()
    torch.save(in_torch, buffer, _use_new_zipfile_serialization=zipped)
    saved = {"paddle": _build_saved_state_dict(in_paddle), "torch": buffer.getvalue()}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(saved, 4))
    checkpoint = assert_holds(tmp_path / "a.pkl", arrays(in_paddle) | in_torch)
    assert list(checkpoint.frame["backend"]) == ["paddle"] * len(in_paddle) + ["torch"] * 2

    export(checkpoint, tmp_path / "b.pkl", format="mixed")
    written = pickle.loads((tmp_path / "b.pkl").read_bytes())
    assert written["paddle"].pop("StructuredToParameterName@@") == saved["paddle"]["StructuredToParameterName@@"]
    assert_holds(written["paddle"], arrays(in_paddle))
    assert_holds(torch.load(io.BytesIO(written["torch"])), in_torch)
    assert not assert_holds(tmp_path / "b.pkl", arrays(in_paddle) | in_torch).problems
