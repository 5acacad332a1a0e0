"""Real ports between two layouts of one model, each written as rules alone."""

import warnings
from pathlib import Path

import pytest
import torch

import ckpt_widgets as cw

RULE_FILES = sorted((Path(__file__).parent / "pairs").glob("*.rules"))


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    assert [key for key in expected if not torch.equal(got[key], expected[key])] == []


def test_every_pair_has_rules(shared):
    assert {each.parent.name for each in shared.glob("pairs/*/pair.json")} <= {each.stem for each in RULE_FILES}


@pytest.mark.parametrize("rules", RULE_FILES, ids=lambda path: path.stem)
def test_a_pair_converts_there_and_back_with_no_warning(shared, rules):
    folder = shared / "pairs" / rules.stem
    source, expected = (torch.load(folder / name, weights_only=True) for name in ("source.pt", "expected.pt"))
    shapes = {key: torch.empty_like(tensor, device="meta") for key, tensor in expected.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        converter = cw.Converter(folder / "source.pt", shapes, rules)
        assert_same(converter.state_dict(), expected)
        back = converter.inverse()
        assert_same(cw.Converter(expected, source, back).state_dict(), source)
    assert len(back.splitlines()) <= 4 * len(converter.rules.splitlines())
