import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {"fc.weight": torch.randn(3, 4), "fc.bias": torch.randn(3).bfloat16()}


@pytest.fixture
def path(weights, tmp_path):
    torch.save(weights, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_frame_describes_each_tensor(path):
    frame = cw.Checkpoint(path).frame
    assert list(frame.index) == ["fc.weight", "fc.bias"]
    described = frame.loc["fc.weight", ["shape", "dtype", "numel", "nbytes", "file", "stride", "layout", "backend"]]
    assert described.tolist() == [(3, 4), "float32", 12, 48, "model.pt", (4, 1), "contiguous", "torch"]


def test_opening_imports_no_torch(path):
    code = f"import sys, ckpt_widgets as cw; c = cw.Checkpoint({str(path)!r}); c.frame, c.problems, c.files, c.groups"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_mapping_questions_read_no_values(path):
    checkpoint, again = cw.Checkpoint(path), cw.Checkpoint(path)
    path.unlink()
    assert "fc.bias" in checkpoint and "other" not in checkpoint and len(checkpoint) == 2
    assert checkpoint == again and checkpoint != {} and "2 tensors" in repr(checkpoint)


def test_a_rewritten_file_is_another_checkpoint(path, weights):
    before = cw.Checkpoint(path)
    torch.save({key: value + 1 for key, value in weights.items()}, path)
    assert before != cw.Checkpoint(path)
    with pytest.raises(cw.CheckpointError, match="has changed since it was opened"):
        before["fc.weight"]


def test_a_write_reaches_neither_file_nor_source(path, weights):
    for checkpoint in (cw.Checkpoint(path), cw.Checkpoint(weights)):
        original = weights["fc.weight"].clone()
        checkpoint["fc.weight"].zero_()
        assert torch.equal(checkpoint["fc.weight"], original)


def test_an_unknown_key_is_a_key_error_with_advice(path):
    checkpoint = cw.Checkpoint(path)
    assert checkpoint.get("fc.wieght") is None
    with pytest.raises(KeyError, match=r"Did you mean 'fc\.weight'"):
        checkpoint["fc.wieght"]


def test_ties_need_the_same_view(tmp_path):
    table = torch.randn(4, 4)
    tensors = {"embed": table, "head": table, "turned": table.T, "top": table[:2], "equal": table.clone()}
    torch.save(tensors, tmp_path / "ties.pt")
    for source in (tensors, tmp_path / "ties.pt"):
        frame = cw.Checkpoint(source).frame
        assert frame["tied_to"].dropna().to_dict() == {"head": "embed"}
        assert frame["params"].sum() == 16 * 3 + 8


def test_a_meta_model_has_shapes_and_ties_but_no_values():
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.Linear(3, 5))
    model[1].weight = model[0].weight
    checkpoint = cw.Checkpoint(model)
    assert checkpoint.frame["tied_to"].dropna().to_dict() == {"1.weight": "0.weight"}
    with pytest.raises(cw.CheckpointError, match="meta device"):
        checkpoint["0.weight"]


def test_live_tensors_of_every_layout_read_as_their_dense_values():
    dense = torch.tensor([[0.0, 1.5], [2.0, 0.0]])
    complex_values = torch.complex(dense, dense.T)
    tensors = {"coo": dense.to_sparse(), "conj": complex_values.conj(), "array": dense.numpy().astype(">f4").T}
    checkpoint = cw.Checkpoint(tensors)
    assert torch.equal(checkpoint["coo"], dense)
    assert torch.equal(checkpoint["conj"], complex_values.conj().resolve_conj())
    assert torch.equal(checkpoint["array"], dense.T)


def test_records_pickle_for_workers(path, weights):
    assert torch.equal(pickle.loads(pickle.dumps(cw.Checkpoint(path)))["fc.weight"], weights["fc.weight"])


def test_paths_work_however_they_are_typed(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    typed = ["~/model.pt", f'"{path}"', f" {path}\n", os.fsencode(path), path.as_uri(), "model.pt"]
    opened = [cw.Checkpoint(each) for each in typed]
    monkeypatch.chdir("/")
    assert [checkpoint["fc.weight"].shape for checkpoint in opened] == [(3, 4)] * len(typed)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "web page"),
        (b'{"error": "not found"}', "no shard index"),
        (b"\x1f\x8b\x08" + bytes(40), "Unpack it"),
        (bytes(4096), "incomplete"),
    ],
)
def test_what_is_no_checkpoint_is_named(tmp_path, content, cause):
    (tmp_path / "download.bin").write_bytes(content)
    with pytest.raises(cw.CheckpointError, match=rf"download\.bin.*{cause}"):
        cw.Checkpoint(tmp_path / "download.bin")


@pytest.mark.parametrize(
    "save",
    [save_file, torch.save, lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False)],
    ids=["safetensors", "zip", "legacy"],
)
def test_a_file_cut_anywhere_is_called_cut_short(tmp_path, weights, save):
    save(weights, tmp_path / "whole")
    content = (tmp_path / "whole").read_bytes()
    for size in np.linspace(9, len(content) - 1, 25).astype(int):
        (tmp_path / "part").write_bytes(content[:size])
        with pytest.raises(cw.CheckpointError, match="part is cut short"):
            cw.Checkpoint(tmp_path / "part")


def test_a_wrong_path_gets_advice(path):
    with pytest.raises(cw.CheckpointError, match=r"modle\.pt does not exist.*Did you mean model\.pt"):
        cw.Checkpoint(path.with_name("modle.pt"))
    with pytest.raises(cw.CheckpointError, match="write hf://some-owner/some-model"):
        cw.Checkpoint("some-owner/some-model")
    with pytest.raises(cw.CheckpointError, match="A NoneType cannot be opened"):
        cw.Checkpoint(None)


def test_an_ungathered_embedding_is_a_problem(tmp_path):
    save_file({"embed_tokens.weight": torch.empty(0), "q.lora_A.weight": torch.ones(2, 4)}, tmp_path / "a.safetensors")
    (problem,) = cw.Checkpoint(tmp_path / "a.safetensors").problems
    assert "empty (embed_tokens.weight), probably saved before gathering" in problem


def test_every_public_name_imports():
    assert all(getattr(cw, name) is not None for name in cw.__all__)


def test_weights_that_a_live_model_hides_are_a_problem():
    model = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LSTM(4, 4)))
    assert "not listed" in cw.Checkpoint(model).problems[0]
    assert cw.Checkpoint(model[:1]).problems == []
