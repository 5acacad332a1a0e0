"""The same work in every host: open, search, edit a rule, export."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load_file, save_file

from tests.browser.editor_page import Editor
from tests.browser.other_hosts import Lab, LabWithSubshells, Marimo, Notebook7, ViewCommand, Voila, visit
from tests.browser.test_explorer import expect_selected, open_tab, row
from tests.toy_model import toy_model

MODEL = toy_model()


@pytest.fixture
def files(tmp_path):
    source, target = tmp_path / "source.safetensors", tmp_path / "target.safetensors"
    save_file(MODEL, source)
    save_file({key.replace("layers", "blocks"): values * 0 for key, values in MODEL.items()}, target)
    return str(source), str(target)


def work_through(host, output):
    widget = host.widgets
    widget.get_by_role("searchbox").press_sequentially("embed")
    expect_selected(widget, 1)
    open_tab(widget, "Tensors")
    row(widget, "embed.weight").click()
    widget.locator("canvas").hover(position={"x": 1, "y": 1})
    expect(widget.locator(".tooltip")).to_contain_text(f"[0, 0] = {MODEL['embed.weight'][0, 0]:.7g}")

    open_tab(widget, "Map keys")
    editor = Editor(widget)
    editor.type("layers -> blocks ")
    editor.expect_filled(len(MODEL))
    editor.button("Export").click()
    widget.get_by_label("Path").fill(str(output))
    editor.button("Export weights").click()
    expect(widget.locator(".notice.tone-ok:visible")).to_contain_text("36 renamed")
    np.testing.assert_array_equal(
        load_file(output)["blocks.7.mlp.up_proj.weight"], MODEL["layers.7.mlp.up_proj.weight"]
    )
    assert widget.bounding_box()["width"] > 600


@pytest.mark.parametrize("kind", [Lab, LabWithSubshells, Notebook7, Voila, Marimo])
def test_host(kind, browser, files, tmp_path):
    code = f"import ckpt_widgets as cw\ncw.CheckpointExplorer(*{files!r})"
    with kind(tmp_path) as server, closing(server.show(browser, code)) as host:
        work_through(host, tmp_path / "out.safetensors")
        # Voilà takes its theme from its address.
        if kind is Voila:
            host.page.goto(f"{host.page.url}&theme=dark")
        host.set_theme("dark")


def test_the_view_command(browser, files, tmp_path):
    with ViewCommand(tmp_path, files[0], "--target", files[1]) as server:
        with closing(visit(browser, server.printed_url())) as host:
            work_through(host, tmp_path / "out.safetensors")
        with closing(browser.new_page()) as stranger:
            stranger.goto(server.printed_url().partition("?")[0])
            assert "login" in stranger.url


def test_the_report_command(browser, tmp_path):
    save_file(MODEL | {"broken": np.array([np.nan])}, tmp_path / "a.safetensors")
    subprocess.run(
        [sys.executable, "-m", "ckpt_widgets", "report", "a.safetensors", "-o", "a.html"], cwd=tmp_path, check=True
    )
    with closing(visit(browser, (tmp_path / "a.html").as_uri())) as report:
        open_tab(report.widgets, "Health")
        expect(row(report.widgets, "broken")).to_contain_text("NaN")
