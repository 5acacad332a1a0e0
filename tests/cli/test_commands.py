import csv
import io
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from ckpt_widgets.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        text = printed.out + printed.err if "--json" not in arguments else json.loads(printed.out)
        return status, text

    return run


def test_info_reads_for_people_and_programs(run):
    status, text = run("info", cw.samples.training_run())
    assert status == 0 and "groups: state_dict (shown), ema (111), optimizer (54)" in text and "epoch" in text
    _, facts = run("info", cw.samples.training_run(), "--json", "--group", "ema")
    assert facts["params"] == sum(tensor.numel() for tensor in load_file(cw.samples.transformer()).values())
    assert facts["meta"]["epoch"] == 3 and facts["group"] == "ema"


def test_ls_filters_and_adds_statistics(run):
    status, text = run("ls", cw.samples.transformer(), "layers.1.*_proj")
    assert status == 0 and len(text.splitlines()) == 8 and "[352, 128]" in text
    _, facts = run("ls", cw.samples.training_run(), "layers.9.mlp.down", "--stats", "--json")
    assert [(row["shape"], row["nan"]) for row in facts["rows"]] == [([128, 352], 8 * 80)]


def test_keys_stay_text_in_a_terminal_and_a_spreadsheet(run, tmp_path):
    keys = ["=1+1", "@sum", " -2", "red\x1b[31m", "two\nlines", "mirror\u202e"]
    save_file({key: torch.full((2,), float("nan")) for key in keys}, tmp_path / "odd")
    for command in ("ls", "check"):
        text = run(command, tmp_path / "odd")[1]
        assert "red\\x1b[31m" in text and "two\\nlines" in text and text.replace("\n", "").isprintable()
    rows = list(csv.DictReader(io.StringIO(run("ls", tmp_path / "odd", "--csv")[1])))
    assert {row["key"] for row in rows} >= {"'=1+1", "'@sum", "' -2"}
    assert {row["key"] for row in run("ls", tmp_path / "odd", "--json")[1]["rows"]} == set(keys)


def test_check_fails_on_nan_and_on_warnings_only_when_strict(run, tmp_path):
    status, text = run("check", cw.samples.transformer(), "--strict")
    assert status == 0 and text.startswith("No alarms.\n")  # a slow scan also draws its progress bar
    status, facts = run("check", cw.samples.training_run(), "--json")
    assert status == 1 and not facts["ok"] and facts["rows"][0]["key"] == "model.layers.9.mlp.down_proj.weight"
    save_file({"fc.weight": torch.zeros(8, 8)}, tmp_path / "model.safetensors")
    assert [run("check", tmp_path, *flags)[0] for flags in ([], ["--strict"])] == [0, 1]
    (tmp_path / "rest.safetensors").touch()
    assert run("check", tmp_path)[0] == 1


def test_lora_names_the_bad_experts(run):
    status, text = run("lora", cw.samples.moe_lora())
    assert status == 1 and "experts 17–24 hold NaN" in text
    rows = run("lora", cw.samples.moe_lora(), "--json")[1]["rows"]
    assert {row["expert"] for row in rows if row["nan"]} == set(range(17, 25))


def test_suggest_convert_and_diff_make_a_port(run, tmp_path):
    source, target, rules = cw.samples.transformer(), cw.samples.fused_transformer(), tmp_path / "port.rules"
    ported = tmp_path / "ported.safetensors"
    status, text = run("convert", source, ported, "--target", target)
    assert status == 1 and "blocks.#.attn.qkv.weight" in text and not ported.exists()
    assert run("suggest", source, target, "-o", rules)[0] == 0
    assert run("suggest", source, target, "-o", rules)[0] == 2
    assert run("convert", source, ported, "--target", target, "--rules", rules, "--dry-run")[0] == 0
    assert not ported.exists()
    status, report = run("convert", source, ported, "--target", target, "--rules", rules, "--json")
    assert status == 0 and report["tensors"] == len(load_file(target))
    parts = [load_file(source)[f"model.layers.3.self_attn.{name}_proj.weight"] for name in "qkv"]
    assert torch.equal(load_file(ported)["blocks.3.attn.qkv.weight"], torch.cat(parts))
    assert run("diff", source, ported, "--rules", rules)[0] == 0
    assert run("diff", ported, target)[0] == 1


def test_convert_takes_rules_one_by_one_and_replaces_only_when_told(run, tmp_path):
    arguments = "convert", cw.samples.transformer(), tmp_path / "out.pt", "-r", "^model ->", "--dtype", "float32"
    assert run(*arguments)[0] == 0
    assert torch.load(tmp_path / "out.pt")["norm.weight"].dtype == torch.float32
    status, text = run(*arguments)
    assert status == 2 and "--overwrite" in text
    assert run(*arguments, "--overwrite")[0] == 0


def test_report_writes_a_page_with_the_findings(run, tmp_path):
    assert run("report", cw.samples.training_run(), "-o", tmp_path / "report.html")[0] == 0
    assert "model.layers.9.mlp.down_proj.weight" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("command", ["info", "ls", "check", "lora", "view", "report"])
def test_bad_input_is_one_line_and_exit_code_2(run, tmp_path, command):
    status, text = run(command, tmp_path / "absent.pt")
    assert status == 2 and text.startswith("error: ") and "absent.pt does not exist" in text and text.count("\n") == 1


def test_a_closed_pipe_ends_quietly():
    command = [sys.executable, "-m", "ckpt_widgets", "ls", cw.samples.transformer()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_check_names_the_tensor_whose_shape_is_not_as_stated(run, tmp_path):
    save_file({"input_layernorm.weight": torch.ones(4)}, tmp_path / "odd", {"hidden_size": "8"})
    status, text = run("check", tmp_path / "odd", "--strict")
    assert status == 1 and "problem: input_layernorm.weight: Axis 0" in text and "1 problem with" in text


def test_check_names_the_groups_that_it_did_not_scan(run, tmp_path):
    torch.save({name: {"fc.weight": torch.randn(4, 4)} for name in ("model", "ema")}, tmp_path / "run.pt")
    assert "Not scanned: ema" in run("check", tmp_path / "run.pt")[1]
