"""Pairs the series of two trees: the surest first, so that they can guide their neighbours."""

from collections.abc import Collection, Sequence

import numpy as np

from ckpt_widgets.assist.links import SOURCE, TARGET
from ckpt_widgets.assist.shapes.solver import fits
from ckpt_widgets.assist.suggest.structure.scoring import (
    NEIGHBOUR_WEIGHT,
    UNLIKE_NAMES,
    Anchor,
    Match,
    Scores,
    anchors_of,
)
from ckpt_widgets.assist.suggest.structure.series import (
    CUT,
    NESTED,
    Readings,
    Series,
    fusions,
    in_file_order,
    reversals,
    stacks,
)
from ckpt_widgets.assist.suggest.structure.sides import Side
from ckpt_widgets.assist.suggest.structure.units import Families, Unit

_SURE_NAME = 0.8
_SURE_LEAD = 0.08
_BATCH = 0.2  # matches this close to the best are taken before the neighbours are asked again
_LEAST_SCORE = 0.1
_LEAST_SCORE_AT_FIRST = 0.45
_MOST_ROUNDS = 4
_MOST_SCRAPS = 4
_MOST_CELLS = 16_000_000


class Alignment:
    def __init__(self, source: Side, target: Side, families: tuple[Families, Families], known: list[Anchor]) -> None:
        self.sides, self.known = (source, target), known
        self.matches: list[Match] = []
        self._families = families
        self._readings = Readings(families[SOURCE]), Readings(families[TARGET])
        self._taken: set[Unit] = set()

    def run(self) -> None:
        self._take_sure()
        sure, taken = len(self.matches), set(self._taken)
        in_order = (
            in_file_order(self.left(SOURCE), self.left(TARGET)) if all(side.is_ordered for side in self.sides) else []
        )
        for done in range(_MOST_ROUNDS):
            before = len(self.matches)
            self._take_rest(_LEAST_SCORE if done else _LEAST_SCORE_AT_FIRST, is_first=not done)
            if done and len(self.matches) == before:
                break
        # Where the trees fit only in scraps, the order of the files is the better guide.
        scraps = sum(map(_is_scrap, self.matches[sure:]))
        units_in_order = sum(source.count + target.count for source, target in in_order)
        if in_order and (scraps > _MOST_SCRAPS or len(self._taken - taken) < units_in_order):
            self.matches, self._taken = self.matches[:sure], taken
            for match in in_order:
                self.take(*match)
            self._take_rest(_LEAST_SCORE, is_first=False)

    def take_typed(self, typed: Collection[str]) -> int:
        """Keeps the layers that typed rules have put in place, and says how many matches that gave."""
        for template, units in self._families[SOURCE].items() if typed else ():
            theirs = {unit.path: unit for unit in self._families[TARGET].get(template, ())}
            placed = [
                unit
                for unit in units
                if unit.path in theirs
                and fits((unit.shape,), 0, (theirs[unit.path].shape,), 0)
                and any(key in typed for key in unit.keys.values())
            ]
            if placed:
                partners = [theirs[unit.path] for unit in placed]
                self.take(
                    self._readings[SOURCE].whole(template, placed), self._readings[TARGET].whole(template, partners)
                )
        return len(self.matches)

    def take(self, source: Series, target: Series) -> bool:
        if self._taken.isdisjoint(source.members) and self._taken.isdisjoint(target.members):
            self._taken |= source.members | target.members
            self.matches.append((source, target))
            return True
        return False

    def left(self, side: int) -> Families:
        families = self._families[side].items()
        left = {template: [unit for unit in units if unit not in self._taken] for template, units in families}
        return {template: units for template, units in left.items() if units}

    def plain(self, side: int) -> list[Series]:
        return self._readings[side].plain(self.left(side))

    def _take_sure(self) -> None:
        """Names that are much alike, with no close rival."""
        rows, columns = self.plain(SOURCE), self.plain(TARGET)
        if not (scores := self._scores(rows + reversals(rows), columns)):
            return
        total = scores.base + NEIGHBOUR_WEIGHT * scores.neighbours(self.known).agreement()
        # Other readings of the same layer are no rivals.
        ours, theirs = (np.array([id(series.first) for series in side]) for side in (scores.rows, scores.columns))
        for row, column in _best_first(total, (scores.name >= _SURE_NAME) & (total >= _SURE_NAME)):
            source, target = scores.rows[row], scores.columns[column]
            rival = max(
                total[row, theirs != id(target.first)].max(initial=-1),
                total[ours != id(source.first), column].max(initial=-1),
            )
            if total[row, column] >= rival + _SURE_LEAD and not source.reading:
                self.take(source, target)

    def _take_rest(self, least: float, *, is_first: bool) -> None:
        plain = self.plain(SOURCE), self.plain(TARGET)
        if not all(plain):
            return
        found = [list(plain[SOURCE]) + reversals(plain[SOURCE]), list(plain[TARGET])]
        for side, other in ((SOURCE, TARGET), (TARGET, SOURCE)):
            stacked = stacks(plain[side])
            found[side] += stacked + fusions(plain[side] + stacked, {series.sizes[0] for series in plain[other]})
        sizes = [{series.sizes for series in side} for side in found]
        for side, other in ((SOURCE, TARGET), (TARGET, SOURCE)):
            # At first, only a family that no usual reading can place is cut up.
            placed = {unit for series in found[side] if series.sizes in sizes[other] for unit in series.members}
            left = {t: units for t, units in self.left(side).items() if not (is_first and placed.issuperset(units))}
            found[side] += self._readings[side].unusual(left, plain[other])
        if scores := self._scores(*found):
            self._take_in_batches(scores, least)

    def _take_in_batches(self, scores: Scores, least: float) -> None:
        # A spare repeat of a layer is not for any layer that happens to have its shape.
        is_cut = [np.array([series.reading == CUT for series in side]) for side in (scores.rows, scores.columns)]
        is_possible = np.isfinite(scores.base) & (
            (scores.own_name > UNLIKE_NAMES)
            | (is_cut[SOURCE][:, None] == is_cut[TARGET])
            | (scores.base > least)
            | (scores.name > UNLIKE_NAMES)
        )
        while True:
            is_free = [[self._taken.isdisjoint(s.members) for s in side] for side in (scores.rows, scores.columns)]
            is_open = np.outer(is_free[SOURCE], is_free[TARGET]) & is_possible
            if not is_open.any():
                return
            total = (
                scores.base + NEIGHBOUR_WEIGHT * scores.neighbours(self.known + anchors_of(self.matches)).agreement()
            )
            best = total[is_open].max()
            if best < least:
                return
            for row, column in _best_first(total, is_open & (total >= max(best - _BATCH, least))):
                self.take(scores.rows[row], scores.columns[column])

    def _scores(self, rows: Sequence[Series], columns: Sequence[Series]) -> Scores | None:
        shared = {series.sizes for series in rows} & {series.sizes for series in columns}
        rows, columns = ([series for series in side if series.sizes in shared] for side in (rows, columns))
        return Scores(*self.sides, rows, columns) if 0 < len(rows) * len(columns) <= _MOST_CELLS else None


def _is_scrap(match: Match) -> bool:
    """A match of a piece of a family, or of two single layers with no word in common."""
    source, target = match
    is_nameless = source.count == 1 and source.meaning.ideas.isdisjoint(target.meaning.ideas)
    return is_nameless or bool({source.reading, target.reading} & {CUT, NESTED})


def _best_first(total: np.ndarray, chosen: np.ndarray) -> list[tuple[int, int]]:
    rows, columns = np.nonzero(chosen)
    order = np.argsort(-total[rows, columns].round(4), kind="stable")
    return list(zip(rows[order].tolist(), columns[order].tolist(), strict=True))
