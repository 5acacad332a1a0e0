import warnings
from contextlib import closing

import pytest

from tests.browser.hosts import JupyterLab, build_front_end, chromium


@pytest.fixture(scope="session")
def browser():
    if errors := build_front_end():
        warnings.warn(errors, stacklevel=1)
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    with JupyterLab(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture(scope="module")
def module_notebook(lab_server, browser):
    with closing(lab_server.open(browser)) as notebook:
        yield notebook


@pytest.fixture
def notebook(module_notebook):
    """A JupyterLab notebook whose page and kernel the tests of one module share."""
    module_notebook.page.emulate_media(color_scheme="light")
    return module_notebook


@pytest.fixture
def fresh_notebook(lab_server, browser):
    """A notebook for a test that restarts its kernel or reloads its page."""
    with closing(lab_server.open(browser)) as notebook:
        yield notebook
