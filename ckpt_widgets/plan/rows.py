"""The rows of a plan as people read them: folded by template, or one by one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ckpt_widgets.core.columns import objects
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.templates import fold, fold_digits
from ckpt_widgets.plan.engine.columns import Rows, identify, rows_by_id
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.numbering import key_numbers_label, numbers_label
from ckpt_widgets.plan.engine.status import HIDDEN, STATUSES
from ckpt_widgets.plan.engine.table import Stop, Table
from ckpt_widgets.plan.lints import Notice
from ckpt_widgets.rules.ops.base import Dequantize, Join, Op

Positions = slice | Sequence[int] | np.ndarray
ShapeHint = Callable[[Shape, Shape, str], str]  # for a shape, the target's shape and the key

_ALL = slice(None)
_HINTS = {
    "collision": "Several tensors get this key. Rename or drop all but one, or join them with concat or stack.",
    "unexpected": "The target has no such key. Rename it, or drop it.",
    "missing": "No source key becomes this key.",
}
_PROBLEMS_FIRST = ("error", "collision", "shape_mismatch", "unexpected", "missing", "dtype_mismatch", "ok", "dropped")
_MOST_SOURCE_TEMPLATES = 8


@dataclass(frozen=True)
class Description:
    """What the plan says of a key, or of several alike. These are the columns of its frame."""

    shape: Shape | None
    target_shape: Shape | None
    status: str
    hint: str
    rules: tuple[int, ...]
    dtype: str | None
    target_dtype: str | None
    traceback: str


@dataclass(frozen=True)
class Row(Description):
    key: str
    sources: tuple[str, ...]
    folded: "FoldedRow"
    position: int  # among the members of `folded`

    def trace(self) -> list[Stop]:
        """Its way through the rules."""
        return self.folded.trace(self.position)


@dataclass(frozen=True, eq=False)
class FoldedRow(Description):
    """Rows that differ in their numbers alone. Its members count from 0, `h.2` before `h.10`."""

    template: str  # the key itself where there is just one
    source_templates: tuple[str, ...]
    pending: bool
    example: str
    _table: Table = field(repr=False)
    _ids: Rows = field(repr=False)  # in the order of the source

    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def count(self) -> int:
        return len(self._ids)

    @property
    def family(self) -> str:
        """The template, even where the row has one key only."""
        return self.template if self.count > 1 else fold(self.example)

    @property
    def is_tie(self) -> bool:
        """Whether these target keys are filled only because they are tied to others."""
        return int(self._ids[0]) in self._table.verdict.filler

    @property
    def ops(self) -> tuple[Op, ...]:
        """Those that changed its tensors, from first to last."""
        return tuple(op for group, _ in self._table.behind(int(self._ids[0]))[:1] for _, op in group.ops)

    @cached_property
    def numbers(self) -> str:
        """Which numbers go where, such as `0–11 → 0–11`. Empty for a single key."""
        return numbers_label(self._table, self._ids) if self.count > 1 else ""

    @cached_property
    def key_numbers(self) -> str:
        """The numbers that vary among its keys, such as `0–5 · 0–1`."""
        return key_numbers_label(self._table, self._ids)

    @property
    def source_positions(self) -> np.ndarray:
        """For each member, where its first source key is among the source's keys, or -1."""
        places = self._table.places[self._members]
        return np.where(places < len(self._table.source.checkpoint), places, -1)

    def keys(self, at: Positions = _ALL) -> list[str]:
        return self._table.keys(self._members[at])

    def sources(self, at: Positions = _ALL) -> list[tuple[str, ...]]:
        return self._table.sources(self._members[at])

    def members(self, at: Positions = _ALL) -> list[Row]:
        members = zip(self.keys(at), self.sources(at), np.arange(self.count)[at].tolist(), strict=True)
        shared = {name: getattr(self, name) for name in Description.__annotations__}
        return [Row(**shared, key=key, sources=sources, folded=self, position=n) for key, sources, n in members]

    def trace(self, position: int = 0) -> list[Stop]:
        return self._table.trace(int(self._members[position]))

    @cached_property
    def _members(self) -> Rows:
        table, ids = self._table, self._ids
        if self.count == 1:
            return ids
        if table.target and ids[0] >= table.results:
            ranks = table.target.natural_ranks[ids - table.results]
        else:
            ranks = table.source.natural_ranks[table.places[ids]]
        return ids[np.argsort(ranks, kind="stable")]


def plain_shape_hint(shape: Shape, target_shape: Shape, key: str) -> str:
    return f"No rule turns {list(shape)} into {list(target_shape)}."


def frame_of(table: Table, folded: Sequence[FoldedRow]) -> pd.DataFrame:
    folded_ids = np.zeros(len(table.verdict.status), np.int64)
    for number, row in enumerate(folded):
        folded_ids[row._ids] = number
    columns = {"key": objects(table.keys(table.ids)), "sources": objects(table.sources(table.ids))}
    for name in Description.__annotations__:
        columns[name] = objects(getattr(row, name) for row in folded)[folded_ids[table.ids]]
    return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})


def find_row(folded: Sequence[FoldedRow], key: str, source: str) -> Row | None:
    """Only rows of the right template have their keys spelled out."""
    named, wanted = [], fold_digits(key)
    for row in folded:
        if fold_digits(row.example) == wanted and key in (keys := row.keys()):
            named += row.members([keys.index(key)])
    if found := next((row for row in named if not source or source in row.sources), None):
        return found
    wanted = fold_digits(source)
    for row in folded if source else ():
        if any(fold_digits(template) == wanted for template in row.source_templates):
            for position, sources in enumerate(row.sources()):
                if source in sources:
                    return row.members([position])[0]
    return next(iter(named), None)


class _Likeness(NamedTuple):
    """Rows fold into one where all of this is equal."""

    description: Description
    template: str
    source_templates: tuple[str, ...] = ()
    pending: bool = False


class Folder:
    def __init__(self, table: Table, notices: Sequence[Notice], shape_hint: ShapeHint) -> None:
        self._table, self._verdict, self._shape_hint = table, table.verdict, shape_hint
        self._remarks: dict[Group, list[str]] = {}
        for notice in notices:
            for group in notice.groups:
                self._remarks.setdefault(group, []).append(notice.message)

    def folded_rows(self) -> list[FoldedRow]:
        """Problems first, and then in the order of the source."""
        alike: dict[_Likeness, list[Rows]] = {}
        for ids in self._uniform_rows():
            alike.setdefault(self._likeness(int(ids[0])), []).append(ids)
        folded, places = [self._fold(likeness, parts) for likeness, parts in alike.items()], self._table.places
        return sorted(folded, key=lambda row: (_PROBLEMS_FIRST.index(row.status), places.item(row._ids[0])))

    def _likeness(self, id: int) -> _Likeness:
        table, target, source = self._table, self._table.target, self._table.source
        status, position = STATUSES[self._verdict.status.item(id)], self._verdict.target.item(id)
        wanted = target.records[position] if target and position >= 0 else None
        target_shape, target_dtype = (wanted.shape, wanted.dtype) if wanted else (None, None)
        label = target.labels[target.group_ids[position]] if target and id >= table.results else ""
        if status == "missing":
            return _Likeness(Description(None, target_shape, status, _HINTS[status], (), None, target_dtype, ""), label)
        members = table.behind(id)
        group, examples = members[0][0], dict(members)
        origins = [position for each, row in examples.items() for position in _positions(each, row)]
        labels = sorted({source.labels[source.group_ids[position]] for position in origins})
        description = Description(
            shape=group.spec.shape,
            target_shape=target_shape,
            status=status,
            hint=self._hint(id, status, group, wanted),
            rules=tuple(sorted({line for each in examples for line in each.lines})),
            dtype=group.spec.dtype,
            target_dtype=target_dtype,
            traceback=group.fault.traceback if group.fault and status == "error" else "",
        )
        template = label or group.label(table.codes)
        return _Likeness(description, template, tuple(labels[:_MOST_SOURCE_TEMPLATES]), group.is_pending)

    def _key(self, id: int) -> str:
        table = self._table
        if table.target and id >= table.results:
            return table.target.keys[id - table.results]
        group, row = self._verdict.place(id)
        return group.key(table.codes, row)

    def _uniform_rows(self) -> Iterator[Rows]:
        """The rows, in sets that one description fits."""
        verdict, target = self._verdict, self._table.target
        shown = np.flatnonzero(verdict.status != HIDDEN)
        own = np.zeros(len(verdict.status), np.int64)
        own[: self._table.results] = verdict.group_ids + 1
        own[list(verdict.filler)] = own[list(verdict.filler.values())] + len(verdict.groups)
        columns = [own[shown], verdict.status[shown]]
        if target and target.keys:
            columns.append(np.append(target.group_ids + 1, 0)[verdict.target[shown]])
        if verdict.rivals:
            marks = np.zeros(len(own), np.int64)
            kinds: dict[frozenset[int], int] = {}
            group_of = own.tolist()
            marks[list(verdict.rivals)] = [
                kinds.setdefault(frozenset(map(group_of.__getitem__, others)), len(kinds) + 1)
                for others in verdict.rivals.values()
            ]
            columns.append(marks[shown])
        return (shown[rows] for rows in rows_by_id(identify(columns, len(shown))))

    def _hint(self, id: int, status: str, group: Group, wanted: TensorRecord | None) -> str:
        if id in self._verdict.filler:
            return f"Tied to {self._key(self._verdict.filler[id])}, which fills it."
        if group.fault:
            return group.fault.message
        if wanted and status == "shape_mismatch":
            hint = self._shape_hint(group.spec.shape, wanted.shape, self._key(id))
        elif wanted and status == "dtype_mismatch":
            hint = f"It is {group.spec.dtype}, and the target is {wanted.dtype}. Use cast, or export in its dtypes."
        elif group.role.is_implied:
            hint = "The source leaves this key out, because it is tied."
        else:
            hint = _HINTS.get(status, "")
        return " ".join([hint, *self._remarks.get(group, [])]).strip()

    def _fold(self, likeness: _Likeness, parts: list[Rows]) -> FoldedRow:
        table, ids = self._table, parts[0]
        if len(parts) > 1:
            ids = np.concatenate(parts)
            ids = ids[np.argsort(table.places[ids], kind="stable")]
        template, sources, example = likeness.template, likeness.source_templates, self._key(int(ids[0]))
        if len(ids) == 1:
            template = example
            positions = [each for member in table.behind(int(ids[0])) for each in _positions(*member)]
            if len(positions) <= _MOST_SOURCE_TEMPLATES:
                sources = tuple(table.source.stored_keys[position] for position in positions)
        return FoldedRow(
            **vars(likeness.description),
            template=template,
            source_templates=sources,
            pending=likeness.pending,
            example=example,
            _table=table,
            _ids=ids,
        )


def _positions(group: Group, row: int) -> list[int]:
    """Of the source keys that a row is made from."""
    is_joined = any(isinstance(op, Join | Dequantize) for _, op in group.ops)
    return group.sources(np.array([row]))[0].tolist() if is_joined else [group.order.item(row)]
