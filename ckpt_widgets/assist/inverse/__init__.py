"""The rules for the way back. Each rule is undone on its own, and each answer is planned before it is believed."""

from collections.abc import Sequence

import numpy as np

from ckpt_widgets.assist.inverse.drafts import drafts
from ckpt_widgets.assist.inverse.undoing import check_ops, check_values, undo_ops
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.hooking import HookRun
from ckpt_widgets.plan.engine.running import Run, Step
from ckpt_widgets.plan.engine.sides import KeyIndex
from ckpt_widgets.plan.engine.status import COLLISION, HIDDEN
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.ops.base import NoInverseError
from ckpt_widgets.rules.syntax import RuleError, parse
from ckpt_widgets.rules.writing import quote


def inverse_rules(plan: Plan) -> str:
    planner, source = plan.planner, plan.planner.source_side
    hooks = {"source2target_rule": planner.hooks.rename, "transfer_weight": planner.hooks.transfer}
    if names := [name for name, hook in hooks.items() if hook]:
        raise CheckpointError(f"The hook {names[0]} is Python code, and has no inverse. Write it as rules.")
    if len(bad := np.flatnonzero(plan.verdict.status <= COLLISION)):
        row = plan.row(bad[0])
        where = " and ".join(f"line {line}" for line in row.rules)
        raise CheckpointError(f"There is no inverse while {row.key} has the status {row.status} ({where}). {row.hint}")
    run = Run(
        [step.rule for step in plan.steps], source, planner.target_side, planner.index, Hooks(), HookRun(source, {})
    )
    lines: list[str] = []
    for step, before in zip(plan.steps, [source.groups, *(step.groups for step in plan.steps)], strict=False):
        try:
            lines[:0] = _undo(run, step, before)
        except NoInverseError as error:
            rule = step.rule
            raise CheckpointError(f"Line {rule.line} has no inverse ({rule.text.strip()}): {error}.") from None
    return "".join(f"{line}\n" for line in [*_drops_of_added_keys(plan), *lines])


def _drops_of_added_keys(plan: Plan) -> list[str]:
    verdict = plan.verdict
    implied = [
        row
        for group, start in zip(verdict.groups, verdict.starts.tolist(), strict=False)
        for row in range(start, start + group.count * group.role.is_implied)
        if verdict.status[row] != HIDDEN and not group.is_dropped
    ]
    return [f"^{quote(key)}$ | drop  # a tie filled it" for key in plan.keys([*verdict.filler, *implied])]


def _undo(run: Run, step: Step, groups: list[Group]) -> list[str]:
    if all(hit.group.role.is_implied for hit in step.hits):
        return []
    before = _as_sources(groups)
    check_ops(step.rule)
    check_values(step, run.source)
    forward = run.step(step.rule, before)
    for draft in drafts(forward, undo_ops(forward, _size(before)), run.source.codes):
        if (lines := _checked(run, draft, before, forward.groups)) is not None:
            return lines
    keys = listed(hit.group.key(run.source.codes) for hit in forward.hits)
    raise NoInverseError(f"no rules were found that lead back to exactly the keys and shapes of {keys}")


def _size(groups: Sequence[Group]) -> int:
    return sum(group.count for group in groups)


def _as_sources(groups: Sequence[Group]) -> list[Group]:
    """The same keys with no history, numbered in turn."""
    real = [group for group in groups if not group.role.is_implied]
    starts = np.cumsum([0, *(group.count for group in real)])
    return [
        Group(group.template, group.numbers, group.spec, np.arange(start, start + group.count))
        for group, start in zip(real, starts, strict=False)
    ]


def _checked(run: Run, draft: list[str], before: list[Group], after: list[Group]) -> list[str] | None:
    """The lines of the draft that do something, if each key gets its old name and shape back from its own parts."""
    groups, useful = _as_sources(after), []
    try:
        rules = parse("\n".join(draft))
        for rule in rules:
            step = Run(rules, run.source, None, run.index, run.hooks, run.hook_run).step(rule, groups)
            groups = step.groups
            useful += [rule.text] if step.hits else []
    except RuleError:
        return None
    back, size = [group for group in groups if not group.is_dropped], _size(before)
    ids = KeyIndex(before).identify(back)
    if any(group.fault for group in back) or not np.array_equal(np.sort(ids), np.arange(size)):
        return None
    specs = [group.spec for group in before]
    spec_ids = np.repeat(np.arange(len(before)), [group.count for group in before])
    had_ops = np.repeat([bool(group.ops) for group in after], [group.count for group in after])
    links = []
    for group, old in zip(back, np.split(ids, np.cumsum([group.count for group in back])), strict=False):
        parts = group.sources(np.arange(group.count))
        is_alike = all(specs[number] == group.spec for number in np.unique(spec_ids[old]))
        if not is_alike or (had_ops[parts] != bool(group.ops)).any():
            return None
        links.append((parts * size + old[:, None]).reshape(-1))
    made = [
        (np.arange(start, start + group.count)[:, None] * size + group.sources(np.arange(group.count))).reshape(-1)
        for group, start in zip(after, np.cumsum([0, *(group.count for group in after)]), strict=False)
    ]
    return useful if np.isin(np.concatenate(links), np.concatenate(made)).all() else None
