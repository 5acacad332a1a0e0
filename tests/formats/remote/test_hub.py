import os
import shutil
import subprocess
import sys

import pytest
import torch

import ckpt_widgets as cw

pytestmark = pytest.mark.slow

COMMIT = "c0ffee00" * 5
FILES = f"/lab/net/resolve/{COMMIT}"
OPEN = """
import sys, ckpt_widgets as cw
try:
    print(cw.Checkpoint(sys.argv[1]).stats()["norm"].round().tolist())
except cw.CheckpointError as error:
    print(error)
"""


@pytest.fixture
def open_on_hub(server, weights, tmp_path):
    """Opens a URL against a stand-in Hub, in a new process, because the client reads its settings on import."""
    shutil.copytree(tmp_path / "model", tmp_path / FILES[1:])
    files = sorted((tmp_path / "model").iterdir())
    tree = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": "0"} for file in files]
    server.replies[f"/api/models/lab/net/tree/{COMMIT}"] = 200, {}, tree
    for suffix in ("", "/revision/refs/pr/7"):
        server.replies[f"/api/models/lab/net{suffix}"] = 200, {}, {"id": "lab/net", "sha": COMMIT}

    def open_on_hub(url, **settings):
        settings |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": "hf_test"}
        settings |= {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-c", OPEN, url]
        return subprocess.run(command, env=os.environ | settings, check=True, capture_output=True, text=True).stdout

    return open_on_hub


def norms(weights):
    return f"{[float(tensor.norm().round()) for tensor in weights.values()]}\n"


def test_a_revision_is_pinned_and_the_token_is_sent(open_on_hub, server, weights):
    assert open_on_hub("hf://lab/net@refs/pr/7") == norms(weights)
    assert "/api/models/lab/net/revision/refs/pr/7" in dict(server.requests)
    assert {token for path, token in server.requests if "lab/net" in path} == {"Bearer hf_test"}


@pytest.mark.parametrize("offline", ["0", "1"])
def test_cached_files_are_not_fetched(open_on_hub, server, weights, tmp_path, offline):
    repository = tmp_path / "cache/models--lab--net"
    shutil.copytree(tmp_path / "model", repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    assert open_on_hub("hf://lab/net", HF_HUB_OFFLINE=offline) == norms(weights)
    assert not any(path.startswith(FILES) for path, _ in server.requests)


def test_gated_and_absent_repositories_differ(open_on_hub, server, tmp_path):
    for file in (tmp_path / "model").iterdir():
        server.replies[f"{FILES}/{file.name}"] = 403, {"X-Error-Code": "GatedRepo"}, ""
    assert "gated repository. Accept its terms" in open_on_hub("hf://lab/net")
    assert "hf://lab/other was not found on the Hub" in open_on_hub("hf://lab/other")
    assert "hf://lab/net/absent.bin was not found" in open_on_hub("hf://lab/net/absent.bin")


@pytest.mark.hub
def test_a_public_model_reads_as_its_download(tmp_path, monkeypatch):
    import huggingface_hub
    from safetensors.torch import load_file

    expected = load_file(huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for url in (
        "hf://timm/resnet18.a1_in1k",
        "https://huggingface.co/timm/resnet18.a1_in1k/blob/main/model.safetensors",
    ):
        checkpoint = cw.Checkpoint(url)
        assert set(checkpoint) == set(expected) and torch.equal(checkpoint["fc.weight"], expected["fc.weight"])
    assert not list(tmp_path.rglob("*.safetensors"))
