"""`Plan`: what the rules make of every key. It is held folded; keys are spelled out only when asked for."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ckpt_widgets.core.columns import objects
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.plan.engine import status as judging
from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.columns import Rows, partition
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.running import Step
from ckpt_widgets.plan.engine.status import HIDDEN, STATUSES, Verdict
from ckpt_widgets.plan.engine.tracing import Stop, trace
from ckpt_widgets.plan.lints import Notice, find_notices
from ckpt_widgets.plan.rows import Describer, Description, FoldedRow, Row

if TYPE_CHECKING:
    from ckpt_widgets.plan.planner import Planner

__all__ = ["STATUSES", "FoldedRow", "Notice", "Plan", "Row", "Stop"]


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
            return self._describer.folded_rows()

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
            columns = {"key": objects(self.keys(ids)), "sources": objects(self.sources(ids))}
        for name in Description.__annotations__:
            columns[name] = objects(getattr(row, name) for row in folded)[folded_ids[ids]]
        return pd.DataFrame({name: pd.Series(values, dtype=object) for name, values in columns.items()})

    def row(self, id: int) -> Row:
        fields: list[Any] = [*self._describer.describe(int(id))[2:-1], self.keys([id])[0], self.sources([id])[0]]
        return Row(*fields)

    def keys(self, ids: Sequence[int] | Rows) -> list[str]:
        ids = np.asarray(ids, np.int64)
        keys = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            numbers = [column if isinstance(column, int) else column[rows] for column in group.numbers]
            keys[places] = objects(self._codes.spell(group.template, numbers, len(rows)))
        if self._target and len(places := np.flatnonzero(ids >= self._results)):
            keys[places] = objects(map(self._target.keys.__getitem__, (ids[places] - self._results).tolist()))
        return keys.tolist()

    def sources(self, ids: Sequence[int] | Rows) -> list[tuple[str, ...]]:
        ids = self._filled_from(ids)
        sources = self._own_sources(ids)
        if self.verdict.rivals:
            contested = [place for place, id in enumerate(ids.tolist()) if id in self.verdict.rivals]
            others = iter(
                self._own_sources(np.array([n for place in contested for n in self.verdict.rivals[ids[place]]], int))
            )
            for place in contested:
                sources[place] += tuple(key for _ in self.verdict.rivals[ids[place]] for key in next(others))
        return sources

    def records(self, ids: Sequence[int] | Rows, builder: Builder | None = None) -> list[TensorRecord]:
        """The lazy tensors of rows that are neither missing nor an error."""
        ids, builder = self._filled_from(ids), builder or Builder(self._source)
        records = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            records[places] = objects(builder.records(group, rows))
        return records.tolist()

    def trace(self, id: int) -> list[Stop]:
        id = int(self._filled_from([id])[0])
        ends = [self.verdict.place(each) for each in [id, *self.verdict.rivals.get(id, [])] if each < self._results]
        return trace(ends, self._source)

    def by_group(self, ids: Rows) -> Iterator[tuple[Group, Rows, Rows]]:
        """The groups of the resulting rows among `ids`: each with those rows, and their places in `ids`."""
        places = np.flatnonzero(ids < self._results)
        group_ids = self.verdict.group_ids[ids[places]]
        for part in partition([group_ids], len(places)):
            number = group_ids[part[0]]
            yield self.verdict.groups[number], ids[places[part]] - self.verdict.starts[number], places[part]

    @cached_property
    def _describer(self) -> Describer:
        return Describer(self)

    def _filled_from(self, ids: Sequence[int] | Rows) -> Rows:
        ids = np.array(ids, np.int64)
        for place in np.flatnonzero(ids >= self._results) if self.verdict.filler else []:
            ids[place] = self.verdict.filler.get(ids[place], ids[place])
        return ids

    def _own_sources(self, ids: Rows) -> list[tuple[str, ...]]:
        sources, name = objects([()] * len(ids)), self._source.stored_keys.__getitem__
        for group, rows, places in self.by_group(ids):
            sources[places] = objects(tuple(map(name, each)) for each in group.sources(rows).tolist())
        return sources.tolist()
