"""An install from the last commit, outside the checkout, gives a working widget. It needs PyPI and npm."""

import os
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.hosts import ROOT
from tests.browser.test_explorer import expect_selected, explore, open_tab

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pip")
    run(sys.executable, "-m", "venv", folder)
    return folder / "bin" / "pip"


def from_git(pip, folder):
    return f"git+{ROOT.as_uri()}"


def from_wheel(pip, folder):
    """A wheel of an sdist of a clone with a stale bundle. The second step has no Node."""
    run("git", "clone", ROOT, folder / "clone")
    (folder / "clone/ckpt_widgets/static").mkdir()
    (folder / "clone/ckpt_widgets/static/shell.js").write_text("throw new Error('stale')")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, folder / "clone")
    run(pip, "wheel", "--no-deps", "-w", folder, *folder.glob("*.tar.gz"), env=os.environ | {"PATH": str(pip.parent)})
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("package", [from_wheel, from_git])
def test_install(package, pip, fresh_notebook, tmp_path):
    site = tmp_path / "site"
    run(pip, "install", "--no-deps", "--no-compile", "--target", site, package(pip, tmp_path))
    fresh_notebook.run(f"import sys; sys.path.insert(0, {str(site)!r})")
    widget = explore(fresh_notebook)
    assert fresh_notebook.value("cw.__file__").startswith(str(site))
    widget.get_by_role("searchbox").fill("norm")
    expect_selected(widget, 12)
    open_tab(widget, "Map keys")
    expect(widget.get_by_role("textbox", name="Rules")).to_be_visible()
