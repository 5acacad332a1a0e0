"""From a plan to checked lines: gathers the evidence, and has the links that it gives written as rules."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from ckpt_widgets.assist.links import COPY, STRUCTURE, Grounds, Link
from ckpt_widgets.assist.suggest import leftovers
from ckpt_widgets.assist.suggest.structure import structural_links
from ckpt_widgets.assist.suggest.structure.execution import calls_of
from ckpt_widgets.assist.suggest.structure.sides import Problem, Side
from ckpt_widgets.assist.suggest.values.confirming import confirmed
from ckpt_widgets.assist.suggest.values.fingerprints import has_numbers, may_share_values
from ckpt_widgets.assist.suggest.values.matcher import ValueMatcher
from ckpt_widgets.assist.writing import Written, with_lines, written
from ckpt_widgets.assist.writing.drafts import Draft
from ckpt_widgets.assist.writing.passes import Line
from ckpt_widgets.assist.writing.start import Start
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.model.config import config_of
from ckpt_widgets.plan.plan import USABLE, Plan
from ckpt_widgets.plan.sampling import carries_over, sampled
from ckpt_widgets.rules.ops.base import Dequantize
from ckpt_widgets.rules.ops.layout import Permute, Transpose

_LEAST_SHARED = 0.2  # a few equal tensors are buffers, or one random seed
_KEYS_THAT_SHOW_AN_ORDER = 2000
_QUANTIZED = Grounds(STRUCTURE, "The source's weights are quantized, and the target's are not.", 0.95)


def solve(plan: Plan, example_inputs: Any) -> Written:
    first = Line([Draft((), (), at_start=True)], (Dequantize(),), grounds=[_QUANTIZED])
    with gc_paused():
        if not _needs_dequantizing(plan) or (plain := with_lines(plan, [first])).counts["error"]:
            return _solve_any_size(plan, example_inputs)
        rest = _solve_any_size(plain, example_inputs)
    lines = [replace(line, needs={0, *(at + 1 for at in line.needs)}) for line in rest.lines]
    return Written([first, *lines], rest.plan)


def _needs_dequantizing(plan: Plan) -> bool:
    if plan.target is None or not plan.source.quantized or plan.target.quantized:
        return False
    if any(rule.has(Dequantize) for rule in plan.rules.values()):
        return False
    return all(ITEMSIZE[record.dtype] > 1 or record.dtype == "bool" for record in plan.target.records.values())


def _solve_any_size(plan: Plan, example_inputs: Any) -> Written:
    sample = sampled(plan)
    if sample and sample.target and not may_share_values(sample.source.records, sample.target.records):
        found = _solve(Start(sample), example_inputs)
        if carries_over(found.plan, full := plan.with_rules(found.plan.text)):
            return Written(found.lines, full)
    return _solve(Start(plan), example_inputs)


def _solve(start: Start, example_inputs: Any) -> Written:
    problem, ties = _problem(start, example_inputs), start.ties()
    source, target, tied = problem.source.records, problem.target.records, {key for keys in ties for key in keys}

    def for_leftovers(links: list[Link]) -> list[Link]:
        return leftovers.for_leftovers(links, source, target, tied)

    links = [link for link in _links(problem) if not _repeats_a_tie(link, ties)]
    links += for_leftovers(links)
    return written(start, [*links, *leftovers.casts(links, source, target)], for_leftovers)


def _links(problem: Problem) -> list[Link]:
    source, target = problem.source.records, problem.target.records
    if may_share_values(source, target):
        matcher = ValueMatcher(source, target)
        matcher.run()
        telling = [key for key, record in target.items() if has_numbers(record) and not matcher.target.is_constant(key)]
        if matcher.links and len(matcher.target.used) >= _LEAST_SHARED * len(telling):
            return confirmed(matcher, structural_links(problem, list(matcher.links)))
    return structural_links(problem, [])


def _repeats_a_tie(link: Link, ties: list[list[str]]) -> bool:
    return link.stage >= COPY and any({*link.source_keys, *link.target_keys} <= set(keys) for keys in ties)


def _problem(start: Start, example_inputs: Any) -> Problem:
    plan = start.plan
    # What a hook or a faulty typed rule has taken is not on offer.
    barred = {*start.hooked.values(), *(plan.origins(("error", "collision")) if plan.rules or start.hooked else ())}
    records = {key: record for key, record in start.records.items() if key not in start.hooked}
    wanted = {key: record for key, record in start.target.records.items() if key not in barred}
    source = Side(
        records, {}, _is_in_model_order(plan.source), config_of(plan.source, start.target), plan.source.contents.joined
    )
    target = Side(wanted, {}, _is_in_model_order(start.target), config_of(start.target, plan.source))
    if example_inputs is not None:
        called = calls_of(plan.source_object, example_inputs, "source")
        source.calls = {key: called[origin[0]] for key, origin in start.origins.items() if origin[0] in called}
        target.calls = calls_of(plan.target_object, example_inputs, "target")
    rows = [row for row in start.before_hooks.folded if row.rules and row.status in USABLE] if plan.rules else []
    turned = [row for row in rows if any(isinstance(op, Transpose | Permute) for op in row.ops)]
    keys = ({key for row in chosen for key in row.keys()} for chosen in (rows, turned))  # noqa: SIM118
    return Problem(source, target, next(keys), next(keys), _is_gguf(plan.source) != _is_gguf(start.target))


def _is_in_model_order(checkpoint: Checkpoint) -> bool:
    """Whether the order of the keys can be a hint. A safetensors file sorts them, dtype by dtype."""
    keys = list(checkpoint)[:_KEYS_THAT_SHOW_AN_ORDER]
    out_of_text_order = sum(first > second for first, second in pairwise(keys))
    out_of_natural_order = sum(first > second for first, second in pairwise(map(natural_order, keys[:200])))
    return min(out_of_text_order, out_of_natural_order) > len({checkpoint.records[key].dtype for key in keys})


def _is_gguf(checkpoint: Checkpoint) -> bool:
    return any(file.format == "gguf" for file in checkpoint.contents.files)
