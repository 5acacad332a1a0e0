import os
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """A file of slow tests is not even imported for the quick run, since its libraries take seconds."""
    if "not slow" in config.getoption("markexpr") and collection_path.match("test_*.py"):
        return bool(re.search(r"^pytestmark = .*mark\.slow", collection_path.read_text("utf-8"), re.MULTILINE)) or None
    return None


@pytest.fixture(scope="session")
def shared():
    """The optional folder of outside test cases beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("there is no shared folder beside the checkout")
    return folder
