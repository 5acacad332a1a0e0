import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ckpt_widgets as cw
from tests.formats.readers.checks import assert_holds, random

TYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]
ARRAYS = {np.dtype(kind).name: abs(random(3, 5)).astype(kind) for kind in [*TYPES, ml_dtypes.float8_e4m3fn]}
ARRAYS |= {"scalar": np.array(3, np.float32), "empty": np.zeros((0, 2), np.float32)}


def graph(initializers=(), nodes=(), **options):
    return helper.make_graph(list(nodes), "graph", [], [], list(initializers), **options)


def save(path, model_graph, **options):
    onnx.save(helper.make_model(model_graph, producer_name="tests"), path, **options)
    return path


def raw(arrays):
    return [numpy_helper.from_array(value, key) for key, value in arrays.items()]


def test_raw_bytes(tmp_path):
    checkpoint = assert_holds(save(tmp_path / "m.onnx", graph(raw(ARRAYS))), ARRAYS)
    assert checkpoint.meta["producer_name"] == "tests"
    assert checkpoint.meta["opset_import"] == {"ai.onnx": onnx.defs.onnx_opset_version()}


def test_typed_fields(tmp_path):
    typed = [
        helper.make_tensor(key, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape, value.ravel())
        for key, value in ARRAYS.items()
    ]
    assert not any(tensor.raw_data for tensor in typed)
    assert_holds(save(tmp_path / "m.onnx", graph(typed)), ARRAYS)


@pytest.mark.parametrize("external", [False, True])
def test_narrow_types_are_widened_and_keep_their_size(tmp_path, external):
    values = np.array([-6, -1, 0, 3, 4])
    narrow = {"a": values.astype(ml_dtypes.int4), "b": values.astype(ml_dtypes.float4_e2m1fn)}
    path = save(tmp_path / "m.onnx", graph(raw(narrow)), save_as_external_data=external, size_threshold=0)
    frame = assert_holds(path, {"a": values.astype(np.int8), "b": values.astype(np.float32)}).frame
    assert (list(frame["dtype"]), list(frame["nbytes"])) == (["int4", "float4_e2m1"], [3, 3])


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data(tmp_path, one_file):
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "m.onnx.data"}
    path = save(tmp_path / "m.onnx", graph(raw(ARRAYS)), all_tensors_to_one_file=one_file, **options)
    assert len(assert_holds(path, ARRAYS).files) > 1
    folder = assert_holds(tmp_path, ARRAYS)
    assert (folder.problems, folder.files["file"].is_unique) == ([], True)


def test_missing_external_data_leaves_the_index_readable(tmp_path):
    path = save(tmp_path / "m.onnx", graph(raw({"w": random(40, 40)})), save_as_external_data=True, location="w.data")
    (tmp_path / "w.data").unlink()
    checkpoint = cw.Checkpoint(path)
    assert checkpoint.frame["shape"]["w"] == (40, 40)
    assert "w.data, which is missing" in checkpoint.problems[0]
    with pytest.raises(cw.CheckpointError, match="missing"):
        checkpoint["w"]


@pytest.mark.parametrize("place", ["../secret", "sub/../../secret", "..\\secret", "{folder}/secret"])
def test_external_data_outside_the_folder_is_refused(tmp_path, place):
    (tmp_path / "secret").write_bytes(bytes(4))
    (tmp_path / "model").mkdir()
    tensor = onnx.TensorProto(name="w", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=place.format(folder=tmp_path))
    (tmp_path / "model/m.onnx").write_bytes(helper.make_model(graph([tensor])).SerializeToString())
    with pytest.raises(cw.CheckpointError, match="outside its folder"):
        cw.Checkpoint(tmp_path / "model/m.onnx")


def test_subgraphs_constants_sparse_tensors_and_text(tmp_path):
    branches = {f"{name}_branch": graph(raw({name: random(2)})) for name in ("else", "then")}
    nodes = [
        helper.make_node("If", ["c"], ["y"], **branches),
        helper.make_node("Constant", [], ["k"], value=numpy_helper.from_array(random(4))),
    ]
    sparse = [
        helper.make_sparse_tensor(*raw({name: np.float32([5, 7]), "indices": np.int64(indices)}), [2, 2])
        for name, indices in (("flat", [1, 2]), ("coordinates", [[0, 1], [1, 0]]))
    ]
    text = helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"a"])
    dense = np.float32([[0, 5], [7, 0]])
    path = save(tmp_path / "m.onnx", graph([text], nodes, sparse_initializer=sparse))
    checkpoint = assert_holds(path, {"flat": dense, "coordinates": dense, "else": random(2), "then": random(2)})
    assert_holds(checkpoint.groups["constants"], {"k": random(4)})
    assert "words" in checkpoint.problems[0]


def test_a_group_norms_gain_and_bias_get_their_names(tmp_path):
    arrays = {"onnx::Mul_38": random(4, 1, 1), "onnx::Add_39": random(4, 1, 1)}
    nodes = [
        helper.make_node("Mul", ["x", "onnx::Mul_38"], ["scaled"], name="/norm/Mul"),
        helper.make_node("Add", ["scaled", "onnx::Add_39"], ["y"], name="/norm/Add"),
    ]
    records = cw.Checkpoint(save(tmp_path / "m.onnx", graph(raw(arrays), nodes))).records
    assert [records[key].native_name for key in arrays] == ["norm.weight", "norm.bias"]
