"""The rules that would fix a row of the plan."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from math import prod

from ckpt_widgets.assist.adapting import Adaptations
from ckpt_widgets.assist.fixes.fusions import fusions, neighbour
from ckpt_widgets.assist.fixes.generalize import Trial, pairings_in
from ckpt_widgets.assist.links import DROP
from ckpt_widgets.assist.shapes import shape_fixes
from ckpt_widgets.assist.shapes.solver import Fit
from ckpt_widgets.plan.plan import FITTING, FoldedRow, Plan
from ckpt_widgets.rules import SHAPE, Compare, Name, Pattern, Rule, RuleError, replace_line
from ckpt_widgets.rules.ops.adapting import Adapting
from ckpt_widgets.rules.ops.numeric import Cast
from ckpt_widgets.rules.proposal import Proposal

_MOST_NEIGHBOURS = 6


def fixes_for(plan: Plan, row: FoldedRow, key: str) -> list[Proposal]:
    if row.status == "unexpected":
        return [*_fusions_nearby(plan, key), *_in_place(plan, row, [Fit(DROP)])]
    if row.status == "dtype_mismatch" and row.target_dtype:
        return list(_in_place(plan, row, [Fit((Cast(row.target_dtype),))]))
    if row.status != "shape_mismatch" or row.shape is None or row.target_shape is None:
        return []
    fused = []
    if prod(row.shape) != prod(row.target_shape):
        fused = _in_place_of_rename(plan, row, key) or fusions(plan, pairings_in(plan, key, key))
    fits = [fit for fit in shape_fixes(row.shape, row.target_shape, key) if not fit.needs_other_keys]
    fits = [fit for fit in fits if not any(isinstance(op, Adapting) for op in fit.ops)]
    if adaptation := Adaptations(plan).of(key, row.shape):
        fits = [
            Fit(adaptation.ops, doubt=adaptation.label),
            *(fit for fit in fits if fit.ops not in (DROP, adaptation.ops)),
        ]
    return [*fused, *_in_place(plan, row, fits or ([] if fused else [Fit(DROP, doubt="the target keeps its own")]))]


def _fusions_nearby(plan: Plan, key: str) -> list[Proposal]:
    """Splits into, or joins with, the missing keys of the same module: `attn.qkv` beside `attn.q`."""
    neighbours = filter(None, (neighbour(row, key) for row in plan.folded if row.status == "missing"))
    found = (fusions(plan, pairings_in(plan, key, other)) for _, other in islice(neighbours, _MOST_NEIGHBOURS))
    return next(filter(None, found), [])


def _in_place_of_rename(plan: Plan, row: FoldedRow, key: str) -> list[Proposal]:
    """Where a line renamed one part to the whole, or the whole to one part, a fusion can take that line's place."""
    line = max(row.rules, default=0)
    if (
        not line
        or plan.rules[line].ops
        or any(line in each.rules and each.status != row.status for each in plan.folded)
    ):
        return []
    without, clicked = plan.with_rules(replace_line(plan.text, line, []), wait=False), plan.find(key)
    before, wanted = clicked and without.find("", clicked.sources[0]), without.find(key)
    if not (before and before.status == "unexpected" and wanted and wanted.status == "missing"):
        return []
    found = [
        replace(each, replaces=line, options=tuple(replace(option, replaces=line) for option in each.options))
        for each in fusions(without, pairings_in(without, before.key, key))
    ]
    return [each for each in found if _helps(plan, next(iter(each.options), each))]


def _helps(plan: Plan, proposal: Proposal) -> bool:
    try:
        return plan.with_rules(proposal.applied_to(plan.text), wait=False).coverage > plan.coverage
    except RuleError:
        return False


def _in_place(plan: Plan, row: FoldedRow, fits: list[Fit]) -> Iterator[Proposal]:
    """Several ways of one kind make a question."""
    for kind, alike in groupby(fits, key=lambda fit: fit.kind):
        options = tuple(Proposal(fit.label, text) for fit in alike if (text := _rule_for(plan, row, fit)))
        if len(options) > 1:
            yield Proposal(kind, question="Each of these gives the right shape. Which one is meant?", options=options)
        else:
            yield from options


def _rule_for(plan: Plan, row: FoldedRow, fit: Fit) -> str:
    """The shortest rule that applies the ops to the row and to those with the same fault, and to no other."""
    segments = row.family.split(".")
    tails = [".".join(segments[-count:]) for count in range(2, len(segments) + 1) if segments[-count] != "#"]
    whole = Rule(Pattern.whole(Name.numbered(row.family)), ops=fit.ops)
    rules = [
        *(Rule(Pattern(Name.numbered(tail)), ops=fit.ops) for tail in tails),
        whole,
        replace(whole, where=[Compare(SHAPE, "=", row.shape or ())]),
        Rule(Pattern.whole(Name.key(row.example)), ops=fit.ops),
    ]
    wanted = {"ok"} if row.status == "dtype_mismatch" else set(FITTING)
    allowed = {each.family for each in plan.folded if each.status == row.status}
    if fit.ops == DROP and row.status == "shape_mismatch" and len(segments) > 1:  # a head's bias goes with its weight
        wanted = {"dropped"}
        layer = (
            Name.numbered(row.family.rpartition(".")[0]) if row.count > 1 else Name.key(row.example.rpartition(".")[0])
        )
        rules = [Rule(Pattern(layer, at_start=True), ops=DROP), *rules[-3:]]
    elif fit.ops == DROP:  # no shape confirms a drop, so it stays with the template that the user clicked
        wanted, allowed = {"dropped"}, {row.family}
    for trial in (Trial(plan, [rule]) for rule in rules):
        touched = [each for each in trial.after.folded if trial.lines.intersection(each.rules)]
        if (
            touched
            and all(each.status in wanted and each.family in allowed for each in touched)
            and not trial.does_harm
        ):
            return trial.text
    return ""
