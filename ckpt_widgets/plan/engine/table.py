"""The rows of a plan by id. Ids hold within one table, and never leave this package."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core.columns import objects
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.columns import Numbers, Rows, partition
from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group
from ckpt_widgets.plan.engine.running import Step
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.engine.status import HIDDEN, STATUSES, Target, Verdict


class Stop(NamedTuple):
    """What a line left. Line 0 is the source, and -1 a hook; the shape is that of the first key."""

    line: int
    keys: tuple[str, ...]
    shape: Shape
    dtype: str


@dataclass(eq=False)
class Table:
    """The rules' results come first, group by group. Then each target key has a row, hidden if a result fills it."""

    source: Side
    target: Target | None
    steps: list[Step]
    verdict: Verdict
    target_object: Any
    samples: dict[Hashable, Any]  # what the lints have learned from values; plans of the same sides share it

    @property
    def codes(self) -> Numbers:
        return self.source.codes

    @property
    def results(self) -> int:
        return int(self.verdict.starts[-1])

    @property
    def target_size(self) -> int:
        return len(self.target.keys) if self.target else 0

    @cached_property
    def places(self) -> np.ndarray:
        """Sorts the rows: by their first source key, and then the target's own keys."""
        beyond = len(self.source.keys) + np.arange(self.target_size)
        return np.concatenate([*(group.order for group in self.verdict.groups), beyond])

    @cached_property
    def ids(self) -> Rows:
        """Every row, in order."""
        shown = np.flatnonzero(self.verdict.status != HIDDEN)
        return shown[np.argsort(self.places[shown], kind="stable")]

    def having(self, statuses: Sequence[str]) -> Rows:
        return self.ids[np.isin(self.verdict.status[self.ids], [STATUSES.index(name) for name in statuses])]

    def keys(self, ids: Rows) -> list[str]:
        keys = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            numbers = [column if isinstance(column, int) else column[rows] for column in group.numbers]
            keys[places] = objects(self.codes.spell(group.template, numbers, len(rows)))
        if self.target and len(places := np.flatnonzero(ids >= self.results)):
            keys[places] = objects(map(self.target.keys.__getitem__, (ids[places] - self.results).tolist()))
        return keys.tolist()

    def sources(self, ids: Rows) -> list[tuple[str, ...]]:
        ids, rivals = self.filled_from(ids), self.verdict.rivals
        sources = self._own_sources(ids)
        contested = [(place, id) for place, id in enumerate(ids.tolist()) if id in rivals] if rivals else []
        others = iter(self._own_sources(np.array([other for _, id in contested for other in rivals[id]], np.int64)))
        for place, id in contested:
            sources[place] += tuple(key for _ in rivals[id] for key in next(others))
        return sources

    def records(self, ids: Rows, builder: Builder | None = None) -> list[TensorRecord]:
        """The lazy tensors of rows that are neither missing nor an error."""
        ids, builder = self.filled_from(ids), builder or Builder(self.source)
        records = np.empty(len(ids), object)
        for group, rows, places in self.by_group(ids):
            records[places] = objects(builder.records(group, rows))
        return records.tolist()

    def by_group(self, ids: Rows) -> Iterator[tuple[Group, Rows, Rows]]:
        """The groups of the resulting rows among `ids`: each with those rows, and their places in `ids`."""
        places = np.flatnonzero(ids < self.results)
        group_ids = self.verdict.group_ids[ids[places]]
        for part in partition([group_ids], len(places)):
            number = group_ids[part[0]]
            yield self.verdict.groups[number], ids[places[part]] - self.verdict.starts[number], places[part]

    def filled_from(self, ids: Rows) -> Rows:
        """The same ids, but for a key that a tie fills, the row that fills it."""
        ids = np.array(ids, np.int64)
        for place in np.flatnonzero(ids >= self.results) if self.verdict.filler else []:
            ids[place] = self.verdict.filler.get(ids[place], ids[place])
        return ids

    def behind(self, id: int) -> list[tuple[Group, int]]:
        """The groups and rows that a row stands for: none if it is missing, and several in a collision."""
        id = self.verdict.filler.get(id, id)
        return [self.verdict.place(each) for each in (id, *self.verdict.rivals.get(id, ())) if each < self.results]

    def trace(self, id: int) -> list[Stop]:
        """One row's way through the rules."""
        visits: dict[tuple[int, int], dict[str, Group]] = {}  # by line, and by depth since there are two hooks
        waiting = self.behind(id)[::-1]
        while waiting:
            group, row = waiting.pop()
            if (origin := group.origin) is None:
                position = group.order[row]
                visits.setdefault((0, 0), {})[self.source.keys[position]] = self.source.group_at(position)
                continue
            if origin.line:
                depth = group.depth if origin.line == HOOK_LINE else 0
                visits.setdefault((origin.line, depth), {})[group.key(self.codes, row)] = group
            rows = [row] if origin.rows is None else origin.rows[row].tolist()
            waiting += list(zip(origin.inputs, rows, strict=True))[::-1]
        in_order = sorted(visits.items(), key=lambda visit: (visit[0][0] == HOOK_LINE, visit[0]))
        return [Stop(line, tuple(groups), *next(iter(groups.values())).spec) for (line, _), groups in in_order]

    def _own_sources(self, ids: Rows) -> list[tuple[str, ...]]:
        sources, name = objects([()] * len(ids)), self.source.stored_keys.__getitem__
        for group, rows, places in self.by_group(ids):
            sources[places] = objects(tuple(map(name, each)) for each in group.sources(rows).tolist())
        return sources.tolist()
