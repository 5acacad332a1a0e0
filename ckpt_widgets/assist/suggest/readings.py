"""Other readings of a rule, which shapes cannot tell from it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from math import gcd
from typing import NamedTuple

from ckpt_widgets.assist.writing.names import shared_length
from ckpt_widgets.assist.writing.trees import listed
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import is_number
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.fused import possible_head_counts
from ckpt_widgets.model.names.meanings import meaning_of
from ckpt_widgets.model.names.words import LEAVES
from ckpt_widgets.model.templates import fold
from ckpt_widgets.plan.plan import FITTING, FoldedRow, Plan
from ckpt_widgets.rules import Choices, Comment, Line, Name, Pattern, Rule, RuleError, print_name, print_rule
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.ops.layout import RopeToHalves, RopeToPairs, Transpose
from ckpt_widgets.rules.ops.parts import Concat, Deinterleave, Interleave, Split
from ckpt_widgets.rules.proposal import Proposal

_MOST_HEAD_COUNTS, _FEW_HEAD_COUNTS = 6, 3
_MOST_ORDERS, _MOST_REORDERED = 6, 4
_MOST_LAYERS = 6

_Fusion = Split | Concat | Interleave | Deinterleave


class _Reading(NamedTuple):
    label: str
    lines: Sequence[Line]


def alternatives(plan: Plan, line: int) -> list[Proposal]:
    """What could stand in place of a line, counted from 1, the likeliest first."""
    count = len(plan.text.splitlines())
    if not 1 <= line <= count:
        raise CheckpointError(f"The rules have no line {line}: they have {count}, counted from 1.")
    found: dict[str, Proposal] = {}
    for label, lines in _Readings(plan, line).all() if line in plan.rules else ():
        text = "\n".join(map(print_rule, lines))
        found.setdefault(text, Proposal(label, text, replaces=line))
    return [proposal for proposal in found.values() if _fits_alike(plan, proposal)]


def _fits_alike(plan: Plan, proposal: Proposal) -> bool:
    try:
        return plan.with_rules(proposal.applied_to(plan.text)).counts == plan.counts
    except RuleError:
        return False


class _Readings:
    def __init__(self, plan: Plan, line: int) -> None:
        self._plan, self._line = plan, line
        self._rule = replace(plan.rules[line], comment="", check=False)
        self._rows = [row for row in plan.folded if row.shape and row.status in FITTING]
        self._own_rows = [row for row in self._rows if line in row.rules]

    def all(self) -> Iterator[_Reading]:
        rule = self._rule
        fusion = next((op for op in rule.ops if isinstance(op, _Fusion)), None)
        if fusion:
            yield from (each for each in self._regroupings(fusion) if each.lines != [rule])
        yield from _reorderings(rule, fusion)
        if Transpose() in rule.ops:
            plain = replace(rule, ops=[op for op in rule.ops if op != Transpose()])
            does_something = plain.ops or plain.template is not None
            yield _Reading("no transpose", [plain if does_something else Comment(print_rule(rule))])
        if not fusion:
            yield from (_Reading(label, [rule, *lines]) for label, lines in self._additions())

    def _regroupings(self, fusion: _Fusion) -> Iterator[_Reading]:
        def reading(label: str, new: Op) -> _Reading:
            return _Reading(label, [replace(self._rule, ops=[new if op is fusion else op for op in self._rule.ops])])

        axis, is_cut = fusion.axis, isinstance(fusion, Split | Deinterleave)
        plain = Split(axis, fusion.sizes if isinstance(fusion, Split) else ()) if is_cut else Concat(axis)
        yield reading("the parts stored one after another", plain)
        # A stack has its members first, and its rows after that.
        shapes = [row.shape[1:] if len(row.shape) == 3 else row.shape for row in self._own_rows if row.shape]
        by_head = [
            reading(f"rows stored head by head, in {groups} groups", replace(plain, groups=groups))
            for groups in self._head_counts(gcd(*(shape[axis] for shape in shapes if len(shape) > axis)))
        ]
        in_turn = reading("the parts interleaved row by row", Deinterleave(axis) if is_cut else Interleave(axis))
        names = [name for row in self._own_rows for name in (row.example, *row.source_templates)]
        is_attention = any(_ideas(name) & {"key", "value"} for name in names)
        yield from [*by_head, in_turn] if is_attention else [in_turn, *by_head[:2]]

    def _head_counts(self, rows: int) -> list[int]:
        return possible_head_counts(rows, config_of(self._plan.source, self._plan.target))[:_MOST_HEAD_COUNTS]

    def _additions(self) -> Iterator[_Reading]:
        """Lines to follow the rule."""
        rows = _one_of_each_layer(sorted(self._own_rows, key=lambda row: -len(row.shape or ())))
        for row in rows[:_MOST_LAYERS]:
            layer, shape, ideas = self._layer_here(row), row.shape or (), _ideas(row.example)
            name = layer.rpartition(".")[2]
            if len(shape) > 1 and shape[-1] == shape[-2] and Transpose() not in self._rule.ops:
                yield _Reading(f"transpose {name}", [_on_family(layer, Transpose())])
                yield _Reading(f"transpose {layer} alone", [Rule(Pattern(Name.key(layer), True), ops=[Transpose()])])
            for other in [] if self._rule.has(Choices) else map(self._layer_here, self._rivals(row)):
                yield _Reading(f"swap {name} with {other.rpartition('.')[2]}", [_swap(layer, other)])
            if len(shape) == 2 and ideas >= {"key", "value"}:
                yield from self._refusings(layer, shape[0])
            elif len(shape) == 2 and ideas & {"query", "key"}:
                yield from self._rotations(row)

    def _rivals(self, row: FoldedRow) -> list[FoldedRow]:
        """Layers of the same shape in the same block, the nearest first."""
        layer = _layer(row.example)
        segments = layer.split(".")
        numbered = [at for at, segment in enumerate(segments[:-1]) if is_number(segment)]
        block = "".join(f"{segment}." for segment in segments[: numbered[-1] + 1 if numbered else -1])
        leaf = row.example[len(layer) :]
        alike = _one_of_each_layer(
            each for each in self._rows if each.shape == row.shape and each.example.endswith(leaf)
        )
        near = [other for other in alike if other.example.startswith(block) and _layer(other.example) != layer]
        return sorted(near, key=lambda other: -shared_length([layer, other.example]))[:_MOST_LAYERS]

    def _rotations(self, row: FoldedRow) -> Iterator[_Reading]:
        """Queries and keys must turn alike, so one reading covers both."""
        parent = _layer(row.example).rpartition(".")[0]
        sizes = {
            self._layer_here(other): other.shape[0]
            for other in _one_of_each_layer(each for each in self._rows if len(each.shape or ()) == 2)
            if _layer(other.example).rpartition(".")[0] == parent and other.shape
            if _ideas(other.example) & {"query", "key"}
        }
        most = max(sizes.values(), default=0)
        for heads in self._head_counts(most)[:_FEW_HEAD_COUNTS]:
            for op in (RopeToHalves, RopeToPairs):
                lines = [_on_family(layer, op(rows * heads // most)) for layer, rows in sizes.items()]
                yield _Reading(f"{op.word} on queries and keys, with {heads} heads", lines)

    def _refusings(self, layer: str, rows: int) -> Iterator[_Reading]:
        """Both sides are fused, one of them head by head."""
        whole = Name.numbered(fold(layer))
        parts = Name(whole, ".", Choices(tuple(map(Name, "qkv"))))
        for groups in self._head_counts(rows // 3)[:_FEW_HEAD_COUNTS] if rows % 3 == 0 else ():
            for side, ours, theirs in (("source", groups, 1), ("target", 1, groups)):
                cut = Rule(Pattern(whole, at_start=True), parts, [Split(0, groups=ours)])
                join = Rule(Pattern(parts, at_start=True), whole, [Concat(0, theirs)])
                yield _Reading(f"the {side} stores its rows head by head, in {groups} groups", [cut, join])

    def _layer_here(self, row: FoldedRow) -> str:
        """What the layer of the row's first key is called just after the line."""
        return _layer([stop for stop in row.trace() if 0 <= stop.line <= self._line][-1].keys[0])


def _reorderings(rule: Rule, fusion: _Fusion | None) -> Iterator[_Reading]:
    """The brace list of a split or a concat in other orders; of a rename, with two of its names exchanged."""
    if not isinstance(rule.pattern, Pattern) or rule.template is None:
        return
    lists = [part for part in rule.pattern.name.parts + rule.template.parts if isinstance(part, Choices)]
    if len(lists) != (1 if fusion else 2) or (isinstance(fusion, Split) and fusion.sizes):
        return
    items = lists[-1].items
    orders = [order + items[_MOST_REORDERED:] for order in permutations(items[:_MOST_REORDERED])]
    for order in sorted(orders, key=lambda order: len(_moved(order, items)))[1:_MOST_ORDERS]:
        moved = _moved(order, items)
        is_swap = not fusion and len(moved) == 2
        label = f"swap {moved[1]} with {moved[0]}" if is_swap else f"the order {', '.join(map(print_name, order))}"
        left, right = (
            Name(*(Choices(order) if part is lists[-1] else part for part in name.parts))
            for name in (rule.pattern.name, rule.template)
        )
        yield _Reading(label, [replace(rule, pattern=replace(rule.pattern, name=left), template=right)])


def _moved(order: Sequence[Name], before: Sequence[Name]) -> list[str]:
    return [print_name(name) for name, old in zip(order, before, strict=True) if name != old]


def _on_family(layer: str, op: Op) -> Rule:
    return Rule(Pattern(Name.numbered(fold(layer)), at_start=True), ops=[op])


def _swap(first: str, second: str) -> Rule:
    """The numbers in which the two layers agree become captures."""
    ours, theirs = first.split("."), second.split(".")
    are_numbered_alike = list(filter(is_number, ours)) == list(filter(is_number, theirs))
    shared = None if are_numbered_alike else shared_length([ours, theirs])
    folded = ([*map(fold, each[:shared]), *each[len(each[:shared]) :]] for each in (ours, theirs))
    names = [Name.numbered(".".join(segments)) for segments in folded]
    return Rule(Pattern(listed(names), at_start=True), listed(names[::-1]))


def _layer(key: str) -> str:
    layer, _, leaf = key.rpartition(".")
    return layer if layer and leaf in LEAVES else key


def _ideas(key: str) -> frozenset[str]:
    return meaning_of(fold(_layer(key)), 2, True).ideas


def _one_of_each_layer(rows: Iterable[FoldedRow]) -> list[FoldedRow]:
    first: dict[str, FoldedRow] = {}
    for row in rows:
        first.setdefault(fold(_layer(row.example)), row)
    return list(first.values())
