"""The right of a rule: what takes the place of the match."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from ckpt_widgets.rules.expressions import Expression, parse_arithmetic
from ckpt_widgets.rules.fields import Field
from ckpt_widgets.rules.patterns import SLOT, Match, Text, capture_named
from ckpt_widgets.rules.tokens import BRACES, GROUP, Spelling, Token, spell_out

Part = Text | str | Expression  # fixed text, the name of a capture, or arithmetic
Slot = int | str | Expression


@dataclass(frozen=True, eq=False)
class Template:
    field: Field
    spellings: list[Spelling]
    choices: list[tuple[Part, ...]]
    keeps_segments: bool  # False after a regular expression, whose match may start and end anywhere

    @property
    def captures(self) -> set[str]:
        """The names that it reads."""
        parts = [part for choice in self.choices for part in choice if not isinstance(part, Text)]
        return {name for part in parts for name in ([part] if isinstance(part, str) else part.captures)}


@lru_cache(maxsize=32768)
def fill(template: Template, match: Match) -> tuple[str, tuple[Slot, ...]]:
    """The new key's template, and what fills its slots."""
    captures, middle, slots = dict(match.captures), "", list[Slot]()
    for part in template.choices[match.choice if len(template.choices) > 1 else 0]:
        piece = captures[part] if isinstance(part, str) else part
        middle += piece.template if isinstance(piece, Text) else SLOT
        slots += piece.slots if isinstance(piece, Text) else [piece]
    before, after = match.before.template, match.after.template
    if template.keeps_segments and not middle:  # one dot goes with the segments
        before, after = (before[:-1], after) if before else (before, after[1:])
    return before + middle + after, (*match.before.slots, *slots, *match.after.slots)


def parse_template(field: Field, kinds: Mapping[str, str], *, after_regex: bool) -> Template:
    spellings = spell_out(field)
    choices = [tuple(_part(token, kinds, after_regex) for token in spelling) for spelling in spellings]
    if after_regex:  # here a dot at either end is meant
        opening, closing = field.text.startswith("."), field.text.endswith(".") and field.text != "."
        choices = [(Text("." * opening), *choice, Text("." * closing)) for choice in choices]
    return Template(field, spellings, choices, not after_regex)


def _part(token: Token, kinds: Mapping[str, str], after_regex: bool) -> Part:
    if token.kind == GROUP and not after_regex:
        raise token.field.error("Only a /regular expression/ has numbered groups. Name a capture: {i} or {*name}.")
    if token.kind not in (BRACES, GROUP):
        return Text.fixed(token.text)
    capture = capture_named(token.text)
    if token.kind == BRACES and not capture:
        return parse_arithmetic(token.field, token.text, kinds)
    name = capture[1] if capture else token.text
    if name not in kinds:
        known = ", ".join(kinds) or "nothing"
        raise token.field.error(f"The pattern does not capture {name or 'this'}. It captures {known}.")
    return name
