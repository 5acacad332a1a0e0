"""A second look at the matches, all together: exchanges partners where that is better, and says what stays in doubt."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ckpt_widgets.assist.links import EXECUTION, SOURCE, STRUCTURE, TARGET, Grounds
from ckpt_widgets.assist.suggest.structure.alignment import Alignment
from ckpt_widgets.assist.suggest.structure.scoring import (
    NEIGHBOUR_WEIGHT,
    UNLIKE_NAMES,
    Anchor,
    Match,
    Scores,
    anchors_of,
    cosine,
)
from ckpt_widgets.assist.suggest.structure.series import CUT, IN_ORDER, NESTED, Series, is_staged
from ckpt_widgets.assist.suggest.structure.sides import Side
from ckpt_widgets.core.keys import is_number, natural_order
from ckpt_widgets.model.names.meanings import ROLES, VAGUE

# The weights were tuned on benchmarks/pairs. Equal names score 1.
# How much it counts that two siblings stand in the same order on both sides, by what tells their order.
_BY_CALLS, _BY_NUMBERS, _BY_NORM_NAMES, _BY_NAMES, _BY_FILE = 1.0, 0.7, 0.65, 0.12, 0.1
_ODD_LAYOUT = 0.4  # the cost of transposing where little else is transposed, or the other way round
_MIXED_LAYOUT = 1.0  # the same, where that would leave some like layers transposed and others not
# By how much a match must beat an exchange with a rival, to need no mark.
_CLEAR_LEAD, _CLEAR_NAMES, _CLEAR_NEIGHBOURS, _SLIGHT_LEAD, _LEAD_OVER_LEFTOVER = 0.6, 0.3, 0.4, 0.05, 0.15
_HOPELESS = 2.0  # a rival this far behind is none
_ALIKE_NAMES, _LIKE_NEIGHBOURS, _SAME_NEIGHBOURS = 0.5, 0.6, 0.7
# Confidence only ranks the lines: guesses last, and among the rest those with like names and neighbours first.
_OF_SHAPES, _OF_NAMES, _OF_NEIGHBOURS, _LOST_TO_DOUBT = 0.75, 0.12, 0.1, 0.35
_NO_FIT, _TINY = -100.0, 1e-3

_CLEAR_MAJORITY = 0.3
_MOST_CUTS = 2
_MOST_RIVALS = 16
_MOST_ROUNDS = 4
_MOST_LEFTOVERS, _MOST_ORDERED = 500, 200


class Reviewed(NamedTuple):
    source: Series
    target: Series
    grounds: Grounds
    may_be_crossed: bool = False  # so it shows nothing about the way round of other layers


class _Verdict(NamedTuple):
    check: str = ""  # why the match is a guess
    used_calls: bool = False  # whether it took the order of calls to settle it


def reviewed(alignment: Alignment, pinned: int) -> list[Reviewed]:
    """The first `pinned` matches are the user's own, and stay as they are."""
    typed = Grounds(STRUCTURE, "The typed rules give this name.", 0.95)
    kept, matches = [Reviewed(*match, typed) for match in alignment.matches[:pinned]], alignment.matches[pinned:]
    if not matches:
        return kept
    anchors = alignment.known + anchors_of(alignment.matches[:pinned])
    review = _Review(alignment, matches, anchors)
    for _ in range(_MOST_ROUNDS - 1):
        if (improved := review.improved()) == review.matches:
            break
        review = _Review(alignment, improved, anchors)
    return kept + [review.result(at) for at in range(len(matches))]


class _Review:
    """Row and column i are those of match i. The series that are left over follow."""

    def __init__(self, alignment: Alignment, matches: list[Match], anchors: list[Anchor]) -> None:
        self.matches, self._sides = matches, alignment.sides
        sizes = {source.sizes for source, _ in matches}
        left = [alignment.plain(side) for side in (SOURCE, TARGET)]
        self._is_complete = not any(series.first.shape and series.first.leaf for side in left for series in side)
        rows, columns = (
            [match[side] for match in matches]
            + [series for series in left[side] if series.sizes in sizes][:_MOST_LEFTOVERS]
            for side in (SOURCE, TARGET)
        )
        self._scores = Scores(*self._sides, rows, columns)
        self._neighbours = self._scores.neighbours(anchors + anchors_of(matches), without_own=True)
        self._is_trusted = np.arange(self._neighbours.seen[SOURCE].shape[1]) < len(anchors)
        self._near = self._neighbours.agreement()
        # With two matches, each is the other's only neighbour, so neighbours prove nothing.
        if len(matches) == 2 and not anchors:
            self._near[:2, :2] = self._near.diagonal()[:2].mean()
        self._base = np.maximum(self._scores.base - self._odd_layouts(), _NO_FIT)
        self._total = self._base + NEIGHBOUR_WEIGHT * self._near
        self._orders = [_orders(self._sides[side], [match[side] for match in matches]) for side in (SOURCE, TARGET)]

    def _odd_layouts(self) -> np.ndarray:
        """A cost for transposing in a model where little else is, or for not doing so where nearly all is."""
        cost = _MIXED_LAYOUT if self._is_mixed and self._habit < 0 else _ODD_LAYOUT
        return cost * (self._scores.flips * self._habit < 0)

    @cached_property
    def _mirrors(self) -> np.ndarray:
        """For two matches: whether they could exchange partners by both gaining or both losing a transpose."""
        count = len(self.matches)
        flips, is_possible = self._scores.flips[:count, :count], np.isfinite(self._scores.base[:count, :count])
        turns = (flips * flips.diagonal()[:, None] < 0) & is_possible
        return turns & turns.T & (flips == flips.T)

    @cached_property
    def _votes(self) -> np.ndarray:
        """For each match of two layers: 1 if it must transpose, -1 if it must not, and else 0."""
        are_layers = [bool(source.first.leaf and target.first.leaf) for source, target in self.matches]
        return self._scores.flips.diagonal()[: len(self.matches)] * are_layers

    @cached_property
    def _is_mixed(self) -> bool:
        """Whether some layers are transposed and others not, though none has to be."""
        return {1, -1} <= set(self._votes.tolist()) and 1 not in self._votes[~self._mirrors.any(axis=1)]

    @cached_property
    def _habit(self) -> int:
        """1 if this port transposes, -1 if not, 0 if that varies. Layers that could be crossed prove nothing."""
        votes = self._votes[~self._mirrors.any(axis=1) & (self._votes != 0)]
        if len(votes):
            return int(np.sign(votes.sum())) if abs(votes.mean()) > _CLEAR_MAJORITY else 0
        ours, theirs = self._sides
        return 1 if any(ours.habit(a.first.key) != theirs.habit(b.first.key) for a, b in self.matches) else -1

    def improved(self) -> list[Match]:
        """The best assignment by scores, then every exchange that the order of siblings makes worthwhile."""
        count = len(self.matches)
        total = self._total[:count, :count] + _TINY * np.eye(count)
        partner = linear_sum_assignment(total, maximize=True)[1]
        agreement = self._orders[SOURCE] @ self._orders[TARGET][np.ix_(partner, partner)].T
        for _ in range(count):
            gains = _exchange_gains(total[:, partner] + agreement)
            first, second = np.unravel_index(gains.argmax(), gains.shape)
            if gains[first, second] < _TINY:
                break
            partner[[first, second]] = partner[[second, first]]
            agreement = self._orders[SOURCE] @ self._orders[TARGET][np.ix_(partner, partner)].T
        return [(self.matches[at][SOURCE], self.matches[other][TARGET]) for at, other in enumerate(partner)]

    def result(self, at: int) -> Reviewed:
        source, target = self.matches[at]
        likeness, nearness = float(self._scores.own_name[at, at]), float(self._near[at, at])
        check, used_calls = self._verdicts[at]
        if check and self._spelling(at) in self._settled_spellings:
            check, used_calls = self._verdict(at, knows_name=True)
        reasons = ["The shapes fit" if source.count == 1 else f"The shapes fit in all {source.count:,} repeats"]
        if likeness >= UNLIKE_NAMES and source.name != target.name:
            reasons.append(f"{source.name} resembles {target.name}")
        if nearness > _SAME_NEIGHBOURS:
            reasons.append("the neighbours match")
        if used_calls:
            reasons.append("the layers are called in the same order")
        confidence = _OF_SHAPES + _OF_NAMES * (1 if used_calls else likeness) + _OF_NEIGHBOURS * nearness
        if check:
            confidence -= _LOST_TO_DOUBT
        grounds = Grounds(EXECUTION if used_calls else STRUCTURE, "; ".join(reasons) + ".", round(confidence, 2), check)
        return Reviewed(source, target, grounds, bool(self._crossing_doubt(at)))

    @cached_property
    def _verdicts(self) -> list[_Verdict]:
        """Only a settled match counts as a neighbour. Otherwise two swapped subtrees would each confirm itself."""
        verdicts = [self._verdict(at) for at in range(len(self.matches))]
        for _ in range(_MOST_ROUNDS):
            settled = [at for at, verdict in enumerate(verdicts) if not verdict.check]
            self._is_trusted |= ~self._neighbours.seen[SOURCE][settled].all(axis=0)
            before, verdicts = verdicts, [self._verdict(at) if old.check else old for at, old in enumerate(verdicts)]
            if verdicts == before:
                break
        return verdicts

    @cached_property
    def _settled_spellings(self) -> set[tuple[str, str]]:
        """Renames that shapes settle somewhere, which speaks for them in blocks where all shapes are alike."""
        return {self._spelling(at) for at, verdict in enumerate(self._verdicts) if not verdict.check}

    def _spelling(self, at: int) -> tuple[str, str]:
        source, target = self.matches[at]
        return source.name, target.name

    def _verdict(self, at: int, *, knows_name: bool = False) -> _Verdict:
        verdict = self._against_rivals(at, knows_name)
        if (
            check := verdict.check
            or self._crossing_doubt(at)
            or self._numbering_doubt(at)
            or self._naming_doubt(at, verdict.used_calls)
        ):
            return _Verdict(check)
        return verdict

    def _against_rivals(self, at: int, knows_name: bool) -> _Verdict:
        total, count, used_calls = self._total, len(self.matches), False
        leads = total[at, at] + total.diagonal()[:count] - total[at, :count] - total[:count, at]
        agreements = self._orders[SOURCE][at] * self._orders[TARGET][at]
        for other in np.argsort(leads)[: min(int((leads < _HOPELESS).sum()), _MOST_RIVALS)].tolist():
            if other == at or (_are_namesakes(self.matches[at]) and _are_namesakes(self.matches[other])):
                continue
            if knows_name and all(map(str.__ne__, self._spelling(at), self._spelling(other))):
                continue
            names = self._name_contrast(at, other)
            if agreements[other] >= _BY_CALLS**2 and names > -_CLEAR_NAMES:
                used_calls |= names < _CLEAR_NAMES
            elif not self._is_settled(at, other, leads[other], names, agreements[other]):
                pair = sorted({self.matches[index][SOURCE].name for index in (at, other)}, key=natural_order)
                rivals = " and ".join(pair) if len(pair) > 1 else f"several layers named {pair[0]}"
                return _Verdict(f"{rivals} have one shape and could be swapped")
        for left, scores in ((self._scores.rows, total[count:, at]), (self._scores.columns, total[at, count:])):
            is_close = len(scores) and scores.max() > total[at, at] - _LEAD_OVER_LEFTOVER
            if is_close and not _is_in_place(self.matches[at], rival := left[count + int(scores.argmax())]):
                return _Verdict(f"{rival.name}, which is left over, fits as well")
        return _Verdict("", used_calls)

    def _crossing_doubt(self, at: int) -> str:
        """Two matrices such as an MLP's fit as they are, or crossed and transposed."""
        source, target = self.matches[at]
        flips, mirrors = self._scores.flips[at, at], np.flatnonzero(self._mirrors[at])
        has_role = source.meaning.ideas & target.meaning.ideas & ROLES and not self._is_mixed
        if not len(mirrors) or flips == self._habit or has_role or _are_namesakes(self.matches[at]):
            return ""
        pair = sorted({source.name, self.matches[mirrors[0]][SOURCE].name}, key=natural_order)
        return f"{' and '.join(pair)} also fit the other way round, {'with no' if flips > 0 else 'with a'} transpose"

    def _numbering_doubt(self, at: int) -> str:
        source, target = self.matches[at]
        if source.count == 1:
            is_renumbered = source.first.numbers != target.first.numbers
        else:
            is_renumbered = source.indices != target.indices
        if {source.reading, target.reading} & {CUT, NESTED} and is_renumbered and len(set(source.sizes)) < 3:
            return "the repeats are numbered differently, and their shapes do not tell which is which"
        if is_staged(source) and _stages(source) != _stages(target) and _stages(source) not in self._lopsided:
            return "the stages are alike in size, so they could be counted from the other end"
        return ""

    def _naming_doubt(self, at: int, used_calls: bool) -> str:
        source, target = match = self.matches[at]
        if _are_namesakes(match):
            return ""
        likeness = self._scores.own_name[at, at]
        is_alike = likeness >= _ALIKE_NAMES and source.meaning.ideas & target.meaning.ideas
        if not is_alike and not self._cut_up.isdisjoint((source.template, target.template)):
            return "other layers of this name fit only here and there"
        is_placed = self._is_complete and self._near[at, at] > _LIKE_NEIGHBOURS and "." in source.label + target.label
        ours, theirs = source.meaning.ideas - VAGUE, target.meaning.ideas - VAGUE
        is_unlike = likeness < UNLIKE_NAMES or (source.count == 1 and ours and theirs and ours.isdisjoint(theirs))
        if is_unlike and not (used_calls or is_placed):
            return "the shapes fit, but the names are not alike"
        return ""

    def _is_settled(self, at: int, other: int, lead: float, names: float, agreement: float) -> bool:
        if agreement <= -(_BY_NORM_NAMES**2) + _TINY:
            return False
        if self._neighbours.contrast(at, other, self._is_trusted) >= _CLEAR_NEIGHBOURS and lead > _SLIGHT_LEAD:
            return True
        if agreement >= _BY_NUMBERS**2 - _TINY and lead > -_SLIGHT_LEAD:
            return True
        base = self._base
        is_clear = base[at, at] + base[other, other] - base[at, other] - base[other, at] >= _CLEAR_LEAD
        return (is_clear or names >= _CLEAR_NAMES) and lead > 0

    def _name_contrast(self, at: int, other: int) -> float:
        """From -1 to 1: whether what tells two sources apart is also what tells their targets apart."""
        return cosine(*(side[at] - side[other] for side in self._dense_names))

    @cached_property
    def _cut_up(self) -> set[str]:
        """The templates whose layers were matched in many small cuts."""
        cuts = Counter(series.template for match in self.matches for series in match if series.reading == CUT)
        return {template for template, count in cuts.items() if count > _MOST_CUTS}

    @cached_property
    def _lopsided(self) -> set[str]:
        """The runs of stages whose sizes show which end is which."""
        return {_stages(source) for source, _ in self.matches if source.sizes != source.sizes[::-1]}

    @cached_property
    def _dense_names(self) -> list[np.ndarray]:
        return [side.toarray() for side in self._scores.whole]


def _stages(series: Series) -> str:
    return series.label.partition("#")[0]


def _are_namesakes(match: Match) -> bool:
    source, target = match
    return source.label == target.label and not (source.parts or target.parts)


def _is_in_place(match: Match, rival: Series) -> bool:
    """A spare repeat of a layer is no rival to the repeat that has the very number."""
    shorter, longer = sorted((series.first.path for series in match), key=len)
    is_repeat = rival.template in (series.template for series in match)
    return _are_namesakes(match) or (is_repeat and f".{longer}".endswith(f".{shorter}"))


def _exchange_gains(scores: np.ndarray) -> np.ndarray:
    kept = scores.diagonal()
    return scores + scores.T - kept - kept[:, None]


def _orders(side: Side, found: Sequence[Series]) -> np.ndarray:
    """Positive where the row's layer comes before the column's, and larger the surer that is."""
    orders = np.zeros((len(found), len(found)), np.float32)
    alike: dict[object, list[int]] = {}
    for at, series in enumerate(found):
        alike.setdefault(series.sizes, []).append(at)
    for group in (group for group in alike.values() if len(group) <= _MOST_ORDERED):
        blocks = {at: found[at].block for at in group}
        for done, first in enumerate(group):
            for second in group[:done]:
                order = _order(side, found[first], found[second], is_near=blocks[first] == blocks[second])
                orders[first, second], orders[second, first] = order, -order
    return orders


def _order(side: Side, first: Series, second: Series, *, is_near: bool) -> float:
    call, other_call = side.calls.get(first.first.key), side.calls.get(second.first.key)
    if call and other_call and call.time != other_call.time:
        return _signed(_BY_CALLS, call.time < other_call.time)
    is_stored_first = first.first.position < second.first.position
    if first.reading == second.reading == IN_ORDER and not first.meaning.ideas & ROLES:
        return _signed(_BY_NORM_NAMES, is_stored_first)
    if first.template == second.template and first.free == second.free:
        return _signed(_BY_NUMBERS, first.first.numbers < second.first.numbers)
    if numbers := _parting_numbers(first, second):
        return _signed(_BY_NUMBERS, numbers[0] < numbers[1])
    if not is_near:
        return 0.0
    rank, other_rank = first.meaning.order, second.meaning.order
    if rank is not None and other_rank is not None and rank != other_rank:
        are_norms = "norm" in first.meaning.ideas & second.meaning.ideas
        return _signed(_BY_NORM_NAMES if are_norms else _BY_NAMES, rank < other_rank)
    return _signed(_BY_FILE, is_stored_first) if side.is_ordered else 0.0


def _parting_numbers(first: Series, second: Series) -> tuple[int, int] | None:
    """Where two layers of one block are in different members of a numbered list, as in a Sequential: those numbers."""
    for ours, theirs in zip(first.label.split("."), second.label.split("."), strict=False):
        if ours != theirs:
            return (int(ours), int(theirs)) if is_number(ours) and is_number(theirs) else None
    return None


def _signed(weight: float, is_before: bool) -> float:
    return weight if is_before else -weight
