"""Statuses, refusal and the ways through, casts, ties and hooks."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file, save_model
from torch import nn

import ckpt_widgets as cw
from ckpt_widgets.core.errors import CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::ckpt_widgets.core.errors.CheckpointWarning")


def statuses(converter):
    return dict(zip(converter.plan["key"], converter.plan["status"], strict=True))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.lm_head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.lm_head.weight = self.wte.weight


def folder(path, tensors, **config):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    return path


def test_each_status_and_the_columns_of_the_plan():
    one = torch.ones(2, 3)
    source = {key: one.clone() for key in ["bad", "c1", "c2", "gone", "extra", "turned", "half", "fine"]}
    target = {"bad": one, "c": one + 1, "gone": one + 2, "turned": one.T + 3, "half": one.half(), "ok": one + 4}
    rules = "bad | permute 0\nc{i} -> c\n\ngone | drop\nfine -> good\ngood -> ok"
    plan = cw.Converter(source, target, rules).plan
    assert plan[["key", "sources", "shape", "target_shape", "status", "rules"]].to_numpy().tolist() == [
        ["bad", ("bad",), (2, 3), (2, 3), "error", (1,)],
        ["c", ("c1", "c2"), (2, 3), (2, 3), "collision", (2,)],
        ["gone", ("gone",), (2, 3), None, "dropped", (4,)],
        ["extra", ("extra",), (2, 3), None, "unexpected", ()],
        ["turned", ("turned",), (2, 3), (3, 2), "shape_mismatch", ()],
        ["half", ("half",), (2, 3), (2, 3), "dtype_mismatch", ()],
        ["ok", ("fine",), (2, 3), (2, 3), "ok", (5, 6)],
        ["gone", (), None, (2, 3), "missing", ()],
    ]
    assert "transpose" in plan["hint"][4]
    with pytest.raises(cw.CheckpointError, match=r"(?s)error.*bad.*collision.*c1, c2.*extra.*missing.*gone.*turned"):
        cw.Converter(source, target, rules).state_dict()


def test_collisions_are_judged_after_the_last_rule():
    source = {"a": torch.zeros(2), "b": torch.zeros(2, 2)}
    converter = cw.Converter(source, rules="a -> b\nb -> c | where ndim=2\n{b,c} -> {x,y}")
    assert statuses(converter) == {"x": "ok", "y": "ok"} and converter.warnings == []


def test_the_ways_through_missing_and_unexpected_keys():
    source, target = {"a": torch.ones(1), "x": torch.ones(1) * 2}, {"a": torch.zeros(1), "m": torch.ones(1) * 3}
    converter = cw.Converter(source, target)
    assert converter.state_dict(missing="skip", unexpected="drop") == {"a": 1}
    assert converter.state_dict(missing="target", unexpected="keep") == {"a": 1, "x": 2, "m": 3}
    for options in ({"missing": "skip"}, {"unexpected": "drop"}, {"missing": "drop", "unexpected": "drop"}):
        with pytest.raises(cw.CheckpointError):
            converter.state_dict(**options)
    with pytest.raises(cw.CheckpointError, match="none for m"):
        cw.Converter({}, {"m": torch.empty(1, device="meta")}).state_dict(missing="target")


def test_a_dtype_casts_floating_tensors_alone():
    source = {"w": torch.ones(2), "n": torch.tensor([2**40 + 1]), "mask": torch.tensor([True])}
    converter = cw.Converter(source, source | {"w": torch.ones(2, dtype=torch.bfloat16)})
    with pytest.warns(CheckpointWarning, match="dtype_mismatch"):
        assert converter.state_dict()["w"].dtype == torch.float32
    for dtype, expected in [
        ("target", torch.bfloat16),
        (torch.half, torch.half),
        ("fp16", torch.half),
        (np.float64, torch.double),
    ]:
        assert [each.dtype for each in converter.state_dict(dtype=dtype).values()] == [
            expected,
            torch.int64,
            torch.bool,
        ]
    for dtype in ("target", "int8", "nonsense"):
        with pytest.raises(cw.CheckpointError):
            cw.Converter(source).state_dict(dtype=dtype)


def test_a_write_to_the_result_never_reaches_the_source():
    source = {"a": torch.ones(2, 2), "b": torch.ones(2, 2)}
    for hook in (None, lambda key, weight: weight.mul_(2)):
        for tensor in cw.Converter(source, rules="b | transpose", transfer_weight=hook).state_dict().values():
            tensor.zero_()
    assert all(tensor.sum() == 4 for tensor in source.values())


def test_planning_needs_neither_the_values_nor_torch(tmp_path):
    save_file({"a.0.w": torch.ones(2, 3, dtype=torch.bfloat16)}, tmp_path / "a.safetensors")
    code = (
        "import os, sys, ckpt_widgets as cw\n"
        "c = cw.Converter(sys.argv[1], rules='w | transpose | cast half | scale 2')\n"
        "os.remove(sys.argv[1]); print(c.plan['shape'][0], 'torch' in sys.modules, 'ml_dtypes' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.safetensors"], text=True)
    assert output.strip() == "(3, 2) False False"


def test_a_pth_exported_to_safetensors_says_that_it_is_for_torch(tmp_path):
    torch.save({"module.w": torch.ones(2, 3), "junk": torch.ones(1)}, tmp_path / "a.pth")
    converter = cw.Converter(tmp_path / "a.pth", rules="^module -> | transpose\njunk | drop")
    report = converter.export(tmp_path / "a.safetensors", progress=False)
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert (file.metadata()["format"], file.get_tensor("w").shape) == ("pt", (3, 2))
    assert (report.renamed, report.transformed, report.dropped, report.filled) == (1, 1, 1, 0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_head_tied_to_a_filled_embedding_is_ok(device):
    with torch.device(device):
        target = Tied()
    source = {"embedding": torch.randn(4, 6, dtype=torch.float64)}
    converter = cw.Converter(source, target, "embedding -> wte.weight | transpose | cast float32")
    assert statuses(converter) == {"wte.weight": "ok", "lm_head.weight": "ok"}
    converted, model = converter.state_dict(), Tied()
    model.load_state_dict(converted, strict=True)
    assert converted["lm_head.weight"] is converted["wte.weight"]
    assert torch.equal(model.lm_head.weight, source["embedding"].T.float())


def test_a_tie_survives_ops_and_casts():
    rules = "weight | scale 2 | pad 0 8 | transpose | reshape -1"
    converted = cw.Converter(Tied(), rules=rules).checkpoint(dtype="bfloat16")
    assert converted.frame.loc["lm_head.weight", "tied_to"] == "wte.weight"
    assert cw.Converter(Tied(), rules="wte | scale 2").checkpoint().frame["tied_to"].isna().all()


def test_a_tie_in_the_metadata_counts_on_either_side(tmp_path):
    model, path = Tied(), tmp_path / "tied.safetensors"
    save_model(model, path)
    assert len(load_file(path)) == 1
    untied = {"m.wte.weight": torch.zeros(6, 4), "m.lm_head.weight": torch.zeros(6, 4)}
    converter = cw.Converter(path, untied, "^ -> m")
    assert [torch.equal(each, model.wte.weight) for each in converter.state_dict().values()] == [True, True]
    assert cw.Converter(converter.state_dict(), rules=converter.inverse()).state_dict().keys() == load_file(path).keys()
    assert statuses(cw.Converter(model, path)) == {"wte.weight": "ok", "lm_head.weight": "ok"}
    cw.Converter(path, rules="^ -> m").export(tmp_path / "out.safetensors", progress=False)
    assert cw.Converter(tmp_path / "out.safetensors", untied).state_dict().keys() == untied.keys()


def test_a_tie_in_the_config_counts_on_either_side(tmp_path):
    embedding = {"wte.weight": torch.randn(6, 4)}
    both = {"wte.weight": torch.zeros(6, 4), "lm_head.weight": torch.zeros(6, 4)}
    tied, untied = (folder(tmp_path / str(tie), embedding, tie_word_embeddings=tie) for tie in (True, False))
    assert torch.equal(cw.Converter(tied, both).state_dict()["lm_head.weight"], embedding["wte.weight"])
    assert statuses(cw.Converter(untied, both))["lm_head.weight"] == "missing"
    renamed = {"e": torch.zeros(6, 4), "o": torch.zeros(6, 4)}
    assert statuses(cw.Converter(tied, renamed, "{wte,lm_head}.weight -> {e,o}")) == {"e": "ok", "o": "ok"}
    assert list(cw.Converter(tied, both, "wte -> lm_head | copy").plan["status"]) == ["ok", "ok"]
    assert list(cw.Converter(tied).state_dict()) == ["wte.weight"]
    assert "use copy" in cw.Converter(tied, rules="lm_head -> output").warnings[0]
    assert set(
        statuses(cw.Converter(embedding, folder(tmp_path / "both", both, tie_word_embeddings=True))).values()
    ) == {"ok"}
    assert set(statuses(cw.Converter(Tied(), tied)).values()) == {"ok"}
    assert statuses(cw.Converter(Tied(), untied))["lm_head.weight"] == "unexpected"


def test_two_different_tensors_onto_one_tied_parameter_warn():
    weight = torch.randn(6, 4)
    cw.Converter({"wte.weight": weight, "lm_head.weight": weight.clone()}, Tied()).state_dict()
    with pytest.warns(CheckpointWarning, match="loading keeps only one"):
        cw.Converter({"wte.weight": weight, "lm_head.weight": weight + 1}, Tied()).state_dict()


class Port(cw.Converter):
    factor = 3

    def source2target_rule(self, key):
        return cw.DROP if key == "junk" else key.replace("b", "c")

    def transfer_weight(self, key, weight):
        return weight[:1] * self.factor if key == "c.w" else cw.DROP if key == "late" else weight


def test_hooks_run_after_the_rules_and_the_ops():
    source = {"a.w": torch.randn(2, 3), "junk": torch.ones(1), "late": torch.ones(1)}
    converter = Port(source, rules="a -> b | transpose")
    assert statuses(converter) == {"c.w": "ok", "junk": "dropped", "late": "dropped"}
    assert converter.plan["shape"][0] == (1, 2)
    assert torch.equal(converter.state_dict()["c.w"], source["a.w"].T[:1] * 3)
    plan = converter.as_plan()
    assert [(stop.line, stop.keys, stop.shape) for stop in plan.folded[0].trace()] == [
        (0, ("a.w",), (2, 3)),
        (1, ("b.w",), (3, 2)),
        (-1, ("c.w",), (3, 2)),
        (-1, ("c.w",), (1, 2)),
    ]
    with pytest.raises(cw.CheckpointError, match="source2target_rule"):
        converter.inverse()


def test_a_hook_may_be_assigned_later():
    converter = cw.Converter({"a": torch.ones(1)})
    assert list(converter.plan["key"]) == ["a"]
    converter.source2target_rule = str.upper
    assert list(converter.state_dict()) == ["A"]


def test_a_subclass_with_hooks_exports_through_processes(tmp_path):
    save_file({"b.w": torch.ones(2, 3), "d.w": torch.ones(4)}, tmp_path / "in.safetensors")
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        Port(tmp_path / "in.safetensors").export(tmp_path / "out", max_shard_size=16, executor=executor, progress=False)
    assert cw.Checkpoint(tmp_path / "out")["c.w"].tolist() == [[3, 3, 3]]


@pytest.mark.parametrize(
    ("hooks", "hint", "traceback"),
    [
        ({"source2target_rule": lambda key: None}, "is a return missing", ""),
        ({"source2target_rule": lambda key: 3}, "returned 3", ""),
        ({"source2target_rule": lambda key: {}[key]}, "KeyError: 'a'", "test_converter.py"),
        ({"transfer_weight": lambda key, weight: None}, "is a return missing", ""),
        ({"transfer_weight": lambda key, weight: weight.view(7)}, "RuntimeError", "weight.view(7)"),
    ],
)
def test_a_failing_hook_is_an_error_on_its_row(hooks, hint, traceback):
    row = cw.Converter({"a": torch.ones(2)}, **hooks).plan.iloc[0]
    assert row["status"] == "error"
    assert hint in row["hint"]
    assert traceback in row["traceback"]


def test_a_hook_gets_values_only_if_it_needs_them_and_blocks_no_other_plan():
    devices, started, go_on = [], threading.Event(), threading.Event()

    def positives(key, weight):
        devices.append((key, weight.device.type))
        if key == "b" and not weight.is_meta:
            started.set()
            go_on.wait(30)
        return weight.numpy()[weight.numpy() > 0] if key == "b" else weight

    converter = cw.Converter({"a": torch.ones(2), "b": torch.tensor([1.0, -1, 2])}, transfer_weight=positives)
    assert converter.as_plan().with_rules(converter.rules, wait=False).pending == 1
    thread = threading.Thread(target=converter.as_plan().with_rules, args=[converter.rules])
    thread.start()
    started.wait(30)
    assert converter.as_plan().with_rules(converter.rules, wait=False).pending == 1
    go_on.set()
    thread.join()
    assert list(converter.plan["shape"]) == [(2,), (2,)]
    assert [key for key, device in devices if device == "cpu"] == ["b"]
    assert converter.state_dict()["b"].tolist() == [1, 2]


def test_a_hook_that_strays_from_its_plan_is_stopped():
    converter = cw.Converter({"a": torch.ones(2)}, transfer_weight=lambda key, w: w if w.is_meta else w[:1])
    with pytest.raises(cw.CheckpointError, match="same shape and dtype"):
        converter.state_dict()


def test_call_runs_a_named_function_in_the_middle_of_the_rules():
    source, functions = {"a": torch.tensor([0.0, 1, 2, 0, 3, 4])}, {"nonzero": lambda weight: weight[weight != 0]}
    converter = cw.Converter(source, rules="a -> {x,y} | call nonzero | split 0 1 3", functions=functions)
    assert {key: each.tolist() for key, each in converter.state_dict().items()} == {"x": [1], "y": [2, 3, 4]}


def test_match_counts_and_folded_rows():
    source = {f"l.{i}.{name}": torch.empty(2, device="meta") for i in range(50) for name in ("w1", "w2")}
    plan = cw.Converter(source, rules="w1 -> a\n\nl.{i} | where i>=40 | drop\nnothing -> b").as_plan()
    assert plan.matches == {1: 50, 3: 20, 4: 0}
    assert [(row.template, row.source_templates, row.count, row.status, row.rules) for row in plan.folded] == [
        ("l.#.a", ("l.#.w1",), 40, "ok", (1,)),
        ("l.#.w2", ("l.#.w2",), 40, "ok", ()),
        ("l.#.a", ("l.#.w1",), 10, "dropped", (1, 3)),
        ("l.#.w2", ("l.#.w2",), 10, "dropped", (3,)),
    ]


@pytest.mark.parametrize("name", ["shard_size", "nest", "source"])
def test_export_takes_only_its_documented_options(tmp_path, name):
    with pytest.raises(TypeError, match=rf"export\(\) got an unexpected keyword argument '{name}'"):
        cw.Converter({"w": torch.ones(1)}).export(tmp_path / "w.pt", **{name: ()})


def test_a_source_that_has_a_damaged_shard_is_refused_unless_skipped(tmp_path):
    cw.Converter({name: torch.ones(64) for name in "ab"}).export(tmp_path / "model", max_shard_size=300)
    next((tmp_path / "model").glob("*00002-of*")).write_bytes(b"cut")
    converter = cw.Converter(tmp_path / "model")
    for convert in (converter.state_dict, converter.checkpoint):
        with pytest.raises(cw.CheckpointError, match=r'not whole.*missing="skip"'):
            convert()
        assert list(convert(missing="skip")) == ["a"]
