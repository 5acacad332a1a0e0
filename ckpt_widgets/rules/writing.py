"""Writing keys into rule text."""

import re
from collections.abc import Iterator
from itertools import count

_PLAIN = re.compile(r"\w[\w:/@+=-]*(?:\.[\w:/@+=-]+)*")


def quote(text: str) -> str:
    """A key, or part of one, as it must be written to mean just itself on either side of a rule."""
    if _PLAIN.fullmatch(text):
        return text
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def number_names() -> Iterator[str]:
    yield from "ijklmn"
    yield from (f"n{number}" for number in count(1))


def pattern_for(template: str) -> str:
    """`layers.#.fc` becomes `layers.{i}.fc`, which serves on either side of a rule."""
    names = number_names()
    return ".".join(
        "".join(f"{{{next(names)}}}" if part == "#" else quote(part) for part in re.split("(#)", segment) if part)
        or '""'
        for segment in template.split(".")
    )
