"""Numbers in names: natural order, and ranges in words."""

import re
from collections.abc import Iterable

_DIGITS = re.compile(r"([0-9]{1,100})")


def is_number(segment: str) -> bool:
    return segment.isascii() and segment.isdigit()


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
