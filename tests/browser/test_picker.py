from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import save_file

from tests.browser.other_hosts import ViewCommand, visit
from tests.browser.test_explorer import SET_UP, explore, row
from tests.toy_model import toy_model


def type_path(widget, path):
    widget.get_by_label("Path, URL or Hub name").fill(str(path))
    widget.get_by_label("Path, URL or Hub name").press("Enter")


def test_from_nothing_to_a_comparison_and_a_target(notebook):
    folder = notebook.server.folder / "picked"
    folder.mkdir()
    save_file(toy_model(), folder / "a.safetensors", {"note": "first"})
    save_file(toy_model(layers=2), folder / "b.safetensors", {"note": "second"})
    widget = explore(notebook, "rules='layers -> blocks'")
    expect(widget.get_by_role("tab")).to_have_count(0)
    assert notebook.accessibility_violations() == []
    type_path(widget, "picked/absent.pt")
    expect(widget.get_by_role("alert")).to_contain_text("does not exist")
    row(widget, "picked").click()
    row(widget, "a.safetensors").click()
    expect(widget.get_by_label("Metadata")).to_contain_text("first")
    assert notebook.value("len(w.checkpoint)") == 38

    notebook.run("port = {key.replace('layers', 'blocks'): value for key, value in toy_model().items()}")
    widget.get_by_role("button", name="Target…").click()
    widget.get_by_role("button", name="port dict").click()
    expect(widget.get_by_role("tab", selected=True)).to_contain_text("Map keys")
    expect(widget.get_by_label("Picker")).to_have_count(0)
    assert notebook.value("list(w.converter.plan['status'])") == ["ok"] * 38

    for button, tab, text in (("Compare…", "diff", "b.safetensors"), ("Open…", "overview", "second")):
        widget.get_by_role("button", name=button).click()
        row(widget.get_by_label("Picker"), "b.safetensors").click()
        expect(widget.locator(f"[data-panel={tab}]:visible")).to_contain_text(text)


def test_an_adapter_gets_its_base(notebook):
    notebook.run(f"""{SET_UP}
base = {{f"experts.{{n}}.w1.weight": np.ones((4, 4), "f4") for n in range(4)}}
adapter = {{f"experts.{{n}}.w1.lora_{{side}}.weight": np.ones(shape, "f4")
           for n in range(4) for side, shape in (("A", (2, 4)), ("B", (4, 2)))}}""")
    widget = explore(notebook, "adapter")
    widget.get_by_role("button", name="Base…").click()
    widget.get_by_role("button", name="base dict").click()
    expect(widget.locator("[data-panel=lora]")).to_contain_text("Fit to the base")


@pytest.mark.hub
def test_a_hub_name(notebook):
    widget = explore(notebook, "")
    type_path(widget, "timm/resnet18.a1_in1k")
    expect(widget.locator(".totals")).to_contain_text("11.7 M parameters")


@pytest.mark.slow
def test_the_view_command_stays_in_its_folder(browser, tmp_path):
    (tmp_path / "root").mkdir()
    for path in ("outside.safetensors", "root/inside.safetensors"):
        save_file({"w": np.ones(2)}, tmp_path / path)
    with ViewCommand(tmp_path / "root") as server, closing(visit(browser, server.printed_url())) as host:
        widget = host.widgets
        expect(widget.get_by_role("button", name="Up one folder")).to_be_disabled()
        type_path(widget, "../outside.safetensors")
        expect(widget.get_by_role("alert")).to_contain_text("is outside")
        row(widget, "inside.safetensors").click()
        expect(widget.locator(".totals")).to_contain_text("1 tensor")
