"""What one rule did, apart from all others, and whether some rules undo it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.engine.columns import partition
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.matching import Hit, distinct_captures
from ckpt_widgets.plan.engine.running import Run, Step
from ckpt_widgets.plan.engine.sides import KeyIndex
from ckpt_widgets.plan.undoing import Undo, check_ops, check_values, undo_ops
from ckpt_widgets.rules import (
    Capture,
    Formula,
    Name,
    Pattern,
    Quoted,
    Rule,
    RuleError,
    Value,
    captures_in,
    compute,
    number_captures,
    print_rules,
    walk,
)
from ckpt_widgets.rules.compiled import compile_rules
from ckpt_widgets.rules.ops.base import Copy, Cut, Join, NoInverseError, Op
from ckpt_widgets.rules.ops.parts import Stack, Unstack
from ckpt_widgets.rules.patterns import SLOT, Match, Text
from ckpt_widgets.rules.templates import Filled, Slot, compile_template, fill


class Move(NamedTuple):
    """Keys that the rule treated alike, as whole names. Several names are the parts of a cut or a join."""

    old_keys: list[Name]
    new_keys: list[Name]
    way_back: tuple[Op, ...]
    shape: Shape  # of what the rule made


class Change:
    def __init__(self, run: Run, step: Step, before: Sequence[Group]) -> None:
        self.line, self.rule = step.rule.line, step.rule.tree
        self._run, self._step, self._before = run, step, _as_sources(before)

    @property
    def keys(self) -> list[str]:
        """Examples of those that it acted on."""
        return [hit.group.key(self._run.source.codes) for hit in self._forward.hits]

    @property
    def ways_back(self) -> list[tuple[Op, ...]]:
        """The ops that undo its ops. There are several ways where sizes differ among its tensors."""
        return list(dict.fromkeys(self._undo.ops))

    def check_reversible(self) -> None:
        """Raises `NoInverseError` if it loses anything. For arithmetic, this reads the values."""
        check_ops(self.rule)
        check_values(self._step, self._run.source)

    def moves(self, *, is_exact: bool, limit: int) -> Iterator[Move]:
        """Unless `is_exact`, a number that came through as it was is a capture. `limit` is for each template."""
        for hit in self._forward.hits:
            yield from self._moves(hit, is_exact, limit)

    def undone_by(self, rules: Sequence[Rule]) -> list[Rule] | None:
        """Those of the rules that act, if each key gets its old name and shape back from its own parts."""
        after = self._forward.groups
        groups, useful = _as_sources(after), []
        try:
            compiled = compile_rules(print_rules(rules))
            run = replace(self._run, rules=compiled, target=None)
            for rule in compiled:
                with run.source.codes.lock:
                    step = run.step(rule, groups)
                groups = step.groups
                if step.hits:
                    useful.append(rule.tree)
        except RuleError:
            return None
        return useful if _leads_back(self._before, after, [each for each in groups if not each.is_dropped]) else None

    @cached_property
    def _forward(self) -> Step:
        with self._run.source.codes.lock:
            return self._run.step(self._step.rule, self._before)

    @cached_property
    def _undo(self) -> Undo:
        return undo_ops(self._forward, sum(group.count for group in self._before))

    def _moves(self, hit: Hit, is_exact: bool, limit: int) -> Iterator[Move]:
        group, codes, undo = hit.group, self._run.source.codes, self._undo
        match, stacked = self._stacked_slots(hit)
        olds, news = self._names(group, match)
        formulas = [slot for name in news for slot in name.slots if isinstance(slot, Formula)]
        used = [capture.name for capture in captures_in(tuple(formulas))]
        read = {slot for name, text in match.captures if name in used for slot in text.slots}
        if read & stacked.keys():
            raise NoInverseError("it does arithmetic on the number that it unstacks. Give that a line of its own")
        free = set() if is_exact else set.intersection(*({*name.slots} for name in news)) - read
        fixed = [column for slot, column in enumerate(group.numbers) if slot not in free and slot not in stacked]
        for rows in partition([undo.ids[group.order], *fixed], group.count)[:limit]:
            unused = (capture for capture in number_captures() if capture not in stacked.values())
            values: dict[Slot, Value] = dict(stacked)
            for slot, column in enumerate(group.numbers):
                if slot not in stacked:
                    is_free = slot in free and not isinstance(column, int)
                    values[slot] = next(unused) if is_free else codes.at(column, rows[0])
            (captured,) = distinct_captures(Hit(group.take(rows[:1]), match), used, codes)[1]
            values |= {formula: compute(formula, captured) for formula in formulas}
            way = undo.ids[group.order[rows[0]]]
            old_keys, new_keys = ([_spelled(name, values) for name in names] for names in (olds, news))
            yield Move(old_keys, new_keys, undo.ops[way], undo.shapes[way])

    def _stacked_slots(self, hit: Hit) -> tuple[Match, dict[Slot, Capture]]:
        """The match with the numbers that unstack adds, and the slots of those and of the ones that stack takes."""
        captures, added = dict(hit.match.captures), len(hit.group.numbers)
        slots: dict[Slot, Capture] = {}
        for op in self.rule.ops:
            if isinstance(op, Unstack):
                captures[op.name], added = Text(SLOT, (added,)), added + 1
            if isinstance(op, Stack | Unstack):
                slots[captures[op.name].slots[0]] = Capture(op.name)
        return hit.match._replace(captures=tuple(captures.items())), slots

    def _names(self, group: Group, match: Match) -> tuple[list[Filled], list[Filled]]:
        """The old keys and the new ones."""
        rule, template = self.rule, self._step.rule.template
        olds = news = [Filled(group.template, tuple(range(len(group.numbers))))]
        by_list = [op for op in rule.ops if not isinstance(op, Stack | Unstack)]
        if template:
            is_cut = any(isinstance(op, Cut | Copy) for op in by_list)
            choices = range(len(template.choices)) if is_cut else [match.choice]
            news = [fill(template, match._replace(choice=choice)) for choice in choices]
        if isinstance(rule.pattern, Pattern) and any(isinstance(op, Join) for op in by_list):
            if any(isinstance(node, Capture) and not node.name for node in walk(rule.pattern)):
                raise NoInverseError("it joins keys through a capture with no name. Name it")
            parts = compile_template(rule.pattern.name, after_regex=False)
            olds = [fill(parts, match._replace(choice=choice)) for choice in range(len(parts.choices))]
        return olds, news


def _spelled(name: Filled, values: dict[Slot, Value]) -> Name:
    numbers = iter(values.get(slot, slot) for slot in name.slots)
    segments = []
    for segment in name.template.split("."):
        first, *rest = segment.split(SLOT)
        segments.append(Name(first, *(Name(next(numbers), text) for text in rest)) if segment else Name(Quoted("")))
    return Name.dotted(segments)


def _starts(groups: Sequence[Group]) -> np.ndarray:
    return np.cumsum([0, *(group.count for group in groups)])


def _as_sources(groups: Sequence[Group]) -> list[Group]:
    """The same keys with no history, numbered in turn."""
    real = [group for group in groups if not group.role.is_implied]
    return [
        Group(group.template, group.numbers, group.spec, np.arange(start, start + group.count))
        for group, start in zip(real, _starts(real), strict=False)
    ]


def _leads_back(before: list[Group], after: list[Group], back: list[Group]) -> bool:
    """`after` was made from `before`, and `back` from `after`."""
    size, ids = _starts(before)[-1], KeyIndex(before).identify(back)
    if any(group.fault for group in back) or not np.array_equal(np.sort(ids), np.arange(size)):
        return False
    old_groups = np.repeat(np.arange(len(before)), [group.count for group in before])
    had_ops = np.repeat([bool(group.ops) for group in after], [group.count for group in after])
    links = []  # each is a row of `after` and a row of `before`, as one number
    for group, old in zip(back, np.split(ids, _starts(back)[1:]), strict=False):
        parts = group.sources(np.arange(group.count))
        is_alike = all(before[number].spec == group.spec for number in np.unique(old_groups[old]))
        if not is_alike or (had_ops[parts] != bool(group.ops)).any():
            return False
        links.append((parts * size + old[:, None]).reshape(-1))
    made = [
        (np.arange(start, start + group.count)[:, None] * size + group.sources(np.arange(group.count))).reshape(-1)
        for group, start in zip(after, _starts(after), strict=False)
    ]
    return bool(np.isin(np.concatenate(links), np.concatenate(made)).all())
