"""The parts of the rule editor, as its tests and its benchmark find them."""

from playwright.sync_api import expect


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

    def expect_rules(self, *lines):
        expect(self.box.locator(".cm-line")).to_have_text(list(lines))

    def expect_filled(self, count):
        expect(self.widget.get_by_role("meter", name="Coverage")).to_have_attribute("aria-valuenow", str(count))
