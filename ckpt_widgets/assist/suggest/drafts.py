"""A rule in the making: quick to try on a name, and able to write itself out."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpt_widgets.assist.suggest.formulas import Formula
from ckpt_widgets.assist.suggest.names import SEVERAL, braced, literal, shown
from ckpt_widgets.rules.writing import number_names

# One character stands for a captured number, or for the result of a formula.
CAPTURE, RESULT = 0xE100, 0xE200
MARK = re.compile("([\ue100-\ue2ff])")

Segments = tuple[str, ...]


@dataclass(frozen=True)
class Gate:
    """A `where` condition: on a captured number if `at` is its position, else on the tensor's "ndim" or "dtype"."""

    text: str  # with the capture's mark in place of its name
    at: int | str
    allowed: Collection[object]


@dataclass(frozen=True)
class Draft:
    pattern: Segments
    template: Segments
    at_start: bool = False
    at_end: bool = False
    formulas: tuple[Formula, ...] = ()
    gates: tuple[Gate, ...] = ()
    swaps: bool = False  # whether the template is renamed to the pattern as well

    @cached_property
    def needle(self) -> str:
        """Text that every matching name holds."""
        return "" if self.swaps else max(MARK.split(_dotted(self.pattern)), key=len)

    @cached_property
    def search(self) -> re.Pattern[str]:
        options = [_expression(self.pattern), *[_expression(self.template)] * self.swaps]
        return re.compile(r"\A" * self.at_start + f"(?:{'|'.join(options)})" + r"\Z" * self.at_end)

    @cached_property
    def replacement(self) -> list[str]:
        return MARK.split(_dotted(self.template))

    @cached_property
    def captures(self) -> list[int]:
        return [ord(mark) - CAPTURE for mark in MARK.findall("".join(self.pattern))]

    def apply(self, name: str, ndim: int = 0, dtype: str = "") -> tuple[str, str] | None:
        """The new name and the text put in; None where the rule passes the name by. A bad number gives no name."""
        if not (found := self.search.search(name)):
            return None
        if self.swaps:
            text = _dotted(self.template if found[0] == _dotted(self.pattern) else self.pattern)
            return name[: found.start()] + text + name[found.end() :], text
        spelled = dict(zip(self.captures, found.groups(), strict=True))
        numbers = {at: int(text[:30]) for at, text in spelled.items()}
        for gate in self.gates:
            value = numbers[gate.at] if isinstance(gate.at, int) else ndim if gate.at == "ndim" else dtype
            if value not in gate.allowed:
                return None
        parts = list(self.replacement)
        for at in range(1, len(parts), 2):
            code = ord(parts[at])
            if code < RESULT:
                parts[at] = spelled[code - CAPTURE]
            elif (number := self.formulas[code - RESULT].value(numbers)) >= 0:
                parts[at] = str(number)
            else:
                return "", ""
        text = "".join(parts)
        return name[: found.start()] + text + name[found.end() :], text

    def sides(self) -> tuple[str, str]:
        """The pattern and the template as rule text, without anchors."""
        left, right = (".".join(map(self._written, side)) for side in (self.pattern, self.template))
        return left, right

    def _written(self, segment: str) -> str:
        if segment.startswith(SEVERAL):
            return shown(segment)
        return MARK.sub(lambda found: f"{{{self._meaning(found[0])}}}", literal(segment)) or '""'

    def _meaning(self, mark: str) -> str:
        names = dict(zip(self.captures, number_names(), strict=False))
        code = ord(mark)
        return names[code - CAPTURE] if code < RESULT else self.formulas[code - RESULT].text(names)

    def where(self) -> str:
        return " and ".join(MARK.sub(lambda found: self._meaning(found[0]), gate.text) for gate in self.gates)


def rule_text(drafts: Sequence[Draft], ops: Sequence[str]) -> str:
    """One line for drafts that have the same anchors and gates."""
    first = drafts[0]
    lefts, rights = zip(*(draft.sides() for draft in drafts), strict=True)
    if first.swaps:
        lefts, rights = (lefts[0], rights[0]), (rights[0], lefts[0])
    left = "^" * first.at_start + braced(lefts, spell=False) + "$" * first.at_end
    head = left if lefts == rights and ops else f"{left} -> {braced(rights, spell=False)}".rstrip()
    return " | ".join([head, *[f"where {first.where()}"] * bool(first.gates), *ops])


def _dotted(segments: Segments) -> str:
    return ".".join(["", *segments, ""])


def _expression(segments: Segments) -> str:
    parts = MARK.split(_dotted(segments))
    return "".join("([0-9]+)" if at % 2 else re.escape(part) for at, part in enumerate(parts))
