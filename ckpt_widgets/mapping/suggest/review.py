"""A second look at the matches, all together: exchanges partners where that is better, and says what stays in doubt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import linear_sum_assignment

from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.mapping.suggest.alignment import Alignment
from ckpt_widgets.mapping.suggest.links import EXECUTION, STRUCTURE, Grounds
from ckpt_widgets.mapping.suggest.scoring import NEIGHBOUR_WEIGHT, Anchor, Match, Scores, Side, anchors_of
from ckpt_widgets.mapping.suggest.series import CUT, Series

# How much it counts that two siblings stand in the same order on both sides, by what tells their order.
_BY_CALLS, _BY_NUMBERS, _BY_NORM_NAMES, _BY_NAMES, _BY_FILE = 1.0, 0.5, 0.45, 0.15, 0.1
_CLEAR_LEAD = 0.7
_CLEAR_NAMES = 0.3
_CLEAR_NEIGHBOURS = 0.3
_UNLIKE_NAMES = 0.3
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
        self._near = self._scores.neighbours(anchors + anchors_of(matches), without_own=True)
        self._total = np.maximum(self._scores.base + NEIGHBOUR_WEIGHT * self._near, _NO_FIT)
        self._orders = [_orders(self._sides[side], [match[side] for match in matches]) for side in (0, 1)]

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
        check, used_calls = self._doubt(at)
        reasons = ["the shapes fit" if source.count == 1 else f"the shapes fit in all {source.count:,} repeats"]
        reasons += [f"{source.name} resembles {target.name}"] * (
            likeness >= _UNLIKE_NAMES and source.name != target.name
        )
        reasons += ["the neighbours match"] * bool(self._near[at, at] > 0.7)
        reasons += ["the layers are called in the same order"] * used_calls
        reason = "; ".join(reasons)
        confidence = 0.75 + 0.12 * max(likeness, used_calls) + 0.1 * float(self._near[at, at]) - 0.35 * bool(check)
        return Grounds(EXECUTION if used_calls else STRUCTURE, f"T{reason[1:]}.", round(confidence, 2), check)

    def _doubt(self, at: int) -> tuple[str, bool]:
        """Why the match is a guess, if it is, and whether it took the order of calls to settle it."""
        total, count = self._total, len(self.matches)
        source, target = self.matches[at]
        used_calls = False
        leads = total[at, at] + total.diagonal()[:count] - total[at, :count] - total[:count, at]
        agreements = self._orders[0][at] * self._orders[1][at]
        for other in np.argsort(leads)[: int((leads < 2.0).sum())].tolist():
            if other == at or (_are_namesakes(self.matches[at]) and _are_namesakes(self.matches[other])):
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
        if CUT in (source.reading, target.reading) and source.indices != target.indices and source.count > 1:
            if len(set(source.sizes)) == 1:
                return "the repeats are numbered differently, and their shapes do not tell which is which", False
        is_vouched = used_calls or (
            self._is_complete and self._near[at, at] > 0.6 and "." in source.label + target.label
        )
        if self._scores.own_name[at, at] < _UNLIKE_NAMES and not is_vouched:
            return "the shapes fit, but the names are not alike", False
        return "", used_calls

    def _is_settled(self, at: int, other: int, lead: float, names: float, agreement: float) -> bool:
        if agreement <= -(_BY_NORM_NAMES**2) + 1e-6:
            return False
        near = self._near
        if near[at, at] + near[other, other] - near[at, other] - near[other, at] >= _CLEAR_NEIGHBOURS and lead > 0.1:
            return True
        by_numbers = agreement >= _BY_NUMBERS**2 - 1e-6 and lead > -0.05
        return lead >= _CLEAR_LEAD or (names >= _CLEAR_NAMES and lead > 0) or by_numbers

    def _name_contrast(self, at: int, other: int) -> float:
        """From -1 to 1: whether what tells two sources apart is also what tells their targets apart."""
        ours, theirs = (side[at] - side[other] for side in self._dense_names)
        return float(ours @ theirs / max(np.linalg.norm(ours) * np.linalg.norm(theirs), 1e-6))

    @cached_property
    def _dense_names(self) -> list[np.ndarray]:
        return [side.toarray() for side in self._scores.whole]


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
    if first.template == second.template:
        return _BY_NUMBERS if first.first.numbers < second.first.numbers else -_BY_NUMBERS
    if not is_near:
        return 0.0
    ranks = first.meaning.order, second.meaning.order
    if ranks[0] is not None and ranks[1] is not None and ranks[0] != ranks[1]:
        weight = _BY_NORM_NAMES if "norm" in first.meaning.ideas & second.meaning.ideas else _BY_NAMES
        return weight if ranks[0] < ranks[1] else -weight
    return side.is_ordered * (_BY_FILE if first.first.position < second.first.position else -_BY_FILE)
