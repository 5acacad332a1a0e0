"""A rule in the making, which is quick to try on a name."""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ckpt_widgets.assist.formulas import Formula, Limit
from ckpt_widgets.assist.writing.names import PLAIN_NUMBER, Bundle, Name
from ckpt_widgets.assist.writing.specs import traits_of
from ckpt_widgets.rules.ops.base import Spec

_LONGEST_NUMBER = 30


class Numbered(NamedTuple):
    """A segment with a formula between each two texts. In a pattern, each formula copies a number: it captures."""

    texts: tuple[str, ...]
    formulas: tuple[Formula, ...]


Segment = str | Bundle | Numbered
Segments = tuple[Segment, ...]


class Renaming(NamedTuple):
    name: Name  # empty where the rule would fail
    inserted: Name


@dataclass(frozen=True)
class Draft:
    pattern: Segments
    template: Segments
    at_start: bool = False
    at_end: bool = False
    limits: tuple[Limit, ...] = ()
    swaps: bool = False  # whether the template is renamed to the pattern as well

    @cached_property
    def needle(self) -> str | None:
        """A segment that every matching name holds."""
        words = [segment for segment in self.pattern if isinstance(segment, str)]
        return max(words, key=len) if words and not self.swaps else None

    @cached_property
    def _needle_offset(self) -> int:
        return 0 if self.needle is None else self.pattern.index(self.needle)

    @cached_property
    def captures(self) -> tuple[int, ...]:
        return columns_in(self.pattern)

    @cached_property
    def has_numbers(self) -> bool:
        return any(map(is_bare_number, self.pattern))

    def matches(self, name: Name) -> bool:
        """Whether it could hit a tensor of this name, of whatever shape and dtype."""
        return (self.needle is None or self.needle in name) and self.apply(name, None) is not None

    def apply(self, name: Name, spec: Spec | None) -> Renaming | None:
        """None where the rule passes the name by."""
        match = self._first_match(name, self.pattern, self.template)
        if self.swaps and (other := self._first_match(name, self.template, self.pattern)):
            match = match if match and match.start <= other.start else other
        if match is None:
            return None
        start, pattern, template, spelled = match
        inserted: Name = template  # type: ignore[assignment]  # with no captures, it has no formulas
        if spelled or self.limits:
            numbers = {column: int(text[:_LONGEST_NUMBER]) for column, text in spelled.items()}
            facts: dict[Any, object] = {**numbers, **(traits_of(spec) if spec and self.limits else {})}
            if any(limit.subject in facts and facts[limit.subject] not in limit.allowed for limit in self.limits):
                return None
            if self.arithmetic and any(formula.value(numbers) < 0 for formula in self.arithmetic):
                return Renaming((), ())
            inserted = tuple(
                [_filled(each, spelled, numbers) if isinstance(each, Numbered) else each for each in template]
            )
        return Renaming(name[:start] + inserted + name[start + len(pattern) :], inserted)

    @cached_property
    def arithmetic(self) -> list[Formula]:
        return [formula for formula in formulas_in(self.template) if not formula.is_copy]

    def _first_match(self, name: Name, pattern: Segments, template: Segments) -> "_Match | None":
        last = len(name) - len(pattern)
        needle, offset = self.needle, self._needle_offset
        for start in range(max(last, 0) if self.at_end else 0, (min(last, 0) if self.at_start else last) + 1):
            if needle is not None and name[start + offset] != needle:
                continue
            window = name[start : start + len(pattern)]
            if window == pattern:
                return _Match(start, pattern, template, {})
            if self.captures and (spelled := _captured(pattern, window)):
                return _Match(start, pattern, template, spelled)
        return None


class _Match(NamedTuple):
    start: int
    pattern: Segments
    template: Segments
    spelled: dict[int, str]  # the captured numbers, by column


def with_formulas(name: Name, formulas: list[Formula]) -> Segments:
    """The name with a formula in place of each number. A constant is written out."""
    left, segments = iter(formulas), list[Segment]()
    for segment in name:
        if isinstance(segment, Bundle):
            segments.append(segment)
            continue
        first, *rest = PLAIN_NUMBER.split(segment)
        texts, kept = [first], []
        for text in rest:
            if (formula := next(left)).terms:
                texts.append(text)
                kept.append(formula)
            else:
                texts[-1] += f"{formula.offset}{text}"
        segments.append(Numbered(tuple(texts), tuple(kept)) if kept else texts[0])
    return tuple(segments)


def formulas_in(segments: Segments) -> list[Formula]:
    return [formula for segment in segments if isinstance(segment, Numbered) for formula in segment.formulas]


def columns_in(segments: Segments) -> tuple[int, ...]:
    """The source's numbers that the segments read."""
    return tuple(term.column for formula in formulas_in(segments) for term in formula.terms)


def is_bare_number(segment: Segment) -> bool:
    return (
        segment.isdigit() if isinstance(segment, str) else isinstance(segment, Numbered) and segment.texts == ("", "")
    )


def _captured(pattern: Segments, window: Name) -> dict[int, str] | None:
    spelled: dict[int, str] = {}
    for wanted, segment in zip(pattern, window, strict=True):
        if wanted == segment:
            continue
        if not (isinstance(wanted, Numbered) and isinstance(segment, str)):
            return None
        if not (found := _expression(wanted.texts).fullmatch(segment)):
            return None
        for group, formula in enumerate(wanted.formulas, 1):
            spelled[formula.terms[0].column] = found[group]
    return spelled


@lru_cache(maxsize=4096)
def _expression(texts: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("([0-9]+)".join(map(re.escape, texts)))


def _filled(segment: Numbered, spelled: dict[int, str], numbers: dict[int, int]) -> str:
    text = segment.texts[0]
    for formula, after in zip(segment.formulas, segment.texts[1:], strict=True):
        text += (spelled[formula.terms[0].column] if formula.is_copy else str(formula.value(numbers))) + after
    return text
