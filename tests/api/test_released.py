"""A program written against a release keeps working: the surface may grow, and nothing in it may change."""

import ast
import json
import re
from pathlib import Path

import pytest

import ckpt_widgets as cw
from tests.api import surface

RELEASED = json.loads(surface.RELEASED.read_text())


@pytest.fixture(scope="module")
def today():
    return surface.describe()


def read_parameters(text):
    """The positional names in order, each name's default (None if it has none), and whether it takes any keyword."""
    arguments = ast.parse(f"def f({text}): ...").body[0].args
    names = [each.arg for each in arguments.args]
    defaults = [None] * (len(names) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
    named = zip([*names, *(each.arg for each in arguments.kwonlyargs)], defaults, strict=True)
    return names, {name: default and ast.unparse(default) for name, default in named}, bool(arguments.kwarg)


def accepts_old_calls(old, new):
    (old_names, old_defaults, old_any), (names, defaults, takes_any) = read_parameters(old), read_parameters(new)
    keeps_each = all(name in defaults and default in (None, defaults[name]) for name, default in old_defaults.items())
    needs_more = any(default is None and name not in old_defaults for name, default in defaults.items())
    return names[: len(old_names)] == old_names and keeps_each and not needs_more and takes_any >= old_any


@pytest.mark.parametrize("new", ["b, a=1, *, c=2", "a, b=2, *, c=2", "a, b=1", "a, b=1, *, c=2, d", "a, *, b=1, c=2"])
def test_a_break_in_a_signature_is_seen(new):
    assert not accepts_old_calls("a, b=1, *, c=2", new)
    assert accepts_old_calls("a, b=1, *, c=2", "a=None, b=1, e=0, *, d=3, c=2")


def test_released_names_take_the_same_calls(today):
    names = today["names"]
    assert [name for name in RELEASED["names"] if name not in names] == []
    calls = {name: old for name, old in RELEASED["names"].items() if old is not None}
    assert {name: names[name] for name, old in calls.items() if not accepts_old_calls(old, names[name])} == {}


@pytest.mark.parametrize("part", ["results", "commands"])
def test_released_columns_members_and_flags_stay_in_their_order(today, part):
    kept = {name: [each for each in today[part].get(name, []) if each in old] for name, old in RELEASED[part].items()}
    assert kept == RELEASED[part]


def test_every_public_name_is_pinned_and_in_the_manual():
    manual = set(re.findall(r"\w+", (Path(__file__).parents[2] / "docs" / "api.md").read_text()))
    assert set(cw.__all__) <= RELEASED["names"].keys() & manual
