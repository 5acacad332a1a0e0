"""Several widgets, and what happens to one when its page or its kernel comes and goes."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.test_explorer import SET_UP, expect_selected, explore, open_tab, row


def test_two_explorers_are_apart_and_one_shown_twice_is_one(notebook):
    notebook.show(f"{SET_UP}a, b = (cw.CheckpointExplorer(toy_model(n)) for n in (12, 2)); display(a, a, b)")
    first, again, other = (notebook.widgets.nth(index) for index in range(3))
    first.get_by_role("searchbox").fill("norm")
    other.get_by_role("searchbox").fill("proj")
    expect(again.get_by_role("searchbox")).to_have_value("norm")
    for widget, count in ((first, 12), (again, 12), (other, 4)):
        expect_selected(widget, count)


def test_a_cell_run_again_and_a_widget_closed(notebook):
    explore(notebook).get_by_role("searchbox").fill("norm")
    expect_selected(notebook.widgets, 12)
    notebook.command("notebook:run-cell")
    expect(notebook.widgets.get_by_role("searchbox")).to_have_value("")
    notebook.widgets.get_by_role("searchbox").fill("embed")
    expect_selected(notebook.widgets, 1)
    notebook.run("w.close()")
    expect(notebook.widgets).to_have_count(0)


@pytest.mark.parametrize("subshells", ["disabled", "perCommTarget"])
def test_the_first_screen_shows_while_the_kernel_is_busy(notebook, tmp_path, subshells):
    notebook.set_subshells(subshells)
    notebook.set_cell(f"""{SET_UP}
import os, time
display(cw.CheckpointExplorer(toy_model()))
while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.05)""")
    widget = notebook.widgets
    widget.wait_for(state="detached")
    notebook.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-cell'); }")
    try:
        open_tab(widget, "Tensors")
        expect(row(widget, "embed.weight")).to_be_visible()
        widget.get_by_role("searchbox").fill("norm")
        # Whether a subshell answers while a cell runs depends on the release of ipykernel.
        expect(widget).to_contain_text(re.compile("Waiting for the kernel|12 of 38 tensors"))
    finally:
        (tmp_path / "go").touch()
    expect_selected(widget, 12)
    expect(widget.locator(".app")).to_have_attribute("data-connection", "live")


def test_a_reload_keeps_the_view_and_a_dead_kernel_is_said(fresh_notebook):
    widget = explore(fresh_notebook, tab="Tensors")
    widget.get_by_role("searchbox").fill("layers.7")
    expect_selected(widget, 3)
    fresh_notebook.reload()
    expect(widget.get_by_role("searchbox")).to_have_value("layers.7")
    expect(widget.get_by_role("row")).to_have_count(5)
    row(widget, "norm.weight").click()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("layers.7.norm.weight")

    fresh_notebook.run("import os, threading; threading.Timer(0.5, os._exit, [1]).start()")
    expect(widget).to_contain_text("The kernel has stopped")
    expect(widget.locator(".table-row", has_text="norm.weight")).to_be_visible()


@pytest.mark.parametrize("action", ["restartKernel", "shutdown"])
def test_a_restart_or_a_shutdown_is_said(fresh_notebook, action):
    widget = explore(fresh_notebook)
    fresh_notebook.page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.sessionContext.{action}(); }}")
    expect(widget).to_contain_text("The kernel has stopped")
