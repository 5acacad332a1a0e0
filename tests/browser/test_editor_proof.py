"""Port and Verify in the rule editor: what fits, what is proven, and when a proof goes stale."""

import pytest
from playwright.sync_api import expect

from tests.browser.editor_page import COMPLETE, opener

MODELS = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self, names, spare, activation=torch.tanh):
        super().__init__()
        self.names, self.activation = names, activation
        for name in names:
            self.add_module(name, nn.Linear(6, 6))
        self.add_module(spare, nn.Linear(2, 3))
    def forward(self, x):
        for name in self.names:
            x = self.activation(getattr(self, name)(x))
        return x
torch.manual_seed(0)
source, target, x = Net(["a", "b", "c"], "spare"), Net(["one", "two", "three"], "spare"), torch.randn(4, 6)
"""
RIGHT = "^a -> one\n^b -> two  # check: alike in shape\n^c -> three"
CROSSED = "^a -> one\n^c -> two\n^b -> three"


@pytest.fixture
def show(notebook):
    return opener(notebook)


def proof_of(editor):
    return editor.widget.get_by_role("region", name="Proof")


def test_without_models_nothing_is_green(show):
    editor = show(f"source, target, {COMPLETE!r}")
    expect(proof_of(editor)).to_contain_text("Shapes fit; not proven.")
    expect(editor.rows.first).to_contain_text("fits")
    expect(editor.button("7 fit")).to_be_visible()
    expect(editor.widget.locator(".tone-ok, .text-ok")).to_have_count(0)
    expect(editor.button("Verify")).to_have_count(0)


def test_verify_proves_the_rows_that_ran_until_an_edit(show, notebook):
    editor = show(f"source, target, {RIGHT!r}, example_inputs=x", MODELS)
    expect(editor.warnings).to_contain_text("fits; not proven")
    editor.button("Verify").click()
    expect(proof_of(editor)).to_contain_text("Proven.")
    expect(editor.rows.filter(has_text="two.weight")).to_contain_text("proven")
    expect(editor.rows.filter(has_text="spare.weight")).to_contain_text("fits")
    expect(editor.widget.get_by_text("6 proven", exact=True)).to_be_visible()
    expect(editor.warnings.locator(".badge")).to_have_text("proven")
    assert notebook.accessibility_violations() == []

    editor.type(" | scale 2")
    expect(proof_of(editor)).to_contain_text("stale")
    expect(editor.widget.locator(".tone-ok, .text-ok")).to_have_count(0)
    notebook.run(f"editor.rules = {RIGHT!r}")
    expect(proof_of(editor)).to_contain_text("Proven.")
    notebook.run("editor.converter.transfer_weight = lambda key, weight: weight * 2")
    expect(proof_of(editor)).to_contain_text("stale")


@pytest.mark.parametrize(
    "change",
    [
        "source(x).sum().backward(); torch.optim.SGD(source.parameters(), 0.1).step()",
        "source.b.bias.data[5] = 7",
        "source.double(); target.double()",
        "target.activation = torch.sigmoid",
        "target.two = nn.Linear(6, 6, bias=False)",
        "target.two.register_forward_hook(lambda _, given, result: 2 * result)",
        "target.register_buffer('table', torch.ones(3), persistent=False)",
        "Net.forward = lambda self, x: x",
    ],
)
def test_a_proof_goes_stale_when_a_cell_changes_a_model(show, notebook, change):
    editor = show(f"source, target, {RIGHT!r}, example_inputs=x", MODELS)
    editor.button("Verify").click()
    expect(proof_of(editor)).to_contain_text("Proven.")
    notebook.run(change)
    expect(proof_of(editor)).to_contain_text("a model has changed")
    expect(editor.widget.locator(".tone-ok, .text-ok")).to_have_count(0)


def test_a_proof_outlasts_using_the_models_and_a_new_one_reads_them_as_they_are(show, notebook):
    editor = show("conv", f"{MODELS}\nconv = cw.port(source, target, x)")
    notebook.run("conv.load_into(target); source(x); target.eval()(x)")
    editor.widget.get_by_role("searchbox").fill("two.weight")
    expect(editor.rows).to_have_count(1)
    expect(proof_of(editor)).to_contain_text("Proven.")

    notebook.run("source.a.weight = nn.Parameter(torch.randn(6, 6))")
    expect(proof_of(editor)).to_contain_text("a model has changed")
    assert notebook.value("torch.equal(editor.converter.state_dict()['one.weight'], source.a.weight)")
    editor.button("Verify").click()
    expect(proof_of(editor)).to_contain_text("Proven.")


def test_a_proof_shows_what_it_did_not_compare(show):
    second_output = "target.register_forward_hook(lambda _, given, result: (result, given[0].sum(0)))"
    editor = show(f"source, target, {RIGHT!r}, example_inputs=x", f"{MODELS}\n{second_output}")
    editor.button("Verify").click()
    expect(proof_of(editor)).to_contain_text("Proven.")
    expect(proof_of(editor)).to_contain_text("Not compared, since only the target gives it")


def test_a_failure_leads_from_the_layer_to_its_rule(show):
    editor = show(f"source, target, {CROSSED!r}, example_inputs=x", MODELS)
    editor.button("Verify").click()
    expect(proof_of(editor).get_by_role("alert")).to_contain_text("Not proven.")
    first = proof_of(editor).get_by_role("row").filter(has_text="diverges").first
    expect(first).to_contain_text("two")
    first.get_by_role("button", name="Line 2").click()
    expect(editor.status_line).to_contain_text("Line 2 matches")
    expect(proof_of(editor)).to_contain_text("makes the port agree. Press “Use its rules”")
    editor.button("Use its rules").click()
    editor.button("Verify").click()
    expect(proof_of(editor)).to_contain_text("Proven.")


def test_port_writes_proven_rules(show, notebook):
    editor = show("source, target, example_inputs=x", MODELS)
    expect(editor.button("Verify")).to_be_disabled()
    editor.button("Port").click()
    expect(proof_of(editor)).to_contain_text("Proven.")
    notebook.run("target.load_state_dict(editor.converter.state_dict())")
    assert notebook.value("torch.equal(target(x), source(x))")


def test_a_port_from_python_opens_with_its_proof(show):
    editor = show("cw.port(source, target, x)", MODELS)
    expect(proof_of(editor)).to_contain_text("Proven.")
    expect(editor.button("Verify")).to_be_enabled()


def test_a_port_between_other_code_is_not_proven(show):
    editor = show("source, target, example_inputs=x", f"{MODELS}\ntarget.activation = torch.sigmoid")
    editor.button("Port").click()
    expect(proof_of(editor).get_by_role("alert")).to_contain_text("Not proven.")
    expect(editor.widget.locator(".tone-ok, .text-ok")).to_have_count(0)


def test_rules_that_come_late_do_not_take_the_cursor_from_the_search(show, tmp_path):
    waiting = f"""
import os
def wait(*_):
    while not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.02)
source.register_forward_pre_hook(wait)"""
    editor = show("source, target, example_inputs=x", MODELS + waiting)
    editor.button("Port").click()
    (search := editor.widget.get_by_role("searchbox")).click()
    (tmp_path / "go").touch()
    expect(proof_of(editor)).to_contain_text("Proven.")
    expect(search).to_be_focused()


@pytest.mark.parametrize("change", ["target.config.depth = 2", "target.cfg['a'] = [2.0]"])
def test_a_changed_config_makes_the_proof_stale(show, notebook, change):
    settings = "import types\ntarget.config, target.cfg = types.SimpleNamespace(depth=3), {'a': [1.0]}\n"
    editor = show(f"source, target, {RIGHT!r}, example_inputs=x", MODELS + settings)
    editor.button("Verify").click()
    expect(proof_of(editor).locator(".tone-ok")).to_have_count(1)
    notebook.run(change)
    expect(editor.widget.locator(".tone-ok, .text-ok")).to_have_count(0)
