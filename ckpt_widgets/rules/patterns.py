"""The left of a rule. A match is told in terms of the key's template, so that it serves for all keys like it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import regex

from ckpt_widgets.rules.tree import NUMBER, SEGMENTS, TEXT, Capture, Name, Pattern, Quoted, Regex

DIGITS = re.compile("[0-9]+")
SLOT = "0"  # stands for a run of digits in a template, where no other digit is left

_SEARCH_SECONDS = 0.5
_SHORT_KEY = 256
_CAPTURED = {NUMBER: "[0-9]+", TEXT: "[^.]+?", SEGMENTS: ".+?"}
_NOT_INSIDE_A_NUMBER = "(?!(?<=[0-9])[0-9])"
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
class CompiledPattern:
    tree: Pattern | Regex
    captures: list[str]
    searches: list["regex.Pattern[str]"]
    needles: list[list[str]]  # for each spelling, what a template must hold to match it
    # Keys of one template match alike where this is equal for each of their numbers. None: they all do.
    signature: Callable[[str], str] | None

    @property
    def is_regex(self) -> bool:
        return isinstance(self.tree, Regex)

    @cached_property
    def is_empty(self) -> bool:
        """Whether it matches only the start or the end of every key."""
        return isinstance(self.tree, Pattern) and not self.tree.name.segments

    @cached_property
    def _backtracks(self) -> bool:
        if isinstance(self.tree, Regex):
            return True
        return any(sum(isinstance(part, Capture) for part in each.parts) > 2 for each in self.tree.name.spellings)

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
def match_key(pattern: CompiledPattern, key: str) -> Match | None:
    """The leftmost match; of several choices that start there, the first. Raises TimeoutError."""
    if isinstance(pattern.tree, Pattern) and pattern.is_empty:
        template, count = DIGITS.subn(SLOT, key)
        if pattern.tree.at_end:
            return Match(Text(f"{template}.", tuple(range(count))), Text(""), (), 0)
        return Match(Text(""), Text(f".{template}", tuple(range(count))), (), 0)
    limit = _SEARCH_SECONDS if pattern.may_run_away(key) else None
    searched = [search.search(key, timeout=limit) for search in pattern.searches]
    hits = [(found.start(), choice, found) for choice, found in enumerate(searched) if found]
    if not hits:
        return None
    _, choice, found = min(hits)
    groups = [int(name) if name.isdigit() else name for name in pattern.captures]
    spans = [(0, found.start()), (found.end(), len(key)), *(max(found.span(group), (0, 0)) for group in groups)]
    edges = {edge for span in spans for edge in span}
    numbers = [number.span() for number in DIGITS.finditer(key)]
    cuts = tuple(n for n, (start, stop) in enumerate(numbers) if any(start < edge < stop for edge in edges))
    before, after, *captured = (_piece(key, numbers, *span) for span in spans)
    return Match(before, after, tuple(zip(pattern.captures, captured, strict=True)), choice, cuts)


def compile_pattern(pattern: Pattern | Regex) -> CompiledPattern:
    if isinstance(pattern, Regex):
        return _compile_regex(pattern)
    spellings = pattern.name.spellings
    sources = [_regex_for(spelling) for spelling in spellings]
    opening, closing = r"\A" if pattern.at_start else "(?<![^.])", r"\Z" if pattern.at_end else "(?![^.])"
    searches = [regex.compile(opening + source + closing, regex.DOTALL) for source in sources]
    literals = [
        "".join("\n" if isinstance(part, Capture) else _text(part) for part in each.parts) for each in spellings
    ]
    spelled = {number for text in literals for number in DIGITS.findall(text)}
    signature: Callable[[str], str] | None = (lambda number: number if number in spelled else "") if spelled else None
    if any("(?P=" in source for source in sources):
        signature = str
    needles = [DIGITS.sub(SLOT, text).split("\n") for text in literals]
    return CompiledPattern(pattern, [each.name for each in spellings[0].captures], searches, needles, signature)


def _piece(key: str, numbers: list[tuple[int, int]], start: int, stop: int) -> Text:
    """`numbers` are the spans of the key's numbers. Of one that the piece holds only in part, it keeps the digits."""
    slots = (
        index if start <= first and last <= stop else key[max(first, start) : min(last, stop)]
        for index, (first, last) in enumerate(numbers)
        if max(first, start) < min(last, stop)
    )
    return Text(DIGITS.sub(SLOT, key[start:stop]), tuple(slots))


def _text(part: object) -> str:
    return part.text if isinstance(part, Quoted) else str(part)


def _regex_for(spelling: Name) -> str:
    source, seen = "", set()
    for part in spelling.parts:
        if not isinstance(part, Capture):
            source += regex.escape(_text(part))
            continue
        group = _CAPTURED[part.kind]
        if part.name:
            group = f"(?P={part.name})" if part in seen else f"(?P<{part.name}>{group})"
        source += _NOT_INSIDE_A_NUMBER + group + _NOT_INSIDE_A_NUMBER
        seen.add(part)
    return source


def _compile_regex(pattern: Regex) -> CompiledPattern:
    source, search = pattern.source, regex.compile(pattern.source)
    captures = [*map(str, range(search.groups + 1)), *search.groupindex]
    unspelled = [digit for digit in "0123456789" if digit not in source.replace("0-9", "")]
    alike = str.maketrans(dict.fromkeys(unspelled, "#"))
    plain = re.sub("0-9|a-z|A-Z", "", source)
    signature = str if _SEES_EVERY_DIGIT.search(plain) else lambda number: number.translate(alike)
    if "0-9" in re.sub(r"(?<!\\)\[[^\]\\]*\]", "", source):  # outside a class, these are two digits spelled out
        signature = str
    return CompiledPattern(pattern, captures, [search], [[]], signature)
