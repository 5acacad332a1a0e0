"""Rules that part one tensor into several or join several into one: split, concat, stack and unstack."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations
from math import gcd, prod
from string import digits
from typing import NamedTuple

from ckpt_widgets.assist.fixes.generalize import LOOSE, UNFILLED, general_rules
from ckpt_widgets.assist.fixes.pairing import Pairing
from ckpt_widgets.assist.shapes.solver import Fit, Ops, fits, interleaved, with_groups
from ckpt_widgets.assist.writing.drafts import Draft, Segments
from ckpt_widgets.assist.writing.names import Bundle
from ckpt_widgets.core.keys import is_number
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model import fused
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.names.words import PARTS, part_of
from ckpt_widgets.model.orientation import Siblings, is_transposed
from ckpt_widgets.model.templates import fold_digits
from ckpt_widgets.plan.plan import FoldedRow, Plan
from ckpt_widgets.rules import Choices, Name, Pattern, Rule, print_rule
from ckpt_widgets.rules.ops.layout import Transpose
from ckpt_widgets.rules.ops.parts import Concat, Split
from ckpt_widgets.rules.proposal import Proposal

_MOST_PARTS, _MOST_SIBLINGS, _MOST_ORDERS = 4, 12, 6
_WHICH_ORDER = "In which order does the fused tensor hold its rows? Every answer gives the same shapes."


class _Part(NamedTuple):
    name: str  # the one segment in which it differs from the other parts
    shape: Shape


@dataclass(frozen=True)
class _Fusion:
    """The side that has the pieces, and how they make the whole."""

    is_cut: bool
    place: int  # of the segment that names the parts
    parts: Sequence[_Part]
    counter: int | None  # the place of the segment whose number counts along a stack
    fit: Fit

    def bundled(self, draft: Draft) -> Draft:
        if self.is_cut:
            return replace(draft, template=self._bundled(draft.template))
        return replace(draft, pattern=self._bundled(draft.pattern))

    def _bundled(self, segments: Segments) -> Segments:
        new = list(segments)
        if self.counter is not None and isinstance(counted := new[self.counter], str):
            new[self.counter] = Bundle(((counted.rstrip(digits), ""),))
        if len(self.parts) > 1:
            new[self.place] = Bundle(tuple((part.name,) for part in self.parts))
        return tuple(new)


def fusions(plan: Plan, pairings: Sequence[Pairing]) -> list[Proposal]:
    """The ways to fill the target's keys from the source's, where either holds more than the other."""
    distinct: dict[object, Pairing] = {}
    for pairing in pairings:  # those that differ only in which piece stands for the others are one
        ours, theirs = next(iter(pairing.picked.items()))
        if excess := prod(pairing.source.shapes[ours]) - prod(pairing.target.shapes[theirs]):
            is_stack = len(pairing.source.shape) != len(pairing.target.shape)
            wholes = frozenset(pairing.picked if excess > 0 else pairing.picked.values())
            distinct.setdefault(wholes if is_stack else pairing.label, pairing)
    return [
        replace(proposal, label=f"{proposal.label}: {pairing.label}") if len(distinct) > 1 else proposal
        for pairing in distinct.values()
        for proposal in _proposals(plan, pairing)
    ]


def neighbour(row: FoldedRow, key: str) -> tuple[int, str] | None:
    """The place of the one segment in which a key of the row differs from `key`, and that key."""
    own, other = key.split("."), row.family.split(".")
    if len(own) != len(other):
        return None
    places = [
        place
        for place, (segment, template) in enumerate(zip(own, other, strict=True))
        if segment != template and not ("#" in template and fold_digits(segment) == fold_digits(template))
    ]
    if len(places) != 1:
        return None
    own[places[0]] = other[places[0]]
    return (places[0], found) if (found := ".".join(own)) in set(row.keys()) else None


def _proposals(plan: Plan, pairing: Pairing) -> Iterator[Proposal]:
    """One for each way round, with the first stack number that works."""
    done = set()
    for fusion in _fusions(plan, pairing):
        if fusion.fit.flips in done:
            continue
        trial = general_rules(plan, pairing, fusion.fit.ops, fusion.bundled)
        if trial.after.coverage > plan.coverage and not trial.does_harm:
            done.add(fusion.fit.flips)
            whole = ".".join((pairing.source if fusion.is_cut else pairing.target).name)
            if len(fusion.parts) > 1:
                options = tuple(_layouts(plan, fusion, trial.rules, whole))
                yield Proposal(_label(fusion), question=_WHICH_ORDER, options=options)
            else:
                yield Proposal(_label(fusion), trial.text)


def _fusions(plan: Plan, pairing: Pairing) -> list[_Fusion]:
    ours, theirs = next(iter(pairing.picked.items()))
    shape, wanted = pairing.source.shapes[ours], pairing.target.shapes[theirs]
    is_cut = prod(shape) > prod(wanted)
    key, piece, whole = (
        (pairing.target.keys[theirs], wanted, shape) if is_cut else (pairing.source.keys[ours], shape, wanted)
    )
    if len(whole) - len(piece) not in (0, 1):
        return []
    depth, segments = whole[0] if len(whole) > len(piece) else 0, key.split(".")
    numbered = [at for at, segment in enumerate(segments) if is_number(segment[-1:])]
    counters = sorted(numbered, key=lambda at: (not is_number(segments[at]), -at)) if depth else [None]
    found = []
    for place, parts in _sets_of_parts(plan, key, piece, of_target=is_cut):
        shapes = tuple(part.shape for part in parts)
        ways = fits((whole,), 0, shapes, depth) if is_cut else fits(shapes, depth, (whole,), 0)
        plain = [fit for fit in ways if not (fit.doubt or fit.order)]
        found += [_Fusion(is_cut, place, parts, counter, fit) for fit in plain for counter in counters]
    flips = _others_are_transposed(plan, key)
    return sorted(found, key=lambda each: (each.fit.flips != flips, -sum(bool(part_of(p.name)) for p in each.parts)))


def _sets_of_parts(plan: Plan, key: str, shape: Shape, *, of_target: bool) -> Iterator[tuple[int, list[_Part]]]:
    """The key alone, and with unmatched keys that differ from it in one segment, with that segment's place."""
    segments, siblings = key.split("."), dict[int, list[_Part]]()
    yield 0, [_Part("", shape)]
    for row in plan.folded:
        other = row.target_shape if of_target else row.shape
        is_open = row.status in (UNFILLED if of_target else LOOSE)
        if is_open and other is not None and len(other) == len(shape) and (found := neighbour(row, key)):
            place, sibling = found
            siblings.setdefault(place, []).append(_Part(sibling.split(".")[place], other))
    for place, others in siblings.items():
        for count in range(1, _MOST_PARTS):
            for chosen in combinations(others[:_MOST_SIBLINGS], count):
                yield place, sorted([_Part(segments[place], shape), *chosen], key=_usual_place)


def _usual_place(part: _Part) -> int:
    return PARTS.index(role) if (role := part_of(part.name)) else len(PARTS)


def _others_are_transposed(plan: Plan, key: str) -> bool:
    """Square parts fit both ways, so the other weights must tell."""
    siblings = Siblings()
    for row in plan.folded:
        needs = is_transposed(row.shape, row.target_shape) if row.shape and row.target_shape else None
        if needs or Transpose() in row.ops:
            siblings.add(row.example, transposed=True)
    return bool(siblings.nearest(key).transposed)


def _label(fusion: _Fusion) -> str:
    verbs = {"split": "split into", "concat": "join"}
    names = ", ".join(part.name for part in fusion.parts)
    return ", then ".join(f"{verbs[op.word]} {names}" if op.word in verbs else op.word for op in fusion.fit.ops)


def _layouts(plan: Plan, fusion: _Fusion, rules: Sequence[Rule], whole: str) -> Iterator[Proposal]:
    """An option for each order of the parts and each layout of their rows."""
    ops, parts = fusion.fit.ops, fusion.parts
    axis = next(op.axis for op in ops if isinstance(op, Split | Concat))
    sizes, config = [part.shape[axis] for part in parts], config_of(plan.source, plan.target)
    grouped = "Head by head" if part_of(parts[0].name) in fused.QKV else "Group by group"
    layouts = [("One after another", with_groups(ops, 1), 0)]
    by_head = [(grouped, with_groups(ops, heads), heads) for heads in fused.possible_head_counts(gcd(*sizes), config)]
    is_by_head = fused.fused_layout(whole, config, sizes).order == fused.BY_HEAD
    layouts = by_head + layouts if is_by_head else layouts + by_head
    if len(set(sizes)) == 1:
        layouts.append(("Alternating row by row", interleaved(ops), 0))
    for order in islice(permutations(range(len(parts))), _MOST_ORDERS):
        names = ", ".join(parts[at].name for at in order)
        for label, laid_out, heads in layouts:
            text = "\n".join(print_rule(_reordered(rule, order, laid_out)) for rule in rules)
            yield Proposal(label, text, parts=names, groups=heads)


def _reordered(rule: Rule, order: Sequence[int], ops: Ops) -> Rule:
    def in_order(name: Name) -> Name:
        return Name(*(Choices(tuple(p.items[at] for at in order)) if isinstance(p, Choices) else p for p in name.parts))

    assert isinstance(rule.pattern, Pattern)
    pattern = replace(rule.pattern, name=in_order(rule.pattern.name))
    return replace(rule, pattern=pattern, template=rule.template and in_order(rule.template), ops=ops)
