"""How well each series of one side goes with each of the other: by names, by shapes and by neighbours."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import log2, prod
from typing import TypeVar

import numpy as np
from scipy import sparse

from ckpt_widgets.assist.suggest.structure.series import CUT, IN_ORDER, NESTED, REVERSED, WHOLE, Series, ways_between
from ckpt_widgets.assist.suggest.structure.sides import Side
from ckpt_widgets.assist.suggest.structure.units import Unit
from ckpt_widgets.model.names.meanings import ROLES
from ckpt_widgets.model.names.words import BIAS, COUNT

_T = TypeVar("_T")
Match = tuple[Series, Series]
Anchor = tuple[Unit, Unit]  # two units known to go together

# Equal names score 1, and unrelated ones 0. The weights beside that were tuned on benchmarks/pairs.
NEIGHBOUR_WEIGHT = 0.7
UNLIKE_NAMES = 0.3
_EACH_DOUBLING, _MOST_DOUBLINGS = 0.05, 5  # of the number of repeats in which the shapes fit
_EQUAL_NUMBERS = 0.12
_EQUAL_LABELS = 0.15
_ONE_SIDED_WORD = 0.6  # a factor: a word that the other side never uses says little
# Costs, beside those of the ops.
_READING_COST = {WHOLE: 0.0, IN_ORDER: 0.0, NESTED: 0.22, CUT: 0.25, REVERSED: 0.06}
_FUSION = _STACK = 0.1
_SPARE_LEAF = 0.2  # such as a bias on one side only
_OTHER_ROLE = 0.3  # such as a query against a key
_OTHER_LEAF = 0.35  # such as a lone weight against a lone bias
_OTHER_KIND = 0.4  # a counter against a weight, or layers of unlike classes

MOST_ANCHORS = 500


class Scores:
    """Matrices with a row for each source series and a column for each target series."""

    def __init__(self, source: Side, target: Side, rows: Sequence[Series], columns: Sequence[Series]) -> None:
        self.rows, self.columns = rows, columns
        self.whole = _vectors([s.meaning.whole for s in rows], [t.meaning.whole for t in columns])
        self.own = _vectors([s.meaning.own for s in rows], [t.meaning.own for t in columns])
        self.own_name = (self.own[0] @ self.own[1].T).toarray()
        self.name = ((self.whole[0] @ self.whole[1].T).toarray() + self.own_name) / 2
        # `flips` is 1 where a match must transpose, -1 where it must not, and else 0.
        costs, self.flips = _costs(source, target, rows, columns)
        self.base = self.name - costs + _likeness(source, target, rows, columns)  # minus infinity where no op fits

    def neighbours(self, anchors: Sequence[Anchor], *, without_own: bool = False) -> "Neighbours":
        near, seen = [], []
        for side, found in enumerate((self.rows, self.columns)):
            units = [anchor[side] for anchor in anchors]
            seen.append(_unmasked(found, units) if without_own else np.ones((len(found), len(units)), np.float32))
            near.append(_nearness([series.first.path for series in found], [unit.path for unit in units]) * seen[-1])
        return Neighbours(near, seen)


@dataclass
class Neighbours:
    """For each side, how near each series is to each anchor, and whether that anchor counts for it."""

    near: list[np.ndarray]
    seen: list[np.ndarray]

    def agreement(self) -> np.ndarray:
        """From 0 to 1: whether what is near one series in its tree goes with what is near the other."""
        (ours, theirs), (we_see, they_see) = self.near, self.seen
        total = ours**2 @ they_see.T + we_see @ theirs.T**2
        return 2 * (ours @ theirs.T) / np.maximum(total, 1e-9)

    def contrast(self, at: int, other: int, is_trusted: np.ndarray) -> float:
        """From -1 to 1: whether two rows differ in the trusted anchors as the columns of the same numbers do."""
        counts = self.seen[0][at] * self.seen[0][other] * is_trusted
        return cosine(*((side[at] - side[other]) * counts for side in self.near))


def cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(first @ second / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-4))


def anchors_of(matches: Sequence[Match]) -> list[Anchor]:
    """The first repeats of each match, and its last."""
    most = max(MOST_ANCHORS // max(len(matches), 1), 1)
    return [
        (source[0], target[0])
        for first, second in matches
        for repeat in sorted({*range(min(first.count, most)), first.count - 1})
        for source in first.cell(repeat)
        for target in second.cell(repeat)
    ]


def _vectors(*sides: list[dict[str, float]]) -> list[sparse.csr_array]:
    """A unit vector for each name."""
    used = [set().union(*side) for side in sides]
    columns = {name: at for at, name in enumerate(sorted(used[0] | used[1]))}
    factor = np.array([1.0 if name in used[0] and name in used[1] else _ONE_SIDED_WORD for name in columns])
    matrices = []
    for side in sides:
        at = np.array([columns[name] for features in side for name in features], np.intp)
        row = np.repeat(np.arange(len(side)), [len(features) for features in side])
        weights = np.array([weight for features in side for weight in features.values()]) * factor[at]
        weights /= np.sqrt(np.bincount(row, weights**2))[row]
        matrices.append(sparse.csr_array((weights.astype(np.float32), (row, at)), shape=(len(side), len(columns))))
    return matrices


def _costs(
    source: Side, target: Side, rows: Sequence[Series], columns: Sequence[Series]
) -> tuple[np.ndarray, np.ndarray]:
    costs = np.full((len(rows), len(columns)), np.inf, np.float32)
    flips = np.zeros(costs.shape, np.int8)
    theirs = _by_form(target, columns)
    for sizes, forms in _by_form(source, rows).items():
        for ours in forms.values():
            for others in theirs.get(sizes, {}).values():
                first, second, cells = rows[ours[0]], columns[others[0]], np.ix_(ours, others)
                costs[cells] = _cost(source, target, first, second)
                if len(first.first.shape) == 2 and "embed" not in first.meaning.ideas:
                    ways = {fit.flips for fit in ways_between(first, second)}
                    flips[cells] = (True in ways) - (False in ways)
    return costs, flips


def _likeness(source: Side, target: Side, rows: Sequence[Series], columns: Sequence[Series]) -> np.ndarray:
    result = np.zeros((len(rows), len(columns)), np.float32)
    costs = [np.array([_READING_COST[series.reading] for series in side], np.float32) for side in (rows, columns)]
    result += np.array([_EACH_DOUBLING * min(log2(s.count), _MOST_DOUBLINGS) for s in rows], np.float32)[:, None]
    result -= np.maximum(costs[0][:, None], costs[1])
    result += _EQUAL_NUMBERS * _equal([s.indices for s in rows], [t.indices for t in columns])
    result += _EQUAL_LABELS * _equal([s.label for s in rows], [t.label for t in columns])
    result -= _OTHER_ROLE * _clash([s.meaning.ideas & ROLES for s in rows], [t.meaning.ideas & ROLES for t in columns])
    if source.calls and target.calls:
        kinds = [[_kind(side, series) for series in found] for side, found in ((source, rows), (target, columns))]
        result -= _OTHER_KIND * _clash(*kinds)
    return result


def _kind(side: Side, series: Series) -> frozenset[str]:
    call = side.calls.get(series.first.key)
    return call.kinds if call else frozenset()


def _by_form(side: Side, found: Sequence[Series]) -> dict[tuple[int, ...], dict[object, list[int]]]:
    """Positions by sizes, then by all else that `_cost` looks at."""
    groups: dict[tuple[int, ...], dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, series in enumerate(found):
        shapes = tuple(series.shapes(repeat) for repeat in _telling_repeats(series))
        form = shapes, series.depth, _roles(series), _bias_size(side, series), _is_counter(side, series)
        groups[series.sizes][form].append(at)
    return groups


def _cost(source: Side, target: Side, first: Series, second: Series) -> float:
    biases = _bias_size(source, first), _bias_size(target, second)
    if all(biases) and biases[0] != biases[1]:
        return np.inf
    cost = 0.0
    for repeat in {*_telling_repeats(first), *_telling_repeats(second)}:
        ways = ways_between(first, second, repeat)
        cost = max(cost, ways[0].cost if ways else np.inf)
    ours, theirs = _roles(first), _roles(second)
    if not ours & theirs:
        cost += _OTHER_LEAF if len(ours) == len(theirs) == 1 else np.inf
    if (ours ^ theirs) - {COUNT}:
        cost += _SPARE_LEAF
    if _is_counter(source, first) != _is_counter(target, second):
        cost += _OTHER_KIND
    if first.parts or second.parts:
        cost += _FUSION
    return cost + _STACK if first.depth or second.depth else cost


def _telling_repeats(series: Series) -> list[int]:
    """A repeat for each size that the series has."""
    return sorted({size: repeat for repeat, size in enumerate(series.sizes)}.values())


def _roles(series: Series) -> frozenset[str]:
    return frozenset(role for layer in series.layers for role in layer.first.keys)


def _bias_size(side: Side, series: Series) -> int:
    keys = [layer.first.keys.get(BIAS, "") for layer in series.layers]
    return sum(prod(side.records[key].shape) for key in keys) * (series.depth or 1) if all(keys) else 0


def _is_counter(side: Side, series: Series) -> bool:
    return side.records[series.first.key].dtype in ("int64", "bool")


def _codes(ours: Sequence[_T], theirs: Sequence[_T]) -> tuple[list[_T], np.ndarray, np.ndarray]:
    known: dict[_T, int] = {}
    first, second = ([known.setdefault(thing, len(known)) for thing in side] for side in (ours, theirs))
    return list(known), np.array(first, np.intp), np.array(second, np.intp)


def _equal(ours: Sequence[object], theirs: Sequence[object]) -> np.ndarray:
    _, first, second = _codes(ours, theirs)
    return first[:, None] == second


def _clash(ours: Sequence[frozenset[str]], theirs: Sequence[frozenset[str]]) -> np.ndarray:
    """Where both say something, and nothing in common."""
    sets, first, second = _codes(ours, theirs)
    table = np.array([[bool(a and b and not a & b) for b in sets] for a in sets])
    return table[np.ix_(first, second)]


def _unmasked(found: Sequence[Series], units: list[Unit]) -> np.ndarray:
    places = defaultdict(list)
    for at, unit in enumerate(units):
        places[unit].append(at)
    mask = np.ones((len(found), len(units)), np.float32)
    for row, series in enumerate(found):
        mask[row, [at for unit in series.members & places.keys() for at in places[unit]]] = 0
    return mask


def _nearness(paths: list[str], anchors: list[str]) -> np.ndarray:
    """For each path and anchor, one over the root of how many anchors lie under their nearest common ancestor."""
    if not anchors:
        return np.zeros((len(paths), 0), np.float32)
    lines = [_ancestors(path) for path in anchors]
    sizes = Counter(node for line in lines for node in line)
    columns = {node: at for at, node in enumerate(sizes)}
    theirs = np.zeros((len(columns), len(anchors)), np.float32)
    for at, line in enumerate(lines):
        above = 0.0
        for node in line:
            weight = (sizes[node] + 1) ** -0.5
            theirs[columns[node], at], above = weight - above, weight
    cells = [(at, columns[node]) for at, path in enumerate(paths) for node in _ancestors(path) if node in columns]
    ours = sparse.csr_array((np.ones(len(cells), np.float32), np.array(cells).T), shape=(len(paths), len(columns)))
    return ours @ theirs


def _ancestors(path: str) -> list[str]:
    found, end = [""], 0
    for segment in path.replace("/", ".").split("."):
        end += len(segment) + 1
        found.append(path[: end - 1] + ".")
    return found
