import re

import pytest
import torch
from huggingface_hub import hf_hub_download
from playwright.sync_api import expect

from tests.browser.hosts import ROOT

MARKUP = "<img src=x onerror=window.ran=1>"
ADAM = {"amsgrad": False, "betas": (0.9, 0.999), "capturable": False, "eps": 1e-8, "foreach": None}
SET_UP = f"""
import runpy, numpy as np, ipywidgets, ckpt_widgets as cw
toy_model = runpy.run_path({str(ROOT / "tests/toy_model.py")!r})["toy_model"]
"""


def explore(notebook, source="toy_model()", tab=None):
    widget = notebook.show(f"{SET_UP}w = cw.CheckpointExplorer({source}); w")
    if tab:
        open_tab(widget, tab)
    return widget


def open_tab(widget, name):
    widget.get_by_role("tab", name=name).click()


def row(widget, text):
    return widget.get_by_role("row").filter(has_text=text).first


def expect_selected(widget, count):
    expect(widget.locator(".selected-totals b")).to_have_text(str(count))


def test_a_search_and_clicks_filter_the_other_views(notebook):
    widget = explore(notebook)
    expect(widget.locator(".stat").first).to_contain_text("2,928")
    row(widget, "feed-forward").click()
    expect_selected(widget, 12)
    open_tab(widget, "Shapes")
    expect(widget.get_by_role("row")).to_have_count(3)
    row(widget, "16 × 8").click()
    widget.get_by_role("searchbox").fill("layers.1?.*")
    expect_selected(widget, 2)
    assert notebook.value("list(w.selection.index)") == [f"layers.{n}.mlp.up_proj.weight" for n in (10, 11)]
    open_tab(widget, "Tensors")
    expect(widget.get_by_role("row").nth(1)).to_contain_text("layers.10–11.mlp.up_proj.weight×2")
    widget.get_by_role("button", name="Clear all").click()
    expect(widget.get_by_role("searchbox")).to_have_value("")
    expect(row(widget, "{0–6, 8–11}")).to_contain_text("×11")


def test_a_bad_pattern_is_explained_in_the_widget(notebook):
    widget = explore(notebook)
    widget.get_by_role("searchbox").fill("(attn")
    expect(widget.get_by_role("alert")).to_contain_text("not a valid pattern")
    widget.get_by_role("searchbox").fill("(attn)")
    expect_selected(widget, 12)
    expect(widget.get_by_role("alert")).to_have_count(0)


def test_the_tree_works_by_keyboard_and_fires_no_shortcut(notebook):
    widget, keyboard = explore(notebook, tab="Tensors"), notebook.page.keyboard
    widget.get_by_role("button", name="Collapse").click()
    expect(widget.get_by_role("row")).to_have_count(4)
    widget.get_by_role("treegrid").focus()
    for key, current in [("ArrowDown", "embed"), ("ArrowDown", "layers"), ("ArrowRight", "layers")]:
        keyboard.press(key)
        expect(widget.locator(".cursor")).to_contain_text(current)
    expect(widget.get_by_role("row")).to_have_count(6)
    for key, current in [("ArrowRight", "0–6"), ("ArrowLeft", "layers"), ("End", "lm_head"), ("Enter", "lm_head")]:
        keyboard.press(key)
        expect(widget.locator(".cursor")).to_contain_text(current)
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("Tied toembed.weight")
    keyboard.type("cddab")
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "lm_head.weight"
    widget.get_by_role("searchbox").press_sequentially("ddab")
    expect(notebook.page.locator(".jp-Cell")).to_have_count(1)
    expect(widget.get_by_role("searchbox")).to_have_value("ddab")


def test_sorting_copying_and_the_icicle(notebook):
    widget = explore(notebook, tab="Tensors")
    widget.get_by_role("button", name="Params").click()
    expect(widget.get_by_role("row").nth(1)).to_contain_text("layers")
    row(widget, "embed.weight").hover()
    widget.get_by_role("button", name="Copy key").click()
    assert notebook.page.evaluate("navigator.clipboard.readText()") == "embed.weight"
    widget.locator(".icicle-cell", has_text=re.compile("^7$")).click()
    expect_selected(widget, 3)
    expect(widget.get_by_role("row", selected=True)).to_contain_text("328")


def test_the_inspector_shows_true_values_on_hover(notebook):
    widget = explore(notebook, "{'w': np.arange(500 * 1000.).reshape(500, 1000)}", "Tensors")
    row(widget, "500×1000").click()
    inspector = widget.get_by_label("Inspector", exact=True)
    expect(inspector).to_contain_text("Strides(1000, 1)")
    expect(inspector.locator(".inspector-figures")).to_contain_text("max499999")
    for is_zoomed in (False, True):
        expect(inspector.get_by_role("button", name="Zoom out")).to_have_count(int(is_zoomed))
        inspector.locator("canvas").hover(position={"x": 200, "y": 70})
        down, across, value = map(int, re.findall(r"\d+", inspector.locator(".tooltip").inner_text()))
        assert value == down * 1000 + across > 0
        inspector.locator("canvas").click()


def test_a_large_tensor_is_read_in_the_background(notebook):
    widget = explore(notebook, "{'w': np.full(3_000_000, 7.0)}", "Tensors")
    row(widget, "3000000").click()
    expect(widget.locator(".inspector-figures")).to_contain_text("mean7")


def test_a_changed_file_is_an_error_in_the_widget(notebook, tmp_path):
    path = str(tmp_path / "a.safetensors")
    notebook.run(f"{SET_UP}from safetensors.numpy import save_file; save_file({{'weight': np.ones(3)}}, {path!r})")
    widget = explore(notebook, repr(path), "Tensors")
    notebook.run(f"save_file({{'weight': np.zeros(3)}}, {path!r})")
    row(widget, "weight").click()
    expect(widget.get_by_role("alert").first).to_contain_text("has changed since it was opened")


def test_footprint_prunes_one_module(notebook):
    widget = explore(notebook, tab="Footprint")
    row(widget, "layers.7").click()
    widget.get_by_role("slider").fill("50")
    widget.get_by_role("button", name="INT8").click()
    expect(widget.get_by_label("What is left")).to_contain_text(re.compile(r"2,764 of 2.93 K.*2.76 kB.*4.17×"))


def test_a_long_list_draws_only_the_rows_in_view(notebook):
    widget = explore(notebook, "{f't{n}x': np.zeros(1) for n in range(6000)}", "Tensors")
    expect(row(widget, "t0x")).to_be_visible()
    widget.get_by_role("treegrid").press("End")
    expect(widget.locator(".cursor")).to_contain_text("t5999x")
    assert widget.get_by_role("row").count() < 40


def test_keys_and_metadata_are_text(notebook):
    widget = explore(notebook, f"{{'model': {{{MARKUP!r}: np.ones(2)}}, {MARKUP!r}: {MARKUP!r}}}")
    expect(widget.get_by_label("Metadata")).to_contain_text(MARKUP * 2)
    open_tab(widget, "Tensors")
    row(widget, MARKUP).click()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text(MARKUP)
    assert (widget.locator("img").count(), notebook.page.evaluate("window.ran")) == (0, None)


def test_switching_the_group(notebook):
    widget = explore(notebook, "{'model': toy_model(), 'ema': toy_model(layers=1)}")
    widget.get_by_role("searchbox").fill("norm")
    expect_selected(widget, 12)
    widget.get_by_label("Group").select_option(label="ema (5)")
    expect(widget.locator(".stat").first).to_contain_text("600")
    assert notebook.value("[w.checkpoint.group, len(w.selection)]") == ["ema", 5]


def test_the_backend_filter(notebook):
    notebook.run(f"""{SET_UP}
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.core.record import TensorRecord
records = {{name: TensorRecord("float32", (2,), backend=name) for name in ("torch", "paddle")}}
mixed = Contents({{"state_dict": records}})""")
    widget = explore(notebook, "mixed")
    widget.get_by_role("button", name="paddle", exact=True).click()
    expect_selected(widget, 1)
    assert notebook.value("list(w.selection.index)") == ["paddle"]


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_tab_fits_700_pixels_and_passes_axe(notebook, theme):
    widget = explore(notebook, tab="Tensors")
    notebook.set_theme(theme)
    widget.evaluate("host => { host.style.width = '700px'; }")
    row(widget, "embed.weight").click()
    expect(widget.locator("canvas")).to_be_visible()
    for name in ("Tensors", "Overview", "Shapes", "Footprint"):
        open_tab(widget, name)
        expect(widget.locator("[aria-busy=true]:visible")).to_have_count(0)
        assert notebook.accessibility_violations() == []
        assert widget.evaluate("host => host.scrollWidth") <= 700


def test_no_style_leaks_in_or_out(notebook):
    widget = explore(notebook)
    sheets = notebook.page.evaluate("[...document.querySelectorAll('style')].map((style) => style.textContent).join()")
    assert "--kind-attention" not in sheets
    style = notebook.page.add_style_tag(content=".stat { display: none }")
    expect(widget.locator(".stat").first).to_be_visible()
    style.evaluate("style => style.remove()")


def test_views_alone_in_a_layout_are_linked(notebook):
    tree = notebook.show(f"""{SET_UP}
tree = cw.ParameterTree(toy_model())
ipywidgets.VBox([ipywidgets.HBox([tree, cw.ShapeHistogram(tree)]), cw.Overview(tree), cw.Footprint(tree)])""")
    expect(notebook.widgets.locator(".app")).to_have_count(4)
    row(notebook.widgets.nth(1), "32 × 8").click()
    expect(tree.get_by_role("row")).to_have_text([re.compile("Name"), re.compile("layers.7.mlp.up_proj.weight")])
    expect(notebook.widgets.nth(2).locator(".stat").first).to_contain_text("256")
    expect(notebook.widgets.nth(3).get_by_role("row")).to_have_count(2)
    assert (
        tree.evaluate("host => host.closest('.widget-hbox').scrollWidth - host.closest('.widget-hbox').clientWidth")
        == 0
    )


def test_views_in_nested_boxes_share_the_width(notebook):
    notebook.show(f"""{SET_UP}
from ipywidgets import HBox, VBox
tree = cw.ParameterTree(toy_model())
VBox([HBox([VBox([tree]), VBox([cw.ShapeHistogram(tree), HBox([cw.Overview(tree)])])])])""")
    expect(notebook.widgets.locator(".app")).to_have_count(3)
    room = notebook.page.locator(".widget-vbox").first.bounding_box()["width"]
    assert [0.45 < each.bounding_box()["width"] / room <= 0.5 for each in notebook.widgets.all()] == [True] * 3


def test_the_overview_of_an_optimizer(notebook, tmp_path):
    state = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": [ADAM | {"lr": 0.0003, "params": [0]}]}
    torch.save(
        {"model": {"w": torch.ones(2), "a": torch.ones(1), "b": torch.ones(3)}, "optimizer": state}, tmp_path / "a.pt"
    )
    widget = explore(notebook, f"{str(tmp_path / 'a.pt')!r}, group='optimizer'")
    expect(row(widget, "param_groups.0.lr")).to_contain_text("0.0003")
    expect(row(widget, "a.pt").get_by_role("gridcell").nth(2)).to_have_text("1")


def test_a_problem_names_the_group_menu(notebook, tmp_path):
    for name in ("a.pt", "b.pt"):
        torch.save({"w": torch.ones(2)}, tmp_path / name)
    problems = explore(notebook, repr(str(tmp_path))).get_by_label("Problems")
    expect(problems).to_contain_text("the Group menu")
    expect(problems).not_to_contain_text("group=")


@pytest.mark.hub
def test_gpt2_says_how_much_is_masks(notebook):
    widget = explore(notebook, repr(hf_hub_download("openai-community/gpt2", "model.safetensors")))
    expect(widget.locator(".totals")).to_contain_text("137 M parameters (12.6 M are masks)")
    open_tab(widget, "Tensors")
    row(widget, "ln_1").hover()
    widget.get_by_role("button", name="Copy the first").click()
    assert notebook.page.evaluate("navigator.clipboard.readText()").startswith("h.0.ln_1")


def test_an_optimizers_entries_show_their_parameters(notebook, tmp_path):
    model = torch.nn.ModuleDict({"body": torch.nn.Linear(2, 3), "head": torch.nn.Linear(3, 4)})
    optimizer = torch.optim.Adam(model.parameters())
    model.head(model.body(torch.ones(2))).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt")
    widget = explore(notebook, f"{str(tmp_path / 'a.pt')!r}, group='optimizer'", "Tensors")
    widget.get_by_role("searchbox").fill("head.weight")
    expect(widget.locator(".selected-totals")).to_be_visible()
    expect(widget.locator(".tree-parameter").last).to_have_text("head.weight")
    row(widget, "exp_avg_sq").click()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("Parameterhead.weight")
    assert notebook.value("'state.2.exp_avg' in w.selection.index")
