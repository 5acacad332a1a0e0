"""An interrupt, a kill or a full disk leaves the destination as it was, and a sharded export resumes."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Executor, Future
from functools import partial

import fsspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.core.record import computed_record
from ckpt_widgets.core.tasks import CancelledError
from ckpt_widgets.export import export_tensors

pytestmark = pytest.mark.slow

OLD = {f"old{number}": torch.zeros(100) for number in range(6)}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


class InterruptedAfter(Executor):
    """Runs each job at once, until the user presses Ctrl+C."""

    def __init__(self, jobs):
        self.left = jobs

    def submit(self, work, *arguments):
        if not self.left:
            raise KeyboardInterrupt
        self.left -= 1
        future = Future()
        future.set_result(work(*arguments))
        return future


def export_in_a_process(source, path, prelude, **options):
    code = (
        "import os, signal, ckpt_widgets as cw\nfrom ckpt_widgets.export import export_tensors\n"
        "from ckpt_widgets.export.disk import jobs\n"
        f"jobs.thread_count = lambda: 1\n{prelude}\n"
        f"export_tensors(cw.Checkpoint({str(source)!r}).records, {str(path)!r}, overwrite=True, **{options})"
    )
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def kill_at(function, call):
    return (
        f"real, calls = os.{function}, iter(range({call}))\n"
        f"os.{function} = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls, None) is None else real(*a)"
    )


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "folder"])
@pytest.mark.parametrize("stop", [KeyboardInterrupt, CancelledError])
def test_stopping_midway(tmp_path, export, source, files_in, name, stop):
    def stop_once_begun(done, total):
        if done:
            raise stop

    export(OLD, tmp_path / name)
    before = files_in(tmp_path)
    with pytest.raises(stop):
        export(source, tmp_path / name, overwrite=True, progress=stop_once_begun)
    assert files_in(tmp_path) == before


def test_an_interrupt_at_any_rename_is_undone(tmp_path, monkeypatch, export, source, files_in, tensors):
    folder, rename = tmp_path / "out", os.rename
    export(OLD, folder, max_shard_size=800)
    before = files_in(folder)

    def interrupted(calls, old, new):
        weights = [path for path in folder.iterdir() if path.suffix == ".safetensors"]
        if (folder / "model.safetensors.index.json").exists():  # then it must list one whole checkpoint
            assert len(weights) == 3 and list(cw.Checkpoint(folder)) in (list(OLD), list(tensors))
        if next(calls) == 0:
            raise KeyboardInterrupt
        rename(old, new)

    for allowed in itertools.count():
        monkeypatch.setattr(os, "rename", partial(interrupted, itertools.count(-allowed)))
        try:
            export(source, folder, max_shard_size=800, overwrite=True)
            break
        except KeyboardInterrupt:
            assert files_in(folder) == before
    assert allowed > 8
    torch.testing.assert_close(dict(cw.Checkpoint(folder)), tensors)


@posix_only
def test_a_kill_keeps_the_destination_and_the_next_export_resumes(tmp_path, export, source, files_in):
    folder = tmp_path / "out"
    export(OLD, folder, max_shard_size=800)
    before = files_in(folder)
    assert export_in_a_process(source, folder, kill_at("replace", 4), max_shard_size=400).returncode == -signal.SIGKILL
    assert files_in(folder) == before

    records = cw.Checkpoint(source).records
    with pytest.raises(FileExistsError):  # forgetting overwrite=True must not cost the finished shards
        export_tensors(records, folder, max_shard_size=400)
    assert export_tensors(records, folder, max_shard_size=400, overwrite=True).resumed == 4
    assert list(tmp_path.iterdir()) == [folder]
    assert files_in(folder) == files_in(export_tensors(records, tmp_path / "whole", max_shard_size=400).path)


@posix_only
def test_a_kill_among_the_last_renames_is_undone_by_the_next_export(tmp_path, export, source, files_in):
    folder = tmp_path / "out"
    export(OLD, folder, max_shard_size=800)
    before = files_in(tmp_path)
    assert export_in_a_process(source, folder, kill_at("rename", 8), max_shard_size=800).returncode == -signal.SIGKILL
    assert not (folder / "model.safetensors.index.json").exists()
    with pytest.raises(FileExistsError):
        export(source, folder)
    assert files_in(tmp_path) == before


@posix_only
@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_disk_that_fills_up(tmp_path, export, source, files_in, name):
    export(OLD, tmp_path / name)
    before = files_in(tmp_path)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))"
    last_line = export_in_a_process(source, tmp_path / name, limit).stderr.splitlines()[-1]
    assert "CheckpointError" in last_line and "Free some space" in last_line
    assert files_in(tmp_path) == before


def test_too_little_room_is_refused_before_writing(tmp_path, monkeypatch, export, source):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(cw.CheckpointError, match=r"needs 2\.4 kB, but its disk has 1 kB free"):
        export(source, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_refusal_midway_leaves_no_shards(tmp_path, source):
    def overflow():
        raise cw.CheckpointError("overflows")

    records = cw.Checkpoint(source).records | {"last": computed_record(overflow, "float32", (100,))}
    with pytest.raises(cw.CheckpointError, match="overflows"):
        export_tensors(records, tmp_path / "out", max_shard_size=400)
    assert list(tmp_path.iterdir()) == []


def test_two_exports_to_one_place(tmp_path, export, source):
    def export_too(done, total):
        with pytest.raises(cw.CheckpointError, match="Another export"):
            export(OLD, tmp_path / "a.pt")

    export(source, tmp_path / "a.pt", progress=export_too)
    assert "old0" not in torch.load(tmp_path / "a.pt")


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, export, source):
    with pytest.raises(FileExistsError):
        export(source, tmp_path / "a.pt", progress=lambda *_: (tmp_path / "a.pt").write_text("mine"))
    assert (tmp_path / "a.pt").read_text() == "mine"


def resumed_after(first, then, folder):
    """Interrupt an export of `first()` after four shards, then export `then()`: how many shards were reused?"""
    with pytest.raises(KeyboardInterrupt):
        export_tensors(first(), folder, max_shard_size=400, executor=InterruptedAfter(4))
    assert not folder.exists()
    records = then()
    report = export_tensors(records, folder, max_shard_size=400)
    torch.testing.assert_close(dict(cw.Checkpoint(folder)), dict(cw.Checkpoint(records)))
    return report.resumed


def test_a_changed_source_is_not_resumed(tmp_path, source, tensors):
    def retrained():
        save_file({key: -tensor for key, tensor in tensors.items()}, source, {"format": "pt", "licence": "MIT"})
        return cw.Checkpoint(source).records

    assert resumed_after(lambda: cw.Checkpoint(source).records, retrained, tmp_path / "out") == 0


def test_only_the_shards_that_a_changed_rule_touches_are_rewritten(tmp_path, source):
    records = cw.Checkpoint(source).records
    transposed = records | {"layers.1.weight": records["layers.1.weight"].permute((1, 0))}
    assert resumed_after(lambda: records, lambda: transposed, tmp_path / "out") == 3


@pytest.mark.parametrize("as_held", [torch.Tensor.detach, torch.Tensor.numpy])
def test_tensors_in_memory_resume_by_value(tmp_path, tensors, as_held):
    records = cw.Checkpoint({key: as_held(tensor) for key, tensor in tensors.items()}).records

    def trained():
        tensors["layers.0.weight"][5, 5] = -1
        return records

    assert resumed_after(lambda: records, trained, tmp_path / "out") == 3


HOOK_SETTINGS = {"gain": 1.0}


def hook():
    return np.full(100, HOOK_SETTINGS["gain"], np.float32)


def test_what_user_code_computes_is_never_resumed(tmp_path, monkeypatch, source):
    records = {"hooked": computed_record(hook, "float32", (100,))} | cw.Checkpoint(source).records

    def edited():
        monkeypatch.setitem(HOOK_SETTINGS, "gain", 2.0)
        return records

    assert resumed_after(lambda: records, edited, tmp_path / "out") == 3


def test_a_conversion_resumes_until_its_rules_change(tmp_path, source):
    def converted(factor):
        rules = f"layers.{{0,1}}.weight -> joined | concat 0 | cast float16\nlayers.2 | scale {factor}"
        return lambda: cw.Converter(source, rules=rules).checkpoint().records

    assert resumed_after(converted(2), converted(2), tmp_path / "same") == 4
    assert resumed_after(converted(2), converted(3), tmp_path / "other") == 3


def test_a_source_behind_a_url_resumes(tmp_path, source):
    url = f"memory://{tmp_path.name}/weights.safetensors"
    with fsspec.open(url, "wb") as file:
        file.write(source.read_bytes())
    assert resumed_after(*[lambda: cw.Checkpoint(url).records] * 2, tmp_path / "out") == 4
