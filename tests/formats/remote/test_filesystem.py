import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import fsspec
import pytest
import torch

import ckpt_widgets as cw


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A SeaweedFS server on loopback, which the environment then points at."""
    if not (weed := shutil.which("weed")):
        assert not os.environ.get("CI"), "CI must install SeaweedFS"
        pytest.skip("SeaweedFS (the weed command) is not installed")
    folder = tmp_path_factory.mktemp("s3")
    flags = [f"-{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    command = [weed, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += [
        "-master.volumeSizeLimitMB=16",
        "-master.telemetry=false",
        "-volume.minFreeSpace=0",
        "-s3.port.iceberg=0",
    ]
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{ports['-s3.port']}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        arguments = [*command, *(f"{flag}={port}" for flag, port in ports.items())]
        process = subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log)
        try:
            wait_for(ports["-s3.port"], process, folder / "log")
            filesystem = fsspec.filesystem("s3", skip_instance_cache=True)
            filesystem.mkdir("models")
            yield filesystem
        finally:
            process.kill()
            process.wait()


def wait_for(port, process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.2)
    pytest.fail(log.read_text()[-2000:])


@pytest.fixture(params=["s3", "memory"])
def store(request, weights, tmp_path):
    filesystem = request.getfixturevalue("s3") if request.param == "s3" else fsspec.filesystem("memory")
    for path in tmp_path.rglob("*.*"):
        filesystem.pipe_file(f"/models/{path.relative_to(tmp_path)}", path.read_bytes())
    return filesystem, f"{request.param}://models"


@pytest.mark.parametrize("path", ["model.pt", "model", "model/model.safetensors.index.json"])
def test_files_folders_and_indexes_open(store, weights, path):
    checkpoint = cw.Checkpoint(f"{store[1]}/{path}")
    assert list(checkpoint) == list(weights) and checkpoint.problems == []
    assert all(torch.equal(checkpoint[key], weights[key]) for key in weights)


def test_absent_and_replaced_objects_are_errors(store, tmp_path):
    filesystem, url = store
    with pytest.raises(cw.CheckpointError, match=r"absent\.pt was not found"):
        cw.Checkpoint(f"{url}/absent.pt")
    checkpoint = cw.Checkpoint(f"{url}/model.pt")
    filesystem.pipe_file("/models/model.pt", (tmp_path / "model.pt").read_bytes()[::-1])
    with pytest.raises(cw.CheckpointError, match="has changed"):
        checkpoint["layers.0.weight"]


def test_wrong_credentials_are_named(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(cw.CheckpointError, match="Check your credentials"):
        cw.Checkpoint("s3://models/model.pt")


def test_an_unknown_protocol_is_named():
    with pytest.raises(cw.CheckpointError, match="nosuch://models cannot be opened"):
        cw.Checkpoint("nosuch://models")
