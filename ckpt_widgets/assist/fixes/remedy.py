"""What a click can write."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Option:
    """A rule line to append."""

    label: str
    rule: str
    parts: str = ""  # for a fused tensor, its parts in this option's order
    groups: int = 0  # for one stored head by head, the number of heads


@dataclass(frozen=True)
class Remedy:
    """One option is written at once. Several differ in what shapes cannot tell, so the user is asked `question`."""

    label: str
    options: tuple[Option, ...]
    question: str = ""
    removes: int = 0  # the number of a line that it takes the place of


def one_click(label: str, rule: str) -> Remedy:
    return Remedy(label, (Option(label, rule),))
