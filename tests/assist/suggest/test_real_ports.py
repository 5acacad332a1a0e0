"""Ports whose truth comes from the real libraries. The benchmark scores many more."""

import importlib.util

import pytest

from benchmarks.pairs.diffusers_layouts import diffusers_pairs
from benchmarks.pairs.fused_projections import fused_pairs
from benchmarks.pairs.scoring import Summary, by_structure, by_values
from benchmarks.pairs.timm_ports import timm_pairs

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]


@pytest.mark.parametrize("pairs", [diffusers_pairs, timm_pairs, fused_pairs])
def test_values_give_every_tensor_and_structure_nearly_all(pairs):
    found = list(pairs())
    assert Summary.of([by_values(pair) for pair in found]).right == 1
    structure = Summary.of([by_structure(pair) for pair in found])
    assert structure.right >= 0.9
    assert structure.too_long == 0


def test_the_shared_pairs(shared, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    spec = importlib.util.spec_from_file_location("score", shared / "pairs" / "score.py")
    score = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(score)
    structure = score.run("structure", shared / "pairs")
    assert structure["right"] >= 0.95
    assert structure["whole"] >= 0.75
    assert structure["silent"] <= 0.005
    assert structure["guessed"] <= 0.35
    assert structure["long"] == 0
    assert score.run("values", shared / "pairs")["right"] == 1
