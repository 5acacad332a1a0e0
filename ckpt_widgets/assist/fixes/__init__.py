"""The rules that a click in the editor writes. Each is planned before it is offered."""

from ckpt_widgets.assist.fixes.fusions import fusions
from ckpt_widgets.assist.fixes.generalize import Trial, general_rules, pairings_in
from ckpt_widgets.assist.fixes.hooked import BeforeHook
from ckpt_widgets.assist.fixes.rows import fixes_for
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.plan.plan import FoldedRow, Plan
from ckpt_widgets.rules import Name, Pattern, Rule
from ckpt_widgets.rules.proposal import Proposal

_WHICH_NUMBERS = "Which numbers go together? Every answer gives shapes that fit."


def row_fixes(plan: Plan, row: FoldedRow, key: str) -> list[Proposal]:
    """What would fix `key`, and the other keys of its row along with it."""
    if row.status not in ("unexpected", "shape_mismatch", "dtype_mismatch"):
        return []
    if not plan.hooks.rename:
        return fixes_for(plan, row, key)
    view = BeforeHook(plan)
    found = view.plan.find(view.names.get(key, ""))
    return view.harmless(fixes_for(view.plan, found.folded, found.key)) if found else []


def pair_fixes(plan: Plan, source_key: str, target_key: str, *, families: bool = False) -> list[Proposal]:
    """The rule that takes one unmatched key to another, along with its siblings.

    With `families`, each key stands for all unmatched keys of its template, so the numbers that are whole segments
    count for nothing. Where the families can be paired in several ways, the proposal is a question.
    """
    if not plan.hooks.rename:
        found = _pair_fixes(plan, source_key, target_key, families)
    else:
        view = BeforeHook(plan)
        found = view.harmless(_pair_fixes(view.plan, view.name_of(source_key), view.name_of(target_key), families))
    if not found:
        raise CheckpointError(
            f"No rule at the end takes {source_key} to {target_key} without an error. "
            "Check that they belong together, or unfold them and pick two single keys."
        )
    return found


def _pair_fixes(plan: Plan, source_key: str, target_key: str, families: bool) -> list[Proposal]:
    pairings = pairings_in(plan, source_key, target_key, families=families)
    if found := fusions(plan, pairings):
        return found
    renames = [(each, general_rules(plan, each)) for each in pairings]
    options = [Proposal(pairing.label, trial.text) for pairing, trial in renames if trial.fills_a_gap]
    if len(options) > 1:
        return [Proposal("rename", question=_WHICH_NUMBERS, options=tuple(options))]
    if options:
        return [Proposal("rename", options[0].text)]
    exact = Trial(plan, [Rule(Pattern.whole(Name.key(source_key)), Name.key(target_key))])
    return [Proposal("rename", exact.text)] if exact.fills_a_gap and not families else []
