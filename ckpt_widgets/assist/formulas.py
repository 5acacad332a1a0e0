"""The arithmetic that gives a target's numbers from its source's: offsets, reversals, flattened stages.

Numbers come as arrays with a row for each key, and a column for each number in it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import permutations
from operator import add
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.rules.tree import Capture, Compare, Property, Value

_LONGEST_PERIOD = 32
_MOST_VALUES_TO_SPELL_OUT = 12
_NO_LIMIT = 10**9


class Term(NamedTuple):
    column: int
    factor: int = 1


class Formula(NamedTuple):
    """`(sum of the terms + offset) // divisor % modulus`"""

    terms: tuple[Term, ...]
    offset: int = 0
    divisor: int = 1
    modulus: int = 0

    @classmethod
    def copy_of(cls, column: int) -> "Formula":
        return cls((Term(column),))

    @property
    def is_copy(self) -> bool:
        return (
            not (self.offset or self.modulus)
            and self.divisor == 1
            and len(self.terms) == 1
            and self.terms[0].factor == 1
        )

    def value(self, numbers: Any) -> Any:
        """`numbers` is indexed by column, and holds whole numbers or arrays of them."""
        total = (sum(term.factor * numbers[term.column] for term in self.terms) + self.offset) // self.divisor
        return total % self.modulus if self.modulus else total

    def tree(self, captures: Mapping[int, Capture]) -> Value:
        """As a rule holds it, given the capture of each column."""
        if not self.terms:
            return self.offset
        total: Any = reduce(add, [abs(term.factor) * captures[term.column] for term in self.terms])
        if self.terms[0].factor < 0:
            return self.offset - total
        if self.modulus:
            return (total + self.offset) // self.divisor % self.modulus
        if self.offset % self.divisor:
            return (total + self.offset) // self.divisor
        return total // self.divisor + self.offset // self.divisor


class Limit(NamedTuple):
    """A `where` on one number, or on the tensor's "ndim" or "dtype"."""

    subject: int | str  # a column, or that word
    tests: tuple[tuple[str, Value], ...]  # each a sign, and what stands after it
    allowed: Collection[object]
    modulus: int = 0

    def tree(self, captures: Mapping[int, Capture]) -> list[Compare]:
        left: Any = captures[self.subject] if isinstance(self.subject, int) else Property(self.subject)
        return [Compare(left % self.modulus if self.modulus else left, *test) for test in self.tests]


def fit(sources: np.ndarray, targets: np.ndarray) -> list[Formula] | None:
    """A formula for each column of `targets`."""
    formulas = []
    for column in targets.T:
        found = next((one for one in _guesses(sources, column) if np.all(one.value(sources.T) == column)), None)
        if found is None:
            return None
        formulas.append(found)
    return formulas


def pieces(sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """The rows in few groups that each have formulas: by a number of the source, by the target's stage, or in runs."""
    if fit(sources, targets) is not None:
        return [np.arange(len(sources))]
    if not sources.shape[1]:
        return list(np.arange(len(sources))[:, None])
    best = _runs(sources, targets)
    most = len(best) * 1.5  # a number written out reads better than a range, so it may take more groups
    for column in [*sources.T[::-1], *targets.T[:-1][:1]]:
        values = np.unique(column)
        if 1 < len(values) <= min(most, _MOST_VALUES_TO_SPELL_OUT):
            groups = [np.flatnonzero(column == value) for value in values]
            found = [rows[piece] for rows in groups for piece in pieces(sources[rows], targets[rows])]
            if len(found) <= most:
                best, most = found, len(found) - 1
    return best


def limits(column: int, values: Sequence[int], *, is_sample: bool = False) -> Iterator[Limit]:
    """Ways to say that a number is one of `values`, the loosest first."""
    low, high = min(values), max(values)
    step = int(np.gcd.reduce(np.array(values) - low))
    if low:
        yield Limit(column, ((">=", low),), range(low, _NO_LIMIT))
    yield Limit(column, (("<=", high),), range(high + 1))
    if step > 1 and len(set(values)) > 2:
        yield Limit(column, (("=", low % step),), range(low % step, _NO_LIMIT, step), modulus=step)
    if low:
        yield Limit(column, ((">=", low), ("<=", high)), range(low, high + 1))
    if not is_sample:
        yield Limit(column, (("in", tuple(sorted(set(values)))),), frozenset(values))


def captured(sources: np.ndarray) -> list[Formula]:
    """What a pattern has for each column: a capture where it varies, and else the number."""
    return [
        Formula.copy_of(at) if column.min() != column.max() else Formula((), int(column[0]))
        for at, column in enumerate(sources.T)
    ]


def _runs(sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    order, runs = np.lexsort(sources.T[::-1]), []
    while len(order):
        good, step = 1, 1
        while step:
            longer = order[: good + step]
            if good < len(order) and fit(sources[longer], targets[longer]) is not None:
                good, step = len(longer), step * 2
            else:
                step //= 2
        runs.append(order[:good])
        order = order[good:]
    return runs


def _guesses(sources: np.ndarray, wanted: np.ndarray) -> Iterator[Formula]:
    """Simplest first. One that takes several constants needs enough keys to be more than a coincidence."""
    first, start = int(wanted[0]), sources[0].tolist()
    if wanted.min() == wanted.max():
        yield Formula((), first)
    varying = [at for at, column in enumerate(sources.T) if column.min() != column.max()]
    yield from map(Formula.copy_of, varying)
    yield from (Formula((Term(at, sign),), first - sign * start[at]) for sign in (1, -1) for at in varying)
    for at in varying:
        if len(np.unique(sources[:, at])) >= 3:
            yield from _guesses_from_one(at, sources[:, at], wanted)
    for outer, inner in permutations(varying, 2) if len(sources) >= 4 else ():
        far = int(np.abs(sources[:, outer] - start[outer]).argmax())
        rise = int(wanted[far] - first - (sources[far, inner] - start[inner]))
        if (factor := rise // int(sources[far, outer] - start[outer])) > 0:
            yield Formula((Term(outer, factor), Term(inner)), first - factor * start[outer] - start[inner])


def _guesses_from_one(at: int, column: np.ndarray, wanted: np.ndarray) -> Iterator[Formula]:
    """A multiple of one number, its remainders and its quotients."""
    start, first = int(column[0]), int(wanted[0])
    far = int(np.abs(column - start).argmax())
    if factor := int(wanted[far] - first) // int(column[far] - start):
        yield Formula((Term(at, factor),), first - factor * start)
    for period in range(2, min((int(np.ptp(column)) + 1) // 2, _LONGEST_PERIOD) + 1):  # two periods at least
        if wanted.max() < period:
            offset = (first - start) % period
            if offset and period - offset <= column.min():  # (i-1)%3 reads better than (i+2)%3
                offset -= period
            yield Formula((Term(at),), offset, modulus=period)
        if abs(np.ptp(column) // period - np.ptp(wanted)) <= 1:
            offsets = range(first * period - start, (first + 1) * period - start)
            for offset in sorted(offsets, key=lambda offset: (offset % period != 0, abs(offset))):
                yield Formula((Term(at),), offset, period)
