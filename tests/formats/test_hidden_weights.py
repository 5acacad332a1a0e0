"""Weights in unusual places are listed or named, and what is no checkpoint does not open."""

import io
import json
import os
import tarfile
from collections import OrderedDict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ckpt_widgets as cw


class OldParameter:
    def __init__(self, data):
        self.data = data

    def __reduce_ex__(self, protocol):
        return torch.nn.Parameter, (self.data,), (True, False, None)


class Both(dict):
    pass


def saved(tmp_path, root):
    torch.save(root, tmp_path / "saved.pt")
    return cw.Checkpoint(tmp_path / "saved.pt")


def test_a_parameter_of_the_oldest_torch_is_its_tensor(tmp_path):
    assert saved(tmp_path, {"w": OldParameter(torch.ones(2))})["w"].tolist() == [1, 1]


@pytest.mark.parametrize("holder", [OrderedDict, Both, torch.nn.Module, torch.nn.Parameter])
def test_a_matrix_in_an_attribute_is_named_and_opens(tmp_path, holder):
    node = holder()
    node.extra = torch.eye(2)
    if isinstance(node, dict):
        node["w"] = torch.ones(1)
    checkpoint = saved(tmp_path, {"model": node})
    assert "group='attributes'" in " ".join(checkpoint.problems)
    assert [each.tolist() for each in checkpoint.groups["attributes"].values()] == [[[1, 0], [0, 1]]]


def test_a_saved_model_kept_as_bytes_is_named(tmp_path):
    torch.save({"w": torch.ones(2)}, inner := io.BytesIO())
    assert "teacher of" in saved(tmp_path, {"w": torch.ones(1), "teacher": inner.getvalue()}).problems[0]


@pytest.mark.parametrize("inside", ["./", "one/folder/"])
def test_a_tar_opens_as_the_folder_that_it_holds(tmp_path, inside):
    torch.save({"w": torch.arange(3)}, tmp_path / "weights")
    (folder := tmp_path / "model").mkdir()
    with tarfile.open(folder / "model.nemo", "w") as archive:
        archive.add(tmp_path / "weights", f"{inside}model_weights.ckpt")
        archive.add(__file__, f"{inside}model_config.yaml")
    for source in (folder / "model.nemo", folder):
        checkpoint = cw.Checkpoint(source)
        assert (checkpoint["w"].tolist(), checkpoint.problems) == ([0, 1, 2], [])
    os.truncate(folder / "model.nemo", 2500)
    with pytest.raises(cw.CheckpointError, match="cut short"):
        cw.Checkpoint(folder / "model.nemo")


def test_six_bit_tensors_are_listed_and_the_others_read(tmp_path):
    six = {"dtype": "F6_E3M2", "shape": [2, 2], "data_offsets": [0, 3]}
    header = json.dumps({"a": six, "b": {"dtype": "U8", "shape": [], "data_offsets": [3, 4]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes([0, 0, 0, 7]))
    checkpoint = cw.Checkpoint(tmp_path / "a.safetensors")
    assert checkpoint.frame.loc["a", ["shape", "dtype", "nbytes"]].tolist() == [(2, 2), "float6_e3m2", 3]
    assert checkpoint["b"] == 7 and "float6_e3m2" in checkpoint.problems[0]
    with pytest.raises(cw.CheckpointError, match="order of its bits"):
        checkpoint["a"]


def test_gguf_gives_the_shape_that_its_metadata_notes(tmp_path):
    gguf = pytest.importorskip("gguf")
    weight = np.arange(512, dtype=np.float32).reshape(16, 32)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "flux")
    for key, shape in (("a", [16, 32]), ("b", [3, 5])):
        writer.add_array(f"comfy.gguf.orig_shape.{key}", shape)
        writer.add_tensor(key, weight.reshape(2, 256))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    checkpoint = cw.Checkpoint(tmp_path / "a.gguf")
    assert np.array_equal(checkpoint["a"], weight) and "for b do not fit" in checkpoint.problems[0]


def test_an_onnx_graph_names_its_numbered_tensors(tmp_path):
    onnx = pytest.importorskip("onnx")
    node, tensor = onnx.helper.make_node, onnx.numpy_helper.from_array
    nodes = [
        node("MatMul", ["x", "onnx::MatMul_7"], ["y"]),
        node("Add", ["fc.bias", "y"], ["z"]),
        node("Conv", ["z", "onnx::Conv_8", "9"], ["out"], "/stage/stage.0/conv/Conv"),
    ]
    values = [tensor(np.ones((2, 2), "f"), key) for key in ("onnx::MatMul_7", "fc.bias", "onnx::Conv_8", "9")]
    graph = onnx.helper.make_graph(nodes, "net", [], [], [*values, tensor(np.ones(0, "f"), "onnx::Resize_5")])
    constant = node("Constant", [], ["table"], value=tensor(np.ones(2, "f")))
    function = onnx.helper.make_function("own", "f", [], ["table"], [constant], [])
    onnx.save(onnx.helper.make_model(graph, functions=[function]), tmp_path / "a.onnx")
    checkpoint = cw.Checkpoint(tmp_path / "a.onnx")
    names = [record.native_name for record in checkpoint.records.values()]
    assert names == ["fc.weight", "", "stage.0.conv.weight", "stage.0.conv.bias", ""]
    assert (checkpoint.problems, list(checkpoint.groups["constants"])) == ([], ["table"])


@pytest.mark.parametrize("source", [["a.pt", "b.pt"], {"path": "a.pt"}])
def test_a_container_without_tensors_is_refused(source):
    with pytest.raises(cw.CheckpointError, match="holds no tensors"):
        cw.Checkpoint(source)


def test_live_fields_open_and_an_unknown_array_is_named():
    @dataclass
    class State:
        step: int
        params: dict

    assert list(cw.Checkpoint(State(3, {"w": np.ones(2)}))) == ["w"]
    unknown = type("Array", (), {"shape": (2,), "dtype": "float32"})()
    checkpoint = cw.Checkpoint({"w": np.ones(2), "v": unknown, "args": (args := SimpleNamespace(lr=1))})
    assert "v of state_dict is an array" in checkpoint.problems[0] and checkpoint.meta["args"] is args


@pytest.mark.slow
def test_linen_variables_open():
    linen, jax = pytest.importorskip("flax.linen"), pytest.importorskip("jax")
    layer = linen.Dense(3, kernel_init=linen.with_partitioning(linen.initializers.ones, ("in", None)))
    variables = layer.init(jax.random.key(0), np.ones(2))
    assert cw.Checkpoint(variables)["kernel"].tolist() == [[1] * 3] * 2
    assert set(cw.Checkpoint(variables | {"batch_stats": {"mean": np.ones(3)}})) == {
        "params.kernel",
        "params.bias",
        "batch_stats.mean",
    }


def test_a_file_opens_where_stat_and_fstat_disagree(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", np.ones(2))
    stat = os.stat
    monkeypatch.setattr(os, "stat", lambda *args, **options: os.stat_result((*stat(*args, **options)[:9], 0)))
    assert cw.Checkpoint(tmp_path / "a.npy")["tensor"].tolist() == [1, 1]
