"""Small valid files of every format, for mutation. A seed is the files of one folder, and the name to open."""

import hashlib
import io
import json
import os
import pickle
import tarfile
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Seed(NamedTuple):
    files: dict[str, bytes]
    entry: str  # the file to open
    target: str  # the file to mutate
    member: str = ""  # where the target is a zip, the member to mutate, so that mutations get past the zip

    @property
    def original(self) -> bytes:
        data = self.files[self.target]
        return zipfile.ZipFile(io.BytesIO(data)).read(self.member) if self.member else data

    def write(self, folder: Path, mutated: bytes) -> Path:
        if self.member:
            source, buffer = zipfile.ZipFile(io.BytesIO(self.files[self.target])), io.BytesIO()
            with zipfile.ZipFile(buffer, "w") as archive:
                for name in source.namelist():
                    archive.writestr(name, mutated if name == self.member else source.read(name))
            mutated = buffer.getvalue()
        for name, data in (self.files | {self.target: mutated}).items():
            (folder / name).write_bytes(data)
        return folder / self.entry


ARRAYS = {
    "a.weight": np.arange(80, dtype=np.float32).reshape(8, 10),
    "a.bias": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
}


def build_seeds() -> dict[str, Seed]:
    seeds = {}
    for write in (_safetensors, _quantized, _torch, _torch_script, _distributed, _pickles, _numpy, _gguf, _onnx, _flax):
        with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for label, entry, target, *member in list(write(Path(name))):
                files = {path.name: path.read_bytes() for path in Path(name).iterdir()}
                needed = {key: data for key, data in files.items() if key in (entry, target) or key.startswith("_")}
                seeds[label] = Seed(needed, entry, target, *member)
    return seeds


def _safetensors(folder):
    from safetensors.numpy import save_file

    save_file({"w": ARRAYS["a.weight"], "w_scale": np.ones(1, np.int8)}, folder / "_1.safetensors", {"format": "pt"})
    index = {"metadata": {"total_size": 1}, "weight_map": dict.fromkeys(("w", "w_scale"), "_1.safetensors")}
    (folder / "m.index.json").write_text(json.dumps(index))
    yield "safetensors", "_1.safetensors", "_1.safetensors"
    yield "shard-index", "m.index.json", "m.index.json"


def _quantized(folder):
    from safetensors.numpy import save_file

    def text(**fields):
        return np.frombuffer(json.dumps(fields).encode(), np.uint8)

    layers = {
        "a": {"qweight": np.ones((2, 8), "i4"), "qzeros": np.ones((2, 1), "i4"), "scales": np.ones((2, 8), "f2")},
        "b": {
            "weight_packed": np.ones((2, 2), "i4"),
            "weight_scale": np.ones((2, 1), "f2"),
            "weight_shape": np.array([2, 16]),
        },
        "c": {"weight": np.ones((2, 4), "i1"), "weight_scale": np.ones(1, "f4")},
        "d": {
            "weight": np.ones((4, 1), "u1"),
            "weight.absmax": np.ones(2, "f4"),
            "weight.quant_map": np.ones(16, "f4"),
        },
    }
    layers["c"]["comfy_quant"] = text(format="int8_tensorwise", convrot=True, convrot_groupsize=4)
    layers["d"]["weight.quant_state.bitsandbytes__nf4"] = text(blocksize=4, shape=[2, 4])
    tensors = {f"{name}.{role}": array for name, layer in layers.items() for role, array in layer.items()}
    save_file(tensors, folder / "q.safetensors")
    with tarfile.open(folder / "q.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(folder / "q.safetensors", "q.safetensors")
    os.truncate(folder / "q.tar", 3072)  # without most of its padding
    yield "quantized", "q.safetensors", "q.safetensors"
    yield "tar", "q.tar", "q.tar"


def _torch(folder):
    import torch

    dense = torch.arange(12.0).reshape(3, 4)
    views = {"w": dense, "t": dense.T[1:], "c": (dense * 1j).conj(), "f8": dense.to(torch.float8_e5m2)}
    encoded = {"coo": dense.to_sparse(), "bsr": dense.to_sparse_bsr((1, 2)), "meta": dense.to("meta")}
    encoded["q"] = torch.quantize_per_channel(dense, torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)
    torch.save({"model": torch.nn.Linear(2, 2), "ema": views, "epoch": 1, "seen": {1, (2, 3)}}, folder / "m.pt")
    torch.save(encoded, folder / "e.pt")
    torch.save(views, folder / "old.pt", _use_new_zipfile_serialization=False)
    yield "torch-zip", "m.pt", "m.pt"
    yield "torch-pickle", "m.pt", "m.pt", "m/data.pkl"
    yield "torch-encoded", "e.pt", "e.pt", "e/data.pkl"
    yield "torch-encoded-values", "e.pt", "e.pt"
    yield "torch-legacy", "old.pt", "old.pt"
    (folder / "tar.pt").write_bytes(tar_checkpoint())
    yield "torch-tar", "tar.pt", "tar.pt"


def tar_checkpoint() -> bytes:
    """torch's first format, which torch still reads but no longer writes: a transposed matrix, and a storage view."""
    import struct
    import tarfile

    import torch

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    class ById(pickle.Pickler):
        def persistent_id(self, value):
            return str(value) if isinstance(value, int) else None

    root, archived = io.BytesIO(), io.BytesIO()
    ById(root, 2).dump({"w": 20, "b": 21})
    storage = dumps(1, (10, "cpu", torch.FloatStorage)) + struct.pack("<q12f", 12, *range(12))
    matrix = dumps((20, 10, None)) + struct.pack("<6q", 2, 3, 4, 1, 3, 0)
    vector = dumps((21, 11, None)) + struct.pack("<4q", 1, 2, 1, 1)
    members = {"sys_info": dumps({}), "pickle": root.getvalue(), "tensors": dumps(2) + matrix + vector}
    members["storages"] = storage + dumps([(11, 10, 4, 5)])
    with tarfile.open(fileobj=archived, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 0.5 * (name == "sys_info") or 0
            archive.addfile(info, io.BytesIO(data))
    return archived.getvalue()[:6656]  # without most of its padding


def _torch_script(folder):
    import torch

    torch.jit.script(torch.nn.Sequential(torch.nn.Linear(2, 2))).save(folder / "m.pt")
    yield "torchscript", "m.pt", "m.pt", "m/data.pkl"


def _distributed(folder):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": {"w": torch.ones(2, 3)}, "epoch": 1}, checkpoint_id=folder)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    metadata.storage_meta = None  # a random id and the folder's name
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    yield "distributed-index", "__0_0.distcp", ".metadata"


def _pickles(folder):
    import torch

    names = {"StructuredToParameterName@@": {"a.weight": "linear_0.w_0", "b": "b_0"}}
    slices = {"UnpackBigParamInfor@@": {"b": {"OriginShape": (2, 2), "slices": ["b@@.0", "b@@.1"]}}}
    paddle = ARRAYS | names | slices | {"b@@.0": np.ones(3, np.uint16), "b@@.1": np.ones(1, np.uint16)}
    torch.save({"t": torch.ones(2)}, buffer := io.BytesIO())
    body = pickle.dumps(ARRAYS, 4)
    files = {
        "paddle": pickle.dumps(paddle, 2),
        "mixed": pickle.dumps({"paddle": ARRAYS | names, "torch": buffer.getvalue()}, 4),
        "jittor": body + hashlib.sha1(body).digest() + b"HCAJSLHD",
        "pickle-0": pickle.dumps([ARRAYS["a.bias"], 1.5, 2**70, "é", Path("a")], 0),
        "pickle-5": pickle.dumps(
            {"x": ARRAYS, "n": np.float16(1), "o": np.array([{}]), "z": 1j, "s": frozenset("a")}, 5
        ),
    }
    for label, data in files.items():
        (folder / label).write_bytes(data)
        yield label, label, label


def _numpy(folder):
    np.save(folder / "m.npy", ARRAYS["a.bias"])
    np.savez_compressed(folder / "m.npz", **ARRAYS, text="a", objects={"k": np.ones(1)})
    yield "npy", "m.npy", "m.npy"
    yield "npz", "m.npz", "m.npz"
    yield "npz-text", "m.npz", "m.npz", "text.npy"


def _gguf(folder):
    import gguf

    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.5, 1.0])
    writer.add_tensor("w", ARRAYS["a.weight"][:1])
    kind = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("q", gguf.quantize(np.ones((2, 32), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    yield "gguf", "m.gguf", "m.gguf"


def _onnx(folder):
    import onnx
    from onnx import helper, numpy_helper

    small, narrow = numpy_helper.from_array(np.ones(2, np.float32), "s"), helper.make_tensor("n", 22, [3], [1, 2, 3])
    tensors = [numpy_helper.from_array(ARRAYS["a.weight"], "w"), helper.make_tensor("i", 7, [2], [1, 300]), narrow]
    sparse = helper.make_sparse_tensor(small, numpy_helper.from_array(np.int64([0, 3])), [2, 2])
    inner = helper.make_graph([helper.make_node("Constant", [], ["k"], value=small)], "inner", [], [])
    nodes = [helper.make_node("If", ["c"], ["y"], then_branch=inner)]
    model = helper.make_model(helper.make_graph(nodes, "g", [], [], tensors, sparse_initializer=[sparse]))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="_data", size_threshold=200)
    yield "onnx", "m.onnx", "m.onnx"


def _flax(folder):
    import msgpack

    def array(code, *shape):
        return msgpack.ExtType(code, msgpack.packb((shape, "float16", np.ones(shape, np.float16).tobytes())))

    chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 3}, "chunks": {"0": array(1, 2), "1": array(1, 1)}}
    tree = {"params": {"w": array(1, 2, 3), "big": chunked}, "step": array(3), "list": [1.5, None, -200, "text"]}
    (folder / "m.msgpack").write_bytes(msgpack.packb(tree))
    yield "flax", "m.msgpack", "m.msgpack"
