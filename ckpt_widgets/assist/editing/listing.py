"""A plan as the editor lists it. All of it works on folded rows, so its cost does not grow with the keys."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, replace
from typing import Literal, cast
from weakref import WeakKeyDictionary

import numpy as np

from ckpt_widgets.analysis.overlap import prefix_of
from ckpt_widgets.assist.shapes import shape_fixes
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.templates import fold_digits
from ckpt_widgets.plan.plan import FoldedRow, Plan, Row

MOST_SOURCES = 4

Status = Literal["error", "collision", "shape_mismatch", "unexpected", "missing", "dtype_mismatch", "dropped", "ok"]

# So that scrolling costs nothing.
_last_search: WeakKeyDictionary[FoldedRow, tuple[str, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Filter:
    status: str = ""
    search: str = ""
    line: int = 0  # only the rows that this line touches
    selection: np.ndarray | None = None  # a mask over the source's keys
    tells_numbers: bool = True  # which takes a pass over the keys of each row in view


@dataclass(frozen=True)
class PlanLine:
    """One key of the plan, or a folded row of them."""

    label: str
    key: str  # a real key of the row
    source: str  # and its first source
    sources: Sequence[str]
    source_count: int
    shape: Shape | None
    target_shape: Shape | None
    dtype: str | None
    target_dtype: str | None
    status: Status
    hint: str
    fix: str  # the kind of op that would fix its shape
    rules: tuple[int, ...]
    is_proven: bool
    is_member: bool = False  # of the unfolded row above
    # Of a folded row.
    name: str = ""
    count: int = 1
    numbers: str = ""
    is_open: bool = False


@dataclass(frozen=True)
class UnmatchedLine:
    kind: Literal["prefix", "entry", "member"]
    name: str  # by which it is opened or closed
    label: str
    count: int
    is_open: bool = False
    key: str = ""  # a real key that it stands for
    numbers: str = ""
    shape: Shape | None = None
    rules: tuple[int, ...] = ()


def list_rows(
    plan: Plan, wanted: Filter, unfolded: Collection[str], start: int, stop: int, proven: Set[str] = frozenset()
) -> tuple[int, list[PlanLine]]:
    """How many lines the table has, and those from `start` to `stop`. An unfolded row is followed by its keys."""
    lines, total = [], 0
    for row in plan.folded:
        if wanted.status not in ("", row.status) or (wanted.line and wanted.line not in row.rules):
            continue
        members = _members(row, wanted)
        if not len(members):
            continue
        is_open = len(members) > 1 and _name(row) in unfolded
        if start <= total < stop:
            line = key_line(row.members(members[:1])[0], proven)
            if len(members) > 1:
                numbers = row.numbers if wanted.tells_numbers and len(members) == row.count else ""
                line = replace(_folded_line(line, row, members, proven), is_open=is_open, numbers=numbers)
            lines.append(line)
        total += 1
        if is_open:
            in_view = row.members(members[max(start - total, 0) : max(stop - total, 0)])
            lines += [replace(key_line(member, proven), is_member=True) for member in in_view]
            total += len(members)
    return total, lines


def list_unmatched(
    plan: Plan, status: str, wanted: Filter, toggled: Collection[str], start: int, stop: int
) -> tuple[int, list[UnmatchedLine]]:
    """The same for the keys of one status, under their prefixes. Prefixes start open, and folded entries closed."""
    groups: dict[str, list[tuple[FoldedRow, np.ndarray]]] = {}
    for row in plan.folded:
        if row.status == status and len(members := _members(row, wanted)):
            groups.setdefault(prefix_of(row.family), []).append((row, members))
    sizes = {prefix: sum(len(members) for _, members in rows) for prefix, rows in groups.items()}
    lines, total = [], 0
    for prefix in sorted(groups, key=lambda prefix: -sizes[prefix]):
        if start <= total < stop:
            lines.append(UnmatchedLine("prefix", prefix, prefix, sizes[prefix], prefix not in toggled))
        total += 1
        entries = [] if prefix in toggled else groups[prefix]
        if total < stop:  # below the window, the order does not matter
            entries.sort(key=lambda entry: (natural_order(entry[0].family), natural_order(entry[0].example)))
        for row, members in entries:
            is_open = len(members) > 1 and _name(row) in toggled
            if start <= total < stop:
                lines.append(_entry(row, members, is_open, wanted))
            total += 1
            if is_open:
                in_view = row.keys(members[max(start - total, 0) : max(stop - total, 0)])
                lines += [_single(row, key, "member") for key in in_view]
                total += len(members)
    return total, lines


def key_line(row: Row, proven: Set[str]) -> PlanLine:
    is_misshapen = row.status == "shape_mismatch"
    fixes = shape_fixes(row.shape or (), row.target_shape or (), row.key) if is_misshapen else ()
    return PlanLine(
        label=row.key,
        key=row.key,
        source=row.sources[0] if row.sources else "",
        sources=row.sources[:MOST_SOURCES],
        source_count=len(row.sources),
        shape=row.shape,
        target_shape=row.target_shape,
        dtype=row.dtype,
        target_dtype=row.target_dtype,
        status=cast(Status, row.status),
        hint=row.hint,
        fix=fixes[0].kind if fixes else "",
        rules=row.rules,
        is_proven=row.status != "dropped" and row.key in proven,
    )


def _folded_line(first: PlanLine, row: FoldedRow, members: np.ndarray, proven: Set[str]) -> PlanLine:
    return replace(
        first,
        label=row.template,
        sources=row.source_templates[:MOST_SOURCES],
        source_count=len(row.source_templates),
        is_proven=first.is_proven and all(key in proven for key in row.keys(members)),
        name=_name(row),
        count=len(members),
    )


def _entry(row: FoldedRow, members: np.ndarray, is_open: bool, wanted: Filter) -> UnmatchedLine:
    is_whole = len(members) == row.count
    first = _single(row, row.example if is_whole else row.keys(members[:1])[0], "entry")
    if len(members) == 1:
        return first
    numbers = row.key_numbers if is_whole and wanted.tells_numbers else ""
    return replace(first, name=_name(row), label=row.template, count=len(members), is_open=is_open, numbers=numbers)


def _single(row: FoldedRow, key: str, kind: Literal["entry", "member"]) -> UnmatchedLine:
    shape = row.target_shape if row.status == "missing" else row.shape
    return UnmatchedLine(kind, f"{kind} {key}", key, 1, key=key, shape=shape, rules=row.rules)


def _name(row: FoldedRow) -> str:
    return f"{row.template} {row.status} {row.example}"


def _members(row: FoldedRow, wanted: Filter) -> np.ndarray:
    """The positions of those that pass the filter."""
    members = _matching(row, wanted.search)
    if wanted.selection is None or row.status == "missing":
        return members
    places = row.source_positions[members]
    return members[(places >= 0) & wanted.selection.take(places, mode="clip")]


def _matching(row: FoldedRow, search: str) -> np.ndarray:
    """The members whose key or source holds the text. Only a search for numbers looks at single keys."""
    if not search:
        return np.arange(row.count)
    search, templates = search.lower(), [text.lower() for text in (row.template, *row.source_templates)]
    if any(search in template for template in templates):
        return np.arange(row.count)
    if row.count == 1 or not any(fold_digits(search) in fold_digits(template) for template in templates):
        return np.arange(0)
    if _last_search.get(row, ("",))[0] != search:
        named = zip(row.keys(), row.sources(), strict=True)
        _last_search[row] = search, np.flatnonzero([search in "\n".join([key, *each]).lower() for key, each in named])
    return _last_search[row][1]
