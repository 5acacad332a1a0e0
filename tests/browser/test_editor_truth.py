"""The rule editor never shows one thing and does another."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import COMPLETE, SET_UP, Editor, opener

HUB = """
import huggingface_hub, torch, transformers
hub_file = lambda name: huggingface_hub.hf_hub_download(name, "model.safetensors")
"""


@pytest.fixture
def show(notebook):
    return opener(notebook)


def export_to(editor, path):
    editor.button("Export").click()
    editor.widget.get_by_label("Path").fill(str(path))
    editor.button("Export weights").click()


@pytest.mark.hub
@pytest.mark.slow
def test_clicks_on_folded_keys_of_gpt2_keep_its_layers_in_order(show, notebook):
    before = f"""{HUB}
source = hub_file("openai-community/gpt2")
with torch.device("meta"):
    target = transformers.GPT2LMHeadModel(transformers.GPT2Config())"""
    editor = show(before=before)
    editor.pick("h.#.ln_1.weight", "transformer.h.#.ln_1.weight")
    row = editor.rows.filter(has_text="transformer.h.#.ln_1.weight")
    editor.widget.get_by_role("searchbox").fill("ln_1.weight")
    expect(row).to_contain_text("0–11 → 0–11")
    expect(row).to_contain_text("fits")
    moved = "[[row.sources[0], row.key] for row in editor.plan.itertuples() if row.status == 'ok' and '.h.' in row.key]"
    assert all(key == f"transformer.{source}" for source, key in notebook.value(moved))

    shuffled = "h.{i} -> transformer.h.{(i+10)%12}\n^{wte,wpe,ln_f} -> transformer.{wte,wpe,ln_f}"
    notebook.run(f"editor.rules = {shuffled!r}")
    expect(editor.warnings).to_contain_text("order")


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("clicked", ["layer1.#.bn2.weight", "layer3.#.bn1.weight"])
def test_an_ambiguous_click_on_resnet_gives_the_right_rule_or_a_question(show, notebook, clicked):
    editor = show('hub_file("timm/resnet50.a1_in1k"), hub_file("microsoft/resnet-50")', HUB)
    editor.widget.get_by_role("searchbox").fill("weight")
    editor.reach("source", clicked).first.click()
    width = "64" if "layer1" in clicked else "256"
    entry = editor.reach("target", "resnet.encoder.stages.#.layers.#.layer.#.normalization.weight")
    entry.locator("xpath=ancestor::button").filter(has=editor.widget.page.get_by_text(width, exact=True)).first.click()

    question = editor.widget.locator(".editor-question")
    expect(question.or_(editor.widget.locator(".match-count")).first).to_be_visible()
    if question.count():
        assert notebook.value("editor.rules") == ""
        assert question.get_by_role("button").count() > 1
        question.get_by_role("button").first.click()
        expect(editor.widget.locator(".match-count").first).to_be_visible()
    pairs = notebook.value("[[row.sources[0], row.key] for row in editor.plan.itertuples() if row.status == 'ok']")
    assert pairs
    for source, key in pairs:
        stage, block, number = map(int, re.findall(r"\d+", source))
        assert list(map(int, re.findall(r"\d+", key))) == [stage - 1, block, number - 1]


def test_the_plan_follows_each_hook_that_a_cell_assigns(show, notebook, tmp_path):
    editor = show("conv", "conv = cw.Converter(source, target, 'ln -> norm\\nfc.weight | transpose')")
    editor.expect_filled(1)
    notebook.run("conv.source2target_rule = lambda key: key.replace('blocks', 'layers')")
    editor.expect_filled(7)
    notebook.run("conv.transfer_weight = lambda key, weight: weight[:1] if 'norm' in key else weight")
    editor.expect_filled(4)
    notebook.run("conv.transfer_weight = lambda key, weight: weight * 0 + 3")
    editor.expect_filled(7)
    export_to(editor, tmp_path / "out.safetensors")
    expect(editor.widget.locator(".editor-report")).to_contain_text("out.safetensors")
    assert notebook.value(f"cw.Checkpoint({str(tmp_path / 'out.safetensors')!r})['layers.0.norm.weight']") == [3] * 4


def test_hooks_stay_when_the_group_is_switched(notebook):
    widget = notebook.show(f"""{SET_UP}
ema = {{key: value * 2 for key, value in source.items()}}
explorer = cw.CheckpointExplorer({{"state_dict": source, "ema": ema}}, target, rules="ln -> norm")
conv = explorer.converter
conv.source2target_rule = lambda key: key.replace("blocks", "layers")
explorer""")
    widget.get_by_role("tab", name="Map keys").click()
    editor = Editor(widget)
    editor.expect_filled(4)
    widget.get_by_label("Group").select_option(index=1)
    expect(widget.get_by_label("Group")).to_have_value("1")
    assert notebook.value("np.array_equal(explorer.converter.source['head.weight'], ema['head.weight'])")
    editor.type("\nfc.weight | transpose")
    editor.expect_filled(7)
    notebook.run("conv.source2target_rule = None")
    editor.expect_filled(1)


def test_an_export_that_fails_during_the_typing_says_so(show, tmp_path):
    before = f"""
import os, torch
def failing(key, weight):
    while not weight.is_meta and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
    return weight if weight.is_meta else 1 / 0"""
    editor = show("cw.Converter(source, transfer_weight=failing)", before)
    export_to(editor, tmp_path / "out.safetensors")
    expect(editor.widget.get_by_role("progressbar")).to_be_visible()
    editor.button("Close").click()
    editor.type("ln -> norm")
    (tmp_path / "go").touch()
    failure = editor.widget.get_by_role("alert")
    expect(failure).to_contain_text("ZeroDivisionError")
    editor.type("\nmlp -> ffn")
    expect(editor.widget.locator(".match-count")).to_have_text(["3", "3"])
    expect(failure).to_contain_text("as they were when it started")


def test_old_errors_clear_and_messages_name_the_controls(show, tmp_path):
    before = "import torch\ntarget = {'w': torch.ones(2, device='meta')} | source"
    editor = show(before=before)
    editor.button("Load").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "absent.rules"))
    editor.button("Load rules").click()
    failure = editor.widget.get_by_role("alert")
    expect(failure).to_contain_text("absent.rules")
    editor.type("#")
    expect(failure).to_have_count(0)

    editor.button("Export").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "out.safetensors"))
    editor.widget.get_by_label("1 missing key").select_option("use the target's values")
    editor.button("Export weights").click()
    expect(failure).to_contain_text("leave them out")
    expect(failure).not_to_contain_text("missing=")
    editor.type(" more")
    expect(failure).to_have_count(0)


def test_unsaved_rules_stay_on_offer_until_they_are_restored(show, notebook, tmp_path):
    (tmp_path / "other.rules").write_text("ln -> norm\nmlp -> ffn")
    editor = show()
    editor.type(COMPLETE)
    editor.expect_filled(7)

    def run_again():
        return Editor(notebook.show(f"{SET_UP}\ncw.KeyMappingEditor(source, target)"))

    editor = run_again()
    editor.type("x")
    editor.button("Load").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "other.rules"))
    editor.button("Load rules").click()
    expect(editor.status_line).to_contain_text("other.rules · saved")
    expect(editor.button("Restore 3 lines")).to_be_visible()

    editor = run_again()
    expect(editor.button("Restore 1 line")).to_be_visible()
    expect(editor.button("Restore 2 lines")).to_have_count(0)
    editor.button("Restore 3 lines").click()
    editor.expect_filled(7)


def test_copy_as_python_repeats_what_is_on_screen_now(show, notebook, tmp_path):
    before = """
class Scaled(cw.Converter):
    def __init__(self, weights, factor):
        super().__init__(weights)
        self.factor = factor
    def transfer_weight(self, key, weight):
        return weight * self.factor"""
    editor = show("Scaled(source, factor=3)", before)
    editor.button("Export").click()
    editor.widget.get_by_label("Path").fill(str(tmp_path / "out.safetensors"))
    editor.widget.get_by_label("Dtype").select_option("float16")
    editor.button("Copy as Python").click()
    cell = editor.widget.get_by_role("region", name="Python")
    expect(cell).to_contain_text("Copied.")
    editor.type("head -> top")
    expect(cell.locator("pre")).to_contain_text("head -> top")
    expect(cell).not_to_contain_text("Copied.")
    editor.button("Copy as Python").click()
    expect(cell).to_contain_text("Copied.")

    notebook.run(notebook.page.evaluate("navigator.clipboard.readText()"))
    written = f"cw.Checkpoint({str(tmp_path / 'out.safetensors')!r})['top.weight']"
    assert notebook.value(f"[str({written}.dtype), {written}[0, 0]]") == ["torch.float16", 3]


def test_clicks_write_rules_beside_a_rename_hook(show):
    editor = show("cw.Converter(source, target, source2target_rule=lambda key: key.replace('blocks', 'layers'))")
    editor.button("Fix: transpose").click()
    editor.expect_filled(4)
    editor.pick("layers.#.ln.weight", "layers.#.norm.weight")
    editor.expect_filled(7)


def test_a_double_click_acts_once(show, notebook):
    before = "source, target = model('h', a=[2, 3], b=[4, 5]), model('h', a=[3, 2], b=[5, 4])"
    editor = show("source, target, 'a -> a  # check: one\\nb -> b  # check: two\\n'", before)
    for name in ("It is right", "Fix: transpose"):
        expect(editor.button(name)).to_have_count(2)
        box = editor.button(name).first.bounding_box()
        # The halves of a slow double click, between which the first one takes effect.
        for count in (1, 2):
            notebook.page.mouse.move(box["x"] + 9, box["y"] + 9)
            notebook.page.mouse.down(click_count=count)
            notebook.page.mouse.up(click_count=count)
            expect(editor.button(name)).to_have_count(1)
    editor.type("# end")
    expect(editor.status_line).to_contain_text("Tab completes")
    editor.expect_filled(3)
    expect(editor.button("It is right")).to_have_count(1)


def test_saving_after_an_undone_load_asks_first(show, tmp_path):
    path = tmp_path / "port.rules"
    path.write_text(COMPLETE)
    editor = show()
    editor.type("ln -> norm")
    editor.button("Load").click()
    editor.widget.get_by_label("Path").fill(str(path))
    editor.button("Load rules").click()
    editor.expect_filled(7)
    editor.type("# more")
    editor.keyboard.press("Control+s")
    expect(editor.status_line).to_contain_text("port.rules · saved")
    editor.button("Undo").click()
    editor.button("Undo").click()
    editor.expect_rules("ln -> norm")
    editor.box.press("Control+s")
    expect(editor.button("Replace it")).to_be_visible()
    assert path.read_text() == f"{COMPLETE}# more"


def test_every_unmatched_key_can_be_reached(show):
    before = """
letters = lambda n: "".join(chr(97 + int(digit)) for digit in f"{n:03}")
source = {f"{letters(n)}.w": np.zeros(2) for n in range(300)}
target = {f"h.{i}.w": np.zeros(2 if i else 3) for i in range(200)}"""
    editor = show(before=before)
    targets = editor.widget.get_by_role("group", name="Unmatched target keys")
    expect(targets.locator(".editor-entry")).to_have_text(["h.0.w3", "h.#.w1–1992"])
    editor.button("List the 199 keys of h.#.w").click()
    editor.reach("source", "cjj.w").click()
    editor.reach("target", "h.199.w").click()
    editor.expect_filled(1)
    expect(editor.box).to_contain_text("h.199")


def test_a_collision_is_not_called_matched(show):
    editor = show("{'a.w': np.zeros(1), 'b.w': np.zeros(1)}, {'b.w': np.zeros(1)}, 'a -> b'")
    editor.button("Show unmatched keys").click()
    expect(editor.widget.get_by_text("1 key collides").first).to_be_visible()
    expect(editor.widget.get_by_text("Every key is matched")).to_have_count(0)
    expect(editor.widget.get_by_text("Shapes fit")).to_have_count(0)
