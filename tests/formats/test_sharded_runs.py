"""Runs that two real processes saved in pieces, against the whole tensors that their libraries gather."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import ckpt_widgets as cw


def run_two_ranks(kind, folder):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), kind, folder]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def assert_holds(checkpoint, expected):
    torch.testing.assert_close(dict(checkpoint), dict(expected), rtol=0, atol=0)
    assert checkpoint.contents.gaps == []


def check_fsdp(folder):
    whole = torch.load(folder / "whole.pt")
    for name in ("pieces", "dtensors"):
        assert_holds(checkpoint := cw.Checkpoint(folder / name), whole)
        assert checkpoint.problems == []
    assert checkpoint.frame.loc["1.weight", "tied_to"] == "0.weight"
    assert checkpoint.groups["optim_world_size_2_rank_*.pt"].frame.loc["0.exp_avg", "shape"] == (5, 5)
    assert "one rank's pieces" in cw.Checkpoint(folder / "dtensors/model_world_size_2_rank_0.pt").contents.gaps[0]


def check_deepspeed(folder):
    for stage in (1, 2, 3):
        assert_holds(cw.Checkpoint(folder / f"zero{stage}"), torch.load(folder / f"whole{stage}.pt"))


@pytest.mark.slow
def test_fsdp_s_rank_files_open_whole(tmp_path):
    run_two_ranks("fsdp", tmp_path)
    check_fsdp(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
def test_zero_equals_deepspeed_s_own_script(tmp_path):
    run_two_ranks("deepspeed", tmp_path)
    check_deepspeed(tmp_path)


@pytest.mark.parametrize(("stage", "stretches"), [(3, ([0, 1, 2, 5], [3, 4, -1, -1])), (2, ([0, 1, 2, 3], [4, 5]))])
def test_zero_needs_every_rank(tmp_path, stage, stretches):
    whole = {"a": torch.arange(5.0), "b": torch.tensor([[5.0]])}
    module = {key: torch.empty(0) if stage == 3 else each.half() for key, each in whole.items()}
    model = {"module": module, "param_shapes": [{key: each.shape for key, each in whole.items()}], "buffer_names": []}
    field = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    for rank, stretch in enumerate(stretches):
        torch.save(model, tmp_path / f"{f'zero_pp_rank_{rank}_' if stage == 3 else ''}mp_rank_00_model_states.pt")
        state = {"zero_stage": stage, "partition_count": 2, field: [torch.tensor(stretch).float()]}
        torch.save(
            {"optimizer_state_dict": state}, last := tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
    assert_holds(cw.Checkpoint(tmp_path), whole)
    last.unlink()
    if stage == 3:
        with pytest.raises(cw.CheckpointError, match=r"saved by 2 ranks.*zero_to_fp32"):
            cw.Checkpoint(tmp_path)
    else:
        assert_holds(checkpoint := cw.Checkpoint(tmp_path), module)
        assert "saved by 2 ranks" in " ".join(checkpoint.problems)


def test_pieces_that_leave_a_hole_are_refused(tmp_path):
    for number, offset in ((1, 0), (2, 3)):
        places = {"DCP_SHARDING_INFO": json.dumps({"w": {"saved_offsets": [offset]}})}
        save_file({"w": torch.ones(2)}, tmp_path / f"shard-0000{number}-model-00001-of-00001.safetensors", places)
    with pytest.raises(cw.CheckpointError, match="do not make a whole tensor"):
        cw.Checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("file", "text", "shown"), [("latest", "1_b\n", 1), ("modules.json", "[]", 0), ("notes", "", 2)]
)
def test_a_folder_may_say_which_subfolder_is_shown(tmp_path, file, text, shown):
    for number, name in enumerate(["0_a", "1_b", "2_c"]):
        (tmp_path / name).mkdir()
        save_file({"w": torch.tensor(number)}, tmp_path / name / "model.safetensors")
    (tmp_path / file).write_text(text)
    assert cw.Checkpoint(tmp_path)["w"] == shown


def test_a_plain_split_of_what_was_joined_from_ranks_warns(tmp_path):
    gate, up = torch.randn(2, 4, 3)
    for rank in range(2):
        torch.save({"fc1.weight": torch.cat([gate.chunk(2)[rank], up.chunk(2)[rank]])}, tmp_path / f"rank{rank}.pt")
    checkpoint, rule = cw.Checkpoint(tmp_path, join=0), "fc1 -> {gate,up} | split 0"
    target = {"gate.weight": gate, "up.weight": up}
    assert "add groups=2" in cw.Converter(checkpoint, target, rule).warnings[0]
    converter = cw.Converter(checkpoint, target, f"{rule} groups=2")
    assert converter.warnings == [] and torch.equal(converter.state_dict()["gate.weight"], gate)


@pytest.mark.slow
def test_an_axis_that_two_mesh_dimensions_cut_is_joined_in_their_order(tmp_path):
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    placements = {"nested": [Shard(0), Shard(0)], "strided": [_StridedShard(0, split_factor=2), Shard(0)]}
    whole = {key: torch.randn(8, 3) for key in placements}
    for rank in range(4):
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
        try:
            mesh = init_device_mesh("cpu", (2, 2))
            state = {key: distribute_tensor(whole[key], mesh, placements[key], src_data_rank=None) for key in whole}
            torch.save(state, tmp_path / f"rank_{rank}.pt")
        finally:
            dist.destroy_process_group()
    assert_holds(cw.Checkpoint(tmp_path), whole)


def test_rank_files_of_two_steps_are_refused(tmp_path):
    for rank, step in enumerate((200, 100)):
        torch.save({"model": {"fc.weight": torch.ones(2, 2)}, "step": step}, tmp_path / f"rank{rank}.pt")
    with pytest.raises(cw.CheckpointError, match=r"not from one save: rank0.pt has step 200, rank1.pt has step 100"):
        cw.Checkpoint(tmp_path, join=0)
