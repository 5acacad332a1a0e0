import warnings
from dataclasses import dataclass

import pytest
import torch

import ckpt_widgets as cw


@dataclass
class Result:
    rules: str
    wrong: set  # the target keys that are absent, or have other values
    marked: set
    converter: cw.Converter

    @property
    def lines(self):
        return [line.partition("  #")[0] for line in self.rules.splitlines()]


@pytest.fixture
def tensors():
    """`tensors({"h.{i}.w": (2, 3)}, i=4)` gives random tensors, for each i below 4."""
    generator = torch.Generator().manual_seed(0)

    def make(shapes, i=3, e=1):
        places = [{"i": layer, "e": expert} for layer in range(i) for expert in range(e)]
        keys = {key.format(**place): shape for place in places for key, shape in shapes.items()}
        return {key: torch.randn(shape, generator=generator) for key, shape in keys.items()}

    return make


@pytest.fixture
def port():
    """Suggests rules from `source` to a target shaped like `expected`, and compares what they give with it."""

    def run(source, expected, *, values=False, target=None, example_inputs=None, **options):
        if target is None:
            target = expected if values else {key: torch.empty_like(t, device="meta") for key, t in expected.items()}
        converter = cw.Converter(source, target, **options)
        converter.rules = rules = converter.suggest(example_inputs=example_inputs)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", cw.CheckpointWarning)
            plan, got = converter.plan, converter.state_dict(missing="skip", unexpected="drop")
        guesses = {number for number, line in enumerate(rules.splitlines(), 1) if "# check: " in line}
        right = {
            key for key, t in expected.items() if key in got and got[key].dtype == t.dtype and torch.equal(got[key], t)
        }
        marked = {key for key, lines in zip(plan["key"], plan["rules"], strict=True) if guesses & set(lines)}
        return Result(rules, set(expected) - right, marked, converter)

    return run
