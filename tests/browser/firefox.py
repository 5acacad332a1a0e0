"""The Firefox on PATH, driven through Marionette, which is built into it. Playwright needs a patched build."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

from tests.browser.hosts import PATIENCE_MS

PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
_PREFERENCES = {
    "marionette.port": 0,
    # No updates, no telemetry and no checks of the connection: it talks to the test's server alone.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
}
_FIND = """const [selector, text] = arguments;
const root = document.querySelector(".ckpt-widgets")?.shadowRoot;
return [...(root?.querySelectorAll(selector) ?? [])].find((each) => each.textContent.includes(text)) ?? null;"""


def wait_for(ask, what):
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not (answer := ask()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.1)
    return answer


class Firefox:
    def __init__(self, connection):
        self._stream = connection.makefile("rwb")
        self._receive()  # its greeting
        self.send("NewSession")
        self.send("SetWindowRect", width=1200, height=1200)

    def send(self, command, **params):
        body = json.dumps([0, 1, f"WebDriver:{command}", params]).encode()
        self._stream.write(b"%d:%s" % (len(body), body))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert error is None, error
        return result and result.get("value")

    def run(self, script, *arguments):
        return self.send("ExecuteScript", script=script, args=arguments)

    def find(self, selector, text=""):
        """Wait for an element of the first widget, and give its id."""
        (element,) = wait_for(lambda: self.run(_FIND, selector, text), f"{selector} with {text!r}").values()
        return element

    def click(self, selector, text=""):
        self.send("ElementClick", id=self.find(selector, text))

    def type(self, selector, keys):
        self.send("ElementSendKeys", id=self.find(selector), text=keys)

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))


@contextmanager
def firefox(profile):
    profile.mkdir()
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items()]
    (profile / "user.js").write_text("".join(lines))
    command = [PROGRAM, "--headless", "--marionette", "--no-remote", "--profile", profile]
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile)}, stderr=subprocess.DEVNULL) as process:
        try:
            announced = profile / "MarionetteActivePort"
            port = int(wait_for(lambda: announced.exists() and announced.read_text(), "Firefox to start"))
            with socket.create_connection(("127.0.0.1", port), PATIENCE_MS / 1000) as connection:
                yield Firefox(connection)
        finally:
            process.terminate()
