"""The rows of a plan as people read them: one by one, or folded by template."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_widgets.assist.shapes import shape_hint
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.engine import status as judging
from ckpt_widgets.plan.engine.columns import Rows, identify, rows_by_id
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.status import HIDDEN, STATUSES
from ckpt_widgets.rules.ops.base import Dequantize, Join

if TYPE_CHECKING:
    from ckpt_widgets.plan.plan import Plan

_HINTS = {
    judging.COLLISION: "Several tensors get this key. Rename or drop all but one, or join them with concat or stack.",
    judging.UNEXPECTED: "The target has no such key. Rename it, or drop it.",
    judging.MISSING: "No source key becomes this key.",
}
_PROBLEMS_FIRST = ("error", "collision", "shape_mismatch", "unexpected", "missing", "dtype_mismatch", "ok", "dropped")
_MOST_SOURCE_TEMPLATES = 8


@dataclass(frozen=True, eq=False)
class Description:
    """What the plan says of a key, or of several alike."""

    shape: Shape | None
    target_shape: Shape | None
    status: str
    hint: str
    rules: tuple[int, ...]
    dtype: str | None
    target_dtype: str | None
    traceback: str


@dataclass(frozen=True, eq=False)
class Row(Description):
    key: str
    sources: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class FoldedRow(Description):
    """Rows that differ in their numbers alone."""

    template: str
    source_templates: tuple[str, ...]
    pending: bool
    example: str
    rows: Rows

    @property
    def count(self) -> int:
        return len(self.rows)


class Describer:
    def __init__(self, plan: "Plan") -> None:
        self._verdict, self._places, self._results = plan.verdict, plan.places, int(plan.verdict.starts[-1])
        self._source, self._target, self._codes = plan.planner.source_side, plan.planner.target_side, plan.planner.codes
        self._remarks: dict[Group, list[str]] = {}
        for notice in plan.notices:
            for group in notice.groups:
                self._remarks.setdefault(group, []).append(notice.message)

    def folded_rows(self) -> list[FoldedRow]:
        """Problems first, and then in the order of the source."""
        alike: dict[tuple[Any, ...], list[Rows]] = {}
        for rows in self._uniform_rows():
            alike.setdefault(self.describe(int(rows[0])), []).append(rows)
        folded = [self._fold(description, parts) for description, parts in alike.items()]
        return sorted(folded, key=lambda row: (_PROBLEMS_FIRST.index(row.status), self._places.item(row.rows[0])))

    def describe(self, id: int) -> tuple[Any, ...]:
        """The template, the source templates, the fields of a `Description`, and whether the row is pending."""
        verdict, target, source = self._verdict, self._target, self._source
        status, position = verdict.status.item(id), verdict.target.item(id)
        wanted = target.records[position] if target and position >= 0 else None
        target_shape, target_dtype = (wanted.shape, wanted.dtype) if wanted else (None, None)
        label = target.labels[target.group_ids[position]] if target and id >= self._results else ""
        if status == judging.MISSING:
            return label, (), None, target_shape, "missing", _HINTS[status], (), None, target_dtype, "", False
        members = self._members(id)
        group = members[0][0]
        examples = dict(members)
        origins = [position for each, row in examples.items() for position in _positions(each, row)]
        labels = sorted({source.labels[source.group_ids[position]] for position in origins})
        lines = tuple(sorted({line for each in examples for line in each.lines}))
        names = label or group.label(self._codes), tuple(labels[:_MOST_SOURCE_TEMPLATES])
        verdicts = STATUSES[status], self._hint(id, status, group, wanted), lines
        traceback = group.fault.traceback if group.fault and status == judging.ERROR else ""
        shape, dtype = group.spec
        return *names, shape, target_shape, *verdicts, dtype, target_dtype, traceback, group.is_pending

    def _members(self, id: int) -> list[tuple[Group, int]]:
        """The resulting rows that a row stands for: one, or in a collision more."""
        id = self._verdict.filler.get(id, id)
        return [self._verdict.place(each) for each in (id, *self._verdict.rivals.get(id, ()))]

    def _key(self, id: int) -> str:
        if self._target and id >= self._results:
            return self._target.keys[id - self._results]
        group, row = self._verdict.place(id)
        return group.key(self._codes, row)

    def _uniform_rows(self) -> Iterator[Rows]:
        """The rows, in sets that one description fits."""
        verdict, target = self._verdict, self._target
        shown = np.flatnonzero(verdict.status != HIDDEN)
        own = np.zeros(len(verdict.status), np.int64)
        own[: self._results] = verdict.group_ids + 1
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

    def _hint(self, id: int, status: int, group: Group, wanted: TensorRecord | None) -> str:
        if id in self._verdict.filler:
            return f"Tied to {self._key(self._verdict.filler[id])}, which fills it."
        if group.fault:
            return group.fault.message
        if wanted and status == judging.SHAPE_MISMATCH:
            hint = shape_hint(group.spec.shape, wanted.shape)
        elif wanted and status == judging.DTYPE_MISMATCH:
            hint = f'It is {group.spec.dtype}, and the target is {wanted.dtype}. Use cast, or dtype="target".'
        elif group.role.is_implied:
            hint = "The source leaves this key out, because it is tied."
        else:
            hint = _HINTS.get(status, "")
        return " ".join([hint, *self._remarks.get(group, [])]).strip()

    def _fold(self, description: tuple[Any, ...], parts: list[Rows]) -> FoldedRow:
        rows = parts[0]
        if len(parts) > 1:
            rows = np.concatenate(parts)
            rows = rows[np.argsort(self._places[rows], kind="stable")]
        first = int(rows[0])
        template, sources, *rest, pending = description
        example = self._key(first)
        if len(rows) == 1:
            positions = [each for member in self._members(first) for each in _positions(*member)] if sources else []
            if len(positions) <= _MOST_SOURCE_TEMPLATES:
                sources = tuple(self._source.stored_keys[position] for position in positions)
            template = example
        fields: list[Any] = [*rest, template, sources, pending, example, rows]
        return FoldedRow(*fields)


def _positions(group: Group, row: int) -> list[int]:
    """Of the source keys that a row is made from."""
    is_joined = any(isinstance(op, Join | Dequantize) for _, op in group.ops)
    return group.sources(np.array([row]))[0].tolist() if is_joined else [group.order.item(row)]
