"""One rule on all groups: match, run the ops in turn, rename."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_fields
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.limits import MAX_KEYS
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine import quantized, quantizing
from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group, Origin
from ckpt_widgets.plan.engine.hooking import HookRun
from ckpt_widgets.plan.engine.joining import joined
from ckpt_widgets.plan.engine.matching import Hit, Matcher, fault_on, renamed, unrenamed
from ckpt_widgets.plan.engine.sides import KeyIndex, Side
from ckpt_widgets.plan.hooks import Hooked, Hooks
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Call, Copy, Cut, Dequantize, Drop, Join, OpError, TensorOp
from ckpt_widgets.rules.ops.parts import Split, Unstack
from ckpt_widgets.rules.ops.quantize import Quantize
from ckpt_widgets.rules.patterns import SLOT, Text

MAX_STEPS = 150


class Step(NamedTuple):
    """The state after a rule."""

    rule: CompiledRule
    groups: list[Group]
    hits: list[Hit]
    guessed_sizes: bool = False  # a split had nothing to take its sizes from
    is_lasting: bool = True  # False where it depends on later rules, or on values not yet read


@dataclass
class Run:
    """One pass through the rules."""

    rules: Sequence[CompiledRule]
    source: Side
    target: Side | None
    index: KeyIndex
    hooks: Hooks
    hook_run: HookRun
    is_probe: bool = False  # a look ahead, in which sizes are provisional and only names and proportions count

    def step(self, rule: CompiledRule, groups: list[Group]) -> Step:
        hits, rest = Matcher(rule, self.source.codes).sort(groups)
        if not hits:
            return Step(rule, groups, hits)
        if max(hit.group.depth for hit in hits) + len(rule.ops) > MAX_STEPS:
            raise rule.error(f"A key may go through {MAX_STEPS} rules and ops at most. Merge some of them.")
        quantizing.check_order(hits, rule)
        line = _Line(self, rule, rest)
        after = line.finish(hits, 0)
        if len(after) > len(groups) and sum(group.count for group in after) > MAX_KEYS:
            raise rule.error(f"This rule makes more than {MAX_KEYS:,} keys. Narrow it.")
        return Step(rule, after, hits, line.guessed_sizes, not line.looked_ahead and not self.hook_run.waiting)

    def with_hooks(self, groups: list[Group]) -> list[Group]:
        if rename := self.hooks.rename:
            groups = [
                part for each in groups for part in ([each] if each.is_dropped else self.hook_run.rename(each, rename))
            ]
        if self.hooks.transfer and not self.is_probe:
            op = Hooked("transfer_weight", True, self.hooks.transfer)
            groups = [part for each in groups for part in self._transferred(each, op)]
        return groups

    def _transferred(self, group: Group, op: Hooked) -> Iterator[Group]:
        if _is_halted(group):
            yield group
            return
        for part in self.hook_run.transform(group, op, HOOK_LINE):
            yield part.named(part.template, part.numbers, HOOK_LINE)


def _is_halted(group: Group) -> bool:
    """Such rows still take their new names, so that the target's key shows the cause and is not just missing."""
    return bool(group.fault) or group.is_pending or group.is_dropped


class _Line:
    def __init__(self, run: Run, rule: CompiledRule, rest: list[Group]) -> None:
        self._run, self._rule, self._rest, self._codes = run, rule, rest, run.source.codes
        self._choices = len(rule.template.choices) if rule.template else 1
        self.guessed_sizes = self.looked_ahead = False

    def finish(self, hits: list[Hit], first_op: int) -> list[Group]:
        """All groups after the line, given the hits before the op at `first_op`."""
        rule, run = self._rule, self._run
        for position, op in list(enumerate(rule.ops))[first_op:]:
            if isinstance(op, Join):
                hits = list(joined(hits, op, rule, self._codes, compare_lengths=run.target is None))
            elif isinstance(op, Unstack):
                hits = [each for hit in hits for each in self._unstacked(hit, op)]
            elif isinstance(op, Cut):
                hits = [each for hit, sized in self._sized(hits, op, position) for each in self._cut(hit, sized)]
            elif isinstance(op, Copy):
                hits = self._copied(hits, position)
            elif isinstance(op, Quantize):
                return self._rest + list(quantizing.quantize(hits, op, rule, run.source))
            elif isinstance(op, Dequantize):
                hits, self._rest = quantized.dequantize(hits, self._rest, rule, run.source)
            else:
                hits = [Hit(group, hit.match) for hit in hits for group in self._changed(hit.group, position)]
        return self._rest + [group for hit in hits for group in renamed(hit, rule, self._codes)]

    def _changed(self, group: Group, position: int) -> Iterator[Group]:
        op, run = self._rule.ops[position], self._run
        if isinstance(op, Drop):
            yield replace(group, is_dropped=True)
        elif _is_halted(group) or (isinstance(op, Call) and run.is_probe):
            yield group
        elif isinstance(op, Call):
            hooked = Hooked(f"call {op.name}", False, run.hooks.functions[op.name])
            yield from run.hook_run.transform(group, hooked, self._rule.line)
        elif isinstance(op, TensorOp):
            try:
                quantized.check_op(group, op)
                yield group.after(op, op.plan(group.spec), self._rule.line, changes=op.changes(group.spec))
            except OpError as error:
                yield group if run.is_probe and op.keeps_count else group.failing(fault_on(self._rule, error))

    def _copied(self, hits: list[Hit], position: int) -> list[Hit]:
        self._rest = self._rest + [unrenamed(hit.group, self._rule) if position else hit.group for hit in hits]
        is_cut_later = any(isinstance(op, Cut) and not isinstance(op, Unstack) for op in self._rule.ops)
        if is_cut_later or len(self._rule.pattern.searches) > 1:
            return hits
        return [Hit(hit.group, hit.match._replace(choice=choice)) for hit in hits for choice in range(self._choices)]

    def _cut(self, hit: Hit, op: Cut) -> Iterator[Hit]:
        group, count, specs = hit.group, self._choices, []
        if not _is_halted(group):
            try:
                specs = op.plan(group.spec, count)
            except OpError as error:
                group = group.failing(fault_on(self._rule, error))
        for part in range(count):
            piece = group.after(op, specs[part], self._rule.line, part=part, parts=count) if specs else group
            yield Hit(piece, hit.match._replace(choice=part))

    def _unstacked(self, hit: Hit, op: Unstack) -> Iterator[Hit]:
        group = hit.group
        try:
            spec = op.plan(group.spec, 1)[0]
            if group.count * group.spec.shape[0] > MAX_KEYS:
                raise OpError(f"{op} would make more than {MAX_KEYS:,} keys. Check the axis.")
        except OpError as error:
            group = group.failing(fault_on(self._rule, error))
        if _is_halted(group):
            self._rest = [*self._rest, unrenamed(group, self._rule)]
            return
        length = group.spec.shape[0]
        parts, rows = np.tile(np.arange(length), group.count), np.repeat(np.arange(group.count), length)
        pieces = group.after(op, spec, self._rule.line).take(rows)
        number = np.array([self._codes[str(part)] for part in range(length)])[parts]
        origin = Origin((group,), rows[:, None], op, part=parts)
        captures = (*hit.match.captures, (op.name, Text(SLOT, (len(group.numbers),))))
        yield Hit(
            replace(pieces, numbers=(*pieces.numbers, number), origin=origin), hit.match._replace(captures=captures)
        )

    def _sized(self, hits: list[Hit], op: Cut, position: int) -> Iterator[tuple[Hit, Cut]]:
        """Each hit with the op that cuts it. A split that states no sizes takes them from the target."""
        if not isinstance(op, Split) or op.sizes:
            yield from ((hit, op) for hit in hits)
            return
        fitting = [
            hit
            for hit in hits
            if not _is_halted(hit.group) and -len(hit.group.spec.shape) <= op.axis < len(hit.group.spec.shape)
        ]
        yield from ((hit, op) for hit in hits if not any(hit is each for each in fitting))
        if self._run.is_probe:
            yield from ((hit, _evenly(op, hit.group.spec.shape[op.axis], self._choices)) for hit in fitting)
            return
        for hit, wanted in zip(fitting, self._wanted_sizes(fitting, op, position), strict=True):
            rows = [tuple(wanted[0])] if (wanted == wanted[0]).all() else list(map(tuple, wanted.tolist()))
            for group, sizes in hit.group.by_outcome(rows):
                try:
                    yield Hit(group, hit.match), self._completed(op, [int(size) for size in sizes], group.spec.shape)
                except OpError as error:
                    yield Hit(group.failing(fault_on(self._rule, error)), hit.match), op

    def _completed(self, op: Split, sizes: list[int], shape: tuple[int, ...]) -> Split:
        """Parts that the target does not have, which are -1, share what is left."""
        unknown = sizes.count(-1)
        left = shape[op.axis] - sum(sizes) - unknown
        if unknown == len(sizes):
            self.guessed_sizes = True
            return op
        if left < 0 or (left % unknown if unknown else left):
            stated = listed(["?" if size < 0 else size for size in sizes], 8)
            raise OpError(
                f"{op} is uneven: the target wants parts of {stated}, and shape {list(shape)} has {shape[op.axis]}. "
                "Check the axis, or state the sizes."
            )
        self.guessed_sizes |= unknown > 1
        return with_fields(op, sizes=tuple(left // unknown if size < 0 else size for size in sizes))

    def _wanted_sizes(self, hits: list[Hit], op: Split, position: int) -> list[np.ndarray]:
        """For each hit, [row, part]: the size that the target asks for, or -1.

        Provisional parts go through the later rules. Where one lands on a target key, it is as much too small
        or too large as the tensor that it has become; so a later transpose, reshape or stack does no harm.
        """
        run, count = self._run, self._choices
        pieces, starts = [], np.cumsum([0, *(hit.group.count * count for hit in hits)])
        wanted, given = np.full(starts[-1], -1), np.zeros(starts[-1], np.int64)
        if run.target is not None:
            self.looked_ahead = True
            for hit, start in zip(hits, starts, strict=False):
                axis = op.axis % len(hit.group.spec.shape)
                size = max(hit.group.spec.shape[axis] // count, 1)
                given[start : start + hit.group.count * count] = size
                for part in range(count):
                    order = start + part + count * np.arange(hit.group.count)
                    piece = Group(hit.group.template, hit.group.numbers, hit.group.spec.resized(axis, size), order)
                    pieces.append(Hit(piece, hit.match._replace(choice=part)))
            probe = with_fields(run, is_probe=True)
            groups = _Line(probe, self._rule, []).finish(pieces, position + 1)
            for rule in (rule for rule in run.rules if rule.line > self._rule.line):
                groups = probe.step(rule, groups).groups
            _read_off(probe.with_hooks(groups), run.index, run.target, given, wanted)
        return [part.reshape(-1, count) for part in np.split(wanted, starts[1:-1])] if hits else []


def _evenly(op: Split, length: int, count: int) -> Split:
    size = length // count
    return Split(op.axis, (*[size] * (count - 1), length - size * (count - 1)))


def _read_off(groups: list[Group], index: KeyIndex, target: Side, given: np.ndarray, wanted: np.ndarray) -> None:
    usable = [
        group
        for group in groups
        if not _is_halted(group) and 0 not in group.spec.shape and all(op.keeps_count for _, op in group.ops)
    ]
    ids, start = index.identify(usable), 0
    elements = np.array([prod(spec.shape) for spec in target.specs], np.float64)
    for group in usable:
        found, start = ids[start : start + group.count], start + group.count
        if len(rows := np.flatnonzero(found < index.size)):
            pieces = group.sources(rows)
            sizes = given[pieces] * elements[target.spec_ids[found[rows]]][:, None] / prod(group.spec.shape)
            wanted[pieces] = np.where(np.abs(sizes - np.rint(sizes)) < 1e-6, np.rint(sizes), -1)
