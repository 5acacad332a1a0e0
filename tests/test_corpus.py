import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_every_outside_case_gives_what_is_expected(shared):
    result = subprocess.run([sys.executable, shared / "corpus/check.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
