"""Many to one: finding which rows belong together, and whether each set is whole."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine.columns import Numbers, end_to_end, identify, numbered, rows_by_id
from ckpt_widgets.plan.engine.groups import PLAIN, Group, Origin
from ckpt_widgets.plan.engine.matching import Hit, columns_of, fault_on
from ckpt_widgets.rules import Pattern, print_name
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Join, OpError
from ckpt_widgets.rules.ops.parts import Stack
from ckpt_widgets.rules.patterns import Text

_MOST_ABSENT_TO_LIST = 10_000


def joined(
    hits: Sequence[Hit], op: Join, rule: CompiledRule, codes: Numbers, *, compare_lengths: bool
) -> Iterator[Hit]:
    """`compare_lengths`: whether a stack shorter than its siblings is at fault. A target, where there is one, knows."""
    name = op.name if isinstance(op, Stack) else None
    families: dict[tuple[object, ...], list[Hit]] = {}
    for hit in hits:
        templates = tuple(text.template for text in _shared_texts(hit, name))
        families.setdefault((templates, hit.match.choice if name else 0, hit.group.role.is_implied), []).append(hit)
    for family in families.values():
        slots, values = _slots(family, name, codes)
        sets = list(_sets(family, slots, name, codes))
        longest = max(len(members) for members, _, _ in sets) if compare_lengths else 0
        for members, rows, places in sets:
            inputs = [family[member] for member in members]
            present = [values[place] for place in places]
            cause = _stack_fault(op, present, longest) if isinstance(op, Stack) else _list_fault(op, present, rule)
            group = _merged([hit.group for hit in inputs], rows, op, rule, cause)
            captures = tuple(capture for capture in inputs[0].match.captures if capture[0] != name)
            yield Hit(group, inputs[0].match._replace(captures=captures, choice=inputs[0].match.choice if name else 0))


def _shared_texts(hit: Hit, stacked: str | None) -> list[Text]:
    captures = sorted((capture for capture in hit.match.captures if capture[0] != stacked), key=lambda each: each[0])
    return [hit.match.before, hit.match.after, *(text for _, text in captures)]


def _slots(family: list[Hit], name: str | None, codes: Numbers) -> tuple[np.ndarray, Sequence[int]]:
    """For each row its rank among the places in a set, and the number or list position that each rank stands for."""
    counts = [hit.group.count for hit in family]
    if name is None:
        choices = [hit.match.choice for hit in family]
        return np.repeat(choices, counts), range(max(choices) + 1)
    spelled = end_to_end([columns_of(dict(hit.match.captures)[name], hit.group, codes)[0] for hit in family], counts)
    used = np.flatnonzero(np.bincount(spelled))
    values, ranks = np.unique(codes.values_of_codes()[used], return_inverse=True)
    rank_of = np.zeros(used[-1] + 1, np.int64)
    rank_of[used] = ranks
    return rank_of[spelled], values.tolist()


def _sets(
    family: list[Hit], slots: np.ndarray, name: str | None, codes: Numbers
) -> Iterator[tuple[list[int], np.ndarray, list[int]]]:
    """Sets that are alike: the hit of each member, [set, member] the member's row there, and each member's slot."""
    counts = [hit.group.count for hit in family]
    shared = [
        [each for text in _shared_texts(hit, name) for each in columns_of(text, hit.group, codes)] for hit in family
    ]
    set_ids = identify([end_to_end(column, counts) for column in zip(*shared, strict=True)], len(slots))
    members = np.repeat(np.arange(len(family)), counts)
    rows = np.concatenate([np.arange(count) for count in counts])
    radix = int(slots.max()) + 1
    order = np.argsort(set_ids * radix + slots, kind="stable")
    lengths = np.bincount(set_ids)
    starts = np.cumsum(lengths) - lengths
    for length in np.flatnonzero(np.bincount(lengths)).tolist():
        table = order[starts[lengths == length][:, None] + np.arange(length)]
        kinds = members[table] * radix + slots[table]
        if (kinds == kinds[0]).all():
            alike = [table]
        else:
            ids = identify(list(kinds.T), len(table)) if length < 8 else numbered([row.tobytes() for row in kinds])[0]
            alike = [table[picked] for picked in rows_by_id(ids)]
        for each in alike:
            yield members[each[0]].tolist(), rows[each], slots[each[0]].tolist()


def _list_fault(op: Join, present: list[int], rule: CompiledRule) -> str:
    assert isinstance(rule.tree.pattern, Pattern)
    names = [print_name(each, with_kinds=True) for each in rule.tree.pattern.name.spellings]
    if absent := [name for choice, name in enumerate(names) if choice not in present]:
        return f"{op} lacks its part {listed(absent)}. Check the names, or narrow the rule."
    return f"{op} has two keys for one part. Drop one, or rename it first." if len(present) > len(names) else ""


def _stack_fault(op: Stack, present: list[int], longest: int) -> str:
    if len(set(present)) < len(present):
        return f"{op} has two keys for one value of {op.name}. Drop one, or rename it first."
    wanted = max(present[-1] + 1, longest)
    if len(present) == wanted:
        return ""
    absent = format_ranges(set(range(min(wanted, _MOST_ABSENT_TO_LIST))).difference(present))
    if present[-1] + 1 == len(present):
        return f"{op} lacks {op.name}={absent}, which its siblings have. If that is meant, stack it on its own line."
    return f"{op} lacks {op.name}={absent:.80}. It needs every number from 0; if that is meant, renumber them first."


def _merged(inputs: list[Group], rows: np.ndarray, op: Join, rule: CompiledRule, cause: str) -> Group:
    distinct, first = list(dict.fromkeys(inputs)), inputs[0].take(rows[:, 0])
    fault, spec = next((group.fault for group in distinct if group.fault), None), first.spec
    is_pending = any(group.is_pending for group in distinct)
    if not fault and not cause and not is_pending:
        try:
            spec = op.plan([group.spec for group in inputs])
        except OpError as error:
            cause = str(error)
    return replace(
        first,
        spec=spec,
        role=next((group.role for group in distinct if group.role != PLAIN), PLAIN),
        origin=Origin(tuple(inputs), rows, op),
        lines=tuple(sorted({line for group in distinct for line in group.lines})),
        ops=(*max((group.ops for group in distinct), key=len), (rule.line, op)),
        depth=max(group.depth for group in distinct) + 1,
        fault=fault or (fault_on(rule, cause) if cause else None),
        is_pending=is_pending,
    )
