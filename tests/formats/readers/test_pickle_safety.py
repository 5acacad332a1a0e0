"""Pickles that name code. Each would only create a file in the test's own folder, were it run."""

import io
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.core.blobs import ArrayBlob
from ckpt_widgets.formats.pickles.loader import PickleLoader


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


def torch_bytes(saved, **options):
    torch.save(saved, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def npz_bytes(saved):
    np.savez(buffer := io.BytesIO(), **saved)
    return buffer.getvalue()


CONTAINERS = {
    "torch": torch_bytes,
    "legacy": lambda saved: torch_bytes(saved, _use_new_zipfile_serialization=False),
    **{f"protocol {number}": lambda saved, number=number: pickle.dumps(saved, number) for number in (0, 2, 5)},
    "paddle": lambda saved: pickle.dumps(saved | {"StructuredToParameterName@@": {}}, 4),
    "mixed": lambda saved: pickle.dumps({"paddle": {}, "torch": torch_bytes(saved)}, 4),
    "npz": npz_bytes,
    "storage": lambda saved: pickle.dumps(
        Call(torch.storage._load_from_bytes, torch_bytes(saved, _use_new_zipfile_serialization=False))
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_nothing_runs_and_the_globals_are_listed(tmp_path, container):
    marker = str(tmp_path / "ran")
    calls = [Call(os.system, f"touch {marker}"), Call(subprocess.run, ["touch", marker]), Call(open, marker, "w")]
    (tmp_path / "m").write_bytes(CONTAINERS[container]({"w": np.ones(2), "extra": {"calls": calls}}))
    checkpoint = cw.Checkpoint(tmp_path / "m")
    assert checkpoint["w"].tolist() == [1, 1]
    assert all(name in checkpoint.problems[0] for name in ("os.system", "subprocess.run", ".open"))
    assert not os.path.exists(marker)


@pytest.mark.parametrize(
    "named",
    [b"cnever_imported\nrun\n)R", b"(inever_imported\nrun\n", b"(cnever_imported\nrun\no", b"cnever_imported\nrun\n"],
)
def test_no_module_is_imported(tmp_path, monkeypatch, named):
    (tmp_path / "never_imported.py").write_text("def run(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "m.pkl").write_bytes(b"\x80\x02" + named + b".")
    assert "never_imported.run" in " ".join(cw.Checkpoint(tmp_path / "m.pkl").problems)
    assert "never_imported" not in sys.modules


def test_a_usual_module_cannot_hide_a_dotted_name(tmp_path):
    (tmp_path / "m.pkl").write_bytes(b"\x80\x04cpathlib\nos.getcwd\n)R.")
    assert "os.getcwd" in " ".join(cw.Checkpoint(tmp_path / "m.pkl").problems)


def test_a_storage_cannot_name_a_file_outside_an_unpacked_folder(tmp_path):
    zipfile.ZipFile(io.BytesIO(torch_bytes({"w": torch.ones(1)}))).extractall(tmp_path)
    (tmp_path / "x").write_bytes(bytes(4))
    index = tmp_path / "archive/data.pkl"
    index.write_bytes(index.read_bytes().replace(b"X\1\0\0\0" + b"0", b"X\7\0\0\0../../x"))
    with pytest.raises(cw.CheckpointError, match="name or size"):
        cw.Checkpoint(tmp_path / "archive")


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(max_size=100)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner) | st.sets(st.text()),
)


@given(VALUES, st.integers(0, 5), st.sampled_from([0, 700, 5000]))
def test_plain_data_loads_as_pickle_loads_it(value, protocol, padding):
    saved = ["é" * padding, value, value]  # so that the value meets the edges of the buffer
    assert PickleLoader(ArrayBlob(np.frombuffer(pickle.dumps(saved, protocol), np.uint8))).load() == saved
