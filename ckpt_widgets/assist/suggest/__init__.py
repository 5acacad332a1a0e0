"""Writes rules for the user: from values, from a run of both models, or from names and shapes.

The evidence gives links between tensors (`values`, `structure`), the `writer` turns links into lines, and the `engine`
keeps only lines whose plan is what the links say.
"""

from collections.abc import Iterable
from typing import Any

from ckpt_widgets.assist.suggest.drafts import rule_text
from ckpt_widgets.assist.suggest.engine import Outcome, solve
from ckpt_widgets.assist.suggest.links import EXECUTION, STRUCTURE, VALUES, Grounds
from ckpt_widgets.assist.suggest.readings import Rereading
from ckpt_widgets.assist.suggest.suggestion import Alternative, Suggestion
from ckpt_widgets.assist.suggest.writer import Line
from ckpt_widgets.converter import Converter, plan_of, planner_of
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused

__all__ = ["Alternative", "Suggestion", "alternatives", "alternatives_for_keys", "suggested_rules", "suggestions"]

_WEAKEST_FIRST = (STRUCTURE, EXECUTION, VALUES)


def suggested_rules(converter: Converter, *, example_inputs: Any = None) -> str:
    """The converter's rules, and below them rules for the keys that they leave."""
    return _outcome(converter, example_inputs).plan.text


def suggestions(converter: Converter, *, example_inputs: Any = None) -> list[Suggestion]:
    """The lines to add below the converter's rules, in order."""
    outcome = _outcome(converter, example_inputs)
    rereading = Rereading(outcome.plan)
    found: list[Suggestion] = []
    for number, line in enumerate(outcome.lines, outcome.first_line):
        grounds = _summary(line)
        found.append(
            Suggestion(
                rule_text(line.drafts, line.ops),
                grounds.evidence,
                grounds.reason,
                grounds.confidence,
                line.check,
                sum(row.count for row in outcome.plan.folded if number in row.rules),
                tuple(rereading.of_line(number)) if line.check else (),
                tuple(sorted({each for at in line.needs for each in (at, *found[at].needs)})),
            )
        )
    return found


def alternatives(converter: Converter, line: int) -> list[Alternative]:
    """Other readings of a line, counted from 1, the likeliest first. Each holds the whole rule text."""
    count = len(converter.rules.splitlines())
    if not 1 <= line <= count:
        raise CheckpointError(f"The rules have no line {line}: they have {count}, counted from 1.")
    rereading = Rereading(plan_of(converter))
    return [Alternative(each.label, rereading.replaced(line, each.text)) for each in rereading.of_line(line)]


def alternatives_for_keys(converter: Converter, keys: Iterable[str]) -> list[Alternative]:
    """Other ways to fill some target keys, whether or not a rule touches them. Each holds the whole rule text."""
    return Rereading(plan_of(converter)).of_keys(keys)


def _outcome(converter: Converter, example_inputs: Any) -> Outcome:
    with gc_paused():
        return solve(planner_of(converter), converter.rules, example_inputs)


def _summary(line: Line) -> Grounds:
    """The grounds of the line's least sure key. A guess that another line marks does not count against this one."""
    own = [each for each in line.grounds if bool(each.check) == bool(line.check)] or line.grounds
    weakest = min(own, key=lambda each: each.confidence)
    kinds = {each.evidence for each in own}
    evidence = EXECUTION if EXECUTION in kinds else min(kinds, key=_WEAKEST_FIRST.index)
    return Grounds(evidence, weakest.reason, weakest.confidence)
