import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw
from ckpt_widgets.export import export_tensors


@pytest.fixture
def export():
    """Export a source as it is."""

    def run(source, path, target=None, **options):
        source, target = (None if side is None else cw.Checkpoint(side) for side in (source, target))
        return export_tensors(source.records, path, source=source, target=target, **options)

    return run


@pytest.fixture
def tensors():
    """Six tensors of 400 bytes."""
    return {f"layers.{number}.weight": torch.arange(100.0).reshape(10, 10) + number for number in range(6)}


@pytest.fixture
def source(tmp_path_factory, tensors):
    path = tmp_path_factory.mktemp("source") / "weights.safetensors"
    save_file(tensors, path, {"format": "pt", "licence": "MIT"})
    return path


@pytest.fixture
def files_in():
    """Everything below a folder, hidden or not, with its content."""
    return lambda folder: {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")
    }
