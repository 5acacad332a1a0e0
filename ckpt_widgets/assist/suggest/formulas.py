"""The arithmetic that gives a target's numbers from its source's: offsets, reversals, flattened stages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

_LONGEST_PERIOD = 32
_MOST_VALUES_TO_SPELL_OUT = 12


@dataclass(frozen=True)
class Formula:
    """`(sum of factor * number + offset) // divisor % modulus`"""

    terms: tuple[tuple[int, int], ...]  # a factor, and the position of its number
    offset: int
    divisor: int = 1
    modulus: int = 0

    @property
    def is_copy(self) -> bool:
        return len(self.terms) == 1 and self == Formula(((1, self.terms[0][1]),), 0)

    def value(self, numbers: Any) -> Any:
        """`numbers` is indexed by position, and holds whole numbers or columns of them."""
        total = (sum(factor * numbers[at] for factor, at in self.terms) + self.offset) // self.divisor
        return total % self.modulus if self.modulus else total

    def text(self, names: dict[int, str]) -> str:
        terms = "+".join(names[at] if abs(factor) == 1 else f"{abs(factor)}*{names[at]}" for factor, at in self.terms)
        total = f"{self.offset}-{terms}" if self.terms[0][0] < 0 else f"{terms}{self.offset:+}".removesuffix("+0")
        suffix = f"//{self.divisor}" * (self.divisor > 1) + f"%{self.modulus}" * bool(self.modulus)
        return f"({total}){suffix}" if suffix and self.offset else total + suffix


def fit(sources: np.ndarray, targets: np.ndarray) -> list[Formula] | None:
    """A formula for each column of `targets` over the columns of `sources`, with a row for each key."""
    formulas = []
    for column in targets.T:
        found = next((one for one in _guesses(sources, column) if np.all(one.value(sources.T) == column)), None)
        if found is None:
            return None
        formulas.append(found)
    return formulas


def pieces(sources: np.ndarray, targets: np.ndarray) -> list[np.ndarray]:
    """The rows in few groups that each have formulas: by the value of one number, or else in runs."""
    if fit(sources, targets) is not None:
        return [np.arange(len(sources))]
    if not sources.shape[1]:
        return list(np.arange(len(sources))[:, None])
    best = _runs(sources, targets)
    most = len(best) * 1.5
    for column in reversed(sources.T):
        values = np.unique(column)
        if 1 < len(values) <= min(most, _MOST_VALUES_TO_SPELL_OUT):
            groups = [np.flatnonzero(column == value) for value in values]
            found = [rows[piece] for rows in groups for piece in pieces(sources[rows], targets[rows])]
            if len(found) <= most:
                best, most = found, len(found) - 1
    return best


def condition(name: str, values: Sequence[int], *, is_sample: bool) -> Iterator[tuple[str, range | frozenset[int]]]:
    """Ways to say that a number is one of `values`, the loosest first, each with the numbers that it lets through."""
    low, high, far = min(values), max(values), 10**9
    step = int(np.gcd.reduce(np.array(values) - low))
    if low:
        yield f"{name}>={low}", range(low, far)
    yield f"{name}<={high}", range(high + 1)
    if step > 1 and len(set(values)) > 2:
        yield f"{name}%{step}={low % step}", range(low % step, far, step)
    if low:
        yield f"{name}>={low} and {name}<={high}", range(low, high + 1)
    if not is_sample:
        yield f"{name} in [{','.join(map(str, sorted(set(values))))}]", frozenset(values)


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
    first = int(wanted[0])
    if wanted.min() == wanted.max():
        yield Formula((), first)
    start = sources[0].tolist()
    varying = [at for at, column in enumerate(sources.T) if column.min() != column.max()]
    yield from (Formula(((1, at),), 0) for at in varying)
    yield from (Formula(((sign, at),), first - sign * start[at]) for sign in (1, -1) for at in varying)
    for at in varying:
        column = sources[:, at]
        if len(np.unique(column)) < 3:
            continue
        far = int(np.abs(column - start[at]).argmax())
        if factor := int(wanted[far] - first) // int(column[far] - start[at]):
            yield Formula(((factor, at),), first - factor * start[at])
        for period in range(2, min(int(column.max()), _LONGEST_PERIOD) + 1):
            if wanted.max() < period:
                offset = (first - start[at]) % period
                yield Formula(
                    ((1, at),), offset - period * (offset > 0 and period - offset <= column.min()), modulus=period
                )
            if abs(np.ptp(column) // period - np.ptp(wanted)) <= 1:
                offsets = range(first * period - start[at], (first + 1) * period - start[at])
                yield from (Formula(((1, at),), offset, period) for offset in sorted(offsets, key=abs))
    for outer, inner in permutations(varying, 2):
        far = int(np.abs(sources[:, outer] - start[outer]).argmax())
        rise = int(wanted[far] - first - (sources[far, inner] - start[inner]))
        if len(sources) >= 4 and (factor := rise // int(sources[far, outer] - start[outer])) > 0:
            yield Formula(((factor, outer), (1, inner)), first - factor * start[outer] - start[inner])
