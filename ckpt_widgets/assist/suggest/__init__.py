"""Writes rules for the user: from values, from a run of both models, or from names and shapes.

The evidence (`values`, `structure`) gives links between tensors, and `assist.writing` turns links into lines.
"""

from typing import Any

from ckpt_widgets.assist.links import EXECUTION, STRUCTURE, VALUES
from ckpt_widgets.assist.suggest.engine import solve
from ckpt_widgets.assist.suggest.readings import alternatives
from ckpt_widgets.assist.writing.trees import rule_of
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules import print_rule
from ckpt_widgets.rules.proposal import Proposal

__all__ = ["alternatives", "suggested_rules", "suggestions"]


def suggested_rules(plan: Plan, *, example_inputs: Any = None) -> str:
    """The plan's rules, and below them rules for the keys that they leave."""
    return solve(plan, example_inputs).plan.text


def suggestions(plan: Plan, *, example_inputs: Any = None) -> list[Proposal]:
    """The lines to add below the plan's rules, in order. A guess has its other readings as options."""
    result = solve(plan, example_inputs)
    found: list[Proposal] = []
    for number, line in zip(list(result.plan.rules)[len(plan.rules) :], result.lines, strict=True):
        # A guess that another line marks does not count against this one.
        own = [each for each in line.grounds if bool(each.check) == bool(line.check)] or line.grounds
        weakest, kinds = min(own, key=lambda each: each.confidence), {each.evidence for each in own}
        proposal = Proposal(
            weakest.reason,
            print_rule(rule_of(line.drafts, line.ops, line.check)),
            question=line.check,
            options=tuple(alternatives(result.plan, number)) if line.check else (),
            evidence=next(kind for kind in (EXECUTION, STRUCTURE, VALUES) if kind in kinds),
            confidence=weakest.confidence,
            tensors=sum(row.count for row in result.plan.folded if number in row.rules),
            needs=tuple(sorted({each for at in line.needs for each in (at, *found[at].needs)})),
        )
        found.append(proposal)
    return found
