"""The planner works on templates. It must agree with one that takes the keys one by one, with no cleverness."""

import re
from collections import defaultdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ckpt_widgets as cw

pytestmark = pytest.mark.filterwarnings("ignore::ckpt_widgets.core.errors.CheckpointWarning")


def segments(pattern):
    return re.compile(rf"(?<![^.]){pattern}(?![^.])")


def put(found, text):
    before, after = found.string[: found.start()], found.string[found.end() :]
    return ".".join(part for part in (before.removesuffix("."), text, after.removeprefix(".")) if part)


def rename(pattern, new, when=lambda found, shape: True):
    """`new` gives the text for a match, or None where there can be none."""

    def run(rows):
        for row in rows:
            found = segments(pattern).search(row["key"])
            if found and when(found, row["shape"]):
                text = new(found)
                key = text is not None and put(found, text)
                yield row | ({"key": key} if key else {"error": True}), True
            else:
                yield row, False

    return run


def substitute(pattern, new):
    return lambda rows: (
        (row | {"key": re.sub(pattern, new, row["key"], count=1)}, re.search(pattern, row["key"])) for row in rows
    )


def change(pattern, pieces):
    """`pieces` gives the changes that make each new row from a matched one."""

    def run(rows):
        for row in rows:
            found = segments(pattern).search(row["key"])
            yield from ((row | piece, bool(piece)) for piece in (pieces(found, row) if found else [{}]))

    return run


def split(found, row):
    size, *rest = row["shape"]
    made = {"shape": (size // 2, *rest)} if size % 2 == 0 and not row["error"] else {"error": True}
    return [made | {"key": put(found, name)} for name in ("a", "w1")]


def unstack(found, row):
    if row["error"] or not row["shape"]:
        return [{"error": True}]
    return [{"key": put(found, f"u.{k}"), "shape": row["shape"][1:]} for k in range(row["shape"][0])]


def join(pattern, name, place, is_whole, shape):
    def run(rows):
        sets = defaultdict(list)
        for row in rows:
            if found := segments(pattern).search(row["key"]):
                sets[found.string[: found.start()], found.string[found.end() :]].append((place(found), found, row))
            else:
                yield row, False
        for members in sets.values():
            places, parts = (
                sorted(each[0] for each in members),
                [each[2] for each in sorted(members, key=lambda m: m[0])],
            )
            joined = (
                is_whole(places) and not any(part["error"] for part in parts) and shape([p["shape"] for p in parts])
            )
            yield (
                {
                    "key": put(members[0][1], name),
                    "shape": joined or parts[0]["shape"],
                    "error": not joined,
                    "sources": [key for part in parts for key in part["sources"]],
                    "rules": {line for part in parts for line in part["rules"]},
                },
                True,
            )

    return run


def concatenated(shapes):
    return all(shapes) and shapes[0][1:] == shapes[1][1:] and (shapes[0][0] + shapes[1][0], *shapes[0][1:])


RULES = {
    "^m ->": rename("^m", lambda found: ""),
    "^ -> m": substitute("^", "m."),
    "l.1 -> l.10": rename(r"l\.1", lambda found: "l.10"),
    "0$ -> 1": rename("0$", lambda found: "1"),
    "{w1,w2} -> {w2,w1}": rename("w([12])", lambda found: f"w{3 - int(found[1])}"),
    "w{n} -> e.{n}": rename(r"w(\d+)", lambda found: f"e.{found[1]}"),
    "l.{i} -> l.{i-1}": rename(r"l\.(\d+)", lambda found: f"l.{int(found[1]) - 1}" if int(found[1]) else None),
    "{i}.e.{j} -> {2*i+j}": rename(r"(\d+)\.e\.(\d+)", lambda found: str(2 * int(found[1]) + int(found[2]))),
    "{i}.e.{j} -> {j}{i}": rename(r"(\d+)\.e\.(\d+)", lambda found: found[2] + found[1]),
    "{i}.e.{i} -> same": rename(r"(\d+)\.e\.\1", lambda found: "same"),
    "{*x}.1 -> {x}_1": rename(r"([^.]+)\.1", lambda found: f"{found[1]}_1"),
    "^{**p}.a -> a.{p}": rename(r"^(.+?)\.a", lambda found: f"a.{found[1]}"),
    "{i} -> n | where i%2=1 and ndim=2": rename(r"(\d+)", lambda f: "n", lambda f, s: int(f[1]) % 2 and len(s) == 2),
    r"/(\d)\.e/ -> x\1": substitute(r"(\d)\.e", r"x\1"),
    r"/[1-2]0?\./ -> 7.": substitute(r"[1-2]0?\.", "7."),
    r"/\.1(\d*)/ -> _\1": substitute(r"\.1(\d*)", r"_\1"),
    r"/\.[0-9]{2}\b/ -> .two": substitute(r"\.[0-9]{2}\b", ".two"),
    "e.2 | drop": change(r"e\.2", lambda found, row: [{"dropped": True}]),
    "a | transpose": change(
        "a",
        lambda found, row: [
            {"shape": row["shape"] if row["error"] else (*row["shape"][:-2], *row["shape"][-2:][::-1])}
        ],
    ),
    "b -> c | copy": change("b", lambda found, row: [{}, {"key": put(found, "c")}]),
    "b -> {a,w1} | where ndim>0 | split 0 groups=1": change(
        "b", lambda found, row: split(found, row) if row["shape"] else [{}]
    ),
    "w2 -> u.{k} | unstack k": change("w2", unstack),
    "{w1,a} -> b | concat 0": join(
        "(w1|a)", "b", lambda found: found[1] == "a", lambda places: places == [0, 1], concatenated
    ),
    "e.{e} -> e | stack e": join(
        r"e\.(\d+)",
        "e",
        lambda found: int(found[1]),
        lambda places: places == list(range(len(places))),
        lambda shapes: len(set(shapes)) == 1 and (len(shapes), *shapes[0]),
    ),
}


def plain_rows(source, rules):
    rows = [
        {"key": key, "shape": shape, "sources": [key], "rules": set(), "error": False} for key, shape in source.items()
    ]
    dropped = []
    for line, rule in enumerate(rules, 1):
        rows = [row | {"rules": row["rules"] | {line}} if touched else row for row, touched in RULES[rule](rows)]
        dropped += [row for row in rows if "dropped" in row]
        rows = [row for row in rows if "dropped" not in row]
    return rows, dropped


def plain_plan(source, target, rules):
    rows, dropped = plain_rows(source, rules)
    by_key = defaultdict(list)
    for row in rows:
        by_key[row["key"]].append(row)
    plan = [(key, "missing", [], (), None) for key in target if key not in by_key]
    for rivals in [*by_key.values(), *([row] for row in dropped)]:
        key, shape = rivals[0]["key"], rivals[0]["shape"]
        holds = {
            "error": any(row["error"] for row in rivals),
            "collision": len(rivals) > 1,
            "dropped": "dropped" in rivals[0],
            "unexpected": key not in target,
            "shape_mismatch": target.get(key) != shape,
            "ok": True,
        }
        status = next(name for name in holds if holds[name])
        lines = tuple(sorted({line for row in rivals for line in row["rules"]}))
        plan.append(comparable(key, status, [name for row in rivals for name in row["sources"]], lines, shape))
    return sorted(plan, key=repr)


def comparable(key, status, sources, lines, shape):
    is_settled = status not in ("error", "collision")
    return key, status, list(sources) if is_settled else sorted(sources), lines, shape if is_settled else None


@st.composite
def sources(draw):
    numbers = st.lists(
        st.sampled_from(["0", "1", "2", "3", "01", "10", "12", "21"]), min_size=1, max_size=4, unique=True
    )
    shapes = st.sampled_from([(2, 2), (2, 2), (2, 3), (3,), (2,)])
    layers, experts = draw(numbers), draw(st.one_of(numbers, st.just(["0", "1", "2"]), st.just(range(20))))
    source = {}
    for stem in draw(
        st.lists(st.sampled_from(["m.l.{i}.e.{e}", "l.{i}", "l{i}.e.{e}.{i}", "{e}"]), min_size=1, max_size=3)
    ):
        for leaf in draw(st.lists(st.sampled_from([".w1", ".w2", ".a", ".b", ""]), min_size=1, max_size=4)):
            source |= dict.fromkeys((stem.format(i=i, e=e) + leaf for i in layers for e in experts), draw(shapes))
    source |= dict.fromkeys(draw(st.lists(st.sampled_from(list(source)), max_size=2)), (4, 2))
    absent = draw(st.lists(st.sampled_from(list(source)), max_size=2))
    return {key: shape for key, shape in source.items() if key not in absent}


def tensors(shapes):
    return {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}


rule_lists = st.lists(st.sampled_from(list(RULES)), min_size=1, max_size=5)


@settings(max_examples=200)
@given(sources(), rule_lists, rule_lists, st.integers(0, 5))
def test_the_folded_plan_equals_the_plain_one_through_an_edit(source, rules, others, kept):
    target = {row["key"]: row["shape"] for row in plain_rows(source, rules)[0][kept:]}
    converter = cw.Converter(tensors(source), tensors(target))
    for lines in (rules, rules[:kept] + others):
        if any("split" in line for line in lines):  # these sizes come from the target, which has tests of its own
            target, converter = {}, cw.Converter(tensors(source), {})
        converter.rules = "\n".join(lines)
        rows = converter.plan[["key", "status", "sources", "rules", "shape"]].to_numpy()
        assert sorted((comparable(*row) for row in rows), key=repr) == plain_plan(source, target, lines)
        assert sum(row.count for row in converter.as_plan().folded) == len(rows)
