"""`Planner`: rule text in, table out, fast enough to run at every keystroke."""

import threading
from collections.abc import Hashable
from copy import copy
from functools import cached_property
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.changes import Change
from ckpt_widgets.plan.engine.columns import Numbers
from ckpt_widgets.plan.engine.hooking import HookRun, Outcome
from ckpt_widgets.plan.engine.quantized import with_parted_weights_failing
from ckpt_widgets.plan.engine.running import Run, Step
from ckpt_widgets.plan.engine.sides import KeyIndex, Side
from ckpt_widgets.plan.engine.status import Target, judge
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.rules.compiled import CompiledRule, compile_rules
from ckpt_widgets.rules.ops.base import Call


class Planner:
    """Holds both sides folded, and the state after each rule of the last text. Any thread may call it."""

    def __init__(self, source: Any, target: Any, hooks: Hooks) -> None:
        self.target_object, self.hooks = target, hooks
        self.source: Checkpoint = as_checkpoint(source)
        self.target: Checkpoint | None = None if target is None else as_checkpoint(target)
        self.codes = Numbers()
        self._samples: dict[Hashable, Any] = {}  # what the checks have learned from values
        self._steps: list[Step] = []
        self.plans_lock = threading.Lock()  # apart, so that a run in a thread keeps nobody from a finished plan
        self._learned: dict[Hashable, Outcome] = {}

    @cached_property
    def source_side(self) -> Side:
        return Side(self.source, self.codes, is_source=True)

    @cached_property
    def target_side(self) -> Target | None:
        return None if self.target is None else Target(self.target, self.source, self.codes)

    @cached_property
    def index(self) -> KeyIndex:
        return KeyIndex(self.target_side.groups if self.target_side else [])

    def with_hooks(self, hooks: Hooks) -> "Planner":
        """It shares the folded sides, but nothing that a hook had a say in."""
        planner = copy(self)
        planner.hooks, planner._steps, planner._learned = hooks, [], {}
        return planner

    def parse(self, text: str) -> tuple[CompiledRule, ...]:
        """The rules, if each function that they call is known."""
        rules = compile_rules(text)
        for rule in rules:
            for op, field in zip(rule.ops, rule.typed.op_fields, strict=True):
                if isinstance(op, Call) and op.name not in self.hooks.functions:
                    known = f" It has {listed(self.hooks.functions, 8)}." if self.hooks.functions else ""
                    advice = f"Pass it as Converter(..., functions={{{op.name!r}: {op.name}}})."
                    raise rule.error(f"The Converter has no function {op.name}.{known} {advice}", field)
        return rules

    def run(self, text: str, *, wait: bool) -> Table:
        """With `wait=False` no values are read for a hook, and the rows that need them are pending."""
        while True:
            with self.codes.lock, gc_paused():
                table, hook_run = self._run(text)
            if not wait or not hook_run.waiting:
                return table
            for question, answer in hook_run.waiting.items():
                if question not in self._learned:
                    self._learned[question] = answer()

    def changes(self, steps: list[Step]) -> list[Change]:
        source = self.source_side
        run = Run([step.rule for step in steps], source, self.target_side, self.index, Hooks(), HookRun(source, {}))
        befores = [source.groups, *(step.groups for step in steps)]
        return [
            Change(run, step, before)
            for step, before in zip(steps, befores, strict=False)
            if not all(hit.group.role.is_implied for hit in step.hits)
        ]

    def _run(self, text: str) -> tuple[Table, HookRun]:
        rules, source = self.parse(text), self.source_side
        run = Run(rules, source, self.target_side, self.index, self.hooks, HookRun(source, self._learned))
        steps: list[Step] = []
        for rule, step in zip(rules, self._steps, strict=False):
            if not step.is_lasting or (rule.line, rule.typed.text) != (step.rule.line, step.rule.typed.text):
                break
            steps.append(step)
        for rule in rules[len(steps) :]:
            steps.append(run.step(rule, steps[-1].groups if steps else source.groups))
        self._steps = steps
        groups = with_parted_weights_failing(run.with_hooks(steps[-1].groups if steps else source.groups), source)
        verdict = judge(groups, self.target_side, self.index)
        return Table(source, self.target_side, steps, verdict, self.target_object, self._samples), run.hook_run
