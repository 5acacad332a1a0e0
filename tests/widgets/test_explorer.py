import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.widgets.base import Badge
from tests.toy_model import PARAMS, toy_model

VIEWS = ["CheckpointExplorer", "Overview", "ParameterTree", "ShapeHistogram", "Footprint"]


def ask(view, name, /, **params):
    """A request as the browser makes it, and its reply."""
    replies = []
    view.send = lambda content, _buffers: replies.append(content)
    view._handle_custom_msg({"id": "1", "name": name, "params": params}, [])
    return replies[0]


def tree_rows(view):
    return ask(view, "tree.rows", start=0, stop=200)["value"]["rows"]


def pick(view, path):
    row = next(row for row in tree_rows(view) if row["path"] == path)
    ask(view, "tree.pick", address=row["address"], path=path)


def test_widgets_made_from_a_widget_are_linked():
    tree = cw.ParameterTree(toy_model())
    shapes, sizes = cw.ShapeHistogram(tree, rank_by="nbytes"), cw.Footprint(tree, depth=1)
    ask(tree, "header.search", text="layers.1.")
    assert shapes.frame["shape"].tolist() == [(16, 8), (8, 8), (8,)]
    ask(shapes, "header.pick", column="shape", value=[8])
    assert list(tree.selection.index) == ["layers.1.norm.weight"]
    assert (len(shapes.frame), sizes.frame["params"].to_dict()) == (3, {"layers": 8})
    assert tree._state["header"]["selected"]["tensors"] == 1


def test_a_module_picked_under_a_search_is_whole_once_the_search_goes():
    tree = cw.ParameterTree(toy_model())
    ask(tree, "header.search", text="proj")
    pick(tree, "layers.7")
    ask(tree, "header.clear", facets=["search"])
    assert len(tree.selection) == 3


def test_badges_roll_up_and_an_error_leaves_its_fold():
    tree = cw.ParameterTree(toy_model(odd=None))
    assert "layers.0–11" in [row["path"] for row in tree_rows(tree)]
    tree._scope.set_badges("test", [Badge("NaN", "error", ["layers.3.norm.weight"])])
    marked = [row["path"] for row in tree_rows(tree) if row["badges"] == [["NaN", "error", 1]]]
    assert marked[:2] == ["layers", "layers.3"]


def test_open_rows_outlive_a_search_and_a_new_folding():
    tree = cw.ParameterTree(toy_model())
    ask(tree, "tree.expand", everything=False)
    for path in ("layers", "layers.7"):
        pick(tree, path)
    ask(tree, "header.search", text="embed")
    assert [row["path"] for row in tree_rows(tree)] == ["embed.weight"]
    ask(tree, "header.clear", facets=[])
    tree.fold = False
    assert [row["path"] for row in tree_rows(tree) if row["open"]] == ["layers", "layers.7"]


def test_settings_are_traits_both_ways():
    sizes = cw.Footprint(toy_model(), precision="int8")
    ask(sizes, "footprint.set_setting", name="prune", value=0.5)
    assert (sizes.prune, sizes.what_if().nbytes) == (0.5, PARAMS / 2)
    sizes.precision = "fp16"
    assert ask(sizes, "footprint.estimate")["value"]["nbytes"] == PARAMS
    with pytest.raises(cw.CheckpointError, match="no module 'layer'"):
        sizes.what_if(module="layer")


def test_groups_and_export(tmp_path):
    torch.save({"model": {"a.w": torch.ones(2)}, "ema": {"a.w": torch.zeros(2)}}, tmp_path / "run.pt")
    explorer = cw.CheckpointExplorer(tmp_path / "run.pt", rules="a -> b", group="ema")
    explorer.export(tmp_path / "ema.safetensors", progress=False)
    assert cw.Checkpoint(tmp_path / "ema.safetensors")["b.w"].tolist() == [0, 0]
    ask(explorer, "header.open_group", group="model")
    assert explorer.converter.state_dict()["b.w"].tolist() == [1, 1]


def test_a_cell_sees_whole_selections_while_another_thread_answers():
    tree = cw.ParameterTree(toy_model())

    def search():
        for text in ("norm", "proj") * 30:
            ask(tree, "header.search", text=text)
            assert tree_rows(tree)

    with ThreadPoolExecutor(1) as subshell:
        answering = subshell.submit(search)
        while not answering.done():
            tree.fold = not tree.fold
            assert len(tree.selection) in (38, 12, 24)
        answering.result()
    assert tree._state["header"]["selected"]["tensors"] == 24


def test_failures_are_replies():
    view = cw.Overview(toy_model())
    assert "not a valid pattern" in ask(view, "header.search", text="(")["error"]
    assert "cannot answer" in ask(view, "overview.close")["error"]
    assert "no tree view" in ask(view, "tree.rows")["error"]


@pytest.mark.parametrize("name", VIEWS)
def test_a_misspelt_keyword_and_a_wrong_path_are_errors(name, tmp_path):
    with pytest.raises(TypeError, match="rank"):
        getattr(cw, name)(toy_model(), rank="count")
    with pytest.raises(cw.CheckpointError, match="absent"):
        getattr(cw, name)(tmp_path / "absent")


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("query", ["", "no such key"])
@pytest.mark.parametrize("source", [{}, {"": np.zeros(()), "a..": np.zeros((0, 2)), "\ud800": np.zeros(1)}])
def test_odd_and_empty_sources_answer(name, source, query):
    view = getattr(cw, name)(source)
    ask(view, "header.search", text=query)
    for reply in view._first_screen["replies"]:
        assert "error" not in ask(view, reply["name"], **reply["params"]) | reply
    assert view._repr_mimebundle_()[0]["text/html"].encode()


def test_the_static_summary_is_useful_and_escaped():
    data, _ = cw.CheckpointExplorer(toy_model() | {"<img src=x>.w": np.zeros(1000)})._repr_mimebundle_()
    assert "3.93 K parameters, 39 tensors" in data["text/plain"]
    assert all(text in data["text/html"] for text in ("feed-forward", "layers.7", "&lt;img src=x&gt;"))
    assert "<img" not in data["text/html"]


def test_close_stops_the_jobs_and_frees_the_file(tmp_path):
    torch.save({"w": torch.ones(1000)}, tmp_path / "a.pt")
    threads = set(threading.enumerate())
    explorer = cw.CheckpointExplorer(tmp_path / "a.pt")

    def endless(progress):
        with explorer.checkpoint.records["w"].blob.open():
            while True:
                progress(0, 1)

    job = explorer._panels["tree"].start_job("endless", endless)
    explorer.close()
    assert (job.state, set(threading.enumerate()) - threads) == ("cancelled", set())
    assert not [file for file in psutil.Process().open_files() if file.path.startswith(os.fspath(tmp_path))]


def test_exploring_imports_neither_torch_nor_matplotlib(tmp_path):
    torch.save({"w": torch.ones(3)}, tmp_path / "a.pt")
    code = f"""import sys, ckpt_widgets as cw
explorer = cw.CheckpointExplorer({str(tmp_path / "a.pt")!r})
explorer.save_html({str(tmp_path / "a.html")!r})
print({{"torch", "matplotlib"}} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_save_html_replaces_nothing_unasked(tmp_path):
    explorer, page = cw.CheckpointExplorer(toy_model()), tmp_path / "a.html"
    page.write_text("mine")
    with pytest.raises(cw.CheckpointError, match="overwrite=True"):
        explorer.save_html(page)
    with pytest.raises(cw.CheckpointError, match=r"\.html"):
        explorer.save_html(tmp_path / "model.safetensors", overwrite=True)
    assert page.read_text() == "mine"
    assert explorer.save_html(page, overwrite=True).read_text().startswith("<!doctype html>")
    assert list(tmp_path.iterdir()) == [page]


def test_every_tensor_of_the_corpus_can_be_inspected(shared):
    inspected = 0
    for case in sorted(path for path in (shared / "corpus").glob("*-*") if not path.name.startswith("bad-")):
        tree = cw.ParameterTree(case)
        for key, record in tree.checkpoint.records.items():
            assert "error" not in ask(tree, "tree.reveal", key=key), (case, key)
            assert ask(tree, "tree.rows", start=0, stop=80)["value"]["key"] == key
            for method in ("facts", "histogram", "slice")[: 3 if record.numel and record.blob else 1]:
                assert "error" not in ask(tree, f"inspector.{method}", key=key), (case, key)
            inspected += 1
    assert inspected > 100


@pytest.mark.parametrize("name", [*VIEWS, "KeyMappingEditor"])
def test_every_widget_takes_a_group(name):
    view = getattr(cw, name)({"model": toy_model(), "ema": toy_model(layers=1)}, group="ema")
    assert (view.checkpoint.group, len(view.selection)) == ("ema", 5)


def test_a_bad_option_says_what_is_allowed():
    tree = cw.ParameterTree(toy_model())
    panels = len(tree._scope.panels)
    with pytest.raises(cw.CheckpointError, match=r"rank_by cannot be 'size'\. Give one of 'count', 'nbytes'"):
        cw.ShapeHistogram(tree, rank_by="size")
    with pytest.raises(cw.CheckpointError, match="a number from 0 to 1"):
        cw.Footprint(tree, prune=50)
    with pytest.raises(cw.CheckpointError, match="True or False"):
        tree.fold = "no"
    assert len(tree._scope.panels) == panels
