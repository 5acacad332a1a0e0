"""`Plan`: what the rules make of every key. It is held folded; keys are spelled out only when asked for."""

from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.plan.changes import Change
from ckpt_widgets.plan.conversion import Conversion, Options, build_conversion
from ckpt_widgets.plan.engine.columns import Rows
from ckpt_widgets.plan.engine.status import HIDDEN, REFUSED, STATUSES
from ckpt_widgets.plan.engine.table import Stop, Table
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.lints import Notice, find_notices
from ckpt_widgets.plan.planner import Planner
from ckpt_widgets.plan.refusal import refuse_problems
from ckpt_widgets.plan.rows import FoldedRow, Folder, Row, ShapeHint, find_row, frame_of, plain_shape_hint
from ckpt_widgets.rules import Rule, parse

__all__ = ["FITTING", "REFUSED", "STATUSES", "USABLE", "Change", "FoldedRow", "Notice", "Plan", "Row", "Stop"]

FITTING = ("ok", "dtype_mismatch")  # the target has the key, in this shape
USABLE = (*FITTING, "shape_mismatch", "unexpected")  # there is one tensor with the key

_PLANS_KEPT = 4


class Plan:
    """A source, a target, hooks and rule text. It never changes, and any thread may ask it.

    A bad line raises `RuleError` at once. The rules run on the first question.
    `shape_hint` words what would fix a shape mismatch; the solver that knows lives above this layer.
    """

    _finished: Table | None = None

    def __init__(
        self,
        source: Any,
        target: Any = None,
        rules: str = "",
        hooks: Hooks | None = None,
        shape_hint: ShapeHint = plain_shape_hint,
    ) -> None:
        self._shape_hint = shape_hint
        self.source_object = source  # as the user gave it, such as a live model
        self._planner = Planner(source, target, hooks or Hooks())
        self._relatives = {rules: self}  # the latest plans of the same sides and hooks, by their text
        self._planner.parse(rules)
        self.text = rules

    @property
    def source(self) -> Checkpoint:
        return self._planner.source

    @property
    def target(self) -> Checkpoint | None:
        return self._planner.target

    @property
    def target_object(self) -> Any:
        return self._planner.target_object

    @property
    def hooks(self) -> Hooks:
        return self._planner.hooks

    @cached_property
    def rules(self) -> dict[int, Rule]:
        """By the number of their line."""
        return {number: line for number, line in enumerate(parse(self.text), 1) if isinstance(line, Rule)}

    def with_rules(self, rules: str, *, wait: bool = True) -> "Plan":
        """The plan of other text, run at once. With `wait=False`, rows whose hook needs values are left pending."""
        plan = self.deferred(rules)
        if plan._finished is None:
            table = self._planner.run(rules, wait=wait)
            if any(group.is_pending for group in table.verdict.groups):
                plan = self._like(rules, self._planner, self._relatives)  # not kept, since it will be outdated
            plan._finished = table
        return plan

    def deferred(self, rules: str) -> "Plan":
        """As `with_rules`, but the rules run on the first question."""
        self._planner.parse(rules)
        with self._planner.plans_lock:
            plan = self._relatives.pop(rules, None) or self._like(rules, self._planner, self._relatives)
            self._relatives[rules] = plan
            if len(self._relatives) > _PLANS_KEPT:
                del self._relatives[next(iter(self._relatives))]
        return plan

    def with_hooks(self, hooks: Hooks) -> "Plan":
        return self._on(self._planner.with_hooks(hooks))

    def without_hooks(self) -> "Plan":
        """What the rules alone do. Their `call` functions stay."""
        has_hooks = self.hooks.rename or self.hooks.transfer
        return self.with_hooks(Hooks(functions=self.hooks.functions)) if has_hooks else self

    def with_target(self, target: Any) -> "Plan":
        return self._on(Planner(self.source, target, self.hooks))

    def with_sides(self, source: Any, target: Any) -> "Plan":
        """The same rules and hooks on checkpoints that stand in for these, such as a merge or a sample of them."""
        planner = Planner(source, target, self.hooks)
        planner.target_object = self.target_object
        return self._on(planner)

    @cached_property
    def counts(self) -> dict[str, int]:
        """How many keys have each status."""
        return dict(zip(STATUSES, np.bincount(self._table.verdict.status, minlength=HIDDEN).tolist(), strict=False))

    @property
    def pending(self) -> int:
        return sum(group.count for group in self._table.verdict.groups if group.is_pending)

    @property
    def coverage(self) -> tuple[int, int]:
        """How many target keys have a tensor that fits, and how many there are."""
        size = self._table.target_size
        return min(sum(self.counts[status] for status in FITTING), size), size

    @cached_property
    def matches(self) -> dict[int, int]:
        """How many keys each line acted on. A key that a tie only implies counts where there is no other."""
        return {
            step.rule.line: sum(hit.group.count for hit in step.hits if not hit.group.role.is_implied) or len(step.hits)
            for step in self._table.steps
        }

    @cached_property
    def notices(self) -> list[Notice]:
        return find_notices(self._table)

    @property
    def warnings(self) -> list[str]:
        return [notice.message for notice in self.notices if notice.level == "warning"]

    def settled_by(self, proven_keys: Set[str]) -> list[Notice]:
        """The doubts about rows that a run of the models has proven."""
        about_rows = [notice for notice in self.notices if notice.groups and proven_keys]
        return [each for each in about_rows if all({*g.keys(self._table.codes)} <= proven_keys for g in each.groups)]

    @cached_property
    def folded(self) -> list[FoldedRow]:
        """Problems first, and then in the order of the source."""
        with gc_paused():
            return Folder(self._table, self.notices, self._shape_hint).folded_rows()

    @cached_property
    def frame(self) -> pd.DataFrame:
        with gc_paused():
            return frame_of(self._table, self.folded)

    def find(self, key: str, source: str = "") -> Row | None:
        """The row of a key. With `source`, the row that this source key goes to, whatever it is called by now."""
        return find_row(self.folded, key, source)

    def tensors(self, statuses: Sequence[str] = USABLE, *, ties: bool = True) -> Tensors:
        """The lazy tensors of these statuses, in the source's order. `ties` adds the target keys that a tie fills."""
        ids = self._having([status for status in statuses if status not in ("error", "missing")], ties)
        return dict(zip(self._table.keys(ids), self._table.records(ids), strict=True))

    def origins(self, statuses: Sequence[str] = USABLE, *, ties: bool = True) -> dict[str, tuple[str, ...]]:
        """For each key of these statuses, the source keys that it is made from."""
        ids = self._having(statuses, ties)
        return dict(zip(self._table.keys(ids), self._table.sources(ids), strict=True))

    @property
    def unstored_keys(self) -> list[str]:
        """The resulting keys that are there only because of a tie, in the target or in the source."""
        table = self._table
        ids = table.having(USABLE)
        is_unstored = (ids >= table.results) | (table.places[ids] >= len(self.source))
        return table.keys(ids[is_unstored])

    def changes(self) -> list[Change]:
        """What each rule that acted did, without the hooks."""
        return self._planner.changes(self._table.steps)

    def convert(
        self,
        *,
        missing: str | None = None,
        unexpected: str | None = None,
        dtype: Any = None,
        unrounded: Tensors | None = None,
        warn: bool = True,
    ) -> Conversion:
        """Refuses the problems that the arguments do not allow. `unrounded` has wider source tensors for a cast."""
        if self.pending:
            plan = self.with_rules(self.text)
            return plan.convert(missing=missing, unexpected=unexpected, dtype=dtype, unrounded=unrounded, warn=warn)
        options = Options.checked(missing, unexpected, dtype, self.target)
        if refused := [status for status in REFUSED if self.counts[status] and not options.allows(status)]:
            refuse_problems(self.source.name, refused, self.folded, self.notices)
        conversion = build_conversion(self._table, options, self.warnings, unrounded)
        if warn:
            conversion.warn()
        return conversion

    @property
    def _table(self) -> Table:
        # No cached_property: before Python 3.12, a slow hook would hold its lock against every other plan.
        if self._finished is None:
            self._finished = self._planner.run(self.text, wait=True)
        return self._finished

    def _having(self, statuses: Sequence[str], ties: bool) -> Rows:
        ids = self._table.having(statuses)
        return ids if ties else ids[~np.isin(ids, list(self._table.verdict.filler))]

    def _on(self, planner: Planner) -> "Plan":
        return self._like(self.text, planner, {}).deferred(self.text)

    def _like(self, rules: str, planner: Planner, relatives: dict[str, "Plan"]) -> "Plan":
        plan = object.__new__(Plan)
        plan.source_object, plan._shape_hint = self.source_object, self._shape_hint
        plan.text, plan._planner, plan._relatives = rules, planner, relatives
        return plan
