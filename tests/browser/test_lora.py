import re
from contextlib import closing

import torch
from playwright.sync_api import expect
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from tests.browser.hosts import WidgetPage
from tests.lora.adapters import PREFIX, fused_with_nan_in_column_1, noise, pair, save_adapter, stacked

INK = """(canvas, [x, y]) => {
  const { data } = canvas.getContext("2d").getImageData(x * canvas.width - 4, y * canvas.height - 4, 8, 8);
  return data.reduce((sum, value) => sum + value, 0);
}"""


def show(notebook, source, options="", widget="LoraExpertHeatmap"):
    return notebook.show(f"import ckpt_widgets as cw; w = cw.{widget}({str(source)!r}, {options}); w")


def place(row, expert):
    return [(expert + 0.5) / 32, (row + 0.5) / 3]


def click(widget, row, expert, **options):
    canvas = widget.locator(".lora-plot .heatmap canvas")
    box, (x, y) = canvas.bounding_box(), place(row, expert)
    canvas.click(position={"x": x * box["width"], "y": y * box["height"]}, **options)


def test_the_explorer_names_the_bad_experts_unasked(notebook, tmp_path):
    widget = show(notebook, cw.samples.moe_lora(tmp_path), widget="CheckpointExplorer")
    expect(widget.get_by_text("gate_lora_b: experts 17–24 hold NaN")).to_be_visible()
    expect(widget.get_by_text("memory layout is not to blame")).to_be_visible()


def test_flags_are_marked_and_an_expert_opens(notebook, tmp_path):
    widget = show(notebook, cw.samples.moe_lora(tmp_path))
    click(widget, 0, 18)
    expect(widget.get_by_text("gate expert 18").last).to_be_visible()
    expect(widget.get_by_text("None, as not all values are finite.")).to_be_visible()
    marks = widget.locator(".lora-marks canvas")
    assert [expert for expert in range(32) if marks.evaluate(INK, place(0, expert))] == list(range(17, 25))

    for key in ("ArrowDown", "Enter"):
        notebook.page.keyboard.press(key)
    expect(widget.get_by_role("img", name="Singular values of BA")).to_be_visible()
    expect(widget.get_by_text("bfloat16, transposed in the file")).to_be_visible()
    assert notebook.accessibility_violations() == []


def test_two_experts_show_where_storage_order_differs(notebook, tmp_path):
    widget = show(notebook, cw.samples.moe_lora(tmp_path))
    click(widget, 1, 3)
    click(widget, 1, 18, modifiers=["Shift"])
    second = widget.get_by_role("row").filter(has_text="[0, 1]")
    expect(second).to_contain_text("≠")
    widget.get_by_role("group", name="Factor").get_by_role("button", name="A").click()
    expect(second).not_to_contain_text("≠")


def test_the_metric_follows_both_sides_and_rows_filter(notebook, tmp_path):
    widget = show(notebook, cw.samples.moe_lora(tmp_path))
    widget.get_by_label("Metric").select_option(label="NaN count")
    expect(widget.locator(".lora-title")).to_have_text("NaN count, A and B")
    assert notebook.value("w.metric") == "nan"
    notebook.run("w.metric = 'effective_rank'")
    expect(widget.locator(".lora-title")).to_have_text("Effective rank, update BA")
    widget.get_by_role("button", name="Flagged rows only").click()
    expect(widget.locator(".lora-labels > span")).to_have_text(["gate", "down"])
    widget.get_by_placeholder(re.compile("Search")).fill("down")
    expect(widget.locator(".lora-labels > span")).to_have_text(["down"])


def test_switching_the_order_moves_the_blame(notebook, tmp_path):
    widget = show(notebook, fused_with_nan_in_column_1(tmp_path))
    expect(widget.get_by_role("alert")).to_contain_text("expert 1 holds NaN")
    widget.get_by_label("Column order").select_option(label="blocks, j // r")
    expect(widget.get_by_role("alert")).to_contain_text("expert 0 holds NaN")


def test_a_long_scan_fills_in_by_itself(notebook, tmp_path):
    tensors = {f"layers.{layer}.experts.{e}.w1.weight": noise(8, 8) for layer in range(40) for e in range(32)}
    tensors["layers.30.experts.7.w1.weight"] *= 0
    save_file(tensors, tmp_path / "moe.safetensors")
    widget = show(notebook, tmp_path / "moe.safetensors")
    expect(widget.get_by_text("expert 7 is dead")).to_be_visible()
    expect(widget.locator(".lora-labels > span:not(.muted)")).to_have_text(["layers.30.w1"])


def test_a_saved_page_keeps_every_metric(browser, tmp_path):
    path = cw.CheckpointExplorer(cw.samples.moe_lora(tmp_path)).save_html(tmp_path / "page.html")
    with closing(WidgetPage(browser)) as saved:
        saved.page.goto(path.as_uri())
        saved.page.get_by_label("Metric").select_option(label="Zero count")
        saved.page.get_by_role("group", name="Matrix").get_by_role("button", name="A", exact=True).click()
        expect(saved.page.locator(".lora-title")).to_have_text("Zero count, A")
        expect(saved.page.get_by_label("Orientation")).to_have_count(0)


def test_mending_scaling_and_merging(notebook, tmp_path):
    tensors, base, merged = pair(f"_orig_mod.{PREFIX}q"), tmp_path / "base.safetensors", tmp_path / "out.safetensors"
    save_file({"q.weight": torch.zeros(8, 8)}, base)
    merged.write_text("mine")
    widget = show(notebook, save_adapter(tmp_path / "adapter", tensors, lora_alpha=None), f"base={str(base)!r}")
    expect(widget.get_by_role("alert")).to_contain_text("0 of 1 module")
    widget.get_by_role("button", name="Apply the rule").click()
    expect(widget.get_by_text("A merge needs an explicit scale")).to_be_visible()
    widget.get_by_label("Scale").press_sequentially("0.5")
    notebook.page.keyboard.press("Enter")
    widget.get_by_label("Folder or file").fill(str(merged))
    widget.get_by_role("button", name="Merge and export").click()
    expect(widget.get_by_text("exists already")).to_be_visible()
    assert merged.read_text() == "mine"
    widget.get_by_role("button", name="Replace").click()
    expect(widget.get_by_text("Merged 1 module")).to_be_visible()
    a, b = tensors.values()
    torch.testing.assert_close(load_file(merged)["q.weight"], b @ a / 2)


def test_flagged_experts_are_zeroed_or_taken_from_an_earlier_step(notebook, tmp_path):
    sound = stacked()
    spoilt = {key: values.clone() for key, values in sound.items()}
    spoilt["gate_lora_b"][17:19, 20, 3] = torch.nan
    spoilt["down_lora_a"][5] *= 1000
    earlier, later = (save_adapter(tmp_path / name, each, r=4) for name, each in (("1", sound), ("2", spoilt)))
    widget = show(notebook, later)
    widget.get_by_role("button", name="Repair or convert").click()
    widget.get_by_label("Style").select_option(label="With its own keys")
    widget.get_by_label("Where to save").fill(str(tmp_path / "zeroed"))
    widget.get_by_role("checkbox", name="expert 5").uncheck()
    widget.get_by_role("button", name="Save the adapter").click()
    expect(widget.get_by_text(re.compile("still flagged.*expert 5 is an outlier"))).to_be_visible()
    assert not cw.Checkpoint(tmp_path / "zeroed")["gate_lora_b"][17:19].any()

    widget.get_by_role("checkbox", name="expert 5").check()
    widget.get_by_role("button", name="Take from an earlier step").click()
    widget.get_by_label("adapter of an earlier step").fill(str(earlier))
    widget.get_by_label("Where to save").fill(str(tmp_path / "taken"))
    widget.get_by_role("button", name="Save the adapter").click()
    expect(widget.get_by_text("no NaN, infinity or outlier")).to_be_visible()
    torch.testing.assert_close(dict(cw.Checkpoint(tmp_path / "taken")), sound, rtol=0, atol=0)


def test_a_repaired_adapter_is_opened_and_merged(notebook, tmp_path):
    tensors = pair(f"_orig_mod.{PREFIX}layers.0.q") | pair(f"_orig_mod.{PREFIX}layers.1.q")
    a, b, spoilt, _ = tensors.values()
    spoilt[0, 0] = torch.nan
    save_file({f"layers.{n}.q.weight": torch.zeros(8, 8) for n in (0, 1)}, base := tmp_path / "base.safetensors")
    options = f"base={str(base)!r}, adapter_rules='^_orig_mod ->', scale=3"
    widget = show(notebook, save_adapter(tmp_path / "adapter", tensors), options)
    expect(widget.get_by_text("2 of 2 modules match")).to_be_visible()
    expect(widget.locator(".tone-ok")).to_have_count(0)
    widget.get_by_role("button", name="Repair or convert").click()
    widget.get_by_label("Where to save").fill(str(tmp_path / "repaired"))
    widget.get_by_role("button", name="Save the adapter").click()
    expect(widget.get_by_text("Zeroed 1 update.")).to_be_visible()
    widget.get_by_role("button", name="Open it").click()
    expect(widget.locator(".title b")).to_have_text("repaired")
    widget.get_by_label("Folder or file").fill(str(tmp_path / "merged.safetensors"))
    widget.get_by_role("button", name="Merge and export").click()
    expect(widget.get_by_text("Merged 2 modules")).to_be_visible()
    merged = list(load_file(tmp_path / "merged.safetensors").values())
    torch.testing.assert_close(merged, [3 * b @ a, torch.zeros(8, 8)])


def test_a_chosen_expert_stays_chosen_after_other_clicks_and_a_search(notebook, tmp_path):
    tensors = stacked()
    tensors["gate_lora_b"][17, 0, 0] = torch.nan
    widget = show(notebook, save_adapter(tmp_path / "adapter", tensors, r=4))
    widget.get_by_role("button", name="Repair or convert").click()
    for expert in (3, 4):
        click(widget, 1, expert)
        widget.get_by_role("checkbox", name=f"gate expert {expert} clicked").check()
    click(widget, 1, 17)
    widget.get_by_label("Search keys").fill("down")
    expect(widget.locator(".lora-labels > span")).to_have_text(["down"])
    expect(widget.get_by_role("checkbox")).to_have_count(3)
    widget.get_by_label("Style").select_option(label="With its own keys")
    widget.get_by_label("Where to save").fill(str(tmp_path / "zeroed"))
    widget.get_by_role("button", name="Save the adapter").click()
    expect(widget.get_by_text("Zeroed 3 updates.")).to_be_visible()
    saved = cw.Checkpoint(tmp_path / "zeroed")["gate_lora_b"]
    assert [expert for expert in range(32) if not saved[expert].any()] == [3, 4, 17]


def test_an_infinite_saved_head_is_an_error_and_does_not_merge(notebook, tmp_path):
    tensors = pair(f"{PREFIX}q") | {f"{PREFIX}score.weight": torch.full((2, 8), torch.inf)}
    save_file({"q.weight": torch.zeros(8, 8), "score.weight": torch.zeros(2, 8)}, base := tmp_path / "base.safetensors")
    adapter = save_adapter(tmp_path / "adapter", tensors, modules_to_save=["score"])
    widget = show(notebook, adapter, f"base={str(base)!r}")
    expect(widget.get_by_role("alert").first).to_contain_text("score.weight")
    widget.get_by_label("Folder or file").fill(str(tmp_path / "merged"))
    widget.get_by_role("button", name="Merge and export").click()
    expect(widget.get_by_text("cannot be merged")).to_be_visible()
    expect(widget.locator(".tone-ok")).to_have_count(0)
    assert not (tmp_path / "merged").exists()


def test_the_scan_of_a_live_adapter_goes_stale(notebook):
    widget = notebook.show("""import torch, ckpt_widgets as cw
live = {"q.lora_A.weight": torch.randn(2, 8), "q.lora_B.weight": torch.randn(8, 2)}
cw.LoraExpertHeatmap(live, scale=1)""")
    expect(widget.locator(".tone-ok")).to_be_visible()
    notebook.run("live['q.lora_B.weight'] = live['q.lora_B.weight'] * torch.nan")
    expect(widget.locator(".tone-ok")).to_have_count(0)
    widget.get_by_role("button", name="Scan again").click()
    expect(widget.get_by_role("alert")).to_contain_text("NaN")


def test_the_comparison_says_where_a_nan_is_and_jumps_to_it(notebook, tmp_path):
    tensors = stacked(intermediate=500)
    tensors["gate_lora_b"][3, 444, 2] = torch.nan
    torch.save(tensors, tmp_path / "dump.pt")
    widget = show(notebook, tmp_path / "dump.pt")
    click(widget, 0, 3)
    click(widget, 0, 4, modifiers=["Shift"])
    expect(widget.get_by_text(re.compile(r"#3: .*444, 2"))).to_be_visible()
    widget.get_by_role("button", name="Next bad value").click()
    expect(widget.get_by_role("row").filter(has_text="[444, 2]")).to_contain_text("NaN")


def test_a_merge_says_that_it_would_replace_the_base_and_offers_to_untie(notebook, tmp_path):
    (base := tmp_path / "base").mkdir()
    save_file({"model.embed_tokens.weight": torch.zeros(8, 8)}, base / "model.safetensors")
    (base / "config.json").write_text('{"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": true}')
    widget = show(notebook, save_adapter(tmp_path / "adapter", pair(f"{PREFIX}lm_head")), f"base={str(base)!r}")
    expect(widget.get_by_text(re.compile("changes both.*press Untie"))).to_be_visible()
    widget.get_by_role("button", name="Untie").click()
    expect(widget.get_by_text("changes both")).to_have_count(0)
    widget.get_by_label("Folder or file").fill(str(base))
    widget.get_by_role("button", name="Merge and export").click()
    expect(widget.get_by_text("is the base itself")).to_be_visible()
    widget.get_by_role("button", name="Replace").click()
    expect(widget.get_by_text("Merged 1 module")).to_be_visible()
    merged = cw.Checkpoint(base)
    assert merged["lm_head.weight"].any() and not merged["model.embed_tokens.weight"].any()
