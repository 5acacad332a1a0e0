"""The Health, Layout and Diff tabs."""

import re
from contextlib import closing

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

import ckpt_widgets as cw
from tests.browser.hosts import WidgetPage

MARKUP = "<img src=x>"


def explore(notebook, tab, arguments):
    widget = notebook.show(f"import ckpt_widgets as cw\nw = cw.CheckpointExplorer({arguments}); w")
    open_tab(widget, tab)
    return widget, widget.get_by_role("tabpanel", name=tab)


def open_tab(widget, name):
    widget.get_by_role("tab", name=name).click()


def rows(panel):
    return panel.get_by_role("rowgroup").get_by_role("row")


@pytest.fixture
def weights():
    torch.manual_seed(0)
    return {f"{part}.layers.{n}.fc.weight": torch.randn(8, 8) for part in ("encoder", "decoder") for n in range(4)}


@pytest.fixture
def saved(tmp_path):
    def save(name, contents):
        (torch.save if name.endswith(".pt") else save_file)(contents, tmp_path / name)
        return repr(str(tmp_path / name))

    return save


def test_findings_filter_and_roll_up_the_tree(notebook, weights, saved):
    weights["decoder.layers.1.fc.weight"][2] = torch.nan
    weights["decoder.layers.2.fc.weight"][3] = torch.nan
    widget, panel = explore(notebook, "Health", saved("m.pt", weights | {MARKUP: torch.zeros(4, 4)}))
    expect(panel.get_by_role("alert")).to_contain_text(f"2 tensors hold NaN; {MARKUP} is all zero.")
    expect(rows(panel)).to_have_count(3)
    expect(rows(panel).first).to_contain_text("8 of 64 values are NaN, in all of row 2.")
    assert notebook.accessibility_violations() == []

    rows(panel).first.click()
    tree = widget.get_by_role("treegrid")
    expect(tree.get_by_role("row").filter(has_text="decoder").first).to_contain_text(re.compile(r"2\s*NaN|NaN\W*2"))
    open_tab(widget, "Health")
    expect(rows(panel)).to_have_count(3)

    notebook.run("w._scope.clear()")
    panel.get_by_role("button", name="NaN 2").click()
    expect(rows(panel)).to_have_count(2)
    assert notebook.value("list(w.selection.index)") == [f"decoder.layers.{n}.fc.weight" for n in (1, 2)]


def test_a_healthy_file_shows_sortable_statistics(notebook, weights, saved):
    _, panel = explore(notebook, "Health", saved("m.safetensors", weights))
    expect(panel.get_by_role("status")).to_contain_text("No alarms.")
    panel.get_by_role("button", name="Max").click()
    expect(rows(panel).first).to_contain_text(max(weights, key=lambda key: weights[key].max()))


def test_a_long_scan_leaves_the_widget_alive_and_can_be_cancelled(notebook, tmp_path):
    size = 2**40
    header = f'{{"w":{{"dtype":"F32","shape":[{size // 4096},1024],"data_offsets":[0,{size}]}}}}'.encode()
    with (tmp_path / "sparse.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + size)
    widget, panel = explore(notebook, "Health", repr(str(tmp_path / "sparse.safetensors")))
    expect(panel).to_contain_text("It reads 1.1 TB.")
    panel.get_by_role("button", name="Scan").click()
    expect(panel.get_by_role("progressbar")).to_contain_text("0.1%")
    open_tab(widget, "Layout")
    expect(widget.get_by_text("gets every element right")).to_be_visible()
    open_tab(widget, "Health")
    panel.get_by_role("button", name="Cancel").click()
    expect(panel).to_contain_text("Cancelled.")
    expect(panel.get_by_role("button", name="Scan")).to_be_visible()
    assert "ckpt-widgets" not in notebook.run("import threading; print(threading.enumerate())")
    (tmp_path / "sparse.safetensors").unlink()


def test_a_failed_scan_says_why(notebook, weights, saved):
    _, panel = explore(notebook, "Health", saved("m.safetensors", weights))
    expect(panel).to_contain_text("No alarms.")
    saved("m.safetensors", {"other": torch.ones(1)})
    panel.get_by_role("button", name="Scan again").click()
    expect(panel.get_by_role("alert")).to_contain_text("m.safetensors")
    expect(panel).not_to_contain_text("No alarms")


def test_scanning_again_reads_a_live_model_as_it_is_now(notebook):
    notebook.run("import torch\nlive = torch.nn.Linear(8, 8)")
    _, panel = explore(notebook, "Health", "live")
    expect(panel).to_contain_text("No alarms.")
    notebook.run("live.half().weight.data[2, 5] = 1e5 * torch.ones(())")
    expect(panel).to_contain_text("The model has changed since this scan.")
    expect(panel.locator(".tone-ok")).to_have_count(0)
    panel.get_by_role("button", name="Scan again").click()
    expect(rows(panel).first).to_contain_text("1 of 64 values is infinite, at [2, 5].")


def test_a_comparison_goes_stale_when_a_live_model_is_trained(notebook):
    notebook.run("import copy, torch\nbefore = torch.nn.Linear(300, 300)\nlive = copy.deepcopy(before)")
    _, panel = explore(notebook, "Diff", "before, compare=live")
    expect(panel.locator(".tone-ok")).to_contain_text("the same")
    notebook.run("with torch.no_grad(): live.weight[299, 299] += 1")
    expect(panel).to_contain_text("A model has changed since this comparison.")
    expect(panel.locator(".tone-ok")).to_have_count(0)
    panel.get_by_role("button", name="Compare again").click()
    expect(panel.get_by_role("button", name="changed 1")).to_be_visible()
    expect(panel).not_to_contain_text("has changed since")


def test_a_finding_opens_the_inspector_on_the_bad_value(notebook, saved):
    weight = torch.randn(700, 900)
    weight[613, 801] = torch.nan
    widget, panel = explore(notebook, "Health", saved("m.safetensors", {"fc.weight": weight}))
    expect(rows(panel).first).to_contain_text("at [613, 801]")
    rows(panel).first.click()
    expect(widget.get_by_role("group", name="Inspector")).to_contain_text("1 NaN, at [613, 801]")


def test_a_scaled_embedding_is_an_alarm_and_the_unjudged_are_listed(notebook, weights, saved):
    more = {"embed.weight": torch.randn(20, 8) * 1e4, "head.bias": torch.randn(8)}
    _, panel = explore(notebook, "Health", saved("m.safetensors", weights | more))
    expect(panel.get_by_role("status")).to_contain_text("embed.weight is far off the usual scale.")
    expect(panel.get_by_role("status")).to_contain_text("The scale of 1 tensor was not judged.")
    panel.get_by_role("button", name="Not judged").click()
    expect(rows(panel)).to_contain_text(["head.bias"])


def test_a_stale_config_and_an_unreadable_tensor_are_shown(notebook, weights, saved, tmp_path):
    layers = {key.replace("encoder", "model"): value for key, value in weights.items() if "encoder" in key}
    saved("model.pt", layers | {"ghost": torch.ones(2, device="meta")})
    (tmp_path / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 6}')
    _, panel = explore(notebook, "Health", repr(str(tmp_path)))
    expect(panel.get_by_role("alert")).to_contain_text("config.json disagrees with the weights; ghost cannot be read.")
    expect(rows(panel)).to_contain_text(["num_hidden_layers is 6", "meta device"])


def test_a_nan_in_the_optimizer_leads_to_its_parameter(notebook, saved):
    net = torch.nn.Linear(3, 4)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(2, 3)).sum().backward()
    optimizer.step()
    optimizer.state[net.weight]["exp_avg_sq"][1, 2] = torch.nan
    run = {"model": net.state_dict(), "optimizer": optimizer.state_dict()}
    widget, panel = explore(notebook, "Health", saved("last.pt", run))
    expect(panel.get_by_role("alert")).to_contain_text("exp_avg_sq holds NaN. 2 tensors scanned, and 6 entries")
    rows(panel).first.click()
    expect(widget.get_by_role("group", name="Inspector")).to_contain_text("the optimizer's state of weight")


def test_the_duplicate_check_has_a_progress_of_its_own(notebook, tmp_path):
    notebook.run(f"""
import os, time, numpy as np
from ckpt_widgets.core.record import computed_record
from ckpt_widgets.formats.contents import Contents
reads = []
def values():
    reads.append(1)
    while len(reads) > 2 and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
    return np.arange(64, dtype="float32").reshape(8, 8)
records = {{f"{{name}}.weight": computed_record(values, "float32", (8, 8)) for name in "ab"}}
twins = Contents({{"state_dict": records}})""")
    _, panel = explore(notebook, "Health", "twins")
    try:
        expect(panel.get_by_role("progressbar", name="Checking for duplicates")).to_have_attribute("aria-valuenow", "0")
    finally:
        (tmp_path / "go").touch()
    expect(panel).to_contain_text("b.weight duplicates another")


def test_layout_tells_a_transposed_view_from_nans(notebook, saved):
    dump = {"expert_num": 32, "hidden_size": 16, "intermediate_size": 24}
    dump |= {f"{name}_lora_a": torch.randn(32, 4, 16) for name in ("gate", "up")}
    dump |= {"gate_lora_b": torch.randn(32, 24, 4), "up_lora_b": torch.randn(32, 4, 24).transpose(1, 2)}
    dump["gate_lora_b"][17:25] = torch.nan
    _, panel = explore(notebook, "Layout", saved("dump.pt", dump))
    expect(panel.get_by_role("status")).to_contain_text("up_lora_b is a transposed view of a [32, 4, 24] tensor")
    expect(panel.get_by_role("status")).to_contain_text("gate_lora_b, with NaN or infinity, is contiguous")
    expect(panel).to_contain_text("First differs at [0, 0, 1]")
    rows(panel).filter(has_text="gate_lora_b").click()
    expect(panel).to_contain_text("base[e*96 + r*4 + c] gets every element right.")
    assert notebook.accessibility_violations() == []

    _, panel = explore(notebook, "Layout", saved("wrong.pt", dump | {"gate_lora_a": torch.randn(32, 2, 20)}))
    expect(rows(panel).nth(0)).to_contain_text("is 20, but hidden_size is 16.")
    expect(rows(panel).nth(1)).to_contain_text("B's rank is 4, but A's is 2.")


def test_diff_rolls_up_and_names_causes(notebook, weights, saved):
    after = weights | {"decoder.layers.1.fc.weight": weights["decoder.layers.1.fc.weight"] * 2, MARKUP: torch.ones(3)}
    widget, panel = explore(notebook, "Diff", f"{saved('a.pt', weights)}, compare={saved('b.safetensors', after)}")
    expect(panel.get_by_role("status")).to_contain_text("1 changed, 1 added, 7 same. 1 differs only by a factor.")
    encoder = rows(panel).filter(has_text="encoder.layers")
    expect(encoder).to_contain_text("4 frozen")
    expect(rows(panel).filter(has_text="1.fc.weight")).to_contain_text("× 2")
    expect(rows(panel)).to_have_count(7)
    encoder.click()
    expect(rows(panel)).to_have_count(11)
    notebook.page.keyboard.press("ArrowLeft")
    expect(rows(panel)).to_have_count(7)
    assert notebook.accessibility_violations() == []

    panel.get_by_role("button", name="Largest changes").click()
    expect(rows(panel).first).to_contain_text("decoder.layers.1.fc.weight")
    panel.get_by_role("button", name="same 7").click()
    widget.get_by_placeholder("Search keys").fill("decoder")
    expect(rows(panel)).to_have_count(3)


def test_diff_through_rules(notebook, weights, saved):
    ported = {f"model.{key}": value.T.contiguous() for key, value in weights.items()}
    other = saved("b.safetensors", ported)
    _, panel = explore(notebook, "Diff", f"{saved('a.pt', weights)}, {other}, compare={other}, rules='^ -> model'")
    expect(panel).to_contain_text("8 differ only by a transpose")
    notebook.run("w.converter.rules = '^ -> model | transpose'")
    expect(panel).to_contain_text("The rules have changed")
    panel.get_by_role("button", name="Compare again").click()
    expect(panel).to_contain_text("All 8 tensors are the same.")
    panel.get_by_label("Through the rules").uncheck()
    panel.get_by_role("button", name="Compare again").click()
    expect(panel).to_contain_text("No key is on both sides")


def test_a_filter_changes_no_verdict_and_rounding_is_frozen(notebook, weights, saved):
    weights |= {f"decoder.layers.1.{name}.weight": torch.randn(8, 8).bfloat16().float() for name in "qk"}
    tuned = weights | {"decoder.layers.1.fc.weight": torch.randn(8, 8)}
    tuned = {key: value.bfloat16() for key, value in tuned.items()}
    widget, panel = explore(notebook, "Diff", f"{saved('a.pt', weights)}, compare={saved('b.safetensors', tuned)}")
    expect(rows(panel).filter(has_text="encoder.layers")).to_contain_text("4 frozenbut for rounding")
    panel.get_by_role("button", name="same 2").click()
    block = rows(panel).filter(has_text="decoder.layers.1")
    expect(rows(panel)).to_have_count(3)
    expect(block).to_contain_text("1 changed2 same")
    panel.get_by_role("button", name="rounding 7").click()
    widget.get_by_placeholder("Search keys").fill("decoder")
    expect(rows(panel)).to_have_count(4)
    expect(rows(panel).first).to_contain_text("1 changed3 rounding2 same")


@pytest.mark.hub
@pytest.mark.slow
def test_gpt2s_hub_file_is_the_same_as_its_live_model(notebook):
    notebook.run("""
import huggingface_hub, transformers
file = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
live = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")""")
    _, panel = explore(notebook, "Diff", "file, compare=live")
    expect(panel.get_by_role("status")).to_contain_text("are the same. One side leaves out 1 tied key and 6 masks")
    expect(rows(panel).filter(has_text="transformer").first).to_contain_text("76 frozen")


def test_diff_shows_what_the_rules_get_wrong_and_opens_the_source(notebook, saved):
    a = {key: torch.randn(4) for key in ("junk", "a.w", "b.w", "c.w")}
    other = saved("b.safetensors", {"x.w": a["a.w"], "b.w": a["b.w"], "c.w": a["c.w"]})
    widget, panel = explore(notebook, "Diff", f"{saved('a.pt', a)}, compare={other}, rules='junk | drop\\na -> x'")
    expect(panel.get_by_role("status")).to_have_text("All 3 tensors are the same.")
    rows(panel).filter(has_text="x.w").click()
    expect(widget.get_by_role("group", name="Inspector")).to_contain_text("Diff as x.w")

    open_tab(widget, "Diff")
    notebook.run("w.converter.rules = 'a -> b\\nc.w | reshape 3'")
    panel.get_by_role("button", name="Compare again").click()
    expect(panel.get_by_role("alert")).to_contain_text("1 not compared because a rule fails")
    expect(rows(panel).filter(has_text="b.w")).to_contain_text("collision")
    expect(rows(panel).filter(has_text="c.w")).to_contain_text("error")
    notebook.run("w._editor.rules = 'a | transp'")
    expect(panel.get_by_role("alert")).to_contain_text("The rules have an error.")


def test_a_saved_page_asks_nothing_that_it_cannot_answer(browser, weights, tmp_path):
    broken = weights | {"view": torch.randn(3, 4).T, "bad": torch.tensor([torch.nan])}
    with closing(cw.CheckpointExplorer(broken, compare=weights)) as explorer:
        path = explorer.save_html(tmp_path / "report.html", scan=True)
    with closing(WidgetPage(browser)) as saved:
        saved.page.goto(path.as_uri())
        widget = saved.widgets
        for tab, shown, clicked in (
            ("Layout", "First differs at [0, 1]", "bad"),
            ("Diff", "2 removed", "encoder.layers"),
        ):
            open_tab(widget, tab)
            panel = widget.get_by_role("tabpanel", name=tab)
            expect(panel).to_contain_text(shown)
            rows(panel).filter(has_text=clicked).click()
            expect(rows(panel).filter(has_text=clicked)).to_be_visible()
        open_tab(widget, "Health")
        expect(widget.get_by_role("button", name="NaN 1")).to_be_disabled()
        widget.get_by_role("button", name="Statistics").click()
        expect(rows(widget.get_by_role("tabpanel", name="Health"))).to_have_count(10)
        expect(widget.locator(".notice", has_text="saved page")).to_have_count(0)


def test_a_comparison_goes_stale_when_a_file_is_saved_again(notebook, weights, saved):
    _, panel = explore(
        notebook, "Diff", f"{saved('a.safetensors', weights)}, compare={saved('b.safetensors', weights)}"
    )
    expect(panel.locator(".tone-ok")).to_contain_text("the same")
    saved("b.safetensors", {"other": torch.ones(1)})
    notebook.run("pass")
    expect(panel).to_contain_text("has changed since this comparison.")
    expect(panel.locator(".tone-ok")).to_have_count(0)
