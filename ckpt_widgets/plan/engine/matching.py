"""The two ends of a rule on a group: finding the rows that it matches, and giving them their new names."""

import time
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckpt_widgets.plan.engine.columns import Column, Numbers, collapsed, first_rows, identify, numbered
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.hooks import Fault
from ckpt_widgets.rules import Formula, captures_in, compute, holds
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import OpError
from ckpt_widgets.rules.patterns import SLOT, Match, Text, match_key
from ckpt_widgets.rules.templates import fill

MAX_KEY_LENGTH = 4096
_RULE_SECONDS, _SECONDS_PER_SEARCH = 1.0, 0.0002


class Hit(NamedTuple):
    """Rows that a rule matches in the same way. Until the line ends, the group keeps its old template."""

    group: Group
    match: Match


class Matcher:
    def __init__(self, rule: CompiledRule, codes: Numbers) -> None:
        self._rule, self._codes = rule, codes
        self._signatures = np.empty(0, np.int64)
        self._seconds_left = _RULE_SECONDS

    def sort(self, groups: Sequence[Group]) -> tuple[list[Hit], list[Group]]:
        """The rows that the rule acts on, and the rest."""
        hits, rest, may_match = [], [], self._rule.pattern.may_match
        for group in groups:
            if group.is_dropped or not may_match(group.template):
                rest.append(group)
                continue
            parts = self._matches(group)
            if self._rule.tree.where:
                parts = [part for each, match in parts for part in self._gated(each, match)]
            found = [Hit(part, match) for part, match in parts if match]
            hits += found
            rest += [part for part, match in parts if not match] if found else [group]
        return hits, rest

    def _matches(self, group: Group) -> list[tuple[Group, Match | None]]:
        """One search for each kind of number that the pattern can tell apart."""
        if self._rule.pattern.signature is None or all(isinstance(column, int) for column in group.numbers):
            return [(group, self._search(group.key(self._codes)))]
        kinds: list[Column] = [self._signature_ids()[each] for each in group.numbers if not isinstance(each, int)]
        ids, matches = self._search_each(group, kinds)
        if cuts := {slot for match in matches if match for slot in match.cuts}:
            ids, matches = self._search_each(group, [*kinds, *(group.numbers[slot] for slot in cuts)])
        return list(group.by_outcome(matches, ids))

    def _search_each(self, group: Group, kinds: list[Column]) -> tuple[np.ndarray, list[Match | None]]:
        ids = identify(kinds, group.count)
        return ids, [self._search(group.key(self._codes, row)) for row in first_rows(ids).tolist()]

    def _signature_ids(self) -> np.ndarray:
        if len(self._signatures) < len(self._codes) and (signature := self._rule.pattern.signature):
            self._signatures = numbered([signature(spelling) for spelling in self._codes.spellings])[0]
        return self._signatures

    def _search(self, key: str) -> Match | None:
        if not self._rule.pattern.may_run_away(key):
            return match_key(self._rule.pattern, key)
        start = time.thread_time()
        try:
            match = match_key(self._rule.pattern, key)
        except (TimeoutError, MemoryError):
            self._seconds_left = -1
        self._seconds_left += _SECONDS_PER_SEARCH - (time.thread_time() - start)
        if self._seconds_left < 0:
            raise self._rule.error(
                f"This pattern took too long, and was stopped at the key {key!r:.80}. "
                "Avoid repeats that can match the same text in many ways, such as (a+)+."
            )
        return match

    def _gated(self, group: Group, match: Match | None) -> Iterator[tuple[Group, Match | None]]:
        conditions = self._rule.tree.where
        if match is None:
            yield group, match
            return
        names = _names_in(conditions)
        ids, captured = distinct_captures(Hit(group, match), names, self._codes)
        outcomes: list[bool | Fault] = []
        for values in captured:
            try:
                outcomes.append(all(holds(condition, values, group.spec) for condition in conditions))
            except OpError as error:
                outcomes.append(fault_on(self._rule, error))
        for part, outcome in group.by_outcome(outcomes, ids):
            yield part.failing(outcome) if isinstance(outcome, Fault) else part, match if outcome else None


@lru_cache(maxsize=4096)
def _names_in(node: Hashable) -> list[str]:
    return [capture.name for capture in captures_in(node)]


def fault_on(rule: CompiledRule, cause: object) -> Fault:
    return Fault(f"Line {rule.line}: {cause}")


def columns_of(text: Text, group: Group, codes: Numbers) -> list[Column]:
    return [group.numbers[slot] if isinstance(slot, int) else codes[slot] for slot in text.slots]


def distinct_captures(hit: Hit, names: Sequence[str], codes: Numbers) -> tuple[np.ndarray | None, list[dict[str, str]]]:
    """The distinct values that these captures take together, and for each row which it has (None: there is one)."""
    texts = {
        name: (text.template, columns_of(text, hit.group, codes)) for name, text in hit.match.captures if name in names
    }
    varying = [column for _, columns in texts.values() for column in columns if not isinstance(column, int)]
    ids = identify(varying, hit.group.count) if varying else None
    rows = [0] if ids is None else first_rows(ids).tolist()
    return ids, [{name: codes.key(*text, row) for name, text in texts.items()} for row in rows]


def renamed(hit: Hit, rule: CompiledRule, codes: Numbers) -> Iterator[Group]:
    """The hit under its new names. A row that can have none keeps the old one, with a fault."""
    group = hit.group
    if rule.template is None:
        yield unrenamed(group, rule)
        return
    template, slots = fill(rule.template, hit.match)
    if not template or max(len(group.template), MAX_KEY_LENGTH) < len(template):
        cause = (
            f"The new key is longer than {MAX_KEY_LENGTH:,} characters." if template else "Nothing is left of the key."
        )
        yield unrenamed(group.failing(fault_on(rule, cause)), rule)
        return
    numbers: list[Column] = []
    for slot in slots:
        if not isinstance(slot, Formula):
            numbers.append(group.numbers[slot] if isinstance(slot, int) else codes[slot])
            continue
        ids, captured = distinct_captures(hit, _names_in(slot), codes)
        results = [_computed(slot, values, rule, codes) for values in captured]
        if any(isinstance(result, Fault) for result in results):
            for part, fault in group.by_outcome([each if isinstance(each, Fault) else None for each in results], ids):
                yield from (
                    [unrenamed(part.failing(fault), rule)] if fault else renamed(Hit(part, hit.match), rule, codes)
                )
            return
        numbers.append(collapsed(np.array(results) if ids is None else np.array(results)[ids]))
    if SLOT * 2 in template:  # two numbers have run together into one
        yield from rekeyed(group, codes.spell(template, numbers, group.count), rule.line, codes)
    else:
        yield group.named(template, tuple(numbers), rule.line)


def unrenamed(group: Group, rule: CompiledRule) -> Group:
    return group.named(group.template, group.numbers[: group.template.count(SLOT)], rule.line)


def rekeyed(group: Group, keys: Sequence[str], line: int, codes: Numbers) -> Iterator[Group]:
    """The group under names that were made one by one."""
    for template, numbers, rows in codes.fold(keys):
        yield group.only(rows).named(template, numbers, line)


def _computed(formula: Formula, captured: dict[str, str], rule: CompiledRule, codes: Numbers) -> int | Fault:
    try:
        return codes[str(compute(formula, captured))]
    except OpError as error:
        return fault_on(rule, error)
