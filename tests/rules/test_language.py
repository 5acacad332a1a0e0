import json
import pickle
import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.rules import RuleError
from ckpt_widgets.rules.ops import USAGE

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")


def row_for(key, rules, shape=(2, 3)):
    plan = cw.Converter({key: torch.empty(shape)}, rules=rules).plan
    return plan.iloc[0]


@pytest.mark.parametrize(
    ("rules", "key", "expected"),
    [
        ("^module ->", "module.a.module.w", "a.module.w"),
        ("^module. ->", "module.a", "a"),
        ("^module ->", "a.module.w", "a.module.w"),
        ("module ->", "a.module.w", "a.w"),
        ("w$ ->", "w.a.w", "w.a"),
        ("^ -> model", "a.w", "model.a.w"),
        ("^ -> model.", "a.w", "model.a.w"),
        ("$ -> weight", "a", "a.weight"),
        (".gamma -> .weight", "a.gamma", "a.weight"),
        ("outc.conv.conv -> outc", "outc.conv.conv.weight", "outc.weight"),
        ("layer.1 -> x", "layer.10.w", "layer.10.w"),
        ("norm -> x", "layernorm.w", "layernorm.w"),
        ("a -> b", "a.a.a", "b.a.a"),
        ("a -> b\nb -> c", "a.w", "c.w"),
        ("a->b", "a", "b"),
        ("a → b", "a", "b"),
        ("a\t->\u00a0b", "a", "b"),
        ("layer{i}.{j} -> stages.{i-1}.layers.{j}", "layer4.12.w", "stages.3.layers.12.w"),
        ("l.{i} -> l.{(i-1)//3}.{i%3}.{ 2*i + 1 }", "l.7", "l.2.1.15"),
        ("l.{i} -> m.{i}", "l.01", "m.01"),
        ("l.{i} -> m.{i+0}", "l.01", "m.1"),
        ("l.1 -> m", "l.01", "l.01"),
        ("{i}.{j} -> {i}{j}\n{n} -> {n+1}", "1.29", "130"),
        ("l.{i} -> m.{i+1}", "l." + "9" * 30, "m.1" + "0" * 30),
        ("{*name}{i} -> {name}.{i}", "layer12", "layer.12"),
        ("{*name}2 -> {name}", "fc12", "fc12"),
        ("{i}.{i} -> same", "1.2.2", "1.same"),
        ("{*name}_bn -> {name}.norm", "x.stem_a_bn.w", "x.stem_a.norm.w"),
        ("{*a}_{*b} -> {b}.{a}", "p_q_r", "q_r.p"),
        ("{*a}_bn -> x", "p.q_bn", "p.x"),
        ("^{**p}.w -> w.{p}", "a.b.w.c.w", "w.a.b.c.w"),
        ("a.{**p}$ -> {**p}.a", "a.b.c", "b.c.a"),
        ("^{*}.{**}.w -> w", "a.b.c.w", "w"),
        ("{gamma,beta}$ -> {weight,bias}", "beta.beta", "beta.bias"),
        ("{a,b} -> {b,a}", "b.a", "a.a"),
        ("{a, b} -> c", "b", "c"),
        ("{a,b}.{x,y} -> z", "a.y", "a.y"),
        ("{a,b}.{x,y} -> {p,q}_{1,2}", "b.y", "q_2"),
        ("{a.b,c} -> {x,y.z}", "c.w", "y.z.w"),
        ("w{,_g} -> {v,}.u", "w_g", "u"),
        ("{conv{i},bn{i}} -> {i}.{c,n}", "bn3", "3.n"),
        ('"dense/kernel:0" -> dense.weight', "dense/kernel:0", "dense.weight"),
        ("dense/kernel:0 -> w", "dense/kernel:0", "w"),
        ('"a #|{*}->\\"" -> "^b $"', 'a #|{*}->"', "^b $"),
        ("'a b' -> “c d”", "a b", "c d"),
        ("a#b -> c#d # a -> e | drop", "a#b", "c#d"),
        ("# a -> b", "a", "a"),
        ("a -> 100%s", "a.1", "100%s.1"),
        ("é -> 重み", "é.٣", "重み.٣"),
        (r"/blocks_(\d+)/ -> blocks.\1", "down_blocks_12.blocks_3", "down_blocks.12.blocks_3"),
        (r"/^(a|b)\.(?P<n>\d)/ -> \g<1>{n+1}.", "b.19", "b2.9"),
        (r"/\// -> .", "a/b", "a.b"),
        (r"/a(x)?/ -> b\1  # optional", "a", "b"),
        ("l.{i} -> x | where i>=12", "l.11", "l.11"),
        ("l.{i} -> x | where i>=12", "l.012", "x"),
        ("l.{i} -> x | where 0<i<4 and i%2=1", "l.3", "x"),
        ("l.{i} -> x | where i in [1,4] or not ndim==2", "l.3", "l.3"),
        ("{*n} -> x | where n=fc", "fc", "x"),
        ("a -> x | where ndim=1", "a", "a"),
        ("a -> x | where ndim=2 dtype=float32, shape=[2,3] | where shape[-1] != 4", "a", "x"),
        ("a -> x | where shape=2x3 and shape=(2, 3) and dtype=torch.float", "a", "x"),
        ("a -> x | where shape[2]=1", "a", "a"),
        ("a -> x | transpose | where shape=[3,2]", "a", "a"),
    ],
)
def test_what_a_rule_makes_of_a_key(rules, key, expected):
    row = row_for(key, rules)
    assert (row["key"], row["status"]) == (expected, "ok")


@pytest.mark.parametrize(
    ("rules", "key", "cause"),
    [
        ("l.{i} -> l.{i-1}", "l.0", "negative for i=0"),
        ("l.{i} -> l.{4//i}", "l.0", "divides by zero"),
        ("l.{i} | where 4%i=0 | transpose", "l.0", "divides by zero"),
        ("{*n} -> {n+1}", "a", "needs whole numbers"),
        ("^a ->", "a", "Nothing is left"),
        ("^{**p}$ -> {p}.{p}\n" * 20, "abc", "longer than"),
        ("{i} -> {i*i*i}\n" * 20, "7", "more than 100 digits"),
    ],
)
def test_a_key_that_can_have_no_name_is_an_error_row(rules, key, cause):
    row = row_for(key, rules)
    assert row["status"] == "error"
    assert cause in row["hint"]


@pytest.mark.parametrize(
    ("line", "column", "cause"),
    [
        ("a -> b | transpos", 10, "Did you mean transpose"),
        ("a | permute x", 13, "permute AXIS"),
        ("a | cast float17", 10, "no dtype"),
        ("a | where dtype=flaot | drop", 11, "no dtype"),
        ("a | where j>1 | drop", 11, "does not capture j"),
        ("a | where ndim | drop", 11, "needs a comparison"),
        ("a | slice 0 1", 11, "START:STOP"),
        ("a | reshape -1 -1", 13, "reshape SIZE"),
        ("a | scale nan", 11, "scale NUMBER"),
        ("a |", 3, "An op must follow"),
        ("a", 1, "does nothing"),
        ("a => b", 2, "Write ->"),
        ("a\u200b -> b", 2, "invisible character"),
        ("-> b", 1, "^ -> prefix"),
        ("a -> b -> c", 8, "one arrow"),
        ("a.{i -> b", 3, "never closed"),
        ('a."b -> c', 3, "never closed"),
        ("a.* -> b", 3, "no wildcard"),
        ("a.{i} -> b.{j}", 12, "does not capture j"),
        ("a.{i+1} -> b", 3, "Arithmetic goes on the right"),
        ("a.{i} -> {i/2}", 10, "not allowed"),
        ("a.{i} -> {i**i}", 10, "not allowed"),
        ("a.{i} -> {__import__('os').getpid()}", 10, "not allowed"),
        ("x{**p} -> b", 2, "whole segments"),
        ("{a,b} -> {c,d,e}", 10, "3 names for 2"),
        ("{a,b}.{c,d,e} -> f", 1, "pair by position"),
        ("a -> {b,c}", 6, "split"),
        ("a -> b | split 0", 10, "brace list on the right"),
        ("a -> {b,c} | split 0 1 2 3", 14, "3 sizes for 2"),
        ("a -> b | concat 0", 10, "brace list on the left"),
        ("a.{e} -> a.{e} | stack e", 18, "not in the template"),
        ("a -> b | unstack e", 10, "in the template"),
        ("a | copy", 5, "needs the new name"),
        ("a | drop | transpose", 5, "Nothing can follow"),
        ("a | call f", 5, "no function f"),
        ("/(a/ -> b", 4, "not valid"),
        ("/a -> b", 1, "no closing /"),
        (r"/(a)/ -> \2", 10, "does not capture 2"),
        ("/((a{999}){999}){999}/ -> b", 1, "repeat counts"),
    ],
)
def test_a_bad_rule_gets_line_column_and_cause(line, column, cause):
    with pytest.raises(RuleError) as caught:
        cw.Converter({"a": torch.zeros(1)}, rules=f"# fine\n\n{line}\n")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.line, error.column) == (3, column)
    assert f"line 3, column {column}" in str(error)
    assert cause in str(error)


def test_every_bad_line_is_told_and_the_old_rules_stay():
    converter = cw.Converter({"a": torch.zeros(1)}, rules="a -> b")
    with pytest.raises(RuleError) as caught:
        converter.rules = "a |\na -> c\n{"
    assert [each.line for each in caught.value.errors] == [1, 3]
    assert list(converter.plan["key"]) == ["b"]


FRAGMENTS = [
    *"ab01.^$ ,{}\"'/\\|#*-()[]=:",
    *(" -> ", " | ", " | ", "{i}", "{*x}", "{**p}", "{a,b}", "{i-1}", "{i}.{i}", "\n", " 0", " -1", " groups=2", " i"),
    *(f" | {word}" for word in USAGE),
    *(" ndim=1", " shape[i]>x", " dtype in x", " i<shape", " not ", " half"),
]


@settings(max_examples=400)
@given(st.sampled_from(["", "a", "a.{i} -> b", "{a,b} -> "]), st.lists(st.sampled_from(FRAGMENTS), max_size=7))
def test_any_text_gives_a_plan_or_an_error_of_ours(start, fragments):
    source = {"a.0": torch.ones(2, 4), "a.1": torch.ones(()), "b.1.a": torch.ones(0, 2), "b": torch.ones(4).long()}
    try:
        converter = cw.Converter(source, {"a": torch.ones(2, 2), "b": torch.ones(2)}, start + "".join(fragments))
    except RuleError as error:
        assert error.line >= 1 and error.column >= 1
        return
    assert len(converter.plan) >= 2
    for attempt in (converter.inverse, cw.Converter(source, rules=converter.rules).state_dict):
        with suppress(cw.CheckpointError):
            attempt()


@pytest.mark.parametrize("pattern", ["/^(a|aa)+$/", "".join(f"{{*{name}}}a" for name in "bcdefghijklmnop") + "x"])
def test_a_runaway_pattern_is_stopped(pattern):
    converter = cw.Converter({"a" * 200 + "x!": torch.zeros(1)}, rules=f"\n{pattern} -> b")
    with pytest.raises(RuleError, match=r"line 2.*took too long"):
        len(converter.plan)


def test_rules_that_multiply_the_keys_are_stopped():
    source = {f"w.{i}": torch.empty(2**21, device="meta") for i in range(2)}
    assert set(cw.Converter(source, rules="w -> w.{e} | unstack e").plan["status"]) == {"error"}
    with pytest.raises(RuleError, match="at most"):
        len(cw.Converter(source, rules="^ -> a\n" * 400).plan)


TEXT = "# café\n^module ->\n\nfc -> linear | transpose  # note\n"


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xfe\xff" + TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace(" ", "\t").encode(),
        TEXT.replace("->", "→").rstrip().encode(),
    ],
)
def test_a_rule_file_opens_however_it_was_saved(tmp_path, data):
    (tmp_path / "a.rules").write_bytes(data)
    row = row_for("module.fc.w", tmp_path / "a.rules")
    assert (row["key"], row["shape"], row["rules"]) == ("linear.w", (3, 2), (2, 4))


def test_mistakes_for_a_rule_file_are_explained(tmp_path):
    (tmp_path / "weights.rules").write_bytes(b"\x08\0\0\0")
    mistakes = {
        "my dir/port.rules": "pathlib.Path",
        tmp_path / "absent.rules": "cannot be read",
        tmp_path / "weights.rules": "not text",
        ("a -> b",): "not tuple",
    }
    for rules, cause in mistakes.items():
        with pytest.raises(cw.CheckpointError, match=cause):
            cw.Converter({}, rules=rules)
    assert row_for("a", "a -> b.rules")["key"] == "b.rules"


def test_the_stored_syntax_of_the_first_release_still_means_the_same():
    """Users keep rule files. Add to this fixture, and never change a line of it."""
    path = Path(__file__).with_name("syntax_0.1.rules")
    lines = path.read_text(encoding="utf-8").splitlines()

    def stated(mark):
        entries = [line.split()[2:] for line in lines if line.startswith(f"# {mark} ")]
        return {key: torch.tensor(json.loads(values), dtype=getattr(torch, dtype)) for key, dtype, values in entries}

    converter = cw.Converter(stated("in"), rules=path, functions={"negate": torch.neg})
    torch.testing.assert_close(converter.state_dict(), stated("out"), rtol=0, atol=0)
    assert converter.warnings == []
    assert all(re.search(rf"\| {word}\b", converter.rules) for word in USAGE)
