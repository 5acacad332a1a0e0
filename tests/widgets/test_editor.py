import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.core.errors import CheckpointWarning


@pytest.fixture
def source():
    return {f"blocks.{i}.fc.weight": torch.randn(2, 3) for i in range(3)}


@pytest.fixture
def target():
    return {f"layers.{i}.fc.weight": torch.zeros(2, 3) for i in range(3)}


@pytest.fixture
def editor(source, target):
    editor = cw.KeyMappingEditor(source, target)
    yield editor
    editor.close()


def test_rules_reach_the_plan_the_converter_and_observers(editor):
    heard = []
    editor.observe(lambda change: heard.append(change["new"]), "rules")
    editor.rules = "blocks -> layers"
    assert set(editor.plan.status) == {"ok"}
    assert editor.converter.rules == "blocks -> layers"
    editor.converter.rules = "blocks -> h"
    editor._panel.screen(typed="blocks -> x")
    assert heard == ["blocks -> layers", "blocks -> h", "blocks -> x"]


def test_a_converter_keeps_its_rules_and_hooks(source, target):
    converter = cw.Converter(source, target, "blocks -> h", source2target_rule=lambda key: "layers" + key[1:])
    editor = cw.KeyMappingEditor(converter)
    assert (editor.converter, editor.rules, set(editor.plan.status)) == (converter, "blocks -> h", {"ok"})
    with pytest.raises(TypeError, match="target already"):
        cw.KeyMappingEditor(converter, target)


def test_a_bad_line_keeps_the_last_plan_but_is_never_exported_past(editor, tmp_path):
    editor.rules = "blocks -> layers"
    editor.rules += "\nfc | scal"
    assert editor.rules.endswith("scal")
    assert set(editor.plan.status) == {"ok"}
    with pytest.raises(cw.CheckpointError, match=r"[Ll]ine 2"):
        editor.export(tmp_path / "out.safetensors")
    with pytest.warns(CheckpointWarning, match="last good rules"):
        assert editor.converter.rules == "blocks -> layers"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("typed", ["model.rules", "blocks\u200b -> layers"])
def test_typed_text_is_kept_to_the_character(editor, typed):
    assert editor._panel.screen(typed=typed, seen=0).displaced is None
    assert editor.rules == typed


def test_a_file_name_given_as_text_is_called_a_mistake(editor):
    with pytest.raises(cw.CheckpointError, match="Path"):
        editor.rules = "model.rules"


def test_rules_survive_in_a_file_even_half_typed(editor, source, target, tmp_path):
    editor.rules = "blocks → layers\nfc -> {"
    path = editor.save_rules(tmp_path / "new" / "a.rules")
    assert cw.KeyMappingEditor(source, target, path).rules == editor.rules
    editor.rules = "blocks -> layers"
    editor.save_rules(path)
    path.write_text("edited -> elsewhere")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        editor.save_rules(path)
    editor.rules = Path(path)
    assert editor.rules == "edited -> elsewhere"
    assert [file.name for file in path.parent.iterdir()] == ["a.rules"]


def test_a_path_that_cannot_be_written_says_so(editor, tmp_path):
    (tmp_path / "file").touch()
    for path, cause in [(tmp_path, "is a folder"), (tmp_path / "file" / "a.rules", "cannot be written")]:
        with pytest.raises(cw.CheckpointError, match=cause):
            editor.save_rules(path)


@pytest.mark.parametrize("comment", ["plain", 'ends in "', '""" + 1/0 + """', "back\\", "\ttab é"])
def test_the_python_cell_repeats_the_conversion(source, target, tmp_path, monkeypatch, comment):
    def doubled(key, weight):
        return weight * 2

    monkeypatch.chdir(tmp_path)
    save_file(source, "it's.safetensors")
    names = {"model": target, "doubled": doubled}
    for name, value in names.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    rules = r"/^blocks\.(\d+)/ -> layers.\1  # " + comment
    editor = cw.KeyMappingEditor(cw.Converter(Path("it's.safetensors"), target, rules, transfer_weight=doubled))

    exec(editor.to_python(), names)

    assert names["rules"] == rules
    assert torch.equal(load_file("converted.safetensors")["layers.2.fc.weight"], source["blocks.2.fc.weight"] * 2)


def test_the_python_cell_says_what_has_no_name(editor):
    assert "# Define first: source, target" in editor.to_python()


def test_typing_does_not_change_a_running_export(source, target, tmp_path):
    is_typed = threading.Event()

    class Slow(cw.Converter):
        def export(self, *arguments, **options):
            is_typed.wait(60)
            return super().export(*arguments, **options)

    editor = cw.KeyMappingEditor(Slow(source, target, "blocks -> layers"))
    editor._panel.start_export(f'"{tmp_path}/out.safetensors" ', {})
    editor.rules += " | scale 0"
    is_typed.set()
    editor._panel.jobs["export"].join()
    assert torch.equal(load_file(tmp_path / "out.safetensors")["layers.0.fc.weight"], source["blocks.0.fc.weight"])


def test_the_static_summary_shows_rules_as_text(editor):
    editor.rules = "blocks -> layers  # <b>bold</b>"
    html = editor._repr_mimebundle_()[0]["text/html"]
    assert "&lt;b&gt;bold" in html
    assert "layers.#.fc.weight" in html


def test_setting_the_last_good_rules_again_replaces_a_bad_line(source, target):
    converter = cw.Converter(source, target, "blocks -> layers")
    editor = cw.KeyMappingEditor(converter)
    editor.rules += " | scal"
    converter.rules = "blocks -> layers"
    assert editor.rules == "blocks -> layers"


def test_the_converter_that_was_given_stays_in_step_with_another_group(source, target):
    converter = cw.Converter({"state_dict": source, "ema": {key: -value for key, value in source.items()}}, target)
    editor = cw.KeyMappingEditor(converter, group="ema")
    editor.rules = "blocks -> layers"
    editor.converter.transfer_weight = lambda key, weight: weight * 2
    for each, factor in ((converter, 2), (editor.converter, -2)):
        assert torch.equal(each.state_dict()["layers.0.fc.weight"], source["blocks.0.fc.weight"] * factor)


def test_the_python_cell_has_the_last_export_and_replaces_only_that(editor, tmp_path):
    editor.rules = "blocks -> layers"
    assert "overwrite" not in editor.to_python()
    editor.export(tmp_path / "out.pt", dtype=torch.float16, progress=lambda *_: None)
    assert editor.to_python().endswith(f"export({str(tmp_path / 'out.pt')!r}, dtype='float16', overwrite=True)\n")


@pytest.mark.parametrize("kind", [cw.KeyMappingEditor, cw.CheckpointExplorer])
def test_an_export_holds_a_live_model_as_it_is_now(tmp_path, kind):
    model = torch.nn.Linear(2, 2)
    converter = cw.Converter(model)
    with closing(kind(model)) as widget:
        model.half().weight.data.fill_(7)
        torch.testing.assert_close(load_file(widget.export(tmp_path / "a.safetensors").path), dict(model.state_dict()))
    with pytest.warns(CheckpointWarning, match="other tensors now"):
        converter.export(tmp_path / "b.safetensors")


def test_the_cell_repeats_a_combination(tmp_path, source, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(source, "a.safetensors")
    with closing(cw.KeyMappingEditor(cw.combine(["a.safetensors"] * 2, [1, 2]))) as editor:
        exec(editor.to_python(), {})
    torch.testing.assert_close(load_file("converted.safetensors"), {key: 3 * each for key, each in source.items()})
