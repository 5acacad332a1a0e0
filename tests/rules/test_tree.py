from pathlib import Path

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ckpt_widgets as cw
from ckpt_widgets.rules import (
    DTYPE,
    EVERY_KEY,
    NDIM,
    SEGMENTS,
    SHAPE,
    TEXT,
    And,
    Capture,
    Choices,
    Comment,
    Compare,
    Formula,
    Name,
    Not,
    Or,
    Pattern,
    Quoted,
    Regex,
    Rule,
    Size,
    parse,
    print_rule,
    print_rules,
    replace_line,
)
from ckpt_widgets.rules.ops.base import Drop
from ckpt_widgets.rules.ops.layout import Permute, Slice, Transpose
from ckpt_widgets.rules.ops.numeric import Cast, Scale
from ckpt_widgets.rules.ops.parts import Split

i, j, word, path = Capture("i"), Capture("j"), Capture("word", TEXT), Capture("path", SEGMENTS)
TEXTS = st.text("ab_01./ \"'\\#|{},^$*->→“é", max_size=4)
NUMBERS = st.recursive(
    st.integers(-3, 9) | st.sampled_from([i, j]),
    lambda inner: st.builds(Formula, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner),
    max_leaves=4,
)
COMPARISONS = st.one_of(
    st.builds(Compare, NUMBERS | st.sampled_from([NDIM, Size(-1)]), st.sampled_from(["=", "!=", "<", ">="]), NUMBERS),
    st.builds(Compare, st.just(SHAPE), st.just("="), st.lists(st.integers(0, 9), max_size=2).map(tuple)),
    st.builds(Compare, st.just(word), st.sampled_from(["in", "not in"]), st.tuples(TEXTS.map("x{}".format))),
    st.just(Compare(DTYPE, "=", "bfloat16")),
)
CONDITIONS = st.recursive(
    COMPARISONS,
    lambda inner: st.builds(Not, inner) | st.builds(And, inner, inner) | st.builds(Or, inner, inner),
    max_leaves=3,
)
LITERALS = st.lists(TEXTS | st.builds(Quoted, TEXTS), max_size=3).map(lambda parts: Name(*parts))
LISTS = st.builds(Choices, st.tuples(LITERALS, LITERALS))
COMMENTS = st.sampled_from(["", "check", "check: a | b", "checked", "a\n^ | drop", '# "open'])
OPS = st.sampled_from([Transpose(), Permute((1, 0)), Slice(0, 1, None), Cast("float16"), Scale(0.125)])


@st.composite
def rules(draw):
    left = Name(draw(LITERALS), i, draw(LISTS), j, draw(LITERALS), word, ".", path)
    parts = LITERALS | LISTS | st.sampled_from([i, word, path]) | NUMBERS.filter(lambda each: isinstance(each, Formula))
    right = draw(st.none() | st.lists(parts, max_size=3).map(lambda parts: Name(*parts)))
    ops = draw(st.lists(OPS, max_size=2))
    assume(ops or right is not None)
    pattern = Pattern(left, draw(st.booleans()), draw(st.booleans()))
    return Rule(pattern, right, ops, draw(st.lists(CONDITIONS, max_size=2)), draw(COMMENTS), draw(st.booleans()))


@settings(max_examples=150)
@given(st.lists(rules() | st.builds(Comment, COMMENTS, st.booleans()), max_size=2))
def test_a_printed_tree_parses_to_itself(lines):
    assert parse(print_rules(lines)) == lines


def test_the_stored_syntax_survives_printing():
    lines = parse(Path(__file__).with_name("syntax_0.1.rules").read_text(encoding="utf-8"))
    assert parse(print_rules(lines)) == lines


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (Rule(Pattern(Name("layer", i)), Name("stages.", (i - 1) // 3)), "layer{i} -> stages.{(i-1)//3}"),
        (Rule(Pattern(Name("a.", i)), Name("b.", 1 * i + 0, ".", 2 * i + -1)), "a.{i} -> b.{i}.{2*i-1}"),
        (Rule(Pattern(Name("module"), at_start=True), Name()), "^module ->"),
        (Rule(Pattern.whole(Name.numbered("h.#.fc#")), ops=[Drop()], check=True), "^h.{i}.fc{j}$ | drop  # check"),
        (Rule(EVERY_KEY, ops=[Transpose()], where=[Compare(NDIM, "=", 2)]), "^ | where ndim=2 | transpose"),
        (
            Rule(Pattern(Name("a.qk.w")), Name.one_of([Name("a.q.w"), Name("a.k.w")]), [Split(0)], comment="why"),
            "a.qk.w -> a.{q,k}.w | split 0  # why",
        ),
        (Rule(Regex(r"b_(\d+)"), Name(Capture("1", TEXT), "0.")), r"/b_(\d+)/ -> \g<1>0."),
    ],
)
def test_a_built_rule_reads_as_a_person_writes_it(rule, text):
    assert print_rule(rule) == text
    assert parse(text) == [rule]


@pytest.mark.parametrize("key", ["a b", "a..b", ".a", "/a/b", "^a$", '"', "a\\", "{i}", "a->b", "#", "'a'", "a,b|*"])
def test_any_key_can_be_quoted(key):
    def renamed(old, new):
        rule = Rule(Pattern.whole(Name.key(old)), Name.key(new))
        return cw.Converter({old: torch.empty(2)}, rules=print_rule(rule)).plan["key"][0]

    assert (renamed(key, "x"), renamed("x", key)) == ("x", key)


def test_a_comment_is_no_op():
    plain, turned = parse("a -> b  # check: | transpose\nl.{i} -> l.{i+1} | transpose")
    assert (plain.has(Transpose, Formula), plain.check, plain.comment) == (False, True, "| transpose")
    assert turned.has(Transpose) and turned.has(Formula)


def test_replacing_a_line_leaves_the_others_as_typed():
    assert replace_line("a->b\nc->d\ne→f", 2, [Rule(Pattern(Name("c")), ops=[Drop()])]) == "a->b\nc | drop\ne→f"
