"""The rules that would mend a row of the plan, or pair two unmatched keys."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from math import prod

from ckpt_widgets.assist.editing.lookup import find_row, neighbour, template_of
from ckpt_widgets.assist.fixes.fusions import fusion_remedies
from ckpt_widgets.assist.fixes.generalize import (
    FINE,
    LOOSE,
    UNFILLED,
    Trial,
    general_rule,
    pairing_in,
    sibling_shapes,
    try_rule,
)
from ckpt_widgets.assist.fixes.remedy import Option, Remedy, one_click
from ckpt_widgets.assist.shapes import Fix, shape_fixes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.plan import FoldedRow, Plan
from ckpt_widgets.rules.writing import pattern_for, quote

_MAX_NEIGHBOURS = 6


def row_remedies(plan: Plan, row: FoldedRow, key: str) -> list[Remedy]:
    """What would mend `key`, and the other keys of its row along with it."""
    if row.shape is None:
        return []
    if row.status == "unexpected":
        return [*_fusions_nearby(plan, key, row.shape), *_one_op(plan, row, "drop", ("dropped",))]
    if row.status == "dtype_mismatch":
        return _one_op(plan, row, f"cast {row.target_dtype}", ("ok",))
    if row.status == "shape_mismatch" and row.target_shape is not None:
        fixes = shape_fixes(row.shape, row.target_shape)
        fusions = _in_place_of_rename(plan, row, key) or fusion_remedies(plan, key, row.shape, key, row.target_shape)
        return [*fusions, *_reshapings(plan, row, fixes)]
    return []


def pair_remedies(plan: Plan, source_key: str, target_key: str) -> list[Remedy]:
    """The rule that takes one unmatched key to another, along with its siblings."""
    pairing = pairing_in(plan, source_key, target_key)
    shape = sibling_shapes(plan, source_key, LOOSE, of_target=False)[source_key]
    target_shape = sibling_shapes(plan, target_key, UNFILLED, of_target=True)[target_key]
    if fusions := list(fusion_remedies(plan, source_key, shape, target_key, target_shape)):
        return fusions
    for trial in (general_rule(plan, pairing), Trial(plan, f"^{quote(source_key)}$ -> {quote(target_key)}")):
        if not trial.does_harm and trial.after.counts["missing"] < plan.counts["missing"]:
            return [one_click("rename", trial.rule)]
    hooked = " Rules run before source2target_rule, so write it for the key as it is then." * bool(
        plan.planner.hooks.rename
    )
    raise CheckpointError(f"A rule at the end cannot take {source_key} to {target_key} without an error.{hooked}")


def _in_place_of_rename(plan: Plan, row: FoldedRow, key: str) -> list[Remedy]:
    """Where a line renamed one part to the whole, or the whole to one part, a fusion can take that line's place."""
    line = max(row.rules, default=0)
    is_plain = any(step.rule.line == line and not step.rule.ops for step in plan.steps)
    if not is_plain or any(line in each.rules and each.status != row.status for each in plan.folded):
        return []
    if prod(row.shape or ()) == prod(row.target_shape or ()) or not (found := find_row(plan, key, "")):
        return []
    lines = plan.text.split("\n")
    without = plan.planner.plan("\n".join([*lines[: line - 1], *lines[line:]]), wait=False)
    before = find_row(without, "", plan.row(found[1]).sources[0])
    if (
        not before
        or before[0].status != "unexpected"
        or key not in sibling_shapes(without, key, UNFILLED, of_target=True)
    ):
        return []
    remedies = fusion_remedies(without, without.row(before[1]).key, row.shape or (), key, row.target_shape or ())
    return [replace(remedy, removes=line) for remedy in remedies]


def _one_op(plan: Plan, row: FoldedRow, op: str, wanted: tuple[str, ...]) -> list[Remedy]:
    return [one_click(op, rule)] if (rule := _rule_for(plan, row, op, wanted)) else []


def _reshapings(plan: Plan, row: FoldedRow, fixes: tuple[Fix, ...]) -> Iterator[Remedy]:
    for kind, alike in groupby((fix for fix in fixes if fix.op), key=lambda fix: fix.kind):
        options = tuple(Option(fix.label, rule) for fix in alike if (rule := _rule_for(plan, row, fix.op, FINE)))
        if len(options) > 1:
            yield Remedy(kind, options, "Each of these gives the right shape. Which one is meant?")
        elif options:
            yield Remedy(options[0].label, options)


def _rule_for(plan: Plan, row: FoldedRow, op: str, wanted: tuple[str, ...]) -> str:
    """The shortest rule that applies `op` to the row and to those with the same fault, and to no other."""
    template = template_of(row)
    segments = template.split(".")
    tails = [".".join(segments[-count:]) for count in range(2, len(segments) + 1) if segments[-count] != "#"]
    whole = f"^{pattern_for(template)}$"
    # No shape confirms a drop, so it stays with the template that the user clicked.
    allowed = {template} if op == "drop" else {template_of(each) for each in plan.folded if each.status == row.status}
    of_this_shape = f"{whole} | where shape=[{','.join(map(str, row.shape or ()))}]"
    for pattern in [*map(pattern_for, tails), whole, of_this_shape, f"^{quote(row.example)}$"]:
        trial = try_rule(plan, f"{pattern} | {op}")
        if not trial or trial.does_harm or not trial.touched:
            continue
        if all(each.status in wanted and template_of(each) in allowed for each in trial.touched):
            return trial.rule
    return ""


def _fusions_nearby(plan: Plan, key: str, shape: Shape) -> list[Remedy]:
    """Splits into, or joins with, the missing keys of the same module: `attn.qkv` beside `attn.q`."""
    neighbours = (
        (found[1], row.target_shape)
        for row in plan.folded
        if row.status == "missing" and row.target_shape is not None and (found := neighbour(plan, row, key))
    )
    for target_key, target_shape in islice(neighbours, _MAX_NEIGHBOURS):
        if remedies := list(fusion_remedies(plan, key, shape, target_key, target_shape)):
            return remedies
    return []
