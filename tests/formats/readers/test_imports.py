import subprocess
import sys

import pytest

import ckpt_widgets as cw
from tests.fuzz.seeds import build_seeds

pytestmark = pytest.mark.slow

READ_ALL = """
import sys
sys.modules.update(dict.fromkeys(["torch", "paddle", "jax", "flax", "keras", "safetensors"]))
import ckpt_widgets as cw
from ckpt_widgets.core.values import read_array
for path in sys.argv[1:]:
    assert [read_array(record) for record in cw.Checkpoint(path).records.values() if record.blob], path
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {name: seed.write(tmp_path_factory.mktemp(name), seed.original) for name, seed in build_seeds().items()}


def test_every_format_opens_and_reads_without_its_framework(files):
    subprocess.run([sys.executable, "-c", READ_ALL, *files.values()], check=True)


@pytest.mark.parametrize(
    ("extra", "package"), [("gguf", "gguf"), ("onnx", "onnx"), ("flax", "msgpack"), ("keras", "h5py")]
)
def test_a_missing_extra_is_named(files, tmp_path, monkeypatch, extra, package):
    (tmp_path / "m.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(cw.CheckpointError, match=rf"pip install 'ckpt-widgets\[{extra}\]'"):
        cw.Checkpoint(files.get(extra, tmp_path / "m.h5"))
