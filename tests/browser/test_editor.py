"""The rule editor in JupyterLab: typing, and the clicks that write rules."""

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import COMPLETE, SET_UP, Editor, opener


@pytest.fixture
def show(notebook):
    return opener(notebook)


def test_it_opens_on_prefixes_overlap_and_unmatched_keys(show):
    editor = show()
    source, target = (editor.widget.get_by_role("region", name=name) for name in ("Source", "Target"))
    expect(source.locator(".editor-prefix")).to_have_text(["blocks 85.7%", "head 14.3%"])
    expect(source).to_contain_text("1 of 7 keys (14.3%) are in the target by name")
    expect(target).to_contain_text("1 of 7 keys (14.3%) are in the source by name")
    expect(target.get_by_role("button")).to_contain_text(["layers6 keys", "layers.#.mlp.fc.weight", "layers.#.norm"])
    editor.expect_filled(1)


def test_typing_repaints_the_plan_and_reaches_python(show, notebook):
    editor = show()
    editor.type("blocks -> layers\nln -> norm\nnothing -> here")
    editor.expect_filled(4)
    expect(editor.widget.locator(".match-count")).to_have_text(["6", "3", "0"])
    expect(editor.rows.first).to_contain_text("shape mismatch")
    expect(editor.rows.first).to_contain_text("blocks.#.mlp.fc.weight→layers.#.mlp.fc.weight×30–2 → 0–24 × 66 × 4")
    assert notebook.value("editor.rules") == "blocks -> layers\nln -> norm\nnothing -> here"

    editor.keyboard.press("ArrowUp")
    expect(editor.rows.locator(".touched")).to_have_text(["blocks.#.ln.weight→layers.#.norm.weight"])
    editor.button("Only line 2").click()
    expect(editor.rows).to_have_count(1)


def test_a_half_typed_line_keeps_the_plan_and_is_marked(show):
    editor = show(f"source, target, {COMPLETE!r}")
    editor.type("head | transp")
    expect(editor.status_line).to_contain_text("Line 4, column 8")
    expect(editor.box.locator(".cm-lintRange-error")).to_have_text("transp")
    expect(editor.box.locator(".rule-op")).to_have_text(["transpose", "transp"])
    expect(editor.widget.get_by_text("last good plan")).to_be_visible()
    editor.button("Export").click()
    expect(editor.button("Export weights")).to_be_disabled()
    editor.type("ose")
    editor.expect_filled(6)


def test_completion_offers_real_keys_and_enter_still_ends_a_line(show):
    editor = show()
    editor.type("blo")
    expect(editor.widget.get_by_role("option").first).to_have_text("blocks6 keys")
    editor.keyboard.press("Tab")
    editor.keyboard.type(".{n}.ln -> layers.{n}.norm")
    expect(editor.widget.get_by_role("option")).to_have_text(["norm.weight3 keys"])
    editor.keyboard.press("Enter")
    editor.expect_rules("blocks.{n}.ln -> layers.{n}.norm", "")


def test_picks_and_a_fix_finish_the_port_and_undo_takes_them_back(show, notebook):
    editor = show()
    editor.pick("blocks.#.ln.weight", "layers.#.norm.weight")
    editor.expect_filled(4)
    editor.pick("blocks.#.mlp.fc.weight", "layers.#.mlp.fc.weight")
    editor.button("Fix: transpose").click()
    editor.expect_filled(7)
    editor.expect_rules("blocks.{i}.ln -> layers.{i}.norm", "blocks -> layers", "fc.weight | transpose", "")
    editor.keyboard.press("Control+z")
    editor.expect_filled(4)
    editor.button("Redo").click()
    editor.expect_filled(7)
    assert notebook.accessibility_violations() == []


def test_a_row_unfolds_and_shows_its_way_through_the_rules(show):
    editor = show(f"source, target, {COMPLETE!r}")
    editor.widget.get_by_role("searchbox").fill("fc")
    expect(editor.rows).to_have_count(1)
    editor.button("Show the 3 keys").click()
    editor.rows.filter(has_text="layers.2.").click()
    expect(editor.details.get_by_role("listitem")).to_have_text(
        [
            "Sourceblocks.2.mlp.fc.weight4 × 6 float32",
            "Line 1blocks -> layerslayers.2.mlp.fc.weight4 × 6 float32",
            "Line 3fc.weight | transposelayers.2.mlp.fc.weight6 × 4 float32",
            "Targetlayers.2.mlp.fc.weight6 × 4 float32",
        ]
    )


def test_a_long_plan_is_fetched_as_it_scrolls(show):
    editor = show("{f'e.{i}.w': np.zeros(1) for i in range(5000)}")
    editor.button("Show the 5,000 keys").click()
    expect(editor.rows.nth(1)).to_contain_text("e.0.w")
    editor.widget.get_by_role("grid").press("End")
    expect(editor.rows.last).to_contain_text("e.4999.w")
    assert editor.rows.count() < 30


def test_a_large_plan_tells_its_numbers_once_the_typing_pauses(show):
    editor = show("{f'e.{i}.w': np.zeros(1) for i in range(600)}")
    editor.type("e.{i} -> e.{i+1}")
    expect(editor.rows.first).to_contain_text("0–599 → 1–600")


def test_a_hook_that_raises_shows_its_traceback_on_its_row(show):
    hook = "def rename(key):\n    return {}['<b>no</b>'] if key.startswith('head') else key"
    editor = show("cw.Converter(source, target, source2target_rule=rename)", hook)
    expect(editor.rows.first).to_contain_text("KeyError")
    editor.rows.first.click()
    expect(editor.details.locator("pre")).to_contain_text("in rename")
    expect(editor.details.locator("pre")).to_contain_text("KeyError: '<b>no</b>'")


def test_a_hook_that_needs_values_fills_in_its_shapes_later(show):
    hook = "def turn(key, weight):\n    return weight.numpy().T if 'fc' in key else weight"
    editor = show("cw.Converter(source, target, 'blocks -> layers\\nln -> norm', transfer_weight=turn)", hook)
    editor.expect_filled(7)


def test_rules_set_in_python_appear_and_can_be_undone(show, notebook):
    editor = show()
    editor.type("blocks -> layers")
    expect(editor.widget.locator(".match-count")).to_have_text(["6"])
    notebook.run(f"editor.rules = {COMPLETE!r}")
    editor.expect_filled(7)
    editor.expect_rules(*COMPLETE.split("\n"))
    editor.button("Undo").click()
    editor.expect_filled(1)
    assert notebook.value("editor.rules") == "blocks -> layers"


def test_slow_replies_lose_no_keystroke(show, notebook):
    hook = "def slow(key):\n    time.sleep(0.02)\n    return key"
    editor = show("cw.Converter(source, target, source2target_rule=slow)", hook)
    editor.type(COMPLETE, delay=15)
    editor.expect_filled(7)
    editor.expect_rules(*COMPLETE.split("\n"))
    assert notebook.value("editor.rules") == COMPLETE


def test_a_cell_that_sets_rules_under_the_users_fingers_loses_neither(show, notebook, tmp_path):
    editor = show()
    go = tmp_path / "go"
    busy = f"import os\nwhile not os.path.exists({str(go)!r}): time.sleep(0.02)\neditor.rules = 'ln -> norm'"
    notebook.page.evaluate(
        "code => { jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({ code }); }", busy
    )
    editor.type("blocks -> layers")
    go.touch()
    expect(editor.widget.get_by_text("Your text was kept")).to_be_visible()
    expect(editor.widget.locator(".match-count")).to_have_text(["6"])
    assert notebook.value("editor.rules") == "blocks -> layers"
    editor.button("Restore 1 line").click()
    editor.expect_rules("ln -> norm")


def test_two_views_of_one_editor_agree(show, notebook):
    notebook.show(f"{SET_UP}\neditor = cw.KeyMappingEditor(source, target); display(editor, editor)")
    first, second = (Editor(notebook.widgets.nth(position)) for position in range(2))
    first.type("blocks -> layers\n")
    second.expect_rules("blocks -> layers", "")
    second.type("ln -> norm")
    first.expect_rules("blocks -> layers", "ln -> norm")
    first.expect_filled(4)


def test_a_fused_qkv_asks_which_order(show, notebook):
    before = """
target = model("h", q=[8, 8], k=[8, 8], v=[8, 8])
parts = lambda i: [target[f"h.{i}.{name}.weight"].reshape(2, 4, 8) for name in "qkv"]
source = {f"h.{i}.qkv.weight": np.stack(parts(i), axis=1).reshape(24, 8) for i in range(3)}"""
    editor = show("source, target, 'qkv -> q'", before)
    editor.button("Fix: split").click()
    expect(editor.details).to_contain_text("In which order")
    editor.expect_rules("qkv -> q")
    editor.details.get_by_label("Heads").select_option("2 heads")
    editor.button("Head by head").click()
    editor.expect_filled(9)
    editor.expect_rules("qkv -> {q,k,v} | split 0 groups=2", "")
    same = "all(np.array_equal(value, target[key]) for key, value in editor.converter.state_dict().items())"
    assert notebook.value(same)


def test_gains_offset_by_one_are_offered_add(show, notebook):
    before = """
source = {f"h.{i}.norm.weight": rng.normal(1, 0.05, 64).astype("float32") for i in range(3)}
target = {key: np.zeros(64, "float32") for key in source}"""
    editor = show(before=before)
    expect(editor.warnings).to_contain_text("add -1")
    editor.warnings.get_by_role("button", name="Add").click()
    expect(editor.warnings).to_have_count(0)
    assert abs(notebook.value("editor.converter.state_dict()['h.2.norm.weight'].mean().item()")) < 0.1


def test_it_says_which_keys_of_a_mixtral_it_uses(show, tmp_path):
    before = f"""
import transformers
sizes = dict(hidden_size=8, intermediate_size=4, num_attention_heads=2, num_key_value_heads=2, num_local_experts=2)
mixtral = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=9, num_hidden_layers=1, **sizes))
mixtral.save_pretrained({str(tmp_path)!r})"""
    editor = show(f"{str(tmp_path)!r}, mixtral", before)
    expect(editor.warnings).to_contain_text("in memory")
    expect(editor.widget.get_by_role("region", name="Target")).to_contain_text("experts.gate_up_proj")


def test_suggestions_are_previewed_and_accepted_singly_or_all(show, notebook):
    editor = show()
    editor.button("Suggest").click()
    suggestions = editor.widget.get_by_role("region", name="Suggestions").get_by_role("listitem")
    expect(suggestions.first).to_contain_text("structure · ")
    count = suggestions.count()
    editor.button("Preview all").click()
    editor.expect_filled(7)
    assert notebook.value("editor.rules") == ""
    editor.button("Preview all").click()
    editor.expect_filled(1)

    first = suggestions.first.locator("code").inner_text()
    suggestions.first.get_by_role("button", name="Accept").click()
    expect(editor.box).to_contain_text(first)
    expect(suggestions).to_have_count(count - 1)
    editor.button("Accept all").click()
    editor.expect_filled(7)
    assert notebook.value("sorted(set(editor.plan.status))") == ["ok"]


def test_a_guess_offers_its_alternatives(show, notebook):
    before = "source, target = model('h', alpha=[4], omega=[4]), model('h', left=[4], right=[4])"
    origin = "editor.plan.set_index('key').sources['h.0.left.weight']"
    editor = show(before=before)
    editor.button("Suggest").click()
    expect(editor.widget.get_by_label("Alternatives").first).to_be_visible()
    assert notebook.accessibility_violations() == []
    editor.button("Accept all").click()
    editor.expect_filled(6)
    guessed = notebook.value(origin)
    typed = editor.box.inner_text()

    editor.warnings.get_by_role("button", name="Alternatives").first.click()
    editor.warnings.get_by_role("button", name="swap").first.click()
    expect(editor.box).not_to_have_text(typed, use_inner_text=True)
    assert notebook.value(origin) != guessed
    while editor.button("It is right").count():
        left = editor.button("It is right").count()
        editor.button("It is right").first.click()
        expect(editor.button("It is right")).to_have_count(left - 1)
    expect(editor.box).not_to_contain_text("# check")


def test_rules_are_saved_loaded_and_copied_as_python(show, notebook, tmp_path):
    path = tmp_path / "port.rules"
    path.write_text("someone -> else")
    editor = show(f"source, target, {COMPLETE!r}")
    editor.button("Save").click()
    editor.widget.get_by_label("Path").fill(str(path))
    editor.keyboard.press("Enter")
    expect(editor.button("Replace it")).to_be_visible()
    assert path.read_text() == "someone -> else"
    editor.button("Replace it").click()
    expect(editor.status_line).to_contain_text("port.rules · saved")
    editor.type("# more")
    expect(editor.status_line).to_contain_text("unsaved changes")
    editor.keyboard.press("Control+s")
    expect(editor.status_line).to_contain_text("port.rules · saved")

    editor = show()
    editor.button("Load").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "absent.rules"))
    editor.button("Load rules").click()
    expect(editor.widget.get_by_role("alert")).to_contain_text("absent.rules")
    editor.widget.get_by_label("Path").fill(str(path))
    editor.button("Load rules").click()
    editor.expect_filled(7)
    expect(editor.box).to_contain_text("# more")

    editor.button("Copy as Python").click()
    expect(editor.widget.get_by_text("Copied.")).to_be_visible()
    notebook.run(notebook.page.evaluate("navigator.clipboard.readText()"))
    assert notebook.value("set(cw.Checkpoint('converted.safetensors')) == set(target)")


def test_export_refuses_then_writes_then_asks_before_replacing(show, notebook, tmp_path):
    path = tmp_path / "out.safetensors"
    editor = show("source | {'extra': np.zeros(1)}, target, " + repr(COMPLETE))
    editor.button("Export").click()
    editor.widget.get_by_label("Path").fill(str(path))
    expect(editor.button("Export weights")).to_be_disabled()
    editor.widget.get_by_label("1 unexpected key").select_option("drop them")
    editor.button("Export weights").click()
    expect(editor.widget.locator(".notice.tone-ok")).to_contain_text("1 dropped")
    written = f"cw.Checkpoint({str(path)!r})['layers.1.mlp.fc.weight']"
    assert notebook.value(f"np.array_equal({written}, source['blocks.1.mlp.fc.weight'].T)")

    editor.widget.get_by_label("Dtype").select_option("bfloat16")
    editor.button("Export weights").click()
    editor.button("Replace it").click()
    expect(editor.widget.locator(".notice.tone-ok")).to_be_visible()
    assert notebook.value(f"str({written}.dtype)") == "torch.bfloat16"


def test_a_running_export_shows_progress_and_can_be_cancelled(show, tmp_path):
    hook = "def slow(key, weight):\n    time.sleep(0 if weight.is_meta else 0.2)\n    return weight + 1"
    editor = show("cw.Converter({f'w.{i}': np.zeros(9) for i in range(500)}, transfer_weight=slow)", hook)
    editor.button("Export").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "out.safetensors"))
    editor.button("Export weights").click()
    expect(editor.widget.get_by_role("progressbar")).not_to_have_attribute("aria-valuenow", "0")
    editor.button("Cancel").click()
    expect(editor.widget.get_by_text("Cancelled.")).to_be_visible()
    assert not list(tmp_path.iterdir())


def test_it_is_a_tab_of_the_explorer(notebook):
    widget = notebook.show(f"{SET_UP}\nexplorer = cw.CheckpointExplorer(source, target=target); explorer")
    widget.get_by_role("tab", name="Map keys").click()
    editor = Editor(widget)
    editor.type(COMPLETE)
    editor.expect_filled(7)
    widget.get_by_role("tab").first.click()
    assert notebook.value("explorer.converter.rules") == COMPLETE
    notebook.run("explorer.converter.rules = 'ln -> norm'")
    widget.get_by_role("tab", name="Map keys").click()
    editor.expect_rules("ln -> norm")
    widget.get_by_role("searchbox", name="Search keys").fill("head")
    expect(editor.rows.filter(has_not_text="missing")).to_contain_text(["head.weight"])
    expect(editor.rows.filter(has_text="blocks")).to_have_count(0)


def test_typed_rules_outlast_a_page_reload_and_a_kernel_restart(fresh_notebook):
    code = f"{SET_UP}\ncw.KeyMappingEditor(source, target)"
    editor = Editor(fresh_notebook.show(code))
    editor.type(COMPLETE)
    editor.expect_filled(7)
    fresh_notebook.reload()
    editor.expect_rules(*COMPLETE.split("\n"))
    expect(editor.button("Restore 3 lines")).to_have_count(0)

    fresh_notebook.page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    fresh_notebook.wait_for_kernel()
    editor = Editor(fresh_notebook.show(code))
    editor.button("Restore 3 lines").click()
    editor.expect_filled(7)
