"""What we write, read back by torch and by safetensors."""

import subprocess
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.record import computed_record
from ckpt_widgets.export import export_tensors
from ckpt_widgets.formats.readers.safetensors import DTYPES
from ckpt_widgets.formats.writers import base as writing
from ckpt_widgets.formats.writers import torch as torch_writer

LOADERS = {
    "safetensors": ("a.safetensors", load_file),
    "torch": ("a.pt", torch.load),
    "torch-mmap": ("a.pt", partial(torch.load, mmap=True)),
}
each_loader = pytest.mark.parametrize(("name", "load"), LOADERS.values(), ids=LOADERS)


def export(source, path, **options):
    checkpoint = cw.Checkpoint(source)
    return export_tensors(checkpoint.records, path, source=checkpoint, **options)


def random_bits(dtype, *shape):
    generator = torch.Generator().manual_seed(0)
    count = int(np.prod(shape)) * ITEMSIZE[dtype]
    bits = torch.randint(2 if dtype == "bool" else 256, (count,), dtype=torch.uint8, generator=generator)
    return bits.view(getattr(torch, dtype)).reshape(shape)


def described(tensors):
    def bits(tensor):
        return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).tolist()

    return {key: (each.dtype, each.shape, bits(each) if each.numel() else []) for key, each in tensors.items()}


@each_loader
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_keeps_its_bits(tmp_path, name, load):
    dtypes = [dtype for dtype in (DTYPES.values() if load is load_file else ITEMSIZE) if hasattr(torch, dtype)]
    # Odd sizes, so that each tensor would misalign the next.
    tensors = {dtype: random_bits(dtype, 3, 5) for dtype in dtypes}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), 'ключ/\n"': torch.ones(1, dtype=torch.int8)}
    export(tensors, tmp_path / name)
    assert described(load(tmp_path / name)) == described(tensors)
    reopened = cw.Checkpoint(tmp_path / name)
    assert list(reopened) == list(tensors)
    assert described(reopened) == described(tensors)
    assert all(record.position % ITEMSIZE[record.dtype] == 0 for record in reopened.records.values())


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))
    view = random_bits(draw(st.sampled_from(["uint8", "int16", "int64"])), *shape)
    view = view[tuple(slice(draw(st.integers(0, size - 1)), None, draw(st.integers(1, 2))) for size in shape)]
    view = view.permute(draw(st.permutations(range(len(shape)))))
    return view.expand(3, *view.shape) if draw(st.booleans()) else view


@each_loader
@settings(max_examples=25)
@given(tensors=st.lists(views(), min_size=1, max_size=4))
def test_views_export_their_own_values(tmp_path, monkeypatch, name, load, tensors):
    monkeypatch.setattr(writing, "_BLOCK_BYTES", 24)
    tensors = {f"t{number}": view for number, view in enumerate(tensors)}
    torch.save(tensors, tmp_path / "source.pth")
    for source in (tensors, tmp_path / "source.pth"):
        export(source, tmp_path / name, overwrite=True)
        assert described(load(tmp_path / name)) == described(tensors)


def test_neighbours_gaps_and_parts_of_a_file(tmp_path, monkeypatch):
    tensors = {f"t{number}": random_bits("int32", 50 + number) + number for number in range(6)}
    save_file(tensors, tmp_path / "source.safetensors")
    monkeypatch.setattr(writing, "_CACHED_BLOCK_BYTES", 100)
    records = cw.Checkpoint(tmp_path / "source.safetensors").records
    picked = {key: records[key] for key in ("t0", "t1", "t4", "t3")} | {"part": records["t5"].narrow(0, 3, 9)}
    export_tensors(picked, tmp_path / "a.safetensors")
    expected = {key: tensors[key] for key in ("t0", "t1", "t4", "t3")} | {"part": tensors["t5"][3:9]}
    assert described(load_file(tmp_path / "a.safetensors")) == described(expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_keeps_ties_and_parts_slices(tmp_path, mmap):
    storage = torch.arange(4000.0)
    export({"a": storage[:6], "b": storage[:6], "c": storage[3:9]}, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", mmap=mmap)
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()
    assert loaded["c"].tolist() == [3, 4, 5, 6, 7, 8]
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert (tmp_path / "a.pt").stat().st_size < 2000
    assert zipfile.ZipFile(tmp_path / "a.pt").testzip() is None


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_our_zip64_records(tmp_path, monkeypatch, mmap):
    """The layout of a file over 4 GB, at a small size. benchmarks/bench_export.py loads a real one."""
    tensors = {f"t{number}": random_bits("int32", 10**number) for number in range(4)}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 1000)
        patch.setattr(torch_writer, "_ZIP64_FROM", 300)
        export(tensors, tmp_path / "a.pt")
    loaded = torch.load(tmp_path / "a.pt", mmap=mmap)
    assert b"PK\x06\x06" in (tmp_path / "a.pt").read_bytes()
    assert described(loaded) == described(tensors) == described(cw.Checkpoint(tmp_path / "a.pt"))
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())


def test_nesting(tmp_path):
    export({"w": torch.ones(2)}, tmp_path / "a.pth", nest=["model", "state_dict"], metadata={"epoch": 3})
    loaded = torch.load(tmp_path / "a.pth")
    assert loaded["model"]["state_dict"]["w"].tolist() == [1, 1]
    assert loaded["epoch"] == 3
    with pytest.raises(cw.CheckpointError, match="nested"):
        export({"w": torch.ones(2)}, tmp_path / "a.safetensors", nest=["model"])


def test_a_pth_becomes_safetensors_that_names_its_framework(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pth")
    export(tmp_path / "a.pth", tmp_path / "a.safetensors")
    assert safe_open(tmp_path / "a.safetensors", "pt").metadata() == {"format": "pt"}


def test_writing_needs_no_torch(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "a.safetensors")
    code = (
        "import sys, ckpt_widgets as cw; from ckpt_widgets.export import export_tensors\n"
        "export_tensors(cw.Checkpoint('a.safetensors').records, 'a.pt'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert torch.load(tmp_path / "a.pt")["w"].tolist() == [1, 1]


def test_parts_of_a_computed_tensor_compute_it_once(tmp_path):
    calls = []
    whole = computed_record(lambda: calls.append(1) or np.arange(6).reshape(3, 2), "int64", (3, 2))
    export_tensors({f"row{row}": whole.select(0, row) for row in range(3)}, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt")["row2"].tolist() == [4, 5]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"z": torch.ones(2, dtype=torch.complex128)}, r"no dtype for z \(complex128\)"),
        ({"__metadata__": torch.ones(2)}, "reserves the key"),
        ({"bad\udc80": torch.ones(2)}, "not valid Unicode"),
        ({"w": torch.ones(2, device="meta")}, "meta device"),
        ({"w": computed_record(partial(np.ones, 4), "float32", (4,))}, "were planned"),
        ({}, "no tensor"),
    ],
)
def test_what_safetensors_cannot_hold_is_refused(tmp_path, tensors, words):
    with pytest.raises(cw.CheckpointError, match=words):
        export(tensors, tmp_path / "new" / "a.safetensors")
    assert list(tmp_path.iterdir()) == []
