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
from math import inf, prod
from typing import NamedTuple, TypeVar

from rapidfuzz.distance import Indel

from ckpt_widgets.assist.shapes.solver import Fit, fits
from ckpt_widgets.assist.suggest.structure.units import HOLE, Families, Unit
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.names.meanings import Meaning, meaning_of, merged
from ckpt_widgets.model.names.words import words_of
from ckpt_widgets.model.templates import filled

_T = TypeVar("_T")
_MOST_NAMES = 8  # a number with more values than this counts repeats
_MOST_SINGLES = 40
_MOST_IN_ORDER = 5000
_LEAST_IN_ORDER = 0.97
_MOST_PARTS_BY_SIBLINGS = {10: 4, 20: 3}  # among more siblings, the subsets are too many to try
_RANK_WEIGHT = 0.5  # as a feature of a name
WHOLE, NESTED, CUT, REVERSED, IN_ORDER = "", "nested", "cut", "reversed", "in order"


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
        rank = {f"rank {self.ordinal}": _RANK_WEIGHT}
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


def ways_between(source: Series, target: Series, repeat: int = 0) -> tuple[Fit, ...]:
    return fits(source.shapes(repeat), source.depth, target.shapes(repeat), target.depth)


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
            choices: set[tuple[int, ...]] = {(at,) for at in few} | {(at, few[-1]) for at in few[:-1]}
            if len(units) <= _MOST_SINGLES:
                choices.add(varying)
            found += [part for fixed in sorted(choices) for part in self._split(template, units, fixed)]
        for series in self.plain(families):
            found += _cuts(series, others)
        return [replace(series, reading=CUT) for series in found]

    def _may_be_name(self, template: str, at: int) -> bool:
        is_outermost = not re.search(rf"(^|\.){HOLE}\.", HOLE.join(template.split(HOLE)[: at + 1]))
        if is_outermost and self._holds_block(template, at):
            return False
        return len({unit.numbers[at] for unit in self._families[template]}) <= _MOST_NAMES

    def _holds_block(self, template: str, at: int) -> bool:
        """Whether the number is a segment of its own, with a whole block of layers under it."""
        before = HOLE.join(template.split(HOLE)[: at + 1])
        return before[-1:] in ("", ".") and self._width[before + HOLE] > 2

    def _split(self, template: str, units: list[Unit], fixed: tuple[int, ...]) -> Iterator[Series]:
        if not fixed:
            yield self.whole(template, units)
            return
        free = tuple(at for at in self._varying[template] if at not in fixed)
        ranks = {unit.numbers[fixed[-1]]: len(unit.shape) for unit in self._families[template]}
        for members in _grouped(units, (tuple(unit.numbers[at] for at in fixed) for unit in units)):
            series, number = _series(template, members, free), members[0].numbers[fixed[-1]]
            series.ordinal = sum(other < number and ndim == ranks[number] for other, ndim in ranks.items())
            series.reading = NESTED if any(self._holds_block(template, at) for at in fixed) else WHOLE
            yield series


class _Placed(NamedTuple):
    unit: Unit
    template: str

    @property
    def kind(self) -> Hashable:
        """Equal for the repeats of a layer: the first two numbers count stages and blocks, and later ones name it."""
        return self.template, self.unit.numbers[2:][-2:], len(self.unit.shape)


def in_file_order(ours: Families, theirs: Families) -> list[tuple[Series, Series]]:
    """The first layer with the first, and so on, if the sizes bear that out from start to end."""
    sources, targets = _by_position(ours), _by_position(theirs)
    sizes, wanted = ([prod(each.unit.shape) for each in side] for side in (sources, targets))
    longest = max(len(sizes), len(wanted))
    runs = Indel.opcodes(sizes, wanted).as_matching_blocks() if longest <= _MOST_IN_ORDER else []
    pairs = [(sources[run.a + at], targets[run.b + at]) for run in runs for at in range(run.size)]
    if len(set(sizes)) < 3 or len(pairs) < longest * _LEAST_IN_ORDER:
        return []
    pairs = [(source, target) for source, target in pairs if fits((source.unit.shape,), 0, (target.unit.shape,), 0)]
    groups = _grouped(pairs, ((source.kind, target.kind) for source, target in pairs))
    return [(_in_order([each for each, _ in group]), _in_order([each for _, each in group])) for group in groups]


def _by_position(families: Families) -> list[_Placed]:
    placed = (_Placed(unit, template) for template, units in families.items() for unit in units)
    return sorted(placed, key=lambda each: each.unit.position)


def _in_order(placed: list[_Placed]) -> Series:
    units = [each.unit for each in placed]
    return replace(_series(placed[0].template, units, _varying(units)), reading=IN_ORDER)


def reversals(found: list[Series]) -> list[Series]:
    """Stages counted from the other end."""
    return [
        replace(series, units=sorted(series.units, key=lambda unit: -unit.numbers[series.free[0]]), reading=REVERSED)
        for series in found
        if series.reading == WHOLE and series.free and (is_staged(series) or len(set(series.sizes)) > 1)
    ]


def stacks(found: list[Series]) -> list[Series]:
    """Series whose last number runs from 0 over tensors of one shape, read as one tensor with a new first axis."""
    stacked = []
    for series in found:
        if not series.free or any(unit.has_alias for unit in series.units[:2]):  # a stack counts by its real keys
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
    siblings: dict[tuple[str, str | None, Hashable], list[Series]] = defaultdict(list)
    for series in found:
        segments, kind = series.label.split("."), (series.indices, series.depth, len(series.first.shape))
        siblings[series.block, None, kind].append(series)
        for at in range(max(len(segments) - 3, 0), len(segments)):
            siblings[".".join(segments[:at]), ".".join(segments[at + 1 :]), kind].append(series)
    fused: dict[frozenset[Series], Series] = {}
    for (_, after, _), group in siblings.items():
        for parts in _with_attention(group) if after is None else _subsets(group):
            if sum(part.sizes[0] for part in parts) in wanted and _can_join(parts):
                ordered = tuple(sorted(parts, key=_usual_order))
                fused[frozenset(parts)] = replace(ordered[0], parts=ordered)
    return list(fused.values())


def _subsets(group: list[Series]) -> Iterator[tuple[Series, ...]]:
    most = next((parts for siblings, parts in _MOST_PARTS_BY_SIBLINGS.items() if len(group) <= siblings), 1)
    for size in range(2, most + 1):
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


def _usual_order(series: Series) -> tuple[float, tuple[int, ...], int]:
    order = series.meaning.order
    return inf if order is None else order, series.first.numbers, series.first.position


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


def is_staged(series: Series) -> bool:
    """Whether it runs over a decoder's upsampling stages, which some count from the input and some from the output."""
    return "up" in words_of(series.label.partition("#")[0]) and series.indices[0][:1] != series.indices[-1][:1]


def _series(template: str, units: list[Unit], free: tuple[int, ...]) -> Series:
    label = filled(template, ("#" if at in free else number for at, number in enumerate(units[0].numbers)), HOLE)
    return Series(template, label, units, free)


def _varying(units: list[Unit]) -> tuple[int, ...]:
    columns = zip(*(unit.numbers for unit in units), strict=True)
    return tuple(at for at, column in enumerate(columns) if min(column) != max(column))


def _grouped(things: Iterable[_T], keys: Iterable[Hashable]) -> Iterable[list[_T]]:
    groups: dict[Hashable, list[_T]] = defaultdict(list)
    for thing, key in zip(things, keys, strict=True):
        groups[key].append(thing)
    return groups.values()
