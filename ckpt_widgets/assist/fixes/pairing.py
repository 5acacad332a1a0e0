"""Which numbers of one family of keys stand for which numbers of another."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import combinations, islice, product
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist import formulas
from ckpt_widgets.assist.writing.drafts import Draft, with_formulas
from ckpt_widgets.assist.writing.names import PLAIN_NUMBER, numbers_of
from ckpt_widgets.core.keys import format_ranges, is_number
from ckpt_widgets.core.strides import Shape

_MOST_UNTHINNED, _KEPT_AT_EACH_END = 1000, 6
_MOST_READINGS = 2000
_MOST_CHOICES = 12  # of one number, and of pairings
_MOST_LINES = 8

Numbers = tuple[int, ...]
Pairs = dict[Numbers, Numbers]


class Family:
    """A picked key, and the unmatched keys that differ from it in their numbers alone.

    If it `is_folded`, the pick is every key that has its numbers inside names, such as the 2 of `bn2`.
    """

    def __init__(self, key: str, shapes: Mapping[str, Shape], *, is_folded: bool) -> None:
        self.name, self.shape = tuple(key.split(".")), shapes[key]
        self.numbers: Numbers = tuple(numbers_of([self.name])[0].tolist())
        form = re.compile("(0|[1-9][0-9]{0,8})".join(map(re.escape, PLAIN_NUMBER.split(key))))
        found = (form.fullmatch(other) for other, shape in shapes.items() if len(shape) == len(self.shape))
        self.keys = {tuple(map(int, match.groups())): match[0] for match in found if match}
        self.shapes = {numbers: shapes[other] for numbers, other in self.keys.items()}
        self.values = [sorted(set(column)) for column in zip(*self.keys, strict=True)]
        self.varying = [slot for slot, values in enumerate(self.values) if len(values) > 1]
        self.is_whole = [is_number(segment) for segment in self.name for _ in PLAIN_NUMBER.findall(segment)]
        self.open = [slot for slot in self.varying if is_folded and self.is_whole[slot]]  # those that were not picked
        closed = {slot: self.numbers[slot] for slot in self.varying if slot not in self.open}
        self.picked = set(_having(closed, self.keys))

    @cached_property
    def sample(self) -> list[Numbers]:
        """Of a large family, the keys near its ends and near the pick."""
        if len(self.keys) <= _MOST_UNTHINNED:
            return sorted(self.keys)
        kept = [
            {*values[:_KEPT_AT_EACH_END], *values[-_KEPT_AT_EACH_END:], number - 1, number, number + 1}
            for values, number in zip(self.values, self.numbers, strict=True)
        ]
        return sorted(each for each in self.keys if all(map(set.__contains__, kept, each)))

    def choices(self, slot: int) -> list[int]:
        """What a number may be where a rule writes it out."""
        return self.values[slot][:_MOST_CHOICES] if slot in self.open else [self.numbers[slot]]

    def label(self, members: list[Numbers]) -> str:
        """`layer1.(0–2).bn2`, for some of its keys."""
        ranges = iter([format_ranges(column) for column in zip(*members, strict=True)])
        layer = ".".join(self.name[:-1] if self.name[-1].isalpha() and self.name[1:] else self.name)
        return PLAIN_NUMBER.sub(lambda _: text if (text := next(ranges)).isdigit() else f"({text})", layer)


@dataclass(frozen=True)
class Pairing:
    """One way to pair two families."""

    source: Family
    target: Family
    pairs: Pairs

    @cached_property
    def picked(self) -> Pairs:
        return {ours: theirs for ours, theirs in self.pairs.items() if ours in self.source.picked}

    @property
    def label(self) -> str:
        return f"{self.source.label(list(self.picked))} → {self.target.label(list(self.picked.values()))}"

    def drafts(self, *, bounded: bool = False) -> list[Draft]:
        """Rules from whole keys to whole keys, each kept off the siblings that it would send nowhere.

        `bounded` keeps them off all other numbers too, for where keys of the same form are matched already.
        """
        sources, targets = (np.array(list(side), np.int64) for side in (self.pairs, self.pairs.values()))
        found = formulas.pieces(sources, targets)
        return [self._draft(sources[rows], targets[rows], bounded) for rows in found if len(found) <= _MOST_LINES]

    def _draft(self, sources: np.ndarray, targets: np.ndarray, bounded: bool) -> Draft:
        own = formulas.captured(sources)
        template = with_formulas(self.target.name, formulas.fit(sources, targets) or [])
        draft = Draft(with_formulas(self.source.name, own), template, at_start=True, at_end=True)
        written = {slot: each.offset for slot, each in enumerate(own) if not each.terms}
        matched = _having(written, self.source.keys)
        limits = []
        for slot in draft.captures:
            reached = sources[:, slot].tolist()
            barred = {each[slot] for each in matched}
            if bounded:
                barred |= set(range(max(min(reached) - 1, 0), min(reached))) | {max(reached) + 1}
            if any(each.divisor > 1 and each.terms[0].column == slot for each in draft.arithmetic):
                barred.add(min(reached) + 1)  # it would land on the same key
            if barred := barred.difference(reached):
                ways = formulas.limits(slot, reached)
                limits.append(next(way for way in ways if not any(number in way.allowed for number in barred)))
        return replace(draft, limits=tuple(limits))


class _Link(NamedTuple):
    """How a number of the target follows from one of the source."""

    slot: int
    table: Mapping[int, int]
    oddity: int  # how much speaks against it
    is_reversed: bool = False


class _Reading(NamedTuple):
    links: tuple[_Link | int, ...]  # for each number of the target: a link, or the number itself
    fixed: Mapping[int, int]  # the numbers of the source that no link reads


class _Merit(NamedTuple):
    """Compared field by field."""

    fit: tuple[int, bool, bool]  # how many picked keys it pairs; none in reverse; a whole run filled
    siblings: int
    simplicity: tuple[int, int, int]  # how few links cross, how few there are, and how plain

    def rivals(self, best: "_Merit") -> bool:
        """Whether only the user can tell the two apart."""
        return self.fit == best.fit and self.simplicity[0] >= best.simplicity[0]


def pairings(source: Family, target: Family) -> list[Pairing]:
    """The readings that pair most of the picked keys, the likeliest first. Each takes along the most siblings."""
    our_sizes = {_sizes(source.shapes[each]) for each in source.picked}
    their_sizes = {_sizes(target.shapes[each]) for each in target.picked}
    # Shapes can judge only if the keys need no more than a rename or a transpose.
    by_size = _sizes(source.shape) == _sizes(target.shape) or our_sizes <= their_sizes or their_sizes <= our_sizes
    best: dict[frozenset[tuple[Numbers, Numbers]], tuple[_Merit, _Reading]] = {}
    most = 1
    for reading in islice(_readings(source, target), _MOST_READINGS):
        pairs = _landed(reading, source.sample, source, target, by_size)
        picked = {ours: theirs for ours, theirs in pairs.items() if ours in source.picked}
        if len(picked) >= most and target.picked.issuperset(picked.values()):
            most = len(picked)
            merit, same = _merit(reading, picked, len(pairs), target), frozenset(picked.items())
            if same not in best or merit > best[same][0]:
                best[same] = merit, reading
    ranked = sorted(best.values(), key=lambda item: item[0], reverse=True)
    rivals = [reading for merit, reading in ranked[:_MOST_CHOICES] if merit.rivals(ranked[0][0])]
    found = [_landed(reading, sorted(source.keys), source, target, by_size) for reading in rivals]
    if flat := _in_order(source, target, found):
        found = [flat]
    return [Pairing(source, target, pairs) for pairs in found]


def _readings(source: Family, target: Family) -> Iterator[_Reading]:
    choices: list[list[_Link | int]] = [
        [*_links(source, target, slot), *target.choices(slot)] for slot in range(len(target.numbers))
    ]
    for links in product(*choices):
        read = [link.slot for link in links if isinstance(link, _Link)]
        if len(read) == len(set(read)):
            unread = [slot for slot in source.varying if slot not in read]
            for numbers in product(*map(source.choices, unread)):
                yield _Reading(links, dict(zip(unread, numbers, strict=True)))


def _links(source: Family, target: Family, slot: int) -> Iterator[_Link]:
    if slot not in target.varying:
        return
    wanted, number = target.values[slot], target.numbers[slot]
    # One flat list cut into stages fills the innermost count, however well the outer one happens to fit.
    may_be_partial = slot == target.varying[-1] or len(source.varying) >= len(target.varying)
    for own in source.varying:
        values, given = source.values[own], source.numbers[own]
        is_open, are_whole = own in source.open or slot in target.open, source.is_whole[own] and target.is_whole[slot]
        tables = [dict(zip(values, wanted, strict=True))] if len(values) == len(wanted) else []
        if may_be_partial and not (is_open and tables):
            shifts = [0, wanted[0] - values[0], wanted[-1] - values[-1]] if is_open else [number - given]
            # A number in a name (`w1`, `norm2`) is more often a role than a position, so no pick proves a shift of it.
            tables += [{each: each + by for each in values} for by in dict.fromkeys(shifts) if are_whole or not by]
        unlike = int(source.is_whole[own] != target.is_whole[slot])
        yield from (_Link(own, table, unlike + (table[values[0]] != values[0])) for table in tables)
        if is_open and len(values) == len(wanted):
            yield _Link(own, dict(zip(values, wanted[::-1], strict=True)), unlike, is_reversed=True)


def _landed(reading: _Reading, members: list[Numbers], source: Family, target: Family, by_size: bool) -> Pairs:
    """The members that the reading takes to a key of the target."""
    pairs = {}
    for each in _having(reading.fixed, members):
        image = tuple([link.table[each[link.slot]] if isinstance(link, _Link) else link for link in reading.links])
        if image in target.shapes and (not by_size or _sizes(target.shapes[image]) == _sizes(source.shapes[each])):
            pairs[each] = image
    return pairs


def _merit(reading: _Reading, picked: Pairs, siblings: int, target: Family) -> _Merit:
    links = [link for link in reading.links if isinstance(link, _Link)]
    crossed = sum(first.slot > second.slot for first, second in combinations(links, 2))
    images = np.array(list(picked.values())).reshape(len(picked), -1)
    same = [at for at, column in enumerate(images.T) if column.min() == column.max()]
    run = sum(all(each[at] == images[0, at] for at in same) for each in target.sample)
    is_straight = not any(link.is_reversed for link in links)
    fit = len(picked), is_straight, run == len(picked)
    return _Merit(fit, siblings, (-crossed, -len(links), -sum(link.oddity for link in links)))


def _in_order(source: Family, target: Family, found: list[Pairs]) -> Pairs:
    """One list against stages: the first key with the first, and so on, if that alone pairs them all."""
    ours, theirs = sorted(source.picked), sorted(target.picked)
    if len(ours) != len(theirs) or any(pairs.keys() >= source.picked for pairs in found):
        return {}
    is_fitting = [_sizes(source.shapes[each]) for each in ours] == [_sizes(target.shapes[each]) for each in theirs]
    return dict(zip(ours, theirs, strict=True)) if is_fitting else {}


def _having(numbers: Mapping[int, int], members: Iterable[Numbers]) -> list[Numbers]:
    for slot, number in numbers.items():
        members = [each for each in members if each[slot] == number]
    return list(members)


@lru_cache(maxsize=4096)
def _sizes(shape: Shape) -> Shape:
    return tuple(sorted(shape))
