"""A second look at the matches, all together: exchanges partners where that is better, and says what stays in doubt."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from ckpt_widgets.assist.suggest.alignment import Alignment
from ckpt_widgets.assist.suggest.links import EXECUTION, STRUCTURE, Grounds
from ckpt_widgets.assist.suggest.scoring import (
    NEIGHBOUR_WEIGHT,
    UNLIKE_NAMES,
    Anchor,
    Match,
    Scores,
    Side,
    anchors_of,
    cosine,
)
from ckpt_widgets.assist.suggest.series import CUT, IN_ORDER, NESTED, Series, is_staged
from ckpt_widgets.assist.suggest.vocabulary import ROLES
from ckpt_widgets.core.keys import natural_order

# How much it counts that two siblings stand in the same order on both sides, by what tells their order.
_BY_CALLS, _BY_NUMBERS, _BY_NORM_NAMES, _BY_NAMES, _BY_FILE = 1.0, 0.7, 0.65, 0.12, 0.1
_CLEAR_LEAD = 0.6
_CLEAR_NAMES = 0.3
_CLEAR_NEIGHBOURS = 0.4
_ALIKE_NAMES = 0.5
_MOST_SHREDS = 2
_HOPELESS = 2.0  # a rival this far behind is none
_MOST_RIVALS = 16
_MOST_VOUCHINGS = 4
_ODD_LAYOUT = 0.4
_MOST_MATCHES = 3000
_NO_FIT = -100.0


@dataclass(frozen=True)
class Reviewed:
    source: Series
    target: Series
    grounds: Grounds


def reviewed(alignment: Alignment, pinned: int) -> list[Reviewed]:
    """The first `pinned` matches are the user's own, and stay as they are."""
    typed = Grounds(STRUCTURE, "The typed rules give this name.", 0.95)
    kept, matches = [Reviewed(*match, typed) for match in alignment.matches[:pinned]], alignment.matches[pinned:]
    if not 0 < len(matches) <= _MOST_MATCHES:
        by_ending = Grounds(STRUCTURE, "The names end alike and the shapes fit.", 0.8)
        return kept + [Reviewed(*match, by_ending) for match in matches]
    anchors = alignment.known + anchors_of(alignment.matches[:pinned])
    review = _Review(alignment, matches, anchors)
    for _ in range(3):
        if (improved := review.improved()) == review.matches:
            break
        review = _Review(alignment, improved, anchors)
    return kept + [Reviewed(*match, review.grounds(at)) for at, match in enumerate(review.matches)]


class _Review:
    """Row and column i are those of match i. The series that are left over follow."""

    def __init__(self, alignment: Alignment, matches: list[Match], anchors: list[Anchor]) -> None:
        self.matches, self._sides = matches, alignment.sides
        sizes = {source.sizes for source, _ in matches}
        left = [alignment.plain(side) for side in (0, 1)]
        self._is_complete = not any(series.first.shape and series.first.leaf for side in left for series in side)
        rows, columns = (
            [match[side] for match in matches] + [series for series in left[side] if series.sizes in sizes][:500]
            for side in (0, 1)
        )
        self._scores = Scores(*self._sides, rows, columns)
        self._neighbours = self._scores.neighbours(anchors + anchors_of(matches), without_own=True)
        self._witnesses = np.arange(self._neighbours.seen[0].shape[1]) < len(anchors)
        self._near = self._neighbours.agreement()
        if len(matches) == 2 and not anchors:  # each has only the other, who cannot be both witness and rival
            self._near[:2, :2] = self._near.diagonal()[:2].mean()
        self._base = np.maximum(self._scores.base - self._oddness(), _NO_FIT)
        self._total = self._base + NEIGHBOUR_WEIGHT * self._near
        self._orders = [_orders(self._sides[side], [match[side] for match in matches]) for side in (0, 1)]

    def _oddness(self) -> np.ndarray:
        """A cost for transposing in a model where little else is, or for not doing so where nearly all is."""
        votes = self._scores.flips.diagonal()[: len(self.matches)]
        votes = votes[votes != 0]
        habit = np.sign(votes.sum()) if len(votes) >= 4 and abs(votes.mean()) > 0.3 else 0
        return _ODD_LAYOUT * (self._scores.flips * habit < 0)

    def improved(self) -> list[Match]:
        """The best assignment by scores, then every exchange that the order of siblings makes worthwhile."""
        count = len(self.matches)
        total = self._total[:count, :count] + 1e-3 * np.eye(count)
        partner = linear_sum_assignment(total, maximize=True)[1]
        agreement = self._orders[0] @ self._orders[1][np.ix_(partner, partner)].T
        for _ in range(count):
            gains = _exchange_gains(total[:, partner] + agreement)
            first, second = np.unravel_index(gains.argmax(), gains.shape)
            if gains[first, second] < 1e-3:
                break
            partner[[first, second]] = partner[[second, first]]
            agreement = self._orders[0] @ self._orders[1][np.ix_(partner, partner)].T
        return [(self.matches[at][0], self.matches[other][1]) for at, other in enumerate(partner)]

    def grounds(self, at: int) -> Grounds:
        source, target = self.matches[at]
        likeness = float(self._scores.own_name[at, at])
        check, used_calls = self._doubts[at]
        if check and self._spelling(at) in self._settled_spellings:
            check, used_calls = self._doubt(at, knows_name=True)
        reasons = ["the shapes fit" if source.count == 1 else f"the shapes fit in all {source.count:,} repeats"]
        reasons += [f"{source.name} resembles {target.name}"] * (
            likeness >= UNLIKE_NAMES and source.name != target.name
        )
        reasons += ["the neighbours match"] * bool(self._near[at, at] > 0.7)
        reasons += ["the layers are called in the same order"] * used_calls
        reason = "; ".join(reasons)
        confidence = 0.75 + 0.12 * max(likeness, used_calls) + 0.1 * float(self._near[at, at]) - 0.35 * bool(check)
        return Grounds(EXECUTION if used_calls else STRUCTURE, f"T{reason[1:]}.", round(confidence, 2), check)

    @cached_property
    def _doubts(self) -> list[tuple[str, bool]]:
        """Only a settled match can vouch for its neighbours, or two swapped subtrees would each vouch for itself."""
        doubts = [self._doubt(at) for at in range(len(self.matches))]
        for _ in range(_MOST_VOUCHINGS):
            settled = [at for at, (check, _) in enumerate(doubts) if not check]
            self._witnesses |= ~self._neighbours.seen[0][settled].all(axis=0)
            doubts, before = [self._doubt(at) if doubt[0] else doubt for at, doubt in enumerate(doubts)], doubts
            if doubts == before:
                break
        return doubts

    @cached_property
    def _settled_spellings(self) -> set[tuple[str, str]]:
        """Renames that shapes settle somewhere, which speaks for them in blocks where all shapes are alike."""
        return {self._spelling(at) for at, (check, _) in enumerate(self._doubts) if not check}

    def _spelling(self, at: int) -> tuple[str, str]:
        return self.matches[at][0].name, self.matches[at][1].name

    def _doubt(self, at: int, *, knows_name: bool = False) -> tuple[str, bool]:
        """Why the match is a guess, if it is, and whether it took the order of calls to settle it."""
        total, count = self._total, len(self.matches)
        source, target = self.matches[at]
        used_calls = False
        leads = total[at, at] + total.diagonal()[:count] - total[at, :count] - total[:count, at]
        agreements = self._orders[0][at] * self._orders[1][at]
        for other in np.argsort(leads)[: min(int((leads < _HOPELESS).sum()), _MOST_RIVALS)].tolist():
            if other == at or (_are_namesakes(self.matches[at]) and _are_namesakes(self.matches[other])):
                continue
            if knows_name and all(map(str.__ne__, self._spelling(at), self._spelling(other))):
                continue
            names = self._name_contrast(at, other)
            if agreements[other] >= _BY_CALLS**2 and names > -_CLEAR_NAMES:
                used_calls |= names < _CLEAR_NAMES
            elif not self._is_settled(at, other, leads[other], names, agreements[other]):
                pair = sorted({self.matches[index][0].name for index in (at, other)}, key=natural_order)
                rivals = " and ".join(pair) if len(pair) > 1 else f"several layers named {pair[0]}"
                return f"{rivals} have one shape and could be swapped", False
        for rivals_left, scores in ((self._scores.rows, total[count:, at]), (self._scores.columns, total[at, count:])):
            if len(scores) and scores.max() > total[at, at] - 0.15 and not _are_namesakes(self.matches[at]):
                return f"{rivals_left[count + int(scores.argmax())].name}, which is left over, fits as well", False
        is_renumbered = (
            source.first.numbers != target.first.numbers if source.count == 1 else source.indices != target.indices
        )
        if {source.reading, target.reading} & {CUT, NESTED} and is_renumbered and len(set(source.sizes)) < 3:
            return "the repeats are numbered differently, and their shapes do not tell which is which", False
        if is_staged(source) and _stages(source) != _stages(target) and _stages(source) not in self._lopsided:
            return "the stages are alike in size, so they could be counted from the other end", False
        is_torn = not self._torn.isdisjoint((source.template, target.template))
        is_alike = self._scores.own_name[at, at] >= _ALIKE_NAMES and source.meaning.ideas & target.meaning.ideas
        if is_torn and not is_alike and not _are_namesakes(self.matches[at]):
            return "other layers of this name fit only here and there", False
        is_vouched = used_calls or (
            self._is_complete and self._near[at, at] > 0.6 and "." in source.label + target.label
        )
        if self._scores.own_name[at, at] < UNLIKE_NAMES and not (is_vouched or _are_namesakes(self.matches[at])):
            return "the shapes fit, but the names are not alike", False
        return "", used_calls

    def _is_settled(self, at: int, other: int, lead: float, names: float, agreement: float) -> bool:
        if agreement <= -(_BY_NORM_NAMES**2) + 1e-6:
            return False
        if self._neighbours.contrast(at, other, self._witnesses) >= _CLEAR_NEIGHBOURS and lead > 0.05:
            return True
        base = self._base
        is_clear = base[at, at] + base[other, other] - base[at, other] - base[other, at] >= _CLEAR_LEAD
        return ((is_clear or names >= _CLEAR_NAMES) and lead > 0) or (
            agreement >= _BY_NUMBERS**2 - 1e-6 and lead > -0.05
        )

    def _name_contrast(self, at: int, other: int) -> float:
        """From -1 to 1: whether what tells two sources apart is also what tells their targets apart."""
        return cosine(*(side[at] - side[other] for side in self._dense_names))

    @cached_property
    def _torn(self) -> set[str]:
        """The templates whose layers were matched in many small cuts."""
        shreds = Counter(series.template for match in self.matches for series in match if series.reading == CUT)
        return {template for template, count in shreds.items() if count > _MOST_SHREDS}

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
    return match[0].label == match[1].label and not (match[0].parts or match[1].parts)


def _exchange_gains(scores: np.ndarray) -> np.ndarray:
    kept = scores.diagonal()
    return scores + scores.T - kept - kept[:, None]


def _orders(side: Side, found: Sequence[Series]) -> np.ndarray:
    """Positive where the row's layer comes before the column's, and larger the surer that is."""
    orders = np.zeros((len(found), len(found)), np.float32)
    alike: dict[object, list[int]] = {}
    for at, series in enumerate(found):
        alike.setdefault(series.sizes, []).append(at)
    for group in (group for group in alike.values() if len(group) <= 200):
        blocks = {at: found[at].block for at in group}
        for done, first in enumerate(group):
            for second in group[:done]:
                order = _order(side, found[first], found[second], is_near=blocks[first] == blocks[second])
                orders[first, second], orders[second, first] = order, -order
    return orders


def _order(side: Side, first: Series, second: Series, *, is_near: bool) -> float:
    calls = side.calls.get(first.first.path), side.calls.get(second.first.path)
    if calls[0] and calls[1] and calls[0].time != calls[1].time:
        return _BY_CALLS if calls[0].time < calls[1].time else -_BY_CALLS
    if first.reading == second.reading == IN_ORDER and not first.meaning.ideas & ROLES:
        return _BY_NORM_NAMES if first.first.position < second.first.position else -_BY_NORM_NAMES
    if first.template == second.template and first.free == second.free:
        return _BY_NUMBERS if first.first.numbers < second.first.numbers else -_BY_NUMBERS
    if not is_near:
        return 0.0
    ranks = first.meaning.order, second.meaning.order
    if ranks[0] is not None and ranks[1] is not None and ranks[0] != ranks[1]:
        weight = _BY_NORM_NAMES if "norm" in first.meaning.ideas & second.meaning.ideas else _BY_NAMES
        return weight if ranks[0] < ranks[1] else -weight
    return side.is_ordered * (_BY_FILE if first.first.position < second.first.position else -_BY_FILE)
