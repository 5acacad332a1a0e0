"""The parts of the rule editor, as its tests and its benchmark find them."""

from playwright.sync_api import expect

SET_UP = """
import time, numpy as np, ckpt_widgets as cw
rng = np.random.default_rng(0)
def model(stack, **shapes):
    return {
        f"{stack}.{i}.{name.replace('__', '.')}.weight": rng.normal(size=shape).astype("float32")
        for i in range(3) for name, shape in shapes.items()
    }
source = model("blocks", ln=[4], mlp__fc=[4, 6]) | {"head.weight": np.ones((5, 4), "float32")}
target = model("layers", norm=[4], mlp__fc=[6, 4]) | {"head.weight": np.ones((5, 4), "float32")}
"""
COMPLETE = "blocks -> layers\nln -> norm\nfc.weight | transpose\n"


class Editor:
    def __init__(self, widget):
        self.widget, self.keyboard = widget, widget.page.keyboard
        self.box = widget.get_by_role("textbox", name="Rules")
        self.rows = widget.get_by_role("grid", name="Plan").get_by_role("rowgroup").get_by_role("row")
        self.details = widget.get_by_role("region", name="Row details")
        self.warnings = widget.get_by_role("group", name="Warnings")
        self.status_line = widget.locator(".editor-status-line")

    def button(self, name):
        return self.widget.get_by_role("button", name=name, exact=True)

    def type(self, text, delay=0):
        """Type at the end of the rules."""
        self.box.focus()
        self.keyboard.press("Control+End")
        self.keyboard.type(text, delay=delay)

    def pick(self, source, target):
        for side, key in (("source", source), ("target", target)):
            self.widget.get_by_role("group", name=f"Unmatched {side} keys").get_by_text(key, exact=True).click()

    def reach(self, side, text):
        """Scroll a list of unmatched keys down until it has this line."""
        keys = self.widget.get_by_role("group", name=f"Unmatched {side} keys")
        found = keys.get_by_text(text, exact=True)
        expect(keys.get_by_role("button").first).to_be_visible()
        for _ in range(200):
            if found.count():
                break
            keys.evaluate("(list) => { list.scrollTop += 22 * 40; }")
            self.widget.page.wait_for_timeout(150)
        return found

    def expect_rules(self, *lines):
        expect(self.box.locator(".cm-line")).to_have_text(list(lines))

    def expect_filled(self, count):
        expect(self.widget.get_by_role("meter", name="Coverage")).to_have_attribute("aria-valuenow", str(count))


def opener(notebook):
    """A function that shows a new editor, in a browser that has kept no rules."""

    def show(arguments="source, target", before=""):
        notebook.page.evaluate("localStorage.clear()")
        return Editor(notebook.show(f"{SET_UP}\n{before}\neditor = cw.KeyMappingEditor({arguments}); editor"))

    return show
