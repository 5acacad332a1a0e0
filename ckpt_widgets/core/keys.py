"""Keys as lists of segments: folding numbers into templates, natural order, and ranges in words."""

import re
from collections.abc import Iterable, Sequence

_NUMBER_SEGMENT = re.compile(r"\.[0-9]+(?![^.\n])")
_DIGITS = re.compile(r"([0-9]{1,100})")


def is_number(segment: str) -> bool:
    return segment.isascii() and segment.isdigit()


def fold(key: str) -> str:
    """`layers.3.experts.17.w1` becomes the template `layers.#.experts.#.w1`."""
    return ".".join("#" if is_number(segment) else segment for segment in key.split("."))


def fold_all(keys: Sequence[str]) -> list[str]:
    """`fold` for many keys, in one pass of the regular expression engine."""
    templates = _NUMBER_SEGMENT.sub(".#", "\n.".join(["", *keys])).split("\n.")[1:]
    return [fold(key) for key in keys] if "\n" in "".join(keys) else templates


def natural_order(text: str) -> tuple[str | int, ...]:
    """A sort key that puts `layer2` before `layer10`."""
    return tuple(int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(text)))


def format_ranges(numbers: Iterable[int]) -> str:
    """`[0, 1, 2, 5]` becomes "0–2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}–{last}" for first, last in runs)
