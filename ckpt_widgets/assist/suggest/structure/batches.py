"""Every layer is scored against every other, so very many different names are matched a batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from math import prod

from ckpt_widgets.assist.suggest.structure.units import Families, Unit
from ckpt_widgets.model.names.words import ideas_of

_MOST_FAMILIES = 500  # more than any model whose layers are numbered has
_BATCH = 200
_LONGEST_ENDING = 6


def in_batches(ours: Families, theirs: Families) -> Iterator[tuple[Families, Families]]:
    """First the layers whose names end alike, and then the rest: all together if they are few, else by size."""
    ours, theirs = dict(ours), dict(theirs)
    for length in range(_LONGEST_ENDING, 0, -1):
        if max(len(ours), len(theirs)) <= _MOST_FAMILIES:
            break
        sources, targets = (_grouped(side, partial(_ending, length)) for side in (ours, theirs))
        alone = [end for end, found in sources.items() if len(found) == len(targets.get(end, ())) == 1]
        yield from _taken([(sources[end][0], targets[end][0]) for end in alone], ours, theirs)
    if max(len(ours), len(theirs)) <= _MOST_FAMILIES:
        yield ours, theirs
        return
    sources, targets = _grouped(ours, _size), _grouped(theirs, _size)
    pairs = [pair for size in sources if size in targets for pair in zip_longest(sources[size], targets[size])]
    yield from _taken(pairs, ours, theirs)


def _taken(pairs: list[tuple[str, str]], ours: Families, theirs: Families) -> Iterable[tuple[Families, Families]]:
    for start in range(0, len(pairs), _BATCH):
        sources, targets = zip(*pairs[start : start + _BATCH], strict=True)
        yield {each: ours.pop(each) for each in sources if each}, {each: theirs.pop(each) for each in targets if each}


def _grouped(families: Families, by: Callable[[list[Unit]], Hashable]) -> dict[Hashable, list[str]]:
    groups = defaultdict(list)
    for template, units in families.items():
        groups[by(units)].append(template)
    return groups


def _size(units: list[Unit]) -> Hashable:
    return len(units), prod(units[0].shape)


def _ending(length: int, units: list[Unit]) -> Hashable:
    return *map(ideas_of, units[0].path.split(".")[-length:]), _size(units)
