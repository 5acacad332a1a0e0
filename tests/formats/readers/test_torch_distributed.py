import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckpt_widgets as cw
from tests.formats.readers.checks import assert_holds

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

# Four real ranks, forked so that torch is imported once. They meet through a file and talk over loopback.
SAVE = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

def save(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=4)
    mesh, whole = DeviceMesh("cpu", [[0, 1], [2, 3]]), torch.load(f"{folder}/whole.pt")
    cuts = {"grid": [Shard(0), Shard(1)], "columns": [Replicate(), Shard(2)], "short": [Shard(0), Shard(0)]}
    model = {key: distribute_tensor(value, mesh, cuts[key]) if key in cuts else value for key, value in whole.items()}
    state = {"model": model, "optimizer": {"state": {"step": torch.tensor(4.0)}, "param_groups": [{"lr": 0.1}]}}
    dcp.save({"app": state | {"epoch": 3}}, checkpoint_id=f"{folder}/step")
    dist.destroy_process_group()

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.multiprocessing.start_processes(save, (sys.argv[1],), 4, start_method="fork")
"""
WHOLE = {
    "grid": torch.arange(63.0).reshape(7, 9),
    "columns": torch.arange(30.0).reshape(2, 3, 5).bfloat16(),
    "short": torch.arange(3),
    "bn.count": torch.tensor(5),
    "transposed": torch.arange(6.0).reshape(2, 3).T,
    "empty": torch.ones(0, 2),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(WHOLE, folder / "whole.pt")
    subprocess.run([sys.executable, "-c", SAVE, folder], check=True)
    return folder / "step"


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "step")


def edit_index(folder, change):
    metadata = dcp.FileSystemReader(folder).read_metadata()
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("entry", ["", ".metadata", "__1_0.distcp"])
def test_chunks_are_joined(saved, entry):
    described = dcp.FileSystemReader(saved).read_metadata().state_dict_metadata
    assert len(described["app.model.grid"].chunks) == 4
    keys = [key.removeprefix("app.model.") for key in described if key.startswith("app.model.")]
    checkpoint = assert_holds(saved / entry, {key: WHOLE[key] for key in keys})
    assert (checkpoint.meta["epoch"], checkpoint.meta["optimizer"]["param_groups"][0]["lr"]) == (3, 0.1)
    assert (len(keys), list(checkpoint.groups), len(checkpoint.files)) == (len(WHOLE), ["model", "optimizer"], 5)
    assert not checkpoint.problems


@pytest.mark.parametrize("name", [".metadata", "__2_0.distcp"])
def test_a_missing_file_is_named(copy, name):
    (copy / name).unlink()
    with pytest.raises(cw.CheckpointError, match=f"{name}.*missing"):
        cw.Checkpoint(copy)


def test_a_gap_is_refused(copy):
    edit_index(copy, lambda metadata: metadata.state_dict_metadata["app.model.grid"].chunks.pop())
    with pytest.raises(cw.CheckpointError, match="do not cover"):
        cw.Checkpoint(copy)


def test_an_overlap_that_hides_a_gap_of_its_size_is_refused(copy):
    def move(metadata):
        first, second, *_ = metadata.state_dict_metadata["app.model.short"].chunks
        first.sizes, second.sizes = torch.Size([2]), torch.Size([1])
        metadata.state_dict_metadata["app.model.short"].chunks = [first, second]

    edit_index(copy, move)
    with pytest.raises(cw.CheckpointError, match="do not cover"):
        cw.Checkpoint(copy)


def test_a_file_outside_the_folder_is_refused(copy):
    def redirect(metadata):
        for stored in metadata.storage_data.values():
            stored.relative_path = f"../step/{stored.relative_path}"

    edit_index(copy, redirect)
    with pytest.raises(cw.CheckpointError, match="outside its folder"):
        cw.Checkpoint(copy)
