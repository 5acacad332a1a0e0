"""From one pair of keys to the rule for all their siblings. The planner judges every candidate."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ckpt_widgets.assist.fixes.pairing import Pairing, pair_keys, skeleton
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.syntax import RuleError

_BARE_NUMBER = re.compile(r"[0-9]+|\{\w+\}")

FINE = ("ok", "dtype_mismatch")
LOOSE = ("unexpected", "shape_mismatch")  # tensors that have no place yet
UNFILLED = ("missing", "shape_mismatch")  # places that have no tensor yet


def appended(text: str, lines: str) -> str:
    return text + ("\n" if text and not text.endswith("\n") else "") + lines + "\n"


class Trial:
    """A plan with one more rule at its end."""

    def __init__(self, before: Plan, rule: str) -> None:
        text = appended(before.text, rule)
        self.rule, self.line = rule, text.count("\n")
        self.before, self.after = before, before.planner.plan(text, wait=False)
        self.matches = self.after.matches[self.line]
        self.touched = [row for row in self.after.folded if self.line in row.rules]

    @property
    def merit(self) -> tuple[int, int]:
        """More target keys reached, then more of them with the right shape."""
        counts = self.after.counts
        return -counts["missing"], sum(counts[status] for status in FINE)

    @property
    def does_harm(self) -> bool:
        """Whether it empties or spoils a target key that was fine, or adds an error."""
        grew = any(self.after.counts[status] > self.before.counts[status] for status in ("error", "collision"))
        return grew or bool(_fine_templates(self.before) - _fine_templates(self.after))


def try_rule(plan: Plan, rule: str) -> Trial | None:
    try:
        return Trial(plan, rule)
    except RuleError:  # a shortened pattern that lost a capture which the rest of the line needs
        return None


def sibling_shapes(plan: Plan, key: str, statuses: tuple[str, ...], *, of_target: bool) -> dict[str, Shape]:
    """The keys of these statuses that differ from `key` in their numbers alone."""
    wanted = skeleton(key)
    return {
        sibling: (row.target_shape if of_target else row.shape) or ()
        for row in plan.folded
        if row.status in statuses and skeleton(row.example) == wanted
        for sibling in plan.keys(row.rows)
    }


def pairing_in(plan: Plan, source_key: str, target_key: str) -> Pairing:
    """`source_key` is a key as the rules so far have left it."""
    sources = sibling_shapes(plan, source_key, LOOSE, of_target=False)
    targets = sibling_shapes(plan, target_key, UNFILLED, of_target=True)
    for key, unmatched in ((source_key, sources), (target_key, targets)):
        if key not in unmatched:
            raise CheckpointError(f"{key} is no longer unmatched. Pick the two keys again.")
    return pair_keys(source_key, target_key, sources, targets)


def general_rule(plan: Plan, pairing: Pairing, ops: str = "") -> Trial:
    """The pairing as a rule: as wide as fills more of the target, and as short as touches no further key."""
    pattern, template = pairing.pattern, pairing.template
    tail = (f" | where {' and '.join(pairing.conditions)}" if pairing.conditions else "") + (ops and f" | {ops}")
    exact = Trial(plan, f"^{'.'.join(pattern)}$ -> {'.'.join(template)}{tail}")
    if exact.does_harm and pairing.bounds:
        return general_rule(plan, replace(pairing, conditions=pairing.bounds, bounds=()), ops)
    best, kept = exact, (pattern, template, "$")
    for start, new_start in _without_shared_end(pattern, template):
        trial = try_rule(plan, f"^{'.'.join(start)} -> {'.'.join(new_start)}".rstrip() + tail)
        if trial and not trial.does_harm and (trial.merit, -trial.matches) >= (best.merit, -best.matches):
            best, kept = trial, (start, new_start, "")
    # Never wider at the front: an encoder's `norm2` and a decoder's often go to different places of one shape.
    pattern, template, end = kept
    for cut in reversed(range(min(_shared_start(pattern, template) + 1, len(pattern), len(template)))):
        if _BARE_NUMBER.fullmatch(pattern[cut]):
            continue  # a pattern that starts with a bare number says nothing to its reader
        for anchor in dict.fromkeys(["", end]):
            trial = try_rule(plan, f"{'.'.join(pattern[cut:])}{anchor} -> {'.'.join(template[cut:])}{tail}")
            if trial and (trial.matches, trial.after.counts) == (best.matches, best.after.counts):
                return trial
    return best


def _without_shared_end(pattern: tuple[str, ...], template: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], ...]]:
    for cut in range(1, _shared_start(pattern[::-1], template[::-1]) + 1):
        yield pattern[:-cut], template[:-cut]


def _shared_start(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((position for position, (own, other) in pairs if own != other), min(len(first), len(second)))


def _fine_templates(plan: Plan) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row in plan.folded:
        if row.status in FINE:
            counts[skeleton(row.example)] += row.count
    return counts
