import pytest

from ckpt_widgets import CheckpointError
from ckpt_widgets.analysis.search import match_keys

KEYS = ["h.1.attn.bias", "h.1.mlp.weight", "h.10.attn.weight", "LayerNorm.weight", "odd[0]+(x)", "a" * 40 + "!"]


def found(query, mode="auto"):
    return [index for index, matches in enumerate(match_keys(KEYS, query, mode)) if matches]


@pytest.mark.parametrize(
    ("query", "mode", "expected"),
    [
        ("attn", "auto", [0, 2]),
        ("  layernorm ", "auto", [3]),
        ("weight attn", "auto", [2]),
        ("h.1", "auto", [0, 1, 2]),
        ("h.1.*", "auto", [0, 1]),
        ("*.weight", "auto", [1, 2, 3]),
        ("h.?.attn", "auto", [0]),
        ("h.[0-9][0-9]", "auto", [2]),
        ("h.*bias", "auto", [0]),
        ("att.*bias", "auto", [0]),
        (r"^h\.\d\.", "auto", [0, 1]),
        ("mlp|bias$", "auto", [0, 1]),
        ("/h.1./", "auto", [0, 1, 2]),
        ("[0]+(", "auto", [4]),
        ("nothing", "auto", []),
        ("*.weight", "text", []),
        ("h.1", "glob", [0, 1]),
        ("h.1..attn", "regex", [2]),
    ],
)
def test_modes(query, mode, expected):
    assert found(query, mode) == expected


@pytest.mark.parametrize(
    ("query", "words"), [("(attn", "not a valid pattern"), ("(a{999}){999}", "repeats"), ("^(a|aa|aaa)+$", "stopped")]
)
def test_bad_patterns_are_refused(query, words, monkeypatch):
    monkeypatch.setattr("ckpt_widgets.analysis.search._TIME_LIMIT_SECONDS", 0.1)
    with pytest.raises(CheckpointError, match=words):
        found(query)
