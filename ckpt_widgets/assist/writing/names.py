"""Keys as the writer holds them: as segments, of which one may stand for all the parts of a fusion or a stack."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.assist.links import Keys

PLAIN_NUMBER = re.compile(r"(?<![0-9])(?:0|[1-9][0-9]{0,8})(?![0-9])")  # `01` cannot come out of arithmetic


class Bundle(NamedTuple):
    """A segment that stands for several keys. The text of each part is cut where a stack's number stands."""

    parts: tuple[tuple[str, ...], ...]


Name = tuple[str | Bundle, ...]


def name_of(keys: Keys) -> Name:
    if len(keys) == len(keys[0]) == 1:
        return tuple(keys[0][0].split("."))
    members = [key.split(".") for part in keys for key in part[:2]]
    start, end = shared_ends(members)
    middles = [[".".join(key.split(".")[start : -end or None]) for key in part[:2]] for part in keys]
    first = members[0]
    return (*first[:start], Bundle(tuple(map(_cut_at_stack_number, middles))), *first[len(first) - end :])


def is_bundled(segments: Sequence[object]) -> bool:
    return Bundle in map(type, segments)


def spelled_out(segments: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """The real names that a name stands for. Two members speak for a stack."""
    if not is_bundled(segments):
        return [segments]
    at, bundle = next((at, each) for at, each in enumerate(segments) if isinstance(each, Bundle))
    middles = dict.fromkeys(number.join(part) for part in bundle.parts for number in "01")
    return [(*segments[:at], *middle.split("."), *segments[at + 1 :]) for middle in middles]


def key_of(name: Name) -> str:
    return ".".join(map(str, name))


def template_of(name: Name) -> str:
    """Equal for names that differ only in their numbers."""
    return ".".join(map(_template_of_segment, name))


def numbers_of(names: Sequence[Name]) -> np.ndarray:
    """A row of numbers for each of some names that have one template."""
    text = " ".join(segment for name in names for segment in name if isinstance(segment, str))
    return np.array(PLAIN_NUMBER.findall(text), np.int64).reshape(len(names), -1)


def shared_length(sequences: Sequence[Sequence[object]]) -> int:
    """For how many items they all begin alike."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def shared_ends(sequences: Sequence[Sequence[object]]) -> tuple[int, int]:
    """How many items they share at the start and at the end, with at least one of each left between."""
    room = max(min(map(len, sequences)) - 1, 0)
    start = min(shared_length(sequences), room)
    return start, min(shared_length([each[::-1] for each in sequences]), room - start)


@lru_cache(maxsize=65536)
def _template_of_segment(segment: str | Bundle) -> str:
    return repr(PLAIN_NUMBER.split(segment) if isinstance(segment, str) else segment)


def _cut_at_stack_number(members: list[str]) -> tuple[str, ...]:
    first, second = (re.split("([0-9]+)", member) for member in (members[0], members[-1]))
    texts = [""]
    for piece, other in zip(first, second, strict=True):
        if piece == other:
            texts[-1] += piece
        else:
            texts.append("")
    return tuple(texts)
