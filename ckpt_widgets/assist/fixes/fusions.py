"""Rules that part one tensor into several or join several into one: split, concat, stack and unstack."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, islice, permutations
from math import gcd, prod

from ckpt_widgets.assist.editing.lookup import neighbour
from ckpt_widgets.assist.fixes.generalize import LOOSE, UNFILLED, Trial, general_rule, pairing_in
from ckpt_widgets.assist.fixes.pairing import Pairing
from ckpt_widgets.assist.fixes.remedy import Option, Remedy, one_click
from ckpt_widgets.assist.shapes import only_differing_axis
from ckpt_widgets.core.keys import is_number
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.heads import stated_groups
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.writing import quote

_ROLES = [
    re.compile(rf"(^|[^a-z])w?({words})([^a-z]|$)", re.IGNORECASE)
    for words in ("q|query", "k|key", "v|value", "gate|w1|wi_0", "up|w3|wi_1")
]
_ATTENTION_ROLES = 3
_LAST_NUMBER = re.compile(r"[0-9]+$")
_MAX_HEADS, _MAX_PARTS, _MAX_SIBLINGS, _MAX_ORDERS = 256, 4, 12, 6

_Part = tuple[str, int]  # the segment that names it, and its size along the fused axis


@dataclass(frozen=True)
class _Attempt:
    """A pairing, with the ops that go before and after a split or a concat."""

    pairing: Pairing
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    def ops(self, *middle: str) -> str:
        return " | ".join([*self.before, *middle, *self.after])

    def label(self, *middle: str) -> str:
        return ", then ".join([*self.before, *middle, *self.after]).replace("stack e", "stack")


def fusion_remedies(plan: Plan, key: str, shape: Shape, target_key: str, target_shape: Shape) -> Iterator[Remedy]:
    """The ways to fill `target_key` from `key` where either holds more than the other."""
    if prod(shape) == prod(target_shape) or abs(len(shape) - len(target_shape)) > 1:
        return
    ndim = min(len(shape), len(target_shape))
    piece, wanted = shape[len(shape) - ndim :], target_shape[len(target_shape) - ndim :]
    attempts = list(_stackings(pairing_in(plan, key, target_key), len(target_shape) - len(shape)))
    for turned in _orientations(plan) if ndim == 2 else [False]:
        own = piece[::-1] if turned else piece
        turns = [replace(each, before=(*each.before, "transpose")) for each in attempts] if turned else attempts
        if own == wanted:
            trials = ((each, general_rule(plan, each.pairing, each.ops())) for each in turns)
            yield from islice((one_click(each.label(), trial.rule) for each, trial in trials if _helps(trial)), 1)
        if (axis := only_differing_axis(own, wanted)) is None:
            continue
        if splits := own[axis] > wanted[axis]:
            found = _find_parts(plan, target_key, wanted, axis, own[axis], of_target=True)
        else:
            found = _find_parts(plan, key, piece, 1 - axis if turned else axis, wanted[axis], of_target=False)
        if found:
            axis = -1 if (axis, ndim) == (1, 2) else axis  # counted from the end, it is right for a bias too
            yield from islice(filter(None, (_fusion(plan, each, *found, axis, splits=splits) for each in turns)), 1)


def _stackings(pairing: Pairing, extra_axes: int) -> Iterator[_Attempt]:
    """With an axis more on one side, each number of the other side's key that could count along it."""
    if not extra_axes:
        yield _Attempt(pairing)
        return
    side = pairing.pattern if extra_axes > 0 else pairing.template
    for place in sorted(range(len(side)), key=lambda place: (not is_number(side[place]), -place)):
        if (segment := _LAST_NUMBER.sub("{e}", side[place])) != side[place]:
            counted = (*side[:place], segment, *side[place + 1 :])
            if extra_axes > 0:
                yield _Attempt(replace(pairing, pattern=counted), after=("stack e",))
            else:
                yield _Attempt(replace(pairing, template=counted), before=("unstack e",))


def _orientations(plan: Plan) -> list[bool]:
    """Whether to transpose, likelier first. Square parts fit both ways, so the other weights must tell."""
    others_turn = re.search(r"\|\s*transpose\b", plan.text) or any(
        row.status == "shape_mismatch" and row.shape and row.shape[::-1] == row.target_shape for row in plan.folded
    )
    return [True, False] if others_turn else [False, True]


def _find_parts(
    plan: Plan, key: str, shape: Shape, axis: int, total: int, *, of_target: bool
) -> tuple[int, list[_Part]] | None:
    """Unmatched keys that differ from `key` in one segment and add up to `total`: that segment's place, and them."""
    segments = key.split(".")
    siblings: dict[int, dict[str, int]] = {}
    for row in plan.folded:
        other = row.target_shape if of_target else row.shape
        if row.status not in (UNFILLED if of_target else LOOSE) or other is None:
            continue
        if (other == shape or only_differing_axis(shape, other) == axis) and (found := neighbour(plan, row, key)):
            place, sibling = found
            siblings.setdefault(place, {})[sibling.split(".")[place]] = other[axis]
    fitting = [
        (place, [(segments[place], shape[axis]), *others])
        for place, sizes in siblings.items()
        for count in range(1, _MAX_PARTS)
        for others in combinations(islice(sizes.items(), _MAX_SIBLINGS), count)
        if shape[axis] + sum(size for _, size in others) == total
    ]
    if not fitting:
        return None
    place, parts = max(fitting, key=lambda found: sum(_role(name) < len(_ROLES) for name, _ in found[1]))
    return place, sorted(parts, key=lambda part: _role(part[0]))


def _role(name: str) -> int:
    return next((rank for rank, role in enumerate(_ROLES) if role.search(name)), len(_ROLES))


def _fusion(plan: Plan, attempt: _Attempt, place: int, parts: list[_Part], axis: int, *, splits: bool) -> Remedy | None:
    def listing(order: Sequence[_Part]) -> str:
        return "{" + ",".join(quote(name) for name, _ in order) + "}"

    pairing = attempt.pairing
    side = pairing.template if splits else pairing.pattern
    if "{" in side[place]:  # its number counts layers or experts, so it names no part
        return None
    side = (*side[:place], listing(parts), *side[place + 1 :])
    pairing = replace(pairing, template=side) if splits else replace(pairing, pattern=side)
    plain, alternate = (
        f"{verb} {axis}" for verb in (("split", "deinterleave") if splits else ("concat", "interleave"))
    )
    trial = general_rule(plan, pairing, attempt.ops(plain))
    if not _helps(trial):
        return None
    sizes = [size for _, size in parts]
    layouts = [("One after another", f"{plain} groups=1", 0)]
    grouped = "Head by head" if _role(parts[0][0]) < _ATTENTION_ROLES else "Group by group"
    layouts += [(grouped, f"{plain} groups={heads}", heads) for heads in _head_counts(plan, gcd(*sizes))]
    if len(set(sizes)) == 1:
        layouts.append(("Alternating row by row", alternate, 0))
    start = trial.rule.removesuffix(attempt.ops(plain))
    options = tuple(
        Option(label, start.replace(listing(parts), listing(order)) + attempt.ops(op), _names(order), heads)
        for order in islice(permutations(parts), _MAX_ORDERS)
        for label, op, heads in layouts
    )
    question = "In which order does the fused tensor hold its rows? Every answer gives the same shapes."
    return Remedy(attempt.label(f"{'split into' if splits else 'join'} {_names(parts)}"), options, question)


def _names(parts: Sequence[_Part]) -> str:
    return ", ".join(name for name, _ in parts)


def _head_counts(plan: Plan, rows: int) -> list[int]:
    """The numbers of heads that divide every part, those that a config states first."""
    planner = plan.planner
    configs = [side.contents.sidecars.get("config.json", {}) for side in (planner.source, planner.target) if side]
    stated = [heads for config in configs for heads in stated_groups(config)]
    possible = [heads for heads in range(2, min(rows, _MAX_HEADS) + 1) if rows % heads == 0]
    return sorted(possible, key=lambda heads: stated.index(heads) if heads in stated else len(stated))


def _helps(trial: Trial) -> bool:
    return not trial.does_harm and trial.after.coverage[0] > trial.before.coverage[0]
