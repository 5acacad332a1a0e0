"""The rules for the way back. Each rule is undone on its own, and each answer is planned before it is believed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ckpt_widgets.assist.formulas import fit
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.plan import Change, Plan
from ckpt_widgets.rules import (
    SHAPE,
    Capture,
    Compare,
    Formula,
    Name,
    Pattern,
    Regex,
    Rule,
    Value,
    captures_in,
    compute,
    print_rule,
    print_rules,
)
from ckpt_widgets.rules.ops.base import Copy, Cut, Drop, NoInverseError, OpError
from ckpt_widgets.rules.ops.parts import Unstack

_MOST_LINES = 1000
_ASIDE = "~"  # a prefix under which keys wait, so that no later line of a draft takes them for its own


def inverse_rules(plan: Plan) -> str:
    for name, hook in (("source2target_rule", plan.hooks.rename), ("transfer_weight", plan.hooks.transfer)):
        if hook:
            raise CheckpointError(f"The hook {name} is Python code, and has no inverse. Write it as rules.")
    if row := next((row for row in plan.folded if row.status in ("error", "collision")), None):
        where = " and ".join(f"line {line}" for line in row.rules)
        raise CheckpointError(
            f"There is no inverse while {row.example} has the status {row.status} ({where}). {row.hint}"
        )
    rules: list[Rule] = []
    for change in plan.changes():
        try:
            rules[:0] = _undo(change)
        except NoInverseError as error:
            raise CheckpointError(f"Line {change.line} has no inverse ({print_rule(change.rule)}): {error}.") from None
    added = [Pattern.whole(Name.key(key)) for key in plan.unstored_keys]
    return print_rules([*(Rule(pattern, ops=[Drop()], comment="a tie filled it") for pattern in added), *rules])


def _undo(change: Change) -> list[Rule]:
    change.check_reversible()
    for draft in _drafts(change):
        if (rules := change.undone_by(draft)) is not None:
            return rules
    raise NoInverseError(f"no rules were found that lead back to exactly the keys and shapes of {listed(change.keys)}")


def _drafts(change: Change) -> Iterator[list[Rule]]:
    """From the shortest to the most exact."""
    if len(change.ways_back) == 1 and (turned := _turned_round(change.rule)):
        turned = replace(turned, ops=change.ways_back[0])
        yield [replace(turned, where=change.rule.where)]
        yield [turned]
    is_copy = change.rule.has(Copy)
    is_cut = is_copy or any(isinstance(op, Cut) and not isinstance(op, Unstack) for op in change.rule.ops)
    for is_exact, tests_shape in ((False, False), (False, not is_cut), (True, False)):
        rules = dict.fromkeys(
            Rule(
                Pattern.whole(Name.one_of(move.new_keys)),
                Name.one_of(move.new_keys if is_copy else move.old_keys),
                move.way_back,
                [Compare(SHAPE, "=", move.shape)] if tests_shape else [],
            )
            for move in change.moves(is_exact=is_exact, limit=_MOST_LINES + 1)
        )
        if len(rules) <= _MOST_LINES:
            yield [replace(rule, template=None) if _keeps_name(rule) else rule for rule in rules if _acts(rule)]
            aside = [replace(rule, template=Name.dotted([_ASIDE, rule.template or ""])) for rule in rules]
            yield [*aside, Rule(Pattern(Name(_ASIDE), at_start=True), Name())]


def _keeps_name(rule: Rule) -> bool:
    return isinstance(rule.pattern, Pattern) and rule.pattern.name == rule.template


def _acts(rule: Rule) -> bool:
    return bool(rule.ops) or not _keeps_name(rule)


def _turned_round(rule: Rule) -> Rule | None:
    """The rule's two sides changed over, with its arithmetic undone."""
    if rule.template is None:
        return Rule(rule.pattern)
    if isinstance(rule.pattern, Regex):
        return None
    forward: dict[object, Value] = {}
    backward: dict[object, Value] = {}
    for part in (part for name in rule.template.spellings for part in name.parts if isinstance(part, Formula)):
        captures = captures_in(part)
        if len(captures) != 1 or (solved := _solved(part, captures[0])) is None:
            return None
        forward[part], backward[captures[0]] = captures[0], solved
    pattern = replace(rule.pattern, name=_substituted(rule.template, forward))
    return Rule(pattern, None if rule.has(Copy) else _substituted(rule.pattern.name, backward))


def _substituted(name: Name, values: dict[object, Value]) -> Name:
    return Name.one_of([Name(*(values.get(part, part) for part in each.parts)) for each in name.spellings])


def _solved(formula: Formula, capture: Capture) -> Value | None:
    """The arithmetic that seems to give the capture back."""
    for olds in (range(1000, 1008), range(2)):  # far out, i-1 is not negative; near 0, 3-i is not
        try:
            news = np.array([compute(formula, {capture.name: old}) for old in olds], np.int64)
        except (OpError, OverflowError):
            continue
        fitted = fit(news[:, None], np.array(olds)[:, None])
        return fitted[0].tree({0: capture}) if fitted else None
    return None
