from contextlib import closing

import numpy as np
import pytest
from playwright.sync_api import expect

import ckpt_widgets as cw
from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.analysis.summary import totals
from tests.browser.hosts import WidgetPage
from tests.browser.other_hosts import visit
from tests.browser.test_explorer import MARKUP, expect_selected, open_tab, row
from tests.toy_model import toy_model

ODD_KEY = f"</script>{MARKUP}<!--"
MODEL = toy_model() | {ODD_KEY: np.array([np.nan, 1.0])}


@pytest.fixture
def saved(browser, tmp_path):
    with closing(cw.CheckpointExplorer(MODEL, compare=toy_model(odd=None))) as explorer:
        explorer._header.search("a filter that the page leaves out")
        path = explorer.save_html(tmp_path / "report.html", scan=True)
    with closing(WidgetPage(browser)) as saved:
        saved.context.set_offline(True)
        errors = []
        saved.page.on("pageerror", errors.append)
        saved.page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        saved.page.goto(path.as_uri())
        yield saved
        assert (errors, saved.page.evaluate("window.ran")) == ([], None)


def test_every_tab_shows_with_no_kernel(saved):
    widget = saved.widgets
    shown = {"Overview": "feed-forward", "Tensors": ODD_KEY, "Shapes": "16 × 8", "Footprint": "layers.7"}
    for tab, text in (shown | {"Health": ODD_KEY, "Layout": "embed.weight", "Diff": "layers"}).items():
        open_tab(widget, tab)
        expect(row(widget, text)).to_be_visible()
        expect(widget.locator(".notice", has_text="saved page")).to_have_count(0)
    expect(widget.get_by_role("tab")).to_have_count(7)
    assert saved.accessibility_violations() == []


def test_searches_agree_with_the_kernel(saved):
    frame = cw.Checkpoint(MODEL).frame
    for query in [
        "NORM",
        "lm_head",
        "weight 1",
        "layers.1.*",
        "*.[a-m]*_proj",
        "lay.*norm",
        r"\.\d\d\.",
        "/^e/",
        "e?bed",
        "(?i)LM_HEAD",
        r"\A(?P<first>l)ayers\.1\.",
    ]:
        saved.widgets.get_by_role("searchbox").fill(query)
        expected = totals(frame[match_keys(frame.index, query)])
        expect_selected(saved.widgets, expected.tensors)
        expect(saved.widgets.locator(".stat .small").first).to_have_text(f"{expected.params:,}")


def test_clicks_work(saved):
    widget = saved.widgets
    open_tab(widget, "Tensors")
    row(widget, "embed.weight").click()
    expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("50 × 8")
    widget.get_by_role("button", name="Collapse").click()
    row(widget, "layers").click()
    row(widget, "328").click()
    expect_selected(widget, 3)
    open_tab(widget, "Footprint")
    widget.get_by_role("slider").fill("50")
    expect(widget.get_by_label("What is left")).to_contain_text("2,766")


def test_it_names_its_group_and_looks_without_filtering(browser, tmp_path):
    with closing(cw.CheckpointExplorer({"model": MODEL, "ema": toy_model(layers=1)}, group="ema")) as explorer:
        path = explorer.save_html(tmp_path / "ema.html")
    with closing(visit(browser, path.as_uri())) as saved:
        widget = saved.widgets
        expect(widget.locator(".header")).to_contain_text("group: ema")
        assert saved.page.title().endswith("[ema]")
        open_tab(widget, "Tensors")
        row(widget, "embed.weight").click()
        widget.get_by_label("Search mode").select_option(label="Regex")
        widget.get_by_role("searchbox").fill("/norm|head/")
        expect_selected(widget, 2)
        expect(widget.get_by_label("Inspector", exact=True)).to_contain_text("50 × 8")
