"""Layers that the rules put in another order. Every shape still fits, since layers are alike."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine.columns import Rows, first_rows, identify
from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group
from ckpt_widgets.plan.engine.numbering import numbers_label, result_numbers
from ckpt_widgets.plan.engine.status import UNEXPECTED
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints.base import Notice, Result
from ckpt_widgets.rules import Capture, Formula, captures_in, walk
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.patterns import SLOT
from ckpt_widgets.rules.templates import CompiledTemplate

_MOST_NAME_VARIANTS = 4  # w1, w2 and w3 are three names, which may come in any order


def reordered_layers(table: Table, results: list[Result]) -> Iterator[Notice]:
    """Shifts, gaps, flattenings and reversals keep neighbours in line, and pass."""
    families: dict[tuple[str, str], list[Group]] = {}
    for group, status, _ in results:
        if group.numbers and status != UNEXPECTED:
            families.setdefault((table.source.group_at(group.order[0]).template, group.template), []).append(group)
    starts = dict(zip(table.verdict.groups, table.verdict.starts.tolist(), strict=False))
    renaming = {step.rule.line: step.rule for step in table.steps if step.rule.template}
    shuffled = []
    for (old_template, new_template), groups in families.items():
        if sum(group.count for group in groups) < 3 or _cannot_mix(table, groups, renaming):
            continue
        ids = np.concatenate([np.arange(starts[group], starts[group] + group.count) for group in groups])
        if _is_shuffled(table, ids, old_template, new_template):
            shuffled.append((groups, ids))
    if shuffled:
        names = listed(dict.fromkeys(groups[0].label(table.codes) for groups, _ in shuffled))
        message = (
            f"The layers of {names} change order ({numbers_label(table, shuffled[0][1])}). "
            "No shape can show that this is wrong, so check the numbers in the rules."
        )
        yield Notice("reordered", message, groups=tuple(group for groups, _ in shuffled for group in groups))


def _cannot_mix(table: Table, groups: list[Group], renaming: dict[int, CompiledRule]) -> bool:
    """The usual cases, told without looking at the keys."""
    if all(_keeps_numbers(table, group) for group in groups):
        return True
    ways = {(table.source.group_at(each.order[0]), tuple(filter(renaming.get, each.lines))) for each in groups}
    if len(ways) > 1 or any(group.origin and group.origin.line == HOOK_LINE for group in groups):
        return False
    rules = [renaming[line] for line in ways.pop()[1]]
    spells_numbers = len(groups) > 1 and any(rule.pattern.signature for rule in rules)
    return not spells_numbers and not any(_may_turn(rule.template) for rule in rules if rule.template)


@lru_cache(maxsize=4096)
def _may_turn(template: CompiledTemplate) -> bool:
    """A formula only rises or only falls, unless it takes a remainder or reads a number twice."""
    for formula in (part for choice in template.choices for part in choice if isinstance(part, Formula)):
        nodes = list(walk(formula))
        reads_twice = sum(isinstance(node, Capture) for node in nodes) > len(captures_in(formula))
        if reads_twice or any(isinstance(node, Formula) and node.sign == "%" for node in nodes):
            return True
    return False


def _keeps_numbers(table: Table, group: Group) -> bool:
    """Whether no rule has touched the source's columns, or parted its rows."""
    old = table.source.group_at(group.order[0]).numbers
    varying = [column for column in old if not isinstance(column, int)]
    return bool(varying) and all(any(column is new for new in group.numbers) for column in varying)


def _is_shuffled(table: Table, ids: Rows, old_template: str, new_template: str) -> bool:
    new = result_numbers(table, ids)
    # A key that was copied or unstacked counts where it first lands.
    rising = np.lexsort(new.T[::-1])
    rows = rising[first_rows(identify([table.places[ids[rising]]], len(ids)))]
    old, new = table.source.numbers[table.places[ids[rows]], : old_template.count(SLOT)], new[rows]
    counts = _counts_layers(new_template, new)
    for slot in np.flatnonzero(_counts_layers(old_template, old)):
        lines = identify([*np.delete(old, slot, axis=1).T, *new.T[~counts]], len(rows))
        order = np.lexsort([old[:, slot], lines])
        columns = new[order][:, counts].T
        # Both k -> (k//2, k%2) and k -> (k%2, k//2) keep the order.
        if _turns(lines[order], columns) and _turns(lines[order], columns[::-1]):
            return True
    return False


def _counts_layers(template: str, numbers: np.ndarray) -> np.ndarray:
    """For each slot, whether its numbers count layers, and are not just part of a name."""
    segments, counts = template.split("."), list[bool]()
    for position, segment in enumerate(segments):
        below = len(segments) - position - 1
        for _ in range(segment.count(SLOT)):
            is_long = below and len(np.unique(numbers[:, len(counts)])) > _MOST_NAME_VARIANTS
            counts.append(bool(segment == SLOT or below > 1 or is_long))
    return np.array(counts, bool)


def _turns(lines: np.ndarray, columns: np.ndarray) -> bool:
    """Whether a column both rises and falls along one line, while the columns before it stand still."""
    continues = np.diff(lines) == 0
    for column in columns:
        steps, stretches = np.diff(column), np.cumsum(~continues)
        if np.isin(stretches[continues & (steps > 0)], stretches[continues & (steps < 0)]).any():
            return True
        continues &= steps == 0
    return False
