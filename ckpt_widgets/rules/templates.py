"""The right of a rule: what takes the place of the match."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ckpt_widgets.rules.patterns import SLOT, Match, Text
from ckpt_widgets.rules.tree import Capture, Formula, Name, Quoted

Slot = int | str | Formula  # the index of one of the old key's numbers, a fixed spelling, or arithmetic


class Filled(NamedTuple):
    """A new key's template, and what goes into its slots."""

    template: str
    slots: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class CompiledTemplate:
    choices: list[list[Text | Capture | Formula]]
    keeps_segments: bool  # False after a regular expression, whose match may start and end anywhere


def compile_template(name: Name, *, after_regex: bool) -> CompiledTemplate:
    opening = closing = ""
    if after_regex and name.parts:  # here a dot at either end is meant
        first, last = name.parts[0], name.parts[-1]
        opening = "." if isinstance(first, str) and first.startswith(".") else ""
        closing = "." if isinstance(last, str) and last.endswith(".") and name != Name(".") else ""
    choices = [[_piece(part) for part in (opening, *each.parts, closing) if part != ""] for each in name.spellings]
    return CompiledTemplate(choices, not after_regex)


@lru_cache(maxsize=32768)
def fill(template: CompiledTemplate, match: Match) -> Filled:
    captures, middle, slots = dict(match.captures), "", list[Slot]()
    for part in template.choices[match.choice if len(template.choices) > 1 else 0]:
        piece = captures[part.name] if isinstance(part, Capture) else part
        middle += piece.template if isinstance(piece, Text) else SLOT
        slots += piece.slots if isinstance(piece, Text) else [piece]
    before, after = match.before.template, match.after.template
    if template.keeps_segments and not middle:  # one dot goes with the segments
        before, after = (before[:-1], after) if before else (before, after[1:])
    return Filled(before + middle + after, (*match.before.slots, *slots, *match.after.slots))


def _piece(part: object) -> Text | Capture | Formula:
    if isinstance(part, Capture | Formula):
        return part
    return Text.fixed(part.text if isinstance(part, Quoted) else str(part))
