import pickle
from collections import Counter, OrderedDict

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.folders.unfinished import staging_places


@pytest.mark.parametrize("is_saved", [True, False])
def test_the_nesting_has_the_containers_and_each_group_s_own_places(tmp_path, is_saved):
    weights = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    weights["0._extra_state"] = {"blob": bytes(1000)}
    run = {"ema": dict(weights), "model": weights, "steps": Counter({3: 2}), "pair": (1, [2])}
    torch.save(run, tmp_path / "run.pt")
    checkpoint = cw.Checkpoint(tmp_path / "run.pt" if is_saved else run)
    nesting = checkpoint.contents.nesting

    assert (nesting.tree["steps"], nesting.tree["pair"]) == (Counter({3: 2}), (1, [2]))
    assert type(nesting.tree["steps"]) is Counter
    assert nesting.paths(checkpoint.records)["0.weight"][1:] == ("0.weight",)
    model = nesting.tree["model"]
    assert type(model) is OrderedDict and model._metadata == weights._metadata
    assert model["0._extra_state"] == {"blob": bytes(1000)} and isinstance(model["0.bias"], TensorRecord)
    assert nesting.state_dict(checkpoint.records, checkpoint.group) is model
    assert list(pickle.loads(pickle.dumps(nesting)).tree) == list(run)


def test_a_file_that_did_not_open_is_a_gap_unless_the_model_is_whole_without_it(tmp_path):
    torch.save({"a": torch.ones(1)}, tmp_path / "first.pt")
    (tmp_path / "optimizer.pt").write_bytes(b"")
    assert cw.Checkpoint(tmp_path).contents.gaps == []
    (tmp_path / "second.pt").write_bytes(b"")
    assert "second.pt is empty" in cw.Checkpoint(tmp_path).contents.gaps[0]
    (tmp_path / "first.pt").rename(tmp_path / "pytorch_model.bin")
    assert cw.Checkpoint(tmp_path).contents.gaps == []


def test_an_export_that_was_killed_halfway_is_named(tmp_path):
    (folder := tmp_path / "model").mkdir()
    staging = staging_places(folder)[0]
    for name in ("new", "old"):
        (staging / name).mkdir(parents=True)
        (staging / name / "b.pt").touch()
    (staging / "journal").write_text('{"new": {"b.pt": []}, "old": ["b.pt"]}')
    with pytest.raises(cw.CheckpointError, match=r"was stopped.*\.model\.partial"):
        cw.Checkpoint(folder)
    torch.save({"a": torch.ones(1)}, folder / "a.pt")
    assert "was stopped" in cw.Checkpoint(folder).contents.gaps[0]
