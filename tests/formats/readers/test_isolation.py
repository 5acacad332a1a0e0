import os
import time

import pytest

import ckpt_widgets as cw
from ckpt_widgets.formats.files import isolation
from ckpt_widgets.formats.files.location import FileBlob


def head_and_blob(blob):
    return blob.open().read(1, 2), blob


def crash(blob):
    os._exit(139)


def hang(blob):
    blob.open().read(0, 1)
    time.sleep(300)


@pytest.fixture
def blob(tmp_path):
    (tmp_path / "m").write_bytes(b"abcd")
    return FileBlob(str(tmp_path / "m"))


def test_the_child_reads_through_this_process(blob):
    assert isolation.run_isolated(head_and_blob, blob, "a parser") == (b"bc", blob)


@pytest.mark.parametrize("parse", [crash, hang])
def test_a_crash_or_a_hang_is_a_refusal(blob, parse, monkeypatch):
    monkeypatch.setattr(isolation, "_PATIENCE_SECONDS", 0.1)
    with pytest.raises(cw.CheckpointError, match="a parser crashed or hung"):
        isolation.run_isolated(parse, blob, "a parser")
