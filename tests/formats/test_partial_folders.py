"""Folders that hold less than a model, or more."""

import json

import pytest
import torch

import ckpt_widgets as cw
from ckpt_widgets.cli import main

PIECE = {"w": torch.ones(2, 2)}


@pytest.fixture
def folder(tmp_path):
    def folder(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            torch.save(content, tmp_path / name)
        return tmp_path

    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["consolidated.01.pth"],
        ["mp_rank_01/model_optim_rng.pt"],
        ["rank0.pt", "rank2.pt"],
        ["part1.pt", "part3.pt"],
        ["model0-mp2.pt"],
        ["pytorch_model-00001-of-00002.bin"],
    ],
)
def test_an_absent_piece_is_said_and_fails_the_check(folder, names, capsys):
    path = folder({name: {f"w{number}": torch.ones(2)} for number, name in enumerate(names)})
    assert "incomplete" in cw.Checkpoint(path).problems[0]
    assert main(["check", str(path), "--csv"]) == 1 and "incomplete" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["model{}-mp2.pt", "tp{}/model.pt", "model_world_size_2_rank_{}.pt", "part{}.pt"])
def test_pieces_join_under_many_namings(folder, pattern):
    checkpoint = cw.Checkpoint(folder({pattern.format(rank): PIECE for rank in (0, 1)}), join=0)
    assert checkpoint["w"].shape == (4, 2) and checkpoint.problems == []


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["mp_rank_00_000/model_optim_rng.pt", "mp_rank_00_001/model_optim_rng.pt"], "not one series"),
        (["tp_rank_00_pp_rank_00.pt", "tp_rank_00_pp_rank_01.pt"], "not one series"),
        ([f"step{step}_{rank}.pt" for step in (1, 2) for rank in (0, 1)], "not one series"),
        (["model_world_size_4_rank_0.pt", "model_world_size_4_rank_1.pt"], "rank 2"),
    ],
)
def test_files_that_are_not_all_the_pieces_of_a_tensor_are_not_joined(folder, names, cause):
    with pytest.raises(cw.CheckpointError, match=cause):
        cw.Checkpoint(folder(dict.fromkeys(names, PIECE)), join=0)


def test_an_adapters_rank_is_no_process_rank(folder):
    path = folder({"style_lora_rank8.pt": PIECE, "style_lora_rank16.pt": PIECE})
    assert cw.Checkpoint(path / "style_lora_rank8.pt").problems == []
    assert len(cw.Checkpoint(path).groups) == 2


def test_random_state_is_not_shown_as_the_weights(folder):
    path = folder({"rng_state_0.pth": {"cpu": torch.get_rng_state()}})
    assert "has no weights" in cw.Checkpoint(path).problems[0]
    assert list(cw.Checkpoint(folder({"global_step5/mp_rank_00_model_states.pt": {"module": PIECE}}))) == ["w"]


def test_a_name_that_only_resembles_a_runs_state_holds_weights(folder):
    names = ["encoder", "upscaler", "optimized_head"]
    assert set(cw.Checkpoint(folder({f"{name}.pt": {name: torch.ones(2)} for name in names}))) == set(names)


def test_what_is_counted_with_a_whole_model_is_named(folder):
    files = {"pytorch_model.bin": PIECE, "features.pt": torch.ones(3), "custom_checkpoint_0.pkl": [torch.ones(1)]}
    checkpoint = cw.Checkpoint(folder(files))
    assert len(checkpoint) == 2 and "features.pt are counted with" in checkpoint.problems[0]


def test_a_pipeline_that_lacks_a_model_says_so(folder):
    path = folder({"unet/diffusion_pytorch_model.bin": PIECE})
    parts = {"unet": "UNet2DModel", "vae": "AutoencoderKL", "scheduler": "DDIMScheduler", "safety_checker": None}
    (path / "model_index.json").write_text(json.dumps({name: ["diffusers", cls] for name, cls in parts.items()}))
    (problem,) = cw.Checkpoint(path).problems
    assert "no readable weights for its vae" in problem
