import json

import pytest
import torch
from safetensors.torch import save_file

from ckpt_widgets.formats.remote import ranged
from tests.range_server import serve


@pytest.fixture(autouse=True)
def _retry_at_once(monkeypatch):
    monkeypatch.setattr(ranged, "RETRY_DELAYS", (0, 0, 0, 0))


@pytest.fixture
def weights(tmp_path):
    """Four shards with an index in `model/`, and the same tensors in `model.pt`."""
    torch.manual_seed(0)
    tensors = {f"layers.{index}.weight": torch.randn(256, 256) for index in range(4)}
    homes = {key: f"model-{number:05}-of-00004.safetensors" for number, key in enumerate(tensors, 1)}
    (tmp_path / "model").mkdir()
    for key, name in homes.items():
        save_file({key: tensors[key]}, tmp_path / "model" / name)
    (tmp_path / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "model/config.json").write_text('{"hidden_size": 256}')
    torch.save(tensors, tmp_path / "model.pt")
    return tensors


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server
