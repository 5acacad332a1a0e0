"""The left of a rule. A match is told in terms of the key's template, so that it serves for all keys like it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import regex

from ckpt_widgets.rules.expressions import NUMBER, SEGMENTS, TEXT
from ckpt_widgets.rules.fields import Field
from ckpt_widgets.rules.tokens import BRACES, DOT, GROUP, Spelling, spell_out

DIGITS = re.compile("[0-9]+")
SLOT = "0"  # stands for a run of digits in a template, where no other digit is left

_SEARCH_SECONDS = 0.5
_SHORT_KEY = 256
_CAPTURE = re.compile(r"(\*{0,2})\s*([^\W\d]\w*|)")
_KINDS = {"": NUMBER, "*": TEXT, "**": SEGMENTS}
_CAPTURED = {NUMBER: "[0-9]+", TEXT: "[^.]+?", SEGMENTS: ".+?"}
_NOT_INSIDE_A_NUMBER = "(?!(?<=[0-9])[0-9])"
_MAX_REPEATS = 20_000
# What lets a regular expression tell apart digits that it does not spell out: ranges, back references, codes.
_SEES_EVERY_DIGIT = re.compile(r"\[[^\]]*[^\[^]-[^\]]|\\[0-9gxuUNpPL]|\(\?P=")


class Text(NamedTuple):
    """A piece of a key. Each slot is filled by the key's number at that index, or by a fixed spelling."""

    template: str
    slots: tuple[int | str, ...] = ()

    @classmethod
    def fixed(cls, text: str) -> "Text":
        return cls(DIGITS.sub(SLOT, text), tuple(DIGITS.findall(text)))


class Match(NamedTuple):
    before: Text
    after: Text
    captures: tuple[tuple[str, Text], ...]
    choice: int  # the position in the brace lists
    cuts: tuple[int, ...] = ()  # the numbers that it cuts through: it holds only where these are the same


@dataclass(frozen=True, eq=False)
class Pattern:
    field: Field
    kinds: dict[str, str]  # of the captures, by name
    spellings: list[Spelling]  # empty for a regular expression
    anchors: tuple[bool, bool]
    searches: list["regex.Pattern[str]"]
    needles: list[list[str]]  # for each spelling, what a template must hold to match it
    # Keys of one template match alike where this is equal for each of their numbers. None: they all do.
    signature: Callable[[str], str] | None

    @property
    def is_regex(self) -> bool:
        return not self.spellings

    @cached_property
    def _backtracks(self) -> bool:
        return self.is_regex or any(sum(token.kind == BRACES for token in each) > 2 for each in self.spellings)

    def may_run_away(self, key: str) -> bool:
        return self._backtracks or len(key) > _SHORT_KEY

    def may_match(self, template: str) -> bool:
        for needles in self.needles:
            for needle in needles:
                if needle not in template:
                    break
            else:
                return True
        return False


@lru_cache(maxsize=32768)
def match_key(pattern: Pattern, key: str) -> Match | None:
    """The leftmost match; of several choices that start there, the first. Raises TimeoutError."""
    if pattern.spellings == [()]:
        template, count = DIGITS.subn(SLOT, key)
        if pattern.anchors[1]:
            return Match(Text(f"{template}.", tuple(range(count))), Text(""), (), 0)
        return Match(Text(""), Text(f".{template}", tuple(range(count))), (), 0)
    limit = _SEARCH_SECONDS if pattern.may_run_away(key) else None
    searched = [search.search(key, timeout=limit) for search in pattern.searches]
    hits = [(found.start(), choice, found) for choice, found in enumerate(searched) if found]
    if not hits:
        return None
    _, choice, found = min(hits)
    groups = [int(name) if name.isdigit() else name for name in pattern.kinds]
    spans = [(0, found.start()), (found.end(), len(key)), *(max(found.span(group), (0, 0)) for group in groups)]
    edges = {edge for span in spans for edge in span}
    numbers = [number.span() for number in DIGITS.finditer(key)]
    cuts = tuple(n for n, (start, stop) in enumerate(numbers) if any(start < edge < stop for edge in edges))
    before, after, *captured = (_piece(key, numbers, *span) for span in spans)
    return Match(before, after, tuple(zip(pattern.kinds, captured, strict=True)), choice, cuts)


def parse_pattern(field: Field) -> Pattern:
    if field.text.startswith("/"):
        return _parse_regex(field)
    at_start, at_end = field.text.startswith("^"), field.text.endswith("$")
    spellings = spell_out(field.part(at_start, len(field.text) - at_end).stripped())
    if not all(spellings) and (len(spellings) > 1 or (at_start and at_end)):
        raise field.error("This pattern can be empty, and no key is. For every key, write ^ alone.")
    compiled = [_compile(spelling) for spelling in spellings]
    kinds = compiled[0][1]
    if any(other != kinds for _, other in compiled):
        raise field.error("Every item of a brace list must capture the same names.")
    opening, closing = r"\A" if at_start else "(?<![^.])", r"\Z" if at_end else "(?![^.])"
    searches = [regex.compile(opening + source + closing, regex.DOTALL) for source, _ in compiled]
    literals = ["".join("\n" if token.kind == BRACES else token.text for token in each) for each in spellings]
    spelled = {number for text in literals for number in DIGITS.findall(text)}
    signature: Callable[[str], str] | None = (lambda number: number if number in spelled else "") if spelled else None
    if any("(?P=" in source for source, _ in compiled):
        signature = str
    needles = [DIGITS.sub(SLOT, text).split("\n") for text in literals]
    return Pattern(field, kinds, spellings, (at_start, at_end), searches, needles, signature)


def capture_named(text: str) -> tuple[str, str] | None:
    """The kind and name in `i`, `*name` or `**path`; `*` and `**` alone have no name."""
    found = _CAPTURE.fullmatch(text)
    return (_KINDS[found[1]], found[2]) if found and text else None


def _piece(key: str, numbers: list[tuple[int, int]], start: int, stop: int) -> Text:
    """`numbers` are the spans of the key's numbers. Of one that the piece holds only in part, it keeps the digits."""
    slots = (
        index if start <= first and last <= stop else key[max(first, start) : min(last, stop)]
        for index, (first, last) in enumerate(numbers)
        if max(first, start) < min(last, stop)
    )
    return Text(DIGITS.sub(SLOT, key[start:stop]), tuple(slots))


def _compile(spelling: Spelling) -> tuple[str, dict[str, str]]:
    source, kinds = "", dict[str, str]()
    for position, token in enumerate(spelling):
        if token.kind == GROUP:
            raise token.field.error("A backslash belongs in a regular expression, which stands between slashes.")
        if token.kind != BRACES:
            source += regex.escape(token.text)
            continue
        if not (capture := capture_named(token.text)):
            raise token.field.error(
                "A pattern takes {i}, {*text}, {**segments} or {a,b}. Arithmetic goes on the right."
            )
        kind, name = capture
        neighbours = spelling[max(position - 1, 0) : position] + spelling[position + 1 : position + 2]
        if kind == SEGMENTS and any(neighbour.kind != DOT for neighbour in neighbours):
            raise token.field.error(f"{{**{name}}} takes whole segments. Put dots around it, or write {{*{name}}}.")
        if kinds.get(name, kind) != kind:
            raise token.field.error(f"{name} is captured twice, in different ways. Give one another name.")
        group = f"(?P={name})" if name in kinds else f"(?P<{name}>{_CAPTURED[kind]})" if name else _CAPTURED[kind]
        source += _NOT_INSIDE_A_NUMBER + group + _NOT_INSIDE_A_NUMBER
        if name:
            kinds[name] = kind
    return source, kinds


def _parse_regex(field: Field) -> Pattern:
    source = field.text[1:-1]
    # Compiling unrolls counted repeats, and no time limit covers that.
    repeats = [max(int(count[:9]), 1) for count in re.findall(r"\{\s*([0-9]+)[\s,0-9]*\}", source)]
    if prod(repeats) > _MAX_REPEATS:
        raise field.error(f"The repeat counts of a regular expression may multiply to {_MAX_REPEATS:,} at most.")
    try:
        search = regex.compile(source)
    except (regex.error, RecursionError, OverflowError, ValueError, KeyError) as error:
        place = field.part(1 + (getattr(error, "pos", 0) or 0))
        raise place.error(f"This regular expression is not valid: {getattr(error, 'msg', error)}.") from None
    kinds = dict.fromkeys([*map(str, range(search.groups + 1)), *search.groupindex], TEXT)
    unspelled = [digit for digit in "0123456789" if digit not in source.replace("0-9", "")]
    alike = str.maketrans(dict.fromkeys(unspelled, "#"))
    plain = re.sub("0-9|a-z|A-Z", "", source)
    signature = str if _SEES_EVERY_DIGIT.search(plain) else lambda number: number.translate(alike)
    if "0-9" in re.sub(r"(?<!\\)\[[^\]\\]*\]", "", source):  # outside a class, these are two digits spelled out
        signature = str
    return Pattern(field, kinds, [], (False, False), [search], [[]], signature)
