"""The user's functions on groups. Unlike rules, they run once for each key."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.columns import Numbers
from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group
from ckpt_widgets.plan.engine.matching import rekeyed
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.hooks import Dropped, Fault, Hooked, call_rename
from ckpt_widgets.rules.ops.base import Spec

Outcome = Spec | Dropped | Fault


@dataclass
class HookRun:
    """The hook calls of one plan. `learned` outlives it, and holds what only real values could tell."""

    source: Side
    learned: dict[Hashable, Outcome]
    waiting: dict[Hashable, Callable[[], Outcome]] = field(default_factory=dict)
    _names: dict[str, str | Dropped | Fault] = field(default_factory=dict)

    def rename(self, group: Group, function: Callable[[str], Any]) -> Iterator[Group]:
        codes: Numbers = self.source.codes
        keys, names = group.keys(codes), self._names
        names.update({key: call_rename(function, key) for key in dict.fromkeys(keys) if key not in names})
        kinds = [name != key if isinstance(name := names[key], str) else name for key in keys]
        for part, kind in group.by_outcome(kinds):
            if kind is True:
                yield from rekeyed(part, [str(names[key]) for key in part.keys(codes)], HOOK_LINE, codes)
            else:
                yield part if kind is False else _stopped(part, kind)

    def transform(self, group: Group, op: Hooked, line: int) -> Iterator[Group]:
        keys = group.keys(self.source.codes)
        if op.takes_key:
            tried = [op.try_without_values(key, group.spec) for key in keys]
        else:
            tried = [op.try_without_values("", group.spec)] * len(keys)
        outcomes = [self._settled(group, row, op, keys[row], outcome) for row, outcome in enumerate(tried)]
        for part, outcome in group.by_outcome(outcomes):
            if outcome is None:
                yield replace(part, is_pending=True)
            else:
                yield part.after(op, outcome, line) if isinstance(outcome, Spec) else _stopped(part, outcome)

    def _settled(self, group: Group, row: int, op: Hooked, key: str, tried: Outcome) -> Outcome | None:
        """None where the function must be tried on real values first."""
        position = int(group.order[row])
        if not (isinstance(tried, Fault) and tried.traceback) or self.source.records[position].blob is None:
            return tried
        question = op, key, position, group.spec, tuple(each for _, each in group.ops)
        if question not in self.learned:
            self.waiting[question] = partial(self._try_with_values, group, row, op, key)
        return self.learned.get(question)

    def _try_with_values(self, group: Group, row: int, op: Hooked, key: str) -> Outcome:
        return op.try_with_values(key, Builder(self.source).records(group, np.array([row]))[0])


def _stopped(group: Group, outcome: Dropped | Fault) -> Group:
    return group.failing(outcome) if isinstance(outcome, Fault) else replace(group, is_dropped=True)
