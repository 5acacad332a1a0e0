import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckpt_widgets as cw
from ckpt_widgets.cli.viewing import served_explorer
from ckpt_widgets.widgets.picker.places import Places
from tests.widgets.test_explorer import ask


@pytest.fixture
def confined(tmp_path, monkeypatch):
    """The explorer of `ckpt-widgets view`, on a folder with every kind of way out."""
    root, outside = tmp_path / "root", tmp_path / "root-secret"
    for folder, key in ((root, "public"), (outside, "secret"), (root / "mixed", "public")):
        folder.mkdir()
        save_file({key: np.ones(2)}, folder / "model.safetensors")
    (outside / "config.json").write_text('{"secret": 1}')
    (root / "folder").symlink_to(outside)
    (root / "inner.safetensors").symlink_to(root / "model.safetensors")
    (root / "link.safetensors").symlink_to(outside / "model.safetensors")
    (root / "mixed" / "config.json").symlink_to(outside / "config.json")
    (root / "mixed" / "more.safetensors").symlink_to(outside / "model.safetensors")
    weight_map = {"public": "model.safetensors", "secret": "link.safetensors"}
    (root / "a.index.json").write_text(json.dumps({"weight_map": weight_map}))
    given = dict.fromkeys(["group", "join", "target", "compare"]) | {"rules": "", "folder": str(tmp_path)}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CKPT_WIDGETS_VIEW", json.dumps(given | {"source": "root/model.safetensors"}))
    explorer = served_explorer()
    yield explorer
    explorer.close()


def pick(explorer, path, role="source"):
    """The error, if there is one."""
    if error := ask(explorer, "picker.open", role=role, path=path).get("error"):
        return error
    job = explorer._panels["picker"].jobs["open"]
    job.join()
    return job.error


def test_the_list_shows_no_way_out(confined, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "weights", {"w": np.ones(1)}, raising=False)
    listing = ask(confined, "picker.listing", start=0, stop=80)["value"]
    assert [row["name"] for row in listing["rows"]] == [
        "mixed",
        "a.index.json",
        "inner.safetensors",
        "model.safetensors",
    ]
    assert (listing["parent"], listing["models"]) == (None, [])
    assert "no model" in ask(confined, "picker.open_model", role="source", name="weights")["error"]


def test_no_path_leads_out(confined, tmp_path):
    outside = tmp_path / "root-secret"
    for path in ("..", "../root-secret", "mixed/../..", "folder", "link.safetensors", str(outside), "~"):
        assert "is outside" in pick(confined, path)
        assert "is outside" in ask(confined, "picker.browse", path=path)["error"]
    assert "is outside" in pick(confined, outside.as_uri(), "compare")
    assert list(confined.checkpoint) == ["public"]


@pytest.mark.parametrize("path", ["mixed", "mixed/model.safetensors", "a.index.json", ".", "inner.safetensors"])
def test_what_opens_holds_nothing_from_outside(confined, path):
    error = pick(confined, path)
    assert not error or path == "a.index.json"
    assert "secret" not in str([confined.checkpoint.contents.groups, confined.checkpoint.meta])


def test_what_typed_text_stands_for(tmp_path):
    (tmp_path / "runs").mkdir()
    for typed, meant in {
        " lab/net ": "hf://lab/net",
        "lab/net@v2": "hf://lab/net@v2",
        "s3://bucket/a.pt": "s3://bucket/a.pt",
        "runs/typo": tmp_path / "runs/typo",
        "absent.pt": tmp_path / "absent.pt",
        f"'{tmp_path}/runs'": tmp_path / "runs",
    }.items():
        assert str(Places().source(typed, str(tmp_path))) == str(meant)


def test_a_failed_pick_changes_nothing(tmp_path):
    explorer = cw.CheckpointExplorer()
    (tmp_path / "a.pt").write_text("no tensors")
    assert "a.pt" in pick(explorer, str(tmp_path / "a.pt"))
    assert explorer._state["choices"] == [{"role": "source", "current": ""}]
