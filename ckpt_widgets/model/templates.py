"""Which keys share a template: those that differ only in numbers."""

import re
from collections.abc import Iterable, Sequence

from ckpt_widgets.core.keys import is_number

DIGITS = re.compile(r"[0-9]{1,18}")

_NUMBER_SEGMENT = re.compile(r"\.[0-9]+(?![^.\n])")
_EXPERT_NUMBER = re.compile(r"(.*experts?[._])([0-9]{1,6})((?:[._].*)?)", re.DOTALL)
_LAYER_NUMBER = re.compile(r"(?<![^._])[0-9]{1,6}(?![^._ ])")


def fold(key: str) -> str:
    """`layers.3.experts.17.w1` becomes the template `layers.#.experts.#.w1`. Only whole segments fold."""
    return ".".join("#" if is_number(segment) else segment for segment in key.split("."))


def fold_all(keys: Sequence[str]) -> list[str]:
    """`fold` for many keys, in one pass of the regular expression engine."""
    templates = _NUMBER_SEGMENT.sub(".#", "\n.".join(["", *keys])).split("\n.")[1:]
    return [fold(key) for key in keys] if "\n" in "".join(keys) else templates


def fold_digits(key: str, hole: str = "#") -> str:
    """`layer1.0.conv2` becomes `layer#.#.conv#`: the numbers inside names fold too."""
    return DIGITS.sub(hole, key)


def numbers_in(key: str) -> tuple[int, ...]:
    """The numbers that `fold_digits` takes out."""
    return tuple(map(int, DIGITS.findall(key)))


def filled(template: str, numbers: Iterable[object], hole: str = "#") -> str:
    """The template with its holes filled in order."""
    first, *rest = template.split(hole)
    return first + "".join(f"{number}{after}" for number, after in zip(numbers, rest, strict=True))


def split_expert(path: str) -> tuple[str, int | None]:
    """`experts.17.w1` becomes `experts.#.w1` and 17. A path with no expert's number comes back with None."""
    match = _EXPERT_NUMBER.fullmatch(path) if "expert" in path else None
    return (f"{match[1]}#{match[3]}", int(match[2])) if match else (path, None)


def split_layer(name: str) -> tuple[str, int | None]:
    """`layers.3.q_proj` becomes `layers.*.q_proj` and 3. The layer's number is the first that stands alone."""
    match = _LAYER_NUMBER.search(name)
    return (f"{name[: match.start()]}*{name[match.end() :]}", int(match[0])) if match else (name, None)
