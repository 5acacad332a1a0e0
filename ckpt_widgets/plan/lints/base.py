"""What a plan lets through but should say, and what the checks share."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group
from ckpt_widgets.plan.engine.status import HIDDEN
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.hooks import Hooked
from ckpt_widgets.rules import Choices, Name, Pattern, Rule, print_rule
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.proposal import Proposal

_MOST_KEYS_IN_A_RULE = 64


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str
    line: int = 0
    level: str = "warning"  # a "note" has no evidence of a fault behind it, and raises no Python warning
    fix: Proposal | None = None
    groups: tuple[Group, ...] = field(default=(), repr=False, compare=False)  # the rows whose hint repeats it


class Result(NamedTuple):
    """A group that comes out of the plan, with the status and the target position (or -1) of its first row."""

    group: Group
    status: int
    target: int

    @property
    def is_hooked(self) -> bool:
        return any(isinstance(op, Hooked) for _, op in self.group.ops)


def results_of(table: Table) -> list[Result]:
    verdict = table.verdict
    firsts = verdict.starts[:-1]
    rows = map(Result, verdict.groups, verdict.status[firsts].tolist(), verdict.target[firsts].tolist())
    return [row for row in rows if row.status != HIDDEN and not (row.group.fault or row.group.is_dropped)]


def added_ops(table: Table, groups: list[Group], op: Op) -> Iterator[tuple[str, Proposal | None, tuple[Group, ...]]]:
    """For each template among the groups: its label, a rule that applies `op` to just them, and those groups."""
    if not groups:
        return
    codes, chosen = table.codes, set(groups)
    seen = {group: _before_hooks(group) for group in table.verdict.groups if not group.is_dropped}
    templates = {seen[group].template for group in groups}
    taken = {each.label(codes) for group, each in seen.items() if each.template in templates and group not in chosen}
    by_label: dict[str, list[Group]] = {}
    for group in groups:
        by_label.setdefault(seen[group].label(codes), []).append(group)
    for label, members in by_label.items():
        count = sum(group.count for group in members)
        if count > 1 and label not in taken:
            yield label, _proposal(Name.numbered(label), op), tuple(members)
        elif count > _MOST_KEYS_IN_A_RULE:  # other keys have this template, and these are too many to list
            yield label, None, tuple(members)
        else:
            keys = [key for group in members for key in seen[group].keys(codes)]
            fix = _proposal(Name(Choices(tuple(map(Name.key, keys)))), op)
            yield keys[0] if count == 1 else label, fix, tuple(members)


def _proposal(name: Name, op: Op) -> Proposal:
    return Proposal(str(op), print_rule(Rule(Pattern.whole(name), ops=[op])))


def _before_hooks(group: Group) -> Group:
    """The group under the names that a rule at the end of the text would see."""
    while (origin := group.origin) and (origin.line == HOOK_LINE or getattr(origin.op, "takes_key", False)):
        group = origin.inputs[0] if origin.rows is None else origin.inputs[0].take(origin.rows[:, 0])
    return group
