import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.cli import main
from tests.lora.adapters import noise, pair, save_adapter


def run(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture
def base(tmp_path):
    save_file({"block_a.q.weight": noise(8, 8)}, tmp_path / "base.safetensors")
    return tmp_path / "base.safetensors"


def test_kohyas_names_need_the_base(tmp_path, base, capsys):
    tensors = pair("lora_unet_block_a_q") | {"lora_unet_block_a_q.alpha": torch.tensor(6.0)}
    save_file(tensors, kohya := tmp_path / "kohya.safetensors")
    assert run("adapter", kohya, tmp_path / "peft") == 2
    assert "--base" in capsys.readouterr().err
    assert run("adapter", kohya, tmp_path / "peft", "--base", base, "-r", "q -> query") == 0
    assert cw.Adapter(tmp_path / "peft").modules["scale"].to_dict() == {"block_a.query": 3}


def test_extract_finds_the_sum_that_adapter_wrote(tmp_path, base, capsys):
    parts = [pair("block_a.q", seed=seed) for seed in range(2)]
    first, second = (save_adapter(tmp_path / str(n), tensors) for n, tensors in enumerate(parts))
    assert run("adapter", first, tmp_path / "sum", "--add", second, "--weights", 1, -1) == 0
    assert run("convert", base, tuned := tmp_path / "tuned.safetensors", "--adapter", tmp_path / "sum") == 0
    capsys.readouterr()
    assert run("extract", base, tuned, tmp_path / "found", "--rank", 4, "--json") == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["error"] < 1e-4
    (a, b), (c, d), (e, f) = (
        each.values() for each in (*parts, load_file(tmp_path / "found/adapter_model.safetensors"))
    )
    torch.testing.assert_close(f @ e, 2 * (b @ a - d @ c))


def test_combine_writes_the_weighted_sum(tmp_path, base):
    assert run("combine", base, base, "--weights", 3, -1, "-o", tmp_path / "sum.safetensors") == 0
    torch.testing.assert_close(load_file(tmp_path / "sum.safetensors")["block_a.q.weight"], 2 * noise(8, 8))


def test_config_sets_json_or_text(tmp_path, base):
    (tmp_path / "config.json").write_text("{}")
    assert run("convert", base, tmp_path / "out", "--config", "depth=6", "--config", "act=gelu") == 0
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == {"depth": 6, "act": "gelu"}
