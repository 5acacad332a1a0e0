"""Small files that ask for much. All are opened in one child process, under a cap on its memory."""

import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")

OPEN_ALL = """
import json, os, resource, sys, psutil, gguf, h5py, onnx
import ckpt_widgets as cw, ckpt_widgets.checkpoint
from ckpt_widgets.core.values import read_array

cap = psutil.Process().memory_info().vms + 600 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
outcomes = {}
for name in os.listdir(sys.argv[1]):
    try:
        checkpoint = cw.Checkpoint(os.path.join(sys.argv[1], name))
        sizes = [read_array(record).size for record in checkpoint.records.values()]
        outcomes[name] = f"opened {len(checkpoint.frame)}", sizes
    except Exception as error:
        outcomes[name] = "refused" if isinstance(error, cw.CheckpointError) else type(error).__name__, str(error)
print(json.dumps(outcomes))
"""


def torch_bytes(saved):
    torch.save(saved, buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(name, *parts):
    with (
        zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(name, "w") as member,
    ):
        for part in parts:
            member.write(part)
    return buffer.getvalue()


def repeated(opcodes, before=b"", times=30):
    """A torch file whose pickle repeats the opcodes some millions of times."""
    return zipped("m/data.pkl", b"\x80\x04" + before, *[opcodes * 2**20] * times, b".")


def doubled(leaf, levels=60):
    for _ in range(levels):
        leaf = [leaf, leaf]
    return leaf


def deepened():
    chain = [[]]
    for _ in range(2000):
        chain.append([chain[-1]])
    return chain


def claims_to_inflate():
    data = bytearray(zipped("w.npy", bytes(1000)))
    struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, 2**32 - 2)
    return bytes(data)


def unwritten_hdf5():
    with h5py.File(buffer := io.BytesIO(), "w") as file:
        file.create_dataset("w", (2**20, 2**20), "f4", chunks=(8, 8))
    return buffer.getvalue()


def gguf(tensors, values, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, values) + rest


def npy(header):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header


CASES = {
    "safetensors header": (lambda: struct.pack("<Q", 2**39) + b"{}", "limit on header bytes"),
    "deep pickle": (lambda: b"\x80\x02" + b"]" * 10**5 + b"a" * (10**5 - 1) + b".", "limit on nesting"),
    "deep by reference": (lambda: pickle.dumps(deepened()), "limit on nesting"),
    "deep marks": (lambda: repeated(b"("), "limit on nesting"),
    "deep tuple": (lambda: repeated(b"\x85", b"N"), "limit on"),
    "deep key": (lambda: b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns.", None),
    "long stack": (lambda: repeated(b"N"), "limit on entries"),
    "many sets": (lambda: repeated(b"\x8fa", b"]", 5), "limit on"),
    "many memos": (lambda: repeated(b"\x94", b"N"), "limit on"),
    "copied list": (
        lambda: repeated(b"h\0h\1R0", b"ctorch\nSize\nq\0(" + b"N" * 10**5 + b"l\x85q\1", 1),
        "limit on pickle steps",
    ),
    "vast memo index": (lambda: b"\x80\x02}r\xff\xff\xff\x7f.", None),
    "vast bytes": (lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "cut short"),
    "vast bytearray": (lambda: b"\x80\x02c__builtin__\nbytearray\n\x8a\6\0\0\0\0\0\1\x85R.", None),
    "doubled values": (lambda: pickle.dumps(doubled(1)), "limit on"),
    "doubled tensors": (lambda: torch_bytes(doubled(torch.ones(1))), "limit on entries repeated"),
    "repeated text": (lambda: pickle.dumps(["a" * 10**6] * 10**4), "limit on the text"),
    "module that holds itself": (
        lambda: b"\x80\x04cm\nM\n)\x81q\0}(\x8c\x0b_parametersh\0\x8c\x08_modulesh\0ub.",
        None,
    ),
    "itself": (lambda: b"\x80\x02}q\0X\1\0\0\0ah\0s.", None),
    "broadcast": (lambda: torch_bytes({"w": torch.ones(1).expand(2**20, 2**20)}), "may expand to"),
    "sparse": (lambda: torch_bytes({"w": torch.sparse_coo_tensor([[0]], [1.0], (2**40,))}), "may expand to"),
    "zip bomb": (claims_to_inflate, "may expand to"),
    "npy shape": (lambda: npy(b"{'descr':'<f4','fortran_order':False,'shape':(10000000000000,)}"), "cut short"),
    "npy nesting": (lambda: npy(b"-" * 9000 + b"1"), "not valid"),
    "gguf keys": (lambda: gguf(2**40, 0), "limit on keys"),
    "gguf list": (lambda: gguf(0, 1, struct.pack("<QIIQ", 0, 9, 8, 2**40)), "limit on entries"),
    "gguf nesting": (
        lambda: gguf(0, 1, struct.pack("<QI", 0, 9) + struct.pack("<IQ", 9, 1) * 5000),
        "limit on nesting",
    ),
    "msgpack nesting": (lambda: b"\x81\xa1a" * 10**4 + b"\0", "limit on nesting"),
    "msgpack list": (lambda: b"\x81\xa1a\xdd\xff\xff\xff\xff", "limit on entries"),
    "hdf5 fill": (unwritten_hdf5, "may expand to"),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("greedy")
    for name, (make, _) in CASES.items():
        (folder / name).write_bytes(make())
    return json.loads(
        subprocess.run([sys.executable, "-c", OPEN_ALL, folder], check=True, stdout=subprocess.PIPE).stdout
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_refused_or_harmless_under_a_memory_cap(outcomes, name):
    outcome, detail = outcomes[name]
    words = CASES[name][1]
    assert (outcome == "refused" and words in detail) if words else outcome == "opened 0", outcomes[name]


def test_many_small_arrays_do_not_count_as_header(tmp_path, monkeypatch):
    import ckpt_widgets as cw

    monkeypatch.setattr("ckpt_widgets.core.limits.MAX_HEADER_BYTES", 50_000)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps([np.ones(100) for _ in range(200)]))
    assert len(cw.Checkpoint(tmp_path / "m.pkl")) == 200
