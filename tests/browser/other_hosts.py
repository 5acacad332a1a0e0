"""Notebook 7, Voilà, marimo and `ckpt-widgets view`. Each `show` runs one cell, and gives the page."""

import re
import textwrap

from tests.browser.hosts import JupyterLab, Server, WidgetPage, write_notebook


class Lab(JupyterLab):
    subshells = "disabled"

    def show(self, browser, code):
        notebook = self.open(browser)
        notebook.set_subshells(self.subshells)
        notebook.show(code)
        return notebook


class LabWithSubshells(Lab):
    subshells = "perCommTarget"


class Notebook7(Lab):
    module, route = "notebook", "notebooks"


class Voila(Server):
    ready_path = "voila/tree"

    def arguments(self):
        return [
            "-m",
            "voila",
            ".",
            "--no-browser",
            "--Voila.ip=127.0.0.1",
            f"--port={self.port}",
            f"--token={self.token}",
        ]

    def show(self, browser, code):
        write_notebook(self.folder / "app.ipynb", code)
        return visit(browser, self.url("voila/render/app.ipynb"))


class Marimo(Server):
    ready_path = "health"

    def arguments(self):
        self._write("None")
        return [
            *("-m", "marimo", "edit", "app.py", "--headless", "--skip-update-check", "--host=127.0.0.1"),
            *(f"--port={self.port}", f"--token-password={self.token}"),
        ]

    def url(self, path):
        return super().url(path).replace("?token=", "?access_token=")

    def show(self, browser, code):
        self._write(code)
        return visit(browser, self.url(""))

    def _write(self, code):
        (self.folder / ".marimo.toml").write_text('[runtime]\nauto_instantiate = true\n[display]\ntheme = "system"\n')
        cell = textwrap.indent(code, "    ")
        (self.folder / "app.py").write_text(
            f"import marimo\napp = marimo.App()\n\n@app.cell\ndef _():\n{cell}\n    return\n"
        )


class ViewCommand(Server):
    """It makes up a token of its own, and prints it."""

    def __init__(self, folder, *options):
        super().__init__(folder)
        self.options = options

    def arguments(self):
        return ["-m", "ckpt_widgets", "view", *self.options, "--no-browser", f"--port={self.port}"]

    def is_ready(self):
        return self.printed_url() is not None

    def printed_url(self):
        found = re.search(r"The explorer is at (\S+)\n", (self.folder / "server.log").read_text())
        return found and found[1]


def visit(browser, url):
    host = WidgetPage(browser)
    host.page.goto(url)
    host.widgets.locator(".app").wait_for()
    return host
