"""`Plan`: what the rules make of every key. It is held folded; keys are spelled out only when asked for."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.mapping.engine import judging
from ckpt_widgets.mapping.engine.building import Builder
from ckpt_widgets.mapping.engine.columns import Rows, identify, partition, rows_by_id
from ckpt_widgets.mapping.engine.groups import Group
from ckpt_widgets.mapping.engine.judging import HIDDEN, STATUSES, Verdict
from ckpt_widgets.mapping.engine.running import Step
from ckpt_widgets.mapping.engine.tracing import Stop, trace
from ckpt_widgets.mapping.fixes import shape_hint
from ckpt_widgets.mapping.notices import Notice, find_notices

if TYPE_CHECKING:
    from ckpt_widgets.mapping.planner import Planner

__all__ = ["STATUSES", "FoldedRow", "Notice", "Plan", "Row", "Stop"]

_HINTS = {
    judging.COLLISION: "Several tensors get this key. Rename or drop all but one, or join them with concat or stack.",
    judging.UNEXPECTED: "The target has no such key. Rename it, or drop it.",
    judging.MISSING: "No source key becomes this key.",
}
_PROBLEMS_FIRST = ("error", "collision", "shape_mismatch", "unexpected", "missing", "dtype_mismatch", "ok", "dropped")
_MOST_SOURCE_TEMPLATES = 8


class Row(NamedTuple):
    key: str
    sources: tuple[str, ...]
    shape: Shape | None
    target_shape: Shape | None
    status: str
    hint: str
    rules: tuple[int, ...]
    dtype: str | None
    target_dtype: str | None
    traceback: str


@dataclass(frozen=True, eq=False)
class FoldedRow:
    """Rows that differ in their numbers alone."""

    template: str
    source_templates: tuple[str, ...]
    shape: Shape | None
    target_shape: Shape | None
    status: str
    hint: str
    rules: tuple[int, ...]
    dtype: str | None
    target_dtype: str | None
    traceback: str
    pending: bool
    example: str
    rows: Rows

    @property
    def count(self) -> int:
        return len(self.rows)


class Plan:
    """A row is known by its id, which holds within one plan."""

    def __init__(self, planner: "Planner", text: str, steps: list[Step], verdict: Verdict) -> None:
        self.planner, self.text, self.steps, self.verdict = planner, text, steps, verdict
        self._source, self._target, self._codes = planner.source_side, planner.target_side, planner.codes
        self._results = int(verdict.starts[-1])

    @cached_property
    def counts(self) -> dict[str, int]:
        return dict(zip(STATUSES, np.bincount(self.verdict.status, minlength=HIDDEN).tolist(), strict=False))

    @property
    def pending(self) -> int:
        return sum(group.count for group in self.verdict.groups if group.is_pending)

    @property
    def coverage(self) -> tuple[int, int]:
        """How many target keys have a tensor that fits, and how many there are."""
        status, size = self.verdict.status, self.planner.index.size
        fitting = int(np.count_nonzero((status == judging.OK) | (status == judging.DTYPE_MISMATCH)))
        return min(fitting, size), size

    @cached_property
    def matches(self) -> dict[int, int]:
        """How many keys each line acted on. A key that a tie only implies counts where there is no other."""
        return {
            step.rule.line: sum(hit.group.count for hit in step.hits if not hit.group.role.is_implied) or len(step.hits)
            for step in self.steps
        }

    @cached_property
    def notices(self) -> list[Notice]:
        return find_notices(self)

    @cached_property
    def folded(self) -> list[FoldedRow]:
        with gc_paused():
            alike: dict[tuple[Any, ...], list[Rows]] = {}
            for rows in self._uniform_rows():
                alike.setdefault(self._describe(int(rows[0])), []).append(rows)
            folded = [self._fold(description, parts) for description, parts in alike.items()]
        places = self.places
        return sorted(folded, key=lambda row: (_PROBLEMS_FIRST.index(row.status), places[row.rows[0]]))

    @cached_property
    def places(self) -> np.ndarray:
        """Sorts the rows: by their first source key, and then the target's own keys."""
        beyond = len(self._source.keys) + np.arange(self.planner.index.size)
        return np.concatenate([*(group.order for group in self.verdict.groups), beyond])

    @cached_property
    def ids(self) -> Rows:
        """Every row, in order."""
        shown = np.flatnonzero(self.verdict.status != HIDDEN)
        return shown[np.argsort(self.places[shown], kind="stable")]

    @cached_property
    def frame(self) -> pd.DataFrame:
        ids, folded = self.ids, self.folded
        folded_ids = np.zeros(len(self.verdict.status), np.int64)
        for number, row in enumerate(folded):
            folded_ids[row.rows] = number
        with gc_paused():
            columns = {"key": _objects(self.keys(ids)), "sources": _objects(self.sources(ids))}
        for name in Row._fields[2:]:
            columns[name] = _objects(getattr(row, name) for row in folded)[folded_ids[ids]]
        return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})

    def row(self, id: int) -> Row:
        _, _, *shared, _ = self._describe(int(id))
        return Row(self.keys([id])[0], self.sources([id])[0], *shared)

    def keys(self, ids: Sequence[int] | Rows) -> list[str]:
        ids = np.asarray(ids, np.int64)
        keys = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            numbers = [column if isinstance(column, int) else column[rows] for column in group.numbers]
            keys[places] = _objects(self._codes.keys(group.template, numbers, len(rows)))
        if self._target and len(places := np.flatnonzero(ids >= self._results)):
            keys[places] = _objects(map(self._target.keys.__getitem__, (ids[places] - self._results).tolist()))
        return keys.tolist()

    def sources(self, ids: Sequence[int] | Rows) -> list[tuple[str, ...]]:
        ids = self._filled_from(ids)
        sources = self._own_sources(ids)
        if self._rivals:
            contested = [place for place, id in enumerate(ids.tolist()) if id in self._rivals]
            others = iter(
                self._own_sources(np.array([n for place in contested for n in self._rivals[ids[place]]], int))
            )
            for place in contested:
                sources[place] += tuple(key for _ in self._rivals[ids[place]] for key in next(others))
        return sources

    def records(self, ids: Sequence[int] | Rows, builder: Builder | None = None) -> list[TensorRecord]:
        """The lazy tensors of rows that are neither missing nor an error."""
        ids, builder = self._filled_from(ids), builder or Builder(self._source)
        records = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            records[places] = _objects(builder.records(group, rows))
        return records.tolist()

    def find(self, key: str) -> list[int]:
        """The rows that have this key, or are made from it."""
        ids = self.ids
        rows = zip(ids.tolist(), self.keys(ids), self.sources(ids), strict=True)
        return [id for id, name, sources in rows if name == key or key in sources]

    def trace(self, id: int) -> list[Stop]:
        id = int(self._filled_from([id])[0])
        ends = [self._place(each) for each in [id, *self._rivals.get(id, [])] if each < self._results]
        return trace(ends, self._source)

    def by_group(self, ids: Rows) -> Iterator[tuple[Group, Rows, Rows]]:
        """The groups of the resulting rows among `ids`: each with those rows, and their places in `ids`."""
        places = np.flatnonzero(ids < self._results)
        group_ids = self.verdict.group_ids[ids[places]]
        for part in partition([group_ids], len(places)):
            number = group_ids[part[0]]
            yield self.verdict.groups[number], ids[places[part]] - self.verdict.starts[number], places[part]

    @cached_property
    def _rivals(self) -> dict[int, list[int]]:
        rivals: dict[int, list[int]] = {}
        for other, leader in self.verdict.rivals.items():
            rivals.setdefault(leader, []).append(other)
        return rivals

    @cached_property
    def _remarks(self) -> dict[Group, list[str]]:
        remarks: dict[Group, list[str]] = {}
        for notice in self.notices:
            for group in notice.groups:
                remarks.setdefault(group, []).append(notice.message)
        return remarks

    def _filled_from(self, ids: Sequence[int] | Rows) -> Rows:
        ids = np.array(ids, np.int64)
        for place in np.flatnonzero(ids >= self._results) if self.verdict.filler else []:
            ids[place] = self.verdict.filler.get(ids[place], ids[place])
        return ids

    def _own_sources(self, ids: Rows) -> list[tuple[str, ...]]:
        sources, name = _objects([()] * len(ids)), self._source.stored_keys.__getitem__
        for group, rows, places in self.by_group(ids):
            sources[places] = _objects(tuple(map(name, each)) for each in group.sources(rows).tolist())
        return sources.tolist()

    def _place(self, id: int) -> tuple[Group, int]:
        number = self.verdict.group_ids[id]
        return self.verdict.groups[number], id - int(self.verdict.starts[number])

    def _uniform_rows(self) -> Iterator[Rows]:
        """The rows, in sets that one description fits."""
        verdict, target = self.verdict, self._target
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
            marks[list(self._rivals)] = [
                kinds.setdefault(frozenset(map(group_of.__getitem__, others)), len(kinds) + 1)
                for others in self._rivals.values()
            ]
            columns.append(marks[shown])
        return (shown[rows] for rows in rows_by_id(identify(columns, len(shown))))

    def _describe(self, id: int) -> tuple[Any, ...]:
        """The fields of a folded row, up to `pending`."""
        verdict, target = self.verdict, self._target
        status, position = int(verdict.status[id]), int(verdict.target[id])
        wanted = target.records[position] if target and position >= 0 else None
        target_shape, target_dtype = (wanted.shape, wanted.dtype) if wanted else (None, None)
        label = target.labels[target.group_ids[position]] if target and id >= self._results else ""
        if status == judging.MISSING:
            return label, (), None, target_shape, "missing", _HINTS[status], (), None, target_dtype, "", False
        group, row = self._place(verdict.filler.get(id, id))
        members = dict([self._place(other) for other in self._rivals.get(id, [])[::-1]] + [(group, row)])
        firsts = [each.sources(np.array([place]))[0] for each, place in members.items()]
        origins = dict.fromkeys(self._source.group_ids[np.concatenate(firsts[::-1])].tolist())
        labels = tuple(dict.fromkeys(self._source.labels[number] for number in origins))[:_MOST_SOURCE_TEMPLATES]
        lines = tuple(sorted({line for each in members for line in each.lines}))
        hint = self._hint(id, status, group, wanted)
        traceback = group.fault.traceback if group.fault and status == judging.ERROR else ""
        shape, dtype = group.spec
        label = label or group.label(self._codes)
        return (
            label,
            labels,
            shape,
            target_shape,
            STATUSES[status],
            hint,
            lines,
            dtype,
            target_dtype,
            traceback,
            group.is_pending,
        )

    def _hint(self, id: int, status: int, group: Group, wanted: TensorRecord | None) -> str:
        if id in self.verdict.filler:
            return f"Tied to {self.keys([self.verdict.filler[id]])[0]}, which fills it."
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
        rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        rows = rows[np.argsort(self.places[rows], kind="stable")] if len(parts) > 1 else rows
        first = int(rows[0])
        if first < self._results:
            group, row = self._place(first)
            example = group.key(self._codes, row)
        else:
            example = self.keys([first])[0]
        folded = FoldedRow(*description, example, rows)  # type: ignore[call-arg]
        if len(rows) > 1:
            return folded
        is_one_to_one = first < self._results and first not in self._rivals and not self._place(first)[0].ops
        sources = (self._source.stored_keys[self.places[first]],) if is_one_to_one else self.sources([first])[0]
        few = len(sources) <= _MOST_SOURCE_TEMPLATES
        return replace(folded, template=example, source_templates=sources if few else folded.source_templates)


def _objects(values: Iterable[Any]) -> np.ndarray:
    return np.fromiter(values, object)
