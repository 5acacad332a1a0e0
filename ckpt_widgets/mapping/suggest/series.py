"""A series is a layer over all its repeats. Two series match repeat by repeat, whatever their numbers are.

Which numbers count repeats (`layers.3`) and which are part of a name (`conv2`, `mlp.0`) cannot be told from one side
alone, so a family is offered in several readings, and the alignment picks those that fit the other side.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from math import prod
from typing import TypeVar

from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.mapping.suggest.units import HOLE, Families, Unit, filled
from ckpt_widgets.mapping.suggest.vocabulary import Meaning, meaning_of, merged

_T = TypeVar("_T")
_MOST_NAMES = 8  # a number with more values than this counts repeats
_MOST_SINGLES = 40
_MOST_PARTS = 4
_MOST_SIBLINGS = 10
WHOLE, CUT, REVERSED = "", "cut", "reversed"


@dataclass(eq=False)
class Series:
    template: str
    label: str  # the template, with `#` for the free numbers and the others written out
    units: list[Unit]
    free: tuple[int, ...]  # which of the template's numbers count repeats
    ordinal: int | None = None  # the rank of its last written number among its siblings'
    reading: str = WHOLE
    depth: int = 0  # how many units in a row form one stack; 0 for none
    parts: tuple["Series", ...] = ()  # for a fusion, its layers; the other fields are then those of the first

    @property
    def first(self) -> Unit:
        return self.units[0]

    @property
    def count(self) -> int:
        return len(self.units) // (self.depth or 1)

    @property
    def layers(self) -> tuple["Series", ...]:
        return self.parts or (self,)

    @cached_property
    def members(self) -> frozenset[Unit]:
        return frozenset(unit for layer in self.layers for unit in layer.units)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The number of elements at each repeat, which no rearrangement changes."""
        if self.parts:
            return tuple(map(sum, zip(*(part.sizes for part in self.parts), strict=True)))
        step = self.depth or 1
        return tuple(prod(unit.shape) * step for unit in self.units[::step])

    @cached_property
    def indices(self) -> tuple[tuple[int, ...], ...]:
        free = self.free[:-1] if self.depth else self.free
        return tuple(tuple(unit.numbers[at] for at in free) for unit in self.units[:: self.depth or 1])

    @cached_property
    def meaning(self) -> Meaning:
        if self.parts:
            return merged([part.meaning for part in self.parts])
        in_block = bool(self.free) or any(segment.isdigit() for segment in self.label.split(".")[:-1])
        meaning = meaning_of(self.label, len(self.first.shape), in_block)
        if self.ordinal is None:
            return meaning
        rank = {f"rank {self.ordinal}": 0.5}
        return replace(meaning, whole=meaning.whole | rank, own=meaning.own | rank)

    @property
    def block(self) -> str:
        """The path of the first repeat: what its siblings share."""
        repeats = [at for at, segment in enumerate(self.label.split(".")[:-1]) if "#" in segment or segment.isdigit()]
        return ".".join(self.first.path.split(".")[: repeats[-1] + 1 if repeats else -1])

    @property
    def name(self) -> str:
        """Its last one or two names, for messages."""
        segments = self.label.split(".")
        is_vague = len(segments) > 1 and segments[-1] in ("#", "dense", "proj", "linear", "norm", "conv", "LayerNorm")
        return ".".join(segments[-2:] if is_vague or segments[-1].isdigit() else segments[-1:]).replace("#", "N")

    def shapes(self, repeat: int) -> tuple[Shape, ...]:
        return tuple(layer.units[repeat * (self.depth or 1)].shape for layer in self.layers)

    def cell(self, repeat: int) -> list[list[Unit]]:
        """The units of one repeat: for each part, the members of its stack."""
        step = self.depth or 1
        return [layer.units[repeat * step : (repeat + 1) * step] for layer in self.layers]


class Readings:
    """The ways in which one side's families can be read as series."""

    def __init__(self, families: Families) -> None:
        self._families = families
        self._width: dict[str, int] = defaultdict(int)  # how many templates lie under a number
        for template in families:
            for match in re.finditer(HOLE, template):
                self._width[template[: match.end()]] += 1
        self._varying = {template: _varying(units) for template, units in families.items()}

    def whole(self, template: str, units: list[Unit]) -> Series:
        return _series(template, units, self._varying[template])

    def plain(self, families: Families) -> list[Series]:
        """Each family whole, and with its last numbers read as names."""
        found = []
        for template, units in families.items():
            varying = self._varying[template]
            found.append(self.whole(template, units))
            for start in reversed(range(len(varying))):
                if not self._may_be_name(template, varying[start]):
                    break
                found += self._split(template, units, varying[start:])
        return found

    def unusual(self, families: Families, others: list[Series]) -> list[Series]:
        """Parts of families, for layouts that differ in depth, in stages, or in which layers they number together."""
        found = []
        for template, units in families.items():
            varying = self._varying[template]
            few = [at for at in varying if len({unit.numbers[at] for unit in units}) <= 2 * _MOST_NAMES]
            choices = {(at,) for at in few} | {(at, few[-1]) for at in few[:-1]}
            if len(units) <= _MOST_SINGLES:
                choices.add(varying)
            found += [part for fixed in sorted(choices) for part in self._split(template, units, fixed)]
        for series in self.plain(families):
            found += _cuts(series, others)
        return [replace(series, reading=CUT) for series in found]

    def _may_be_name(self, template: str, at: int) -> bool:
        before = HOLE.join(template.split(HOLE)[: at + 1])
        is_first_of_path = before.endswith(".") and not re.search(rf"(^|\.){HOLE}\.", before)
        if (is_first_of_path or not before) and self._width[before + HOLE] > 2:
            return False
        return len({unit.numbers[at] for unit in self._families[template]}) <= _MOST_NAMES

    def _split(self, template: str, units: list[Unit], fixed: tuple[int, ...]) -> Iterator[Series]:
        if not fixed:
            yield self.whole(template, units)
            return
        free = tuple(at for at in self._varying[template] if at not in fixed)
        ranks = {unit.numbers[fixed[-1]]: len(unit.shape) for unit in self._families[template]}
        for members in _grouped(units, (tuple(unit.numbers[at] for at in fixed) for unit in units)):
            series, number = _series(template, members, free), members[0].numbers[fixed[-1]]
            series.ordinal = sum(other < number and ndim == ranks[number] for other, ndim in ranks.items())
            yield series


def reversals(found: list[Series]) -> list[Series]:
    """Stages counted from the other end, as a decoder's often are."""
    return [
        replace(series, units=sorted(series.units, key=lambda unit: -unit.numbers[series.free[0]]), reading=REVERSED)
        for series in found
        if (series.free
        and series.indices[0][0] != series.indices[-1][0]
        and len(set(series.sizes)) > 1)
        or _is_staged(series)
    ]


def stacks(found: list[Series]) -> list[Series]:
    """Series whose last number runs from 0 over tensors of one shape, read as one tensor with a new first axis."""
    stacked = []
    for series in found:
        if not series.free or series.reading:
            continue
        last = [unit.numbers[series.free[-1]] for unit in series.units]
        depth = max(last) + 1
        if depth > 1 and len(last) % depth == 0 and last == list(range(depth)) * (len(last) // depth):
            shapes = [unit.shape for unit in series.units]
            if shapes == [shape for shape in shapes[::depth] for _ in range(depth)]:
                stacked.append(replace(series, depth=depth))
    return stacked


def fusions(found: list[Series], wanted: set[int]) -> list[Series]:
    """Siblings read as one tensor, where their first repeat together has a size in `wanted`."""
    siblings: dict[Hashable, list[Series]] = defaultdict(list)
    for series in found:
        segments, kind = series.label.split("."), (series.indices, series.depth, len(series.first.shape))
        siblings[series.block, None, kind].append(series)
        for at in range(max(len(segments) - 3, 0), len(segments)):
            siblings[".".join(segments[:at]), ".".join(segments[at + 1 :]), kind].append(series)
    fused: dict[frozenset[Series], Series] = {}
    for (_, after, _), group in siblings.items():  # type: ignore[misc]
        for parts in _with_attention(group) if after is None else _subsets(group):
            if sum(part.sizes[0] for part in parts) in wanted and _can_join(parts):
                ordered = tuple(sorted(parts, key=_usual_order))
                fused[frozenset(parts)] = replace(ordered[0], parts=ordered)
    return list(fused.values())


def _subsets(group: list[Series]) -> Iterator[tuple[Series, ...]]:
    for size in range(2, (_MOST_PARTS if len(group) <= _MOST_SIBLINGS else 3 if len(group) <= 20 else 1) + 1):
        yield from combinations(group, size)


def _with_attention(group: list[Series]) -> Iterator[tuple[Series, ...]]:
    """A block's query, key and value with one more of its layers, wherever they sit in it."""
    trio = tuple(series for series in group if series.meaning.ideas & {"query", "key", "value"})
    if len(trio) == 3:
        yield from ((*trio, other) for other in group if other not in trio)


def _can_join(parts: tuple[Series, ...]) -> bool:
    differing = sum(len(set(sizes)) > 1 for sizes in zip(*(part.first.shape for part in parts), strict=True))
    is_apart = len({part.first for part in parts}) == len(parts)
    return differing <= 1 and is_apart and bool(parts[0].first.shape)


def _usual_order(series: Series) -> tuple[float, tuple[str | int, ...]]:
    order = series.meaning.order
    return 99.0 if order is None else order, natural_order(series.label)


def _cuts(series: Series, others: list[Series]) -> Iterator[Series]:
    sizes, units = series.sizes, series.units
    picks: set[tuple[int, ...]] = set()
    for other in others:
        if 1 < (count := other.count) < len(units):
            if other.sizes == sizes[:count]:
                picks.add(tuple(range(count)))
            if other.sizes == sizes[-count:]:
                picks.add(tuple(range(len(units) - count, len(units))))
            if other.sizes[0] in sizes and len(other.indices[0]) == len(series.free):
                wanted = set(other.indices)
                picks.add(tuple(at for at, index in enumerate(series.indices) if index in wanted))
    if len(units) > 2:
        picks |= {tuple(range(start, len(units), 2)) for start in (0, 1)}
        picks |= {tuple(group) for group in _grouped(range(len(units)), sizes)}
    for pick in sorted(picks):
        if 1 < len(pick) < len(units):
            yield replace(series, units=[units[at] for at in pick])


def _is_staged(series: Series) -> bool:
    return (
        bool(series.free) and "up" in series.label.partition("#")[0] and series.indices[0][0] != series.indices[-1][0]
    )


def _series(template: str, units: list[Unit], free: tuple[int, ...]) -> Series:
    label = filled(template, ("#" if at in free else number for at, number in enumerate(units[0].numbers)))
    return Series(template, label, units, free)


def _varying(units: list[Unit]) -> tuple[int, ...]:
    columns = zip(*(unit.numbers for unit in units), strict=True)
    return tuple(at for at, column in enumerate(columns) if min(column) != max(column))


def _grouped(things: Iterable[_T], keys: Iterable[Hashable]) -> Iterable[list[_T]]:
    groups: dict[Hashable, list[_T]] = defaultdict(list)
    for thing, key in zip(things, keys, strict=True):
        groups[key].append(thing)
    return groups.values()
