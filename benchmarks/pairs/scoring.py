"""Scores a way of converting on pairs. A target tensor counts only if its values are right."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

import ckpt_widgets as cw
from benchmarks.pairs.pair import Pair, StateDict, randomized
from ckpt_widgets.model.templates import fold_all


@dataclass(frozen=True)
class Score:
    tensors: int
    right: int
    silently_wrong: int  # of the right shape, with other values, and touched by no marked line
    marked: int
    is_too_long: bool  # it has more lines than the target has key templates


def by_names(pair: Pair) -> Score:
    return _score(pair, pair.source)


def by_order(pair: Pair) -> Score:
    return _score(pair, dict(zip(pair.expected, pair.source.values(), strict=False)))


def by_structure(pair: Pair) -> Score:
    return _suggested(pair, randomized(pair.expected, seed=1))


def by_values(pair: Pair) -> Score:
    return _suggested(pair, pair.expected)


METHODS: dict[str, Callable[[Pair], Score]] = {
    "structure": by_structure,
    "values": by_values,
    "equal names": by_names,
    "zip in order": by_order,
}


@dataclass(frozen=True)
class Summary:
    right: float  # the mean over pairs
    whole: float
    silently_wrong: float  # of all tensors
    marked: float
    too_long: int

    @classmethod
    def of(cls, scores: Sequence[Score]) -> "Summary":
        tensors = sum(score.tensors for score in scores)
        return cls(
            sum(score.right / score.tensors for score in scores) / len(scores),
            sum(score.right == score.tensors for score in scores) / len(scores),
            sum(score.silently_wrong for score in scores) / tensors,
            sum(score.marked for score in scores) / tensors,
            sum(score.is_too_long for score in scores),
        )


def _suggested(pair: Pair, target: StateDict) -> Score:
    converter = cw.Converter(pair.source, target)
    converter.rules = converter.suggest()
    lines = converter.rules.splitlines()
    guesses = {number for number, line in enumerate(lines, 1) if "# check" in line}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cw.CheckpointWarning)
        plan, result = converter.plan, converter.state_dict(missing="skip", unexpected="drop")
    marked = frozenset(key for key, used in zip(plan["key"], plan["rules"], strict=True) if guesses.intersection(used))
    return _score(pair, result, marked, len(lines))


def _score(pair: Pair, result: StateDict, marked: frozenset[str] = frozenset(), lines: int = 0) -> Score:
    expected = pair.expected
    fitting = {key for key, tensor in expected.items() if key in result and result[key].shape == tensor.shape}
    right = {key for key in fitting if torch.equal(result[key], expected[key])}
    templates = len(set(fold_all(list(expected))))
    return Score(len(expected), len(right), len(fitting - right - marked), len(marked), lines > templates)
