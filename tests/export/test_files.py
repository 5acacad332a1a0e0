"""Paths, metadata, progress and the report."""

import argparse
import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.export import export_tensors


@pytest.mark.parametrize(
    ("typed", "options", "written", "format"),
    [
        ("a.SafeTensors", {}, "a.SafeTensors", "safetensors"),
        ("~/deep/er/a.pth.tar", {}, "deep/er/a.pth.tar", "torch"),
        ("a.bin", {"format": "safetensors"}, "a.bin", "safetensors"),
        ("v1.5", {}, "v1.5/model.safetensors", "safetensors"),
        ("run.pt/", {"format": "pt"}, "run.pt/pytorch_model.bin", "torch"),
        (".", {}, "model.safetensors", "safetensors"),
        ("a.safetensors.index.json", {"max_shard_size": "1GB"}, "a.safetensors", "safetensors"),
        ("é" * 120 + ".pt", {}, "é" * 120 + ".pt", "torch"),
    ],
)
def test_paths(tmp_path, monkeypatch, export, source, typed, options, written, format):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    report = export(source, typed, **options)
    assert list(report.files) == [tmp_path / written] == [path for path in tmp_path.rglob("*") if path.is_file()]
    assert cw.Checkpoint(report.path).files["format"].iloc[0].startswith(format)


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        ("a.gguf", {}, "cannot be written. Use one of .safetensors"),
        ("a.safetensor", {}, "Did you mean .safetensors"),
        ("", {}, "not a path"),
        (None, {}, "not a path"),
        ("s3://bucket/a.pt", {}, "is a URL"),
        ("plain", {"overwrite": True}, "no folder"),
        ("plain/a.pt", {}, "could not be written"),
        ("a.pt", {"format": "tensorflow"}, "Pick one of: safetensors, torch"),
        ("a.pt", {"ties": "drop"}, "ties="),
        ("a.pt", {"executor": 4}, "get_executor"),
        ("a.pt", {"metadata": "text"}, "dict"),
        ("a.pdparams", {"max_shard_size": 5}, "cannot be sharded"),
    ],
)
def test_refusals(tmp_path, monkeypatch, export, source, files_in, path, options, words):
    monkeypatch.chdir(tmp_path)
    Path("plain").write_text("mine")
    with pytest.raises(cw.CheckpointError, match=words):
        export(source, path, **options)
    assert files_in(tmp_path) == {"plain": b"mine"}


def test_exporting_over_the_source(source, tensors):
    source.chmod(0o600)
    checkpoint = cw.Checkpoint(source)
    renamed = {f"model.{key}": record for key, record in reversed(checkpoint.records.items())}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        export_tensors(renamed, source, source=checkpoint)
    report = export_tensors(renamed, source, source=checkpoint, overwrite=True)
    torch.testing.assert_close(load_file(source), {f"model.{key}": tensor for key, tensor in tensors.items()})
    assert "replaced its own source" in str(report)
    assert source.stat().st_mode & 0o777 == 0o600
    with pytest.raises(cw.CheckpointError, match="has changed"):
        export_tensors(renamed, source.with_name("again.safetensors"))


def test_a_link_is_replaced_and_what_it_points_to_is_not(tmp_path, export, source):
    """A snapshot in the Hub's cache is a folder of links to shared files."""
    (tmp_path / "blob").write_text("cached")
    os.symlink(tmp_path / "blob", tmp_path / "a.pt")
    export(source, tmp_path / "a.pt", overwrite=True)
    assert (tmp_path / "blob").read_text() == "cached"
    assert len(torch.load(tmp_path / "a.pt")) == 6


def test_metadata_survives_a_trip_through_torch(tmp_path, export, source, tensors):
    export(source, tmp_path / "a.pt", metadata={"step": 7})
    assert list(torch.load(tmp_path / "a.pt")) == list(tensors)
    export(tmp_path / "a.pt", tmp_path / "b.safetensors")
    assert safe_open(tmp_path / "b.safetensors", "pt").metadata() == {"format": "pt", "licence": "MIT", "step": "7"}
    export(source, tmp_path / "c.safetensors", metadata={"licence": None})
    assert safe_open(tmp_path / "c.safetensors", "pt").metadata() == {"format": "pt"}


def test_ties_in_metadata_follow_their_keys(tmp_path):
    save_file({"wte.weight": torch.ones(2)}, tmp_path / "a.safetensors", {"head.weight": "wte.weight"})
    source = cw.Checkpoint(tmp_path / "a.safetensors")
    renamed = {"embed.weight": source.records["wte.weight"]}
    export_tensors(renamed, tmp_path / "b.safetensors", source=source, aliases={"out.weight": "embed.weight"})
    assert safe_open(tmp_path / "b.safetensors", "pt").metadata() == {"format": "pt", "out.weight": "embed.weight"}


def test_the_report_names_what_a_training_checkpoint_leaves_behind(tmp_path, export):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "args": argparse.Namespace(lr=0.1)}
    torch.save(state | {"epoch": 3, "format": "v2"}, tmp_path / "a.ckpt")
    report = export(tmp_path / "a.ckpt", tmp_path / "a.safetensors")
    assert "Only the group model was exported, not optimizer (6 tensors)" in str(report)
    metadata = safe_open(report.path, "pt").metadata()
    assert metadata == {"format": "pt", "source_format": "v2", "epoch": "3", "args": '{"lr": 0.1}'}
    model.load_state_dict(torch.load(export(tmp_path / "a.ckpt", tmp_path / "b.pt").path), strict=True)


def test_the_report_says_that_the_source_was_incomplete(tmp_path, export, source):
    shards = export(source, tmp_path / "a.safetensors", max_shard_size=800).files
    assert "is one of 3 shards" in str(export(shards[0], tmp_path / "part.pt"))


def test_the_report(tmp_path, export):
    sparse = {"w": torch.eye(2).to_sparse()}
    report = export(sparse, tmp_path / "<b>.pt", renamed=1, transformed=2, dropped=3, filled=4, notes=["<i>"])
    assert "1 renamed, 2 transformed, 3 dropped, 4 filled" in str(report)
    assert "stored as sparse_coo became plain" in str(report)
    assert report.nbytes == report.path.stat().st_size
    assert "<b>" not in report._repr_html_() and "<i>" not in report._repr_html_()


@pytest.mark.parametrize("max_shard_size", [None, 400])
def test_progress_rises_to_the_total(tmp_path, export, source, max_shard_size):
    seen = []
    export(source, tmp_path, max_shard_size=max_shard_size, progress=lambda *step: seen.append(step))
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == ((0, 2400), (2400, 2400))


def test_the_bar(tmp_path, monkeypatch, capsys, export, source):
    monkeypatch.setattr("ckpt_widgets.core.progress._BAR_AFTER_SECONDS", 0)
    export(source, tmp_path / "a.pt")
    assert "a.pt: 100%" in capsys.readouterr().err
    export(source, tmp_path / "b.pt", progress=False)
    assert not capsys.readouterr().err
