from contextlib import closing

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import ckpt_widgets as cw
from tests.browser.other_hosts import visit
from tests.browser.test_explorer import explore, open_tab
from tests.runs.made_runs import diverged_run, save_step, weights_at


def cell(widget, row, column, columns=6):
    box = widget.get_by_label("Heatmap of the run").bounding_box()
    return {"x": box["width"] * (column + 0.5) / columns, "y": box["height"] * (row + 0.5) / 3}


def test_the_verdict_the_clicks_and_the_mean(notebook, tmp_path):
    widget = notebook.show(f"import ckpt_widgets as cw; w = cw.RunTimeline({str(diverged_run(tmp_path))!r}); w")
    timeline, heatmap = widget.locator("[data-panel=timeline]"), widget.get_by_label("Heatmap of the run")
    expect(timeline.get_by_role("alert")).to_contain_text("The first bad step is 100: layers.1 jumped")
    expect(timeline.locator("circle")).to_have_count(6)
    assert notebook.accessibility_violations() == []

    heatmap.click(position=cell(widget, 1, 5))
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("1 NaN, at [2, 5].")
    open_tab(widget, "Timeline")
    timeline.get_by_role("button", name="the diff").click()
    heatmap.click(position=cell(widget, 1, 4))
    for name in ("checkpoint-80", "checkpoint-100"):
        expect(widget.locator("[data-panel=diff]:visible")).to_contain_text(name)

    open_tab(widget, "Timeline")
    timeline.get_by_role("button", name="Average these").click()
    expect(timeline).to_contain_text("The mean of 3 steps, from 40 to 80")
    mean = notebook.value("w.checkpoint['layers.0.weight']")
    assert np.array(mean) == pytest.approx(weights_at(60)["layers.0.weight"], abs=1e-6)
    timeline.get_by_label("Last to average").select_option(label="120")
    timeline.get_by_role("button", name="Average these").click()
    expect(widget.locator(".app > .notice")).to_contain_text("bad step (100, 120)")


def test_an_explorer_on_a_run_has_the_tab_and_refreshes(notebook, tmp_path):
    for step in (10, 20):
        save_step(tmp_path, step)
    timeline = explore(notebook, repr(str(tmp_path)), "Timeline").locator("[data-panel=timeline]")
    expect(timeline.locator(".notice.tone-ok")).to_contain_text("2 steps, from 10 to 20")
    save_step(tmp_path, 30, weights_at(30) | {"layers.2.weight": np.full((8, 8), np.inf, "f4")})
    timeline.get_by_role("button", name="Refresh").click()
    expect(timeline.get_by_role("alert")).to_contain_text("The first bad step is 30: layers.2 had infinite values.")


def test_a_saved_page_has_the_timeline(browser, tmp_path):
    with closing(cw.RunTimeline(diverged_run(tmp_path / "run"))) as view:
        path = view.save_html(tmp_path / "run.html")
    with closing(visit(browser, path.as_uri())) as saved:
        saved.widgets.get_by_role("button", name="NaN and Inf").click()
        saved.widgets.get_by_label("Heatmap of the run").hover(position=cell(saved.widgets, 1, 5))
        expect(saved.widgets.locator(".tooltip")).to_contain_text("layers.1 at step 120NaN and Inf values: 1 NaN")


def test_it_follows_the_group_menu(notebook, tmp_path):
    for step in range(4):
        weights = {key: torch.from_numpy(values) for key, values in weights_at(step).items()}
        ema = {key: values * (1e3 if step == 3 else 2) for key, values in weights.items()}
        torch.save({"model": weights, "ema": ema}, tmp_path / f"step_{step}.pt")
    widget = notebook.show(f"import ckpt_widgets as cw; w = cw.RunTimeline({str(tmp_path)!r}); w")
    timeline = widget.locator("[data-panel=timeline]")
    expect(timeline).to_contain_text("Follow one of those with the Group menu.")
    widget.get_by_label("Group").select_option(index=1)
    expect(timeline.get_by_role("alert")).to_contain_text("The first bad step is 3")
    timeline.get_by_role("button", name="Average these").click()
    expect(timeline).to_contain_text("The mean of 3 steps, from 0 to 2")
    mean = notebook.value("w.checkpoint['layers.0.weight']")
    assert np.array(mean) == pytest.approx(2 * weights_at(1)["layers.0.weight"], abs=1e-6)
