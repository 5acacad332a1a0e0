"""The commands that show the explorer without a notebook: view and report."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
import webbrowser
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.cli.sources import rules_of, source_of
from ckpt_widgets.cli.terminal import Outcome
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.formats.opening import locate
from ckpt_widgets.rules import parse
from ckpt_widgets.widgets.explorer import CheckpointExplorer
from ckpt_widgets.widgets.picker.places import Places

_HOST = "127.0.0.1"
_KERNEL = "ckpt-widgets"
# The arguments travel in the environment, so that no path is ever read as code.
_CELL = "from ckpt_widgets.cli.viewing import served_explorer\nserved_explorer()"


def report(options: Namespace) -> Outcome:
    explorer = CheckpointExplorer(source_of(options), compare=options.compare)
    try:
        path = explorer.save_html(options.output, scan=not options.no_scan, overwrite=options.overwrite)
    finally:
        explorer.close()
    return Outcome([f"Wrote {path}."])


def served_explorer() -> CheckpointExplorer:
    """The explorer of `view`, made in the page's kernel."""
    given = json.loads(os.environ["CKPT_WIDGETS_VIEW"])
    os.chdir(given["folder"])

    class Explorer(CheckpointExplorer):
        _places = Places(_folder_of(given["source"]))

    source = None if given["source"] is None else Checkpoint(given["source"], given["group"], join=given["join"])
    return Explorer(source, given["target"], compare=given["compare"], rules=given["rules"])


def _folder_of(source: str | None) -> str:
    """The folder that the command was started on: the source, the one that holds it, or else the current one."""
    location = locate(source or ".")
    if location.is_remote:
        return "."
    return str(location if location.is_folder() else location.parent)


def view(options: Namespace) -> Outcome:
    require("voila", extra="view", purpose="ckpt-widgets view")
    # Bad input is refused here, in the terminal, and not by a page.
    if options.source is not None:
        source_of(options)
    for other in filter(None, (options.target, options.compare)):
        Checkpoint(other)
    parse(rules := rules_of(options))
    given = {name: getattr(options, name) for name in ("source", "group", "join", "target", "compare")}
    port, token = _free_port(options.port), secrets.token_hex(24)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="ckpt-widgets-") as folder, Path(folder, "log").open("w+") as log:
        command = [sys.executable, "-m", "voila", _write_notebook(Path(folder)), "--no-browser", "--token"]
        command += [f"--Voila.ip={_HOST}", f"--port={port}", "--Voila.port_retries=0", "--show_tracebacks=True"]
        environment = os.environ | {
            "CKPT_WIDGETS_VIEW": json.dumps(given | {"rules": rules, "folder": os.getcwd()}),
            "JUPYTER_TOKEN": token,  # not an argument, which other users of the machine could read
            "JUPYTER_PATH": os.pathsep.join(filter(None, [folder, os.environ.get("JUPYTER_PATH")])),
        }
        with subprocess.Popen(command, env=environment, cwd=folder, stdout=log, stderr=log) as server:
            try:
                _serve(server, port, f"http://{_HOST}:{port}/?token={token}", opens=not options.no_browser)
            except KeyboardInterrupt:
                return Outcome()
            finally:
                server.terminate()
        log.seek(0)
        raise CheckpointError(f"The Voilà server stopped. Its last words:\n{log.read()[-2000:]}")


def _serve(server: "subprocess.Popen[bytes]", port: int, url: str, *, opens: bool) -> None:
    while server.poll() is None:
        with suppress(OSError), socket.create_connection((_HOST, port)):
            print(f"The explorer is at {url}\nCtrl+C stops it.", flush=True)
            if opens:
                webbrowser.open(url)
            break
        time.sleep(0.1)
    server.wait()


def _free_port(wanted: int) -> int:
    try:
        with socket.create_server((_HOST, wanted)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise CheckpointError(f"Port {wanted} cannot be used ({error}). Leave --port out for a free one.") from error


def _write_notebook(folder: Path) -> str:
    """A notebook of one cell, with a kernel of its own, since the user's "python3" may be another environment."""
    import nbformat

    kernel = {"display_name": _KERNEL, "language": "python"}
    (folder / "kernels" / _KERNEL).mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (folder / "kernels" / _KERNEL / "kernel.json").write_text(json.dumps(kernel | {"argv": argv}))
    metadata = {"title": "ckpt-widgets", "kernelspec": kernel | {"name": _KERNEL}}
    path = folder / "explorer.ipynb"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(_CELL)], metadata=metadata), path)
    return str(path)
