"""An export never destroys what its output does not hold."""

import errno
import itertools
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckpt_widgets as cw
from ckpt_widgets.export.disk import staging, system
from ckpt_widgets.export.report import needs_a_look
from ckpt_widgets.formats.writers import safetensors as safetensors_writer

WEIGHTS = {f"l.{number}.w": np.arange(64, dtype=np.float32) + number for number in range(4)}
pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.CheckpointWarning")


def export(source, path, rules="", **options):
    return cw.Converter(source, rules=rules).export(path, progress=False, **options)


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def folder(tmp_path):
    """Two shards."""
    return export(WEIGHTS, tmp_path / "model", max_shard_size=512).path


class Killed(BaseException):
    """Nothing is tidied after it, as after a kill."""


def kill_in_place_export(folder, monkeypatch, moves, rules=""):
    """Whether the export got as far as that move."""
    calls, rename = itertools.count(), os.rename

    def dying(old, new):
        if folder in (Path(old).parent, Path(new).parent) and next(calls) == moves:
            patch.setattr(staging.Staging, "tidy", lambda self: None)
            patch.setattr(system, "remove_tree", lambda folder: None)
            raise Killed
        rename(old, new)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", dying)
        try:
            export(folder, folder, rules, dtype="float16", max_shard_size=256, overwrite=True)
        except Killed:
            return True
    return False


@pytest.mark.parametrize("moves", range(1, 6))
@pytest.mark.parametrize("missing", [None, "skip"])
def test_running_again_after_a_kill(folder, monkeypatch, files_in, moves, missing):
    before = files_in(folder)
    assert kill_in_place_export(folder, monkeypatch, moves)
    with pytest.raises(cw.CheckpointError, match="was stopped"):
        export(folder, folder, overwrite=True, missing=missing)
    if not names_in(folder):  # then it cannot be opened, and the message says to do this
        shutil.copytree(folder.with_name(".model.partial") / "old", folder, dirs_exist_ok=True)
        shutil.rmtree(folder.with_name(".model.partial"))
    assert files_in(folder) == before
    export(folder, folder, overwrite=True)
    np.testing.assert_equal({key: tensor.numpy() for key, tensor in cw.Checkpoint(folder).items()}, WEIGHTS)


@pytest.mark.parametrize("meddling", ["journal", "new", "old", "a file in the way"])
def test_tidying_never_deletes_the_only_copy(tmp_path, folder, monkeypatch, meddling):
    kill_in_place_export(folder, monkeypatch, 4)
    partial = folder.with_name(".model.partial")
    if meddling == "journal":
        (partial / "journal").write_text("{")
    elif meddling in ("new", "old"):
        shutil.rmtree(partial / meddling)
    else:
        (folder / "model-00002-of-00002.safetensors").write_text("the user's own")
    with pytest.raises(FileExistsError):
        export({"other": np.ones(1)}, folder)
    files = [file for file in tmp_path.rglob("*safetensors*") if "index" not in file.name and file.stat().st_size > 99]
    assert {key for file in files for key in cw.Checkpoint(file)} == WEIGHTS.keys()


def test_an_incomplete_source(tmp_path, folder):
    shard = folder / "model-00002-of-00002.safetensors"
    os.truncate(shard, 300)
    with pytest.raises(cw.CheckpointError, match=r'incomplete.*00002-of.*missing="skip"'):
        export(folder, tmp_path / "out")
    with pytest.warns(cw.CheckpointWarning, match="incomplete"):
        report = export(folder, folder, missing="skip", overwrite=True)
    assert names_in(folder) == [f"{shard.name}.replaced", "model.safetensors", "model.safetensors.index.json.replaced"]
    assert f"{shard.name}.replaced" in str(report)
    assert (list(cw.Checkpoint(folder)), cw.Checkpoint(folder).problems) == (["l.0.w", "l.1.w"], [])


def training_state():
    weights = {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}
    return {"state_dict": weights, "ema": {key: -tensor for key, tensor in weights.items()}, "epoch": 1}


@pytest.mark.parametrize(
    ("saved", "source", "rules", "words"),
    [
        (training_state(), None, "", "also holds ema"),
        (training_state(), WEIGHTS, "", "also holds ema"),
        (training_state()["state_dict"], None, "bias | drop", "tensors that were left behind"),
        ({"model": training_state()["ema"], "epoch": 9}, WEIGHTS, "", "also holds epoch"),
        (training_state()["ema"] | {"fc._extra_state": SimpleNamespace(a=1)}, None, "", "more than plain tensors"),
    ],
)
@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_holds_more_is_kept(tmp_path, monkeypatch, saved, source, rules, words, has_links):
    def no_links(*_):
        raise OSError(errno.EPERM, "as on FAT")

    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    torch.save(saved, path := tmp_path / "run.ckpt")
    (tmp_path / "run.ckpt.replaced").write_text("an earlier one")
    before = path.read_bytes()
    report = export(source or path, path, rules, overwrite=True)
    assert names_in(tmp_path) == ["run.ckpt", "run.ckpt.2.replaced", "run.ckpt.replaced"]
    assert (tmp_path / "run.ckpt.2.replaced").read_bytes() == before
    assert words in str(report) and "run.ckpt.2.replaced" in str(report)
    assert list(cw.Checkpoint(tmp_path).groups) == ["state_dict"]


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors", "a.npz", "a.pdparams", "a.pkl", "folder"])
def test_plain_weights_are_just_replaced(tmp_path, name):
    export(WEIGHTS, tmp_path / name, metadata={"run": "first"})
    export(tmp_path / name, tmp_path / name, "^l -> layers", dtype="float16", overwrite=True)
    export({"other": np.ones(1)}, tmp_path / name, overwrite=True)
    assert not list(tmp_path.rglob("*.replaced"))


def test_edited_files_are_kept_and_derived_ones_are_not(tmp_path, folder):
    (folder / "config.json").write_text('{"model_type": "x", "dtype": "float32", "rope_theta": 1}')
    (folder / "code").mkdir()
    (folder / "code/model.py").write_text("upstream")
    out = export(folder, tmp_path / "out").path
    export(folder, out, dtype="float16", overwrite=True)
    assert not list(out.rglob("*.replaced"))
    edits = {"config.json": '{"model_type": "x", "rope_theta": 2}', "code/model.py": "edited"}
    for name, text in edits.items():
        (out / name).write_text(text)
    export(folder, out, overwrite=True)
    assert {name: (out / f"{name}.replaced").read_text() for name in edits} == edits
    assert (out / "code/model.py").read_text() == "upstream"


def test_shards_that_another_index_needs_never_load_with_new_ones(folder, files_in):
    shutil.copy(folder / "model.safetensors.index.json", folder / "tuned.safetensors.index.json")
    before = files_in(folder)
    export({key: -array for key, array in WEIGHTS.items()}, folder, max_shard_size=512, overwrite=True)
    assert {name: files_in(folder)[f"{name}.replaced"] for name in before} == before
    assert not (folder / "tuned.safetensors.index.json").exists()
    assert not cw.Checkpoint(folder).problems


@pytest.mark.parametrize("name", ["a.pt", "folder"])
def test_only_a_file_that_replaces_another_waits_for_the_disk(tmp_path, monkeypatch, name):
    events, move = [], system.move
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    export(WEIGHTS, tmp_path / name)
    assert events == []
    monkeypatch.setattr(system, "move", lambda old, new, **how: (events.append(new), move(old, new, **how)))
    (file,) = export(WEIGHTS, tmp_path / name, overwrite=True).files
    assert events.index(file.stat().st_ino) < events.index(file)


def test_a_file_that_safetensors_cannot_open_replaces_nothing(tmp_path, monkeypatch, files_in):
    export(WEIGHTS, tmp_path / "a.safetensors")
    before = files_in(tmp_path)
    monkeypatch.setitem(safetensors_writer._CODES, "float32", "F64")
    with pytest.raises(cw.CheckpointError, match="cannot open the file that was written"):
        export(WEIGHTS, tmp_path / "a.safetensors", overwrite=True)
    assert files_in(tmp_path) == before


def test_a_cast_that_wipes_out_a_tensor_is_named(tmp_path):
    tensors = {"gate.bias": 7 + torch.arange(8) / 1000, "zeros": torch.zeros(8), "fine": torch.arange(8.0)}
    with pytest.warns(cw.CheckpointWarning, match=r"one value in gate\.bias\."):
        report = export(tensors, tmp_path / "a.safetensors", dtype="bfloat16")
    assert len(needs_a_look(report)) == 1 and set(load_file(report.path)["gate.bias"].tolist()) == {7}


def test_on_windows_a_move_waits_for_a_scanner_and_a_lock_holds(tmp_path, monkeypatch):
    held, failures, rename = set(), [PermissionError()], os.rename

    def locking(descriptor, mode, count):
        if mode == "lock" and held:
            raise PermissionError(errno.EACCES, "locked")
        (held.add if mode == "lock" else held.discard)(descriptor)

    def scanned(old, new):
        if failures:
            raise failures.pop()
        rename(old, new)

    def export_too(done, total):
        with pytest.raises(cw.CheckpointError, match="Another export"):
            export(WEIGHTS, tmp_path / "out")

    windows = SimpleNamespace(platform="win32", maxsize=sys.maxsize)
    monkeypatch.setattr(system, "sys", windows)
    monkeypatch.setattr(staging, "sys", windows)
    monkeypatch.setattr(system, "msvcrt", SimpleNamespace(locking=locking, LK_NBLCK="lock", LK_UNLCK="unlock"), False)
    monkeypatch.setattr(os, "rename", scanned)
    report = cw.Converter(WEIGHTS).export(tmp_path / "out", max_shard_size=512, progress=export_too)
    assert not failures and not held and names_in(tmp_path) == ["out"]
    assert json.loads(report.files[-1].read_text())["weight_map"].keys() == WEIGHTS.keys()


@pytest.mark.parametrize(
    ("rules", "dtype", "is_kept"),
    [
        ("a | slice 0 :2", None, True),
        ("a | scale 0", None, True),
        ("a | reorder 0 1 of=2", None, True),
        ("a | quantize int8", None, True),
        ("", "float8_e4m3fn", True),
        ("", "bfloat16", True),  # it wipes out the bias
        ("", "float16", False),
        ("a.weight | reorder 0 1 0 | transpose | pad 0 200 | grow 1 9 | scale 2", None, False),
        ("a.weight -> b.weight | copy | slice 0 :2", None, False),
    ],
)
def test_a_source_is_kept_where_the_output_cannot_give_its_values_back(tmp_path, rules, dtype, is_kept):
    tensors = {"a.weight": torch.randn(4, 128), "a.bias": 7 + torch.arange(4) / 200}
    path = export(tensors, tmp_path / "a.safetensors").path
    before = path.read_bytes()
    report = export(path, path, rules, dtype=dtype, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.glob("*.replaced")] == ([before] if is_kept else [])
    assert ("cannot give back" in str(report)) == is_kept


@pytest.mark.parametrize("whole", [False, True])
def test_a_nested_file_is_kept_unless_it_is_written_whole(tmp_path, whole):
    torch.save({"model": {"fc.weight": torch.ones(2, 2)}, "epoch": 9}, path := tmp_path / "run.pt")
    export(path, path, "fc -> head", overwrite=True, whole=whole)
    assert torch.load(path if whole else tmp_path / "run.pt.replaced")["epoch"] == 9
    assert len(names_in(tmp_path)) == (1 if whole else 2)


@pytest.mark.parametrize("is_scripted", [False, True])
def test_a_file_with_the_models_code_is_kept(tmp_path, is_scripted):
    model, path = torch.nn.Sequential(torch.nn.Linear(2, 2)), tmp_path / "model.pt"
    torch.jit.script(model).save(path) if is_scripted else torch.save(model, path)
    before = path.read_bytes()
    export(path, path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.glob("*.replaced")] == [before]


@pytest.mark.parametrize(
    ("make", "is_kept"),
    [
        (lambda path: cw.Converter(path, rules="l.0 | drop").checkpoint(), True),
        (lambda path: cw.Converter(cw.Converter(path, rules="w | slice 0 0:2").checkpoint()).checkpoint(), True),
        (lambda path: cw.combine([WEIGHTS, path]), True),
        (cw.Checkpoint, False),
    ],
)
def test_the_file_behind_a_lazy_source_is_kept_unless_the_output_holds_it(tmp_path, make, is_kept):
    path = export(WEIGHTS, tmp_path / "model.safetensors").path
    before = path.read_bytes()
    export(make(path), path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.glob("*.replaced")] == ([before] if is_kept else [])
