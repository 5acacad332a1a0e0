"""Which numbers of one key stand for which numbers of another, judged by the keys around them."""

import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, islice, product

from ckpt_widgets.core.keys import is_number
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.rules.writing import number_names, quote

_DIGITS = re.compile(r"([0-9]{1,18})")
_MAX_SAMPLE = 1000
_MAX_READINGS = 500

Numbers = tuple[int, ...]


@dataclass(frozen=True)
class Pairing:
    """Two whole keys as segments of rule text, with captures for the numbers that go together."""

    pattern: tuple[str, ...]
    template: tuple[str, ...]
    conditions: tuple[str, ...] = ()
    bounds: tuple[str, ...] = ()  # stricter ones, for where other keys of the same form are matched already


@dataclass(frozen=True)
class _Link:
    """A target number as `source * times // over + plus`."""

    slot: int
    plus: int
    times: int = 1
    over: int = 1
    is_onto: bool = True  # whether it takes the source's values to exactly the target's

    def apply(self, number: int) -> int:
        return number * self.times // self.over + self.plus

    def text(self, name: str) -> str:
        scaled = f"{self.times}*{name}" if self.times > 1 else f"{name}//{self.over}" if self.over > 1 else name
        return f"{{{scaled}{self.plus:+}}}" if self.plus else f"{{{scaled}}}"


_Reading = tuple[_Link | None, ...]  # one for each number of the target key; None where it stays as it is


class _Family:
    """A key and those that differ from it in their numbers alone."""

    def __init__(self, key: str, shapes: Mapping[str, Shape]) -> None:
        self.key, self.shape = key, shapes[key]
        self.numbers = numbers_in(key)
        words = _DIGITS.split(key)[::2]
        self.members = {
            tuple(map(int, parts[1::2])): shape
            for other, shape in shapes.items()
            if len(shape) == len(self.shape) and (parts := _DIGITS.split(other))[::2] == words
        }
        self.values = [sorted(set(column)) for column in zip(*self.members, strict=True)]
        self.varying = [slot for slot, values in enumerate(self.values) if len(values) > 1]
        self.is_whole = [is_number(segment) for segment in key.split(".") for _ in _DIGITS.findall(segment)]

    def written(self, captures: Mapping[int, str]) -> tuple[str, ...]:
        """The key's segments, with some of its numbers replaced."""
        slots = iter(range(len(self.numbers)))
        segments = []
        for segment in self.key.split("."):
            text = literal = ""
            for position, part in enumerate(_DIGITS.split(segment)):
                if position % 2 and (capture := captures.get(next(slots))):
                    text, literal = text + (literal and quote(literal)) + capture, ""
                else:
                    literal += part
            segments.append(text + (quote(literal) if literal or not text else ""))
        return tuple(segments)


def numbers_in(key: str) -> Numbers:
    return tuple(map(int, _DIGITS.findall(key)))


@lru_cache(maxsize=8192)
def skeleton(key: str) -> str:
    """The key without its numbers, those inside names too."""
    return _DIGITS.sub("#", key)


def pair_keys(source_key: str, target_key: str, sources: Mapping[str, Shape], targets: Mapping[str, Shape]) -> Pairing:
    """The reading that takes `source_key` to `target_key`, and most of its siblings to theirs."""
    source, target = _Family(source_key, sources), _Family(target_key, targets)
    members = list(source.members)
    sample = members if len(members) <= _MAX_SAMPLE else random.Random(0).sample(members, _MAX_SAMPLE)

    def merit(reading: _Reading) -> tuple[int, ...]:
        links = [(slot, link) for slot, link in enumerate(reading) if link]
        crossings = sum(first.slot > second.slot for (_, first), (_, second) in combinations(links, 2))
        oddities = sum((link.plus != 0) + (source.is_whole[link.slot] != target.is_whole[slot]) for slot, link in links)
        return len(_landed(reading, sample, source, target)), -crossings, -len(links), -oddities

    reading = max(islice(_readings(source, target), _MAX_READINGS), key=merit)
    links = sorted(filter(None, reading), key=lambda link: link.slot)
    names = {link.slot: name for link, name in zip(links, number_names(), strict=False)}
    landed = _landed(reading, members, source, target)
    return Pairing(
        source.written({slot: f"{{{name}}}" for slot, name in names.items()}),
        target.written({slot: link.text(names[link.slot]) for slot, link in enumerate(reading) if link}),
        *(
            tuple(each for link in links for each in _conditions(link, names[link.slot], landed, source, strict=strict))
            for strict in (False, True)
        ),
    )


def _readings(source: _Family, target: _Family) -> Iterator[_Reading]:
    choices = [[None, *_links(source, target, slot)] for slot in range(len(target.numbers))]
    for reading in product(*choices):
        slots = [link.slot for link in reading if link]
        if len(slots) == len(set(slots)):
            yield reading


def _links(source: _Family, target: _Family, slot: int) -> Iterator[_Link]:
    if slot not in target.varying:
        return
    wanted, number = target.values[slot], target.numbers[slot]
    # One flat list cut into stages fills the innermost count, however well the outer one happens to fit.
    may_be_partial = slot == target.varying[-1] or len(source.varying) >= len(target.varying)
    for own in source.varying:
        values, given = source.values[own], source.numbers[own]
        step, wanted_step = values[1] - values[0], wanted[1] - wanted[0]
        times, over = max(wanted_step // step, 1), max(step // wanted_step, 1)
        link = _Link(own, number - given * times // over, times, over)
        if [link.apply(value) for value in values] == wanted:
            yield link
        # A number in a name (`w1`, `norm2`) is more often a role than a position, so one pair proves no shift of it.
        elif may_be_partial and (number == given or (source.is_whole[own] and target.is_whole[slot])):
            yield _Link(own, number - given, is_onto=False)


def _landed(reading: _Reading, members: list[Numbers], source: _Family, target: _Family) -> list[Numbers]:
    """The members that the reading takes to a target key, of a shape that fits as well as the picked one's."""
    fixed = set(range(len(source.numbers))) - {link.slot for link in reading if link}
    sizes_count = sorted(source.shape) == sorted(target.shape)
    landed = []
    for member in members:
        if any(member[slot] != source.numbers[slot] for slot in fixed):
            continue
        image = (link.apply(member[link.slot]) if link else target.numbers[slot] for slot, link in enumerate(reading))
        shape = target.members.get(tuple(image))
        if shape is not None and (not sizes_count or sorted(shape) == sorted(source.members[member])):
            landed.append(member)
    return landed


def _conditions(link: _Link, name: str, landed: list[Numbers], source: _Family, *, strict: bool) -> Iterator[str]:
    """Keeps the rule off the siblings that it would send nowhere."""
    if link.over > 1:
        yield f"{name}%{link.over}={source.numbers[link.slot] % link.over}"
    reached, values = [member[link.slot] for member in landed], source.values[link.slot]
    if strict or (not link.is_onto and min(reached) > values[0]):
        yield f"{name}>={min(reached)}"
    if strict or (not link.is_onto and max(reached) < values[-1]):
        yield f"{name}<={max(reached)}"
