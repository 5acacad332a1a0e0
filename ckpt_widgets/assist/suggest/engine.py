"""From a converter to checked lines: gathers the evidence, writes rules, and keeps only what the planner bears out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ckpt_widgets.assist.suggest import leftovers
from ckpt_widgets.assist.suggest.confirming import confirmed
from ckpt_widgets.assist.suggest.drafts import Draft, rule_text
from ckpt_widgets.assist.suggest.execution import calls_of
from ckpt_widgets.assist.suggest.fingerprints import Records, has_numbers, may_share_values
from ckpt_widgets.assist.suggest.links import COPY, MAIN, PREPARE, STRUCTURE, Grounds, Link, flat, single
from ckpt_widgets.assist.suggest.merging import merged
from ckpt_widgets.assist.suggest.sampling import carries_over, miniature
from ckpt_widgets.assist.suggest.scoring import Call, Side
from ckpt_widgets.assist.suggest.structure import Problem, structural_links
from ckpt_widgets.assist.suggest.values import ValueMatcher
from ckpt_widgets.assist.suggest.writer import Line, Style, write
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import fold_all, natural_order
from ckpt_widgets.model.ties import config_ties_head, tie_classes
from ckpt_widgets.plan.engine import status as judging
from ckpt_widgets.plan.hooks import Hooks
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.planner import Planner
from ckpt_widgets.rules.syntax import RuleError

_LEAST_SHARED = 0.2  # a few equal tensors are buffers, or one random seed
_MOST_ATTEMPTS = 4
_MOST_KEYS_UNSAMPLED = 5000
_FITTING = (judging.OK, judging.DTYPE_MISMATCH)
_FAULTS = ("error", "collision", "shape_mismatch")
_HOOKED = Grounds(STRUCTURE, "The hook puts it in place.", 1.0)


@dataclass(frozen=True)
class Outcome:
    lines: list[Line]
    plan: Plan  # of the typed rules, then the lines
    first_line: int


def line_text(line: Line) -> str:
    return rule_text(line.drafts, line.ops) + (f"  # check: {line.check}" if line.check else "")


def config_of(planner: Planner) -> dict[str, Any]:
    """What both sides' configs say, the source's first."""
    config: dict[str, Any] = {}
    for checkpoint, model in ((planner.target, planner.target_object), (planner.source, planner.source_object)):
        live: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
        stored = checkpoint.contents.sidecars.get("config.json", {}) if checkpoint else {}
        config |= {**stored, **live}
    return config


def solve(planner: Planner, typed: str, example_inputs: Any) -> Outcome:
    typed += "\n" * (typed[-1:] not in ("", "\n"))
    if not _needs_dequantizing(planner, typed):
        return _solve_any_size(planner, typed, example_inputs)
    grounds = Grounds(STRUCTURE, "The source's weights are quantized, and the target's are not.", 0.95)
    first = Line([Draft((), (), at_start=True)], ("dequantize",), "", [grounds], [])
    rest = _solve_any_size(planner, f"{typed}{line_text(first)}\n", example_inputs)
    lines = [replace(line, needs={0, *(at + 1 for at in line.needs)}) for line in rest.lines]
    return Outcome([first, *lines], rest.plan, rest.first_line - 1)


def _needs_dequantizing(planner: Planner, typed: str) -> bool:
    if planner.target is None or not planner.source.quantized or planner.target.quantized or "dequantize" in typed:
        return False
    has_plain_floats = all(
        ITEMSIZE[record.dtype] > 1 or record.dtype == "bool" for record in planner.target.records.values()
    )
    return has_plain_floats and not planner.plan(f"{typed}| dequantize").counts["error"]


def _solve_any_size(planner: Planner, typed: str, example_inputs: Any) -> Outcome:
    if (
        (small := miniature(planner))
        and small.target
        and not may_share_values(small.source.records, small.target.records)
    ):
        outcome = _Engine(small, typed, example_inputs).run()
        if carries_over(outcome.plan, plan := planner.plan(outcome.plan.text)):
            return replace(outcome, plan=plan)
    return _Engine(planner, typed, example_inputs).run()


class _Engine:
    def __init__(self, planner: Planner, typed: str, example_inputs: Any) -> None:
        if planner.target is None:
            raise CheckpointError(
                "Suggestions need a target to aim at. Give the Converter one: Converter(source, target)."
            )
        self._planner, self._target = planner, planner.target
        self._typed = typed
        self._start = planner.plan(self._typed)
        self._read_current_keys()
        self._problem = self._pose(example_inputs)

    def run(self) -> Outcome:
        links, style = self._links(), Style()
        first_line = self._typed.count("\n") + 1
        for _ in range(_MOST_ATTEMPTS):
            lines = self._write(links, style)
            try:
                plan = self._planner.plan(self._typed + "".join(f"{line_text(line)}\n" for line in lines))
            except RuleError as error:  # a key that no line of rule text can hold
                names = {name[1:-1] for name in lines[error.line - first_line].results}
                links = [link for link in links if names.isdisjoint(flat(link.targets))]
                continue
            failed, is_safe = self._audit(plan, links)
            if is_safe and (not failed or style.in_one_step):
                return Outcome(lines, plan, first_line)
            if style.in_one_step:
                links = [link for link in links if failed.isdisjoint(flat(link.targets))]
                links += self._for_leftovers(links)
            style = Style(in_one_step=True, thin=len(self._origins) > _MOST_KEYS_UNSAMPLED)
        return Outcome([], self._start, first_line)

    def _read_current_keys(self) -> None:
        """The tensors as the typed rules leave them, which is where the new rules begin."""
        planner, plan = self._planner, self._start
        self._touched: set[str] = set()
        self._turned: set[str] = set()
        if planner.hooks.rename or planner.hooks.transfer:
            plan = Planner(planner.source, planner.target, Hooks(functions=planner.hooks.functions)).plan(self._typed)
        if not plan.steps:
            self._records: Records = planner.source.records
            self._origins: Mapping[str, tuple[str, ...]] = {key: (key,) for key in self._records}
            return
        turning = {
            step.rule.line for step in plan.steps if any(op.word in ("transpose", "permute") for op in step.rule.ops)
        }
        usable = [row for row in plan.folded if row.status not in ("error", "collision", "dropped", "missing")]
        ids = np.concatenate([np.zeros(0, np.int64), *(row.rows for row in usable)])
        ids = ids[ids < plan.verdict.starts[-1]]
        ids = ids[np.argsort(plan.places[ids], kind="stable")]
        keys = plan.keys(ids)
        self._records = dict(zip(keys, plan.records(ids), strict=True))
        self._origins = dict(zip(keys, plan.sources(ids), strict=True))
        for row in usable:
            self._touched.update(plan.keys(row.rows) if row.rules else ())
            self._turned.update(plan.keys(row.rows) if turning.intersection(row.rules) else ())

    def _pose(self, example_inputs: Any) -> Problem:
        planner = self._planner
        ours: dict[str, Call] = {}
        theirs: dict[str, Call] = {}
        if example_inputs is not None:
            called = calls_of(planner.source_object, example_inputs, "source")
            paths = ((key.rpartition(".")[0], origin[0].rpartition(".")[0]) for key, origin in self._origins.items())
            ours = {path: called[origin] for path, origin in paths if origin in called}
            theirs = calls_of(planner.target_object, example_inputs, "target")
        # What a hook or a faulty typed rule has taken is not on offer.
        self._hooked = self._placed_by_hook()
        barred = {key for row in self._start.folded if row.status in _FAULTS[:2] for key in self._start.keys(row.rows)}
        barred |= set(self._hooked.values())
        records = {key: record for key, record in self._records.items() if key not in self._hooked}
        wanted = {key: record for key, record in self._target.records.items() if key not in barred}
        return Problem(
            Side(records, ours, _is_in_model_order(planner.source)),
            Side(wanted, theirs, _is_in_model_order(self._target)),
            config_of(planner),
            self._touched,
            self._turned,
            _is_gguf(planner.source) != _is_gguf(self._target),
        )

    def _placed_by_hook(self) -> dict[str, str]:
        hooks, plan = self._planner.hooks, self._start
        if not (hooks.rename or hooks.transfer):
            return {}
        ids = np.flatnonzero(np.isin(plan.verdict.status[: plan.verdict.starts[-1]], (*_FITTING, judging.DROPPED)))
        placed = dict(zip(plan.sources(ids), plan.keys(ids), strict=True))
        return {key: placed[origin] for key, origin in self._origins.items() if origin in placed}

    def _links(self) -> list[Link]:
        problem = self._problem
        source, target = problem.source.records, problem.target.records
        matcher = ValueMatcher(source, target)
        if may_share_values(source, target):
            matcher.run()
        telling = (key for key, record in target.items() if has_numbers(record) and not matcher.is_constant(key))
        if matcher.links and len(matcher.used[1]) >= _LEAST_SHARED * sum(1 for _ in telling):
            links = confirmed(matcher, structural_links(problem, list(matcher.links)))
        else:
            links = structural_links(problem, [])
        links = list(self._without_needless_copies(links))
        links += self._for_leftovers(links)
        return links + list(leftovers.casts(links, source, target))

    def _ties(self) -> list[list[str]]:
        return tie_classes(self._target.records, ties_head=config_ties_head(self._target))

    def _without_needless_copies(self, links: list[Link]) -> Iterator[Link]:
        ties = self._ties() if any(link.stage >= COPY for link in links) else []
        for link in links:
            if link.stage < COPY or not any({*flat(link.sources + link.targets)} <= set(keys) for keys in ties):
                yield link

    def _for_leftovers(self, links: list[Link]) -> list[Link]:
        tied = {key for keys in self._ties() for key in keys}
        return leftovers.for_leftovers(links, self._problem.source.records, self._problem.target.records, tied)

    def _write(self, links: list[Link], style: Style) -> list[Line]:
        """The most readable lines, unless they are more than the target has templates."""
        links = links + [single(key, key, (), _HOOKED) for key in self._hooked]
        drafted = write(links, self._records, self._target.records, style)
        lines = merged(drafted, eagerly=False)
        if len(lines) <= 3 or len(lines) <= (most := len(set(fold_all(list(self._target))))):
            return lines
        direct = write(links, self._records, self._target.records, replace(style, in_one_step=True))
        options = [merged(direct, eagerly=False), merged(drafted, eagerly=True), merged(direct, eagerly=True)]
        return next((option for option in options if len(option) <= most), min(options, key=len))

    def _audit(self, plan: Plan, links: list[Link]) -> tuple[set[str], bool]:
        """The target keys that did not come out as their links say, and whether the plan is safe all the same."""
        expected = self._expected(links)
        ids = np.flatnonzero(np.isin(plan.verdict.status[: plan.verdict.starts[-1]], _FITTING))
        made = dict(zip(plan.keys(ids), plan.sources(ids), strict=True))
        failed = {
            key for key, origin in expected.items() if made.get(key) != origin and set(made.get(key, ())) != set(origin)
        }
        wrong = failed & made.keys()
        if failed or len(made) > len(expected):
            before = self._start.ids[np.isin(self._start.verdict.status[self._start.ids], _FITTING)]
            known = set(self._start.keys(before)) | {key for keys in self._ties() for key in keys}
            wrong |= made.keys() - expected.keys() - known
        stated = self._start.counts
        is_faultless = all(plan.counts[fault] <= stated[fault] for fault in _FAULTS)
        return failed, is_faultless and not wrong

    def _expected(self, links: list[Link]) -> dict[str, tuple[str, ...]]:
        """For each target key, the stored keys that it should be made of."""
        origins, expected = self._origins, dict[str, tuple[str, ...]]()
        if prepared := [link for link in links if link.stage == PREPARE]:
            origins = {**origins, **{key: origins[x.sources[0][0]] for x in prepared for key in flat(x.targets)}}
        for link in links:
            if link.stage == MAIN and link.ops != ("drop",):
                made_of = tuple([stored for part in link.sources for key in part for stored in origins[key]])
                for part in link.targets:
                    expected.update(dict.fromkeys(part, made_of))
        return expected | {
            key: expected.get(x.sources[0][0], ()) for x in links if x.stage >= COPY for key in flat(x.targets)
        }


def _is_in_model_order(checkpoint: Checkpoint) -> bool:
    """Whether the order of the keys can be a hint. A safetensors file sorts them, dtype by dtype."""
    keys = list(checkpoint)[:2000]
    pairs = list(pairwise(keys))
    plain = sum(first > second for first, second in pairs)
    return min(plain, sum(natural_order(first) > natural_order(second) for first, second in pairs[:200])) > len(
        {checkpoint.records[key].dtype for key in keys}
    )


def _is_gguf(checkpoint: Checkpoint) -> bool:
    return any(file.format == "gguf" for file in checkpoint.contents.files)
