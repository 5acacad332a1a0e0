"""From a pairing of keys to the rule for all their siblings. The planner judges every candidate."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ckpt_widgets.assist.fixes.pairing import Family, Pairing, pairings
from ckpt_widgets.assist.shapes.solver import Ops
from ckpt_widgets.assist.writing.drafts import Draft, columns_in, is_bare_number
from ckpt_widgets.assist.writing.names import shared_length
from ckpt_widgets.assist.writing.trees import rule_of
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.templates import fold_digits
from ckpt_widgets.plan.plan import FITTING, Plan
from ckpt_widgets.rules import Rule, RuleError, print_rule, print_rules

LOOSE = ("unexpected", "shape_mismatch")  # tensors that have no place yet
UNFILLED = ("missing", "shape_mismatch")  # places that have no tensor yet


class Trial:
    """A plan with more rules at its end. If they cannot run, it stays as it was."""

    def __init__(self, before: Plan, rules: Sequence[Rule]) -> None:
        self.before, self.rules, self.text = before, rules, "\n".join(map(print_rule, rules))
        try:
            self.after = before.with_rules(print_rules(rules, after=before.text), wait=False)
        except RuleError:
            self.after = before
        self.lines = set(self.after.rules) - set(before.rules)
        self.matches = sum(self.after.matches[line] for line in self.lines)

    @property
    def merit(self) -> tuple[int, int, int]:
        """More target keys reached, then more of them with the right shape, then fewer keys touched."""
        return -self.after.counts["missing"], self.after.coverage[0], -self.matches

    @property
    def does_harm(self) -> bool:
        return does_harm(self.before, self.after)

    @property
    def fills_a_gap(self) -> bool:
        before, after = self.before, self.after
        is_better = after.counts["missing"] < before.counts["missing"] or after.coverage > before.coverage
        return is_better and not self.does_harm


def does_harm(before: Plan, after: Plan) -> bool:
    """Whether a target key that was fine is empty or spoilt, or there is a new error."""
    grew = any(after.counts[status] > before.counts[status] for status in ("error", "collision"))
    return grew or bool(_fine_templates(before) - _fine_templates(after))


def pairings_in(plan: Plan, source_key: str, target_key: str, *, families: bool = False) -> list[Pairing]:
    """`source_key` is a key as the rules so far have left it."""
    sources, targets = _siblings(plan, source_key, of_target=False), _siblings(plan, target_key, of_target=True)
    return pairings(Family(source_key, sources, is_folded=families), Family(target_key, targets, is_folded=families))


def general_rules(plan: Plan, pairing: Pairing, ops: Ops = (), edit: Callable[[Draft], Draft] = replace) -> Trial:
    """The pairing as rules, each with `ops`. `edit` changes each draft first."""
    for bounded in (False, True):
        rules: list[Rule] = []
        for draft in pairing.drafts(bounded=bounded):
            rules += _general_rule(Trial(plan, rules).after if rules else plan, edit(draft), ops).rules
        if not (trial := Trial(plan, rules)).does_harm:
            break
    return trial


def _general_rule(plan: Plan, exact: Draft, ops: Ops) -> Trial:
    """As wide as fills more of the target, and as short as touches no further key."""
    best, widest = Trial(plan, [rule_of([exact], ops)]), exact
    for draft in filter(_is_complete, _without_shared_end(exact)):
        trial = Trial(plan, [rule_of([draft], ops)])
        if trial.matches and trial.merit >= best.merit and not trial.does_harm:
            best, widest = trial, draft
    # Never wider at the front: an encoder's `norm2` and a decoder's often go to different places of one shape.
    for draft in filter(_is_complete, _without_shared_start(widest)):
        trial = Trial(plan, [rule_of([draft], ops)])
        if trial.matches == best.matches and trial.after.counts == best.after.counts:
            return trial
    return best


def _without_shared_end(draft: Draft) -> Iterator[Draft]:
    for cut in range(1, shared_length([draft.pattern[::-1], draft.template[::-1]]) + 1):
        yield replace(draft, pattern=draft.pattern[:-cut], template=draft.template[:-cut], at_end=False)


def _without_shared_start(draft: Draft) -> Iterator[Draft]:
    """The shortest first. A pattern that starts with a bare number says nothing to its reader."""
    pattern, template = draft.pattern, draft.template
    for cut in reversed(range(min(shared_length([pattern, template]) + 1, len(pattern), len(template)))):
        for at_end in () if is_bare_number(pattern[cut]) else dict.fromkeys([False, draft.at_end]):
            yield replace(draft, pattern=pattern[cut:], template=template[cut:], at_start=False, at_end=at_end)


def _is_complete(draft: Draft) -> bool:
    """Whether it still captures each number that it reads."""
    return {*columns_in(draft.template), *(limit.subject for limit in draft.limits)} <= set(draft.captures)


def _siblings(plan: Plan, key: str, *, of_target: bool) -> dict[str, Shape]:
    """The unmatched keys of one side that differ from `key` in their numbers alone."""
    statuses, wanted, found = UNFILLED if of_target else LOOSE, fold_digits(key), dict[str, Shape]()
    for row in plan.folded:
        if row.status in statuses and fold_digits(row.example) == wanted:
            found.update(dict.fromkeys(row.keys(), (row.target_shape if of_target else row.shape) or ()))
    if key not in found:
        raise CheckpointError(f"{key} is no longer unmatched. Pick the two keys again.")
    return found


def _fine_templates(plan: Plan) -> Counter[str]:
    counts: Counter[str] = Counter()
    for row in plan.folded:
        if row.status in FITTING:
            counts[fold_digits(row.example)] += row.count
    return counts
