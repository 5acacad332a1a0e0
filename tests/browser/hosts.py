"""Real notebook servers on loopback, and Chromium. Tests and benchmarks both use them."""

import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_MS = 90_000

_RUN_IN_KERNEL = """async (code) => {
  const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
  const future = kernel.requestExecute({ code, store_history: false });
  let printed = "";
  future.onIOPub = ({ content }) => { if (content.name === "stdout") printed += content.text; };
  return { ...(await future.done).content, printed };
}"""
_KERNEL_IS_READY = """() => {
  const kernel = window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel;
  return kernel?.status === "idle" && kernel.connectionStatus === "connected";
}"""
_SERIOUS_VIOLATIONS = """async () => (await axe.run(".ckpt-widgets")).violations
  .filter(({ impact }) => impact === "serious" || impact === "critical")
  .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`))"""


def build_front_end():
    """Build every bundle, and give the errors. Each one that has none is built all the same."""
    if not (ROOT / "node_modules").is_dir():
        subprocess.run(["npm", "ci"], cwd=ROOT, check=True)
    return subprocess.run(["node", "js/build.mjs"], cwd=ROOT, capture_output=True, text=True).stderr


def write_notebook(path, code=""):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata=kernel), path)


@contextmanager
def chromium():
    """The Chromium on PATH, or else the one that `playwright install chromium` fetched."""
    expect.set_options(timeout=PATIENCE_MS / 3)
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path)
        yield browser
        browser.close()


class WidgetPage:
    """A page that shows widgets. Playwright's locators reach into their shadow roots."""

    def __init__(self, browser, width=1100):
        size = {"width": width, "height": 1200}
        self.context = browser.new_context(viewport=size, permissions=["clipboard-read", "clipboard-write"])
        self.context.set_default_timeout(PATIENCE_MS)
        self.page = self.context.new_page()
        self.widgets = self.page.locator(".ckpt-widgets")

    def set_theme(self, theme):
        self.page.emulate_media(color_scheme=theme)
        expect(self.widgets.last.locator(".app")).to_have_attribute("data-theme", theme)

    def screenshot(self, widget, path, *, theme="light", width=None):
        """Save a picture of one widget, in a theme and at a width in pixels."""
        self.set_theme(theme)
        widget.evaluate("(host, width) => { host.style.width = width ? `${width}px` : ''; }", width)
        self.page.mouse.move(0, 0)
        self.page.wait_for_timeout(400)
        widget.screenshot(path=path)

    def accessibility_violations(self):
        """What axe-core finds serious or critical in the widgets."""
        self.page.evaluate((ROOT / "node_modules/axe-core/axe.min.js").read_text())
        return self.page.evaluate(_SERIOUS_VIOLATIONS)

    def close(self):
        self.context.close()


class Server:
    """A host's process. A subclass gives its command line, and opens pages on it."""

    ready_path = "api/status"

    def __init__(self, folder, python=sys.executable):
        self.folder, self.python, self.token = Path(folder), python, secrets.token_hex(16)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def arguments(self):
        raise NotImplementedError

    def url(self, path):
        return f"http://127.0.0.1:{self.port}/{path}?token={self.token}"

    def fetch(self, path, method="GET"):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(self.url(path), method=method), timeout=60) as response:
            return response.read()

    def is_ready(self):
        try:
            self.fetch(self.ready_path)
        except OSError:
            return False
        return True

    def __enter__(self):
        # Folders of its own keep the user's settings, workspaces and kernels out of it.
        homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "XDG_STATE_HOME")
        environment = os.environ | {name: str(self.folder / ".home" / name) for name in homes}
        log = self.folder / "server.log"
        with log.open("w") as output:
            command = [self.python, *self.arguments()]
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=output, stderr=output)
        deadline = time.monotonic() + 2 * PATIENCE_MS / 1000
        while self.process.poll() is None and time.monotonic() < deadline:
            if self.is_ready():
                return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"The server did not start:\n{log.read_text()}")

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()


class JupyterLab(Server):
    module, route = "jupyterlab", "doc/tree"
    _numbers = itertools.count()

    def arguments(self):
        self.set_setting("apputils-extension/themes", {"adaptive-theme": True})
        self.set_setting("apputils-extension/notification", {"fetchNews": "false", "checkForUpdates": False})
        self.set_setting("docmanager-extension/plugin", {"autosave": False})
        return [
            *("-m", self.module, "--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1"),
            *(f"--port={self.port}", "--ServerApp.port_retries=0", f"--IdentityProvider.token={self.token}"),
            *("--LabApp.extension_manager=readonly", "--ServerApp.jpserver_extensions=jupyter_lsp=False"),
        ]

    def set_setting(self, plugin, values):
        """It holds for the pages that open afterwards."""
        path = self.folder / f".home/JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    def open(self, browser):
        name = f"notebook-{next(self._numbers)}.ipynb"
        write_notebook(self.folder / name)
        return Notebook(browser, self, name)


class Notebook(WidgetPage):
    """An open notebook with a kernel of its own."""

    def __init__(self, browser, server, name):
        super().__init__(browser)
        self.server, self.name = server, name
        self.page.goto(server.url(f"{server.route}/{name}"))
        self.wait_for_kernel()
        self.page.evaluate("() => jupyterapp.shell.collapseLeft()")

    def wait_for_kernel(self):
        self.page.wait_for_function(_KERNEL_IS_READY)

    def set_subshells(self, setting):
        """With "perCommTarget", widgets are answered on a thread of their own; with "disabled", on the main one."""
        kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        self.page.evaluate(f"(setting) => {{ {kernel}.commsOverSubshells = setting; }}", setting)

    def command(self, name):
        """Run one of the host's commands, and wait until it is done."""
        self.page.evaluate("async (name) => { await jupyterapp.commands.execute(name); }", name)

    def set_cell(self, code):
        """Make `code` the notebook's only cell, without running it."""
        self.page.evaluate(
            """(source) => {
              const { content } = jupyterapp.shell.currentWidget, cells = content.model.sharedModel;
              cells.insertCell(0, { cell_type: "code", source, metadata: { trusted: true } });
              cells.deleteCellRange(1, cells.cells.length);
              content.activeCellIndex = 0;
            }""",
            code,
        )

    def show(self, code):
        """Run `code` as the notebook's only cell, and give the first widget that it displays."""
        self.set_cell(code)
        self.command("notebook:run-cell")
        failure = self.page.locator(".jp-OutputArea-output[data-mime-type$=stderr]", has_text="Traceback")
        self.widgets.locator(".app").or_(failure).first.wait_for()
        assert not failure.count(), failure.first.inner_text()
        return self.widgets.first

    def run(self, code):
        """Run code in the kernel, outside any cell, and give what it prints."""
        reply = self.page.evaluate(_RUN_IN_KERNEL, code)
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", []))
        return reply["printed"].strip()

    def value(self, expression):
        """The value of a Python expression in the kernel, by way of JSON."""
        return json.loads(self.run(f"import json; print(json.dumps({expression}, default=lambda v: v.tolist()))"))

    def reload(self):
        self.command("docmanager:save")
        self.page.reload()
        self.wait_for_kernel()

    def close(self):
        super().close()
        for session in json.loads(self.server.fetch("api/sessions")):
            if session["path"] == self.name:
                self.server.fetch(f"api/sessions/{session['id']}", "DELETE")
