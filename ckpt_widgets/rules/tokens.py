"""One side of a rule as tokens, with its brace lists multiplied out."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ckpt_widgets.rules.fields import QUOTED, Field, unquote

LITERAL, DOT, BRACES, GROUP = "literal", "dot", "braces", "group"

_TOKEN = re.compile(rf"(?P<quoted>{QUOTED})|(?P<group>\\(?:[0-9]+|g<\w+>))|.", re.DOTALL)
_MISPLACED = {
    "*": "* is no wildcard: write {*name} for text in a segment, or {**name} for whole segments.",
    "^": "^ anchors the start of a pattern, and can stand nowhere else.",
    "$": "$ anchors the end of a pattern, and can stand nowhere else.",
    "\\": "A backslash escapes nothing here. Dots need none, and quotes make any character literal.",
    ",": "A list needs braces, as in {a,b}.",
    "}": "This } closes no {.",
}
_SPACE = "A key has no space here. Write -> before a new name, | before an op, or quotes around the space."


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    field: Field


Spelling = tuple[Token, ...]


def spell_out(side: Field) -> list[Spelling]:
    """The side once for each position in its brace lists. Dots at the ends, or beside an empty choice, are gone."""
    items = list(_items(side, may_list=True))
    lists = [item for item in items if isinstance(item, list)]
    if len({len(choices) for choices in lists}) > 1:
        lengths = " and ".join(str(len(choices)) for choices in lists)
        raise side.error(f"Brace lists pair by position, but these have {lengths} items.")
    return [
        _tidy([token for item in items for token in (item[choice] if isinstance(item, list) else [item])])
        for choice in range(len(lists[0]) if lists else 1)
    ]


def _items(side: Field, *, may_list: bool) -> Iterator[Token | list[Spelling]]:
    position = 0
    while found := _TOKEN.match(side.text, position):
        text, field, position = found[0], side.part(*found.span()), found.end()
        if text == "{":
            choices, position = _inside_braces(side, found.start())
            field = side.part(found.start(), position)
            if len(choices) == 1:
                yield Token(BRACES, choices[0].text, field)
            elif may_list:
                yield [_choice(choice) for choice in choices]
            else:
                raise field.error("A brace list cannot hold another. Write out its items, or use two rules.")
        elif found.lastgroup == "quoted":
            yield Token(LITERAL, unquote(text), field)
        elif found.lastgroup == "group":
            yield Token(GROUP, text[3:-1] if text[1] == "g" else text[1:], field)
        elif text in _MISPLACED or text.isspace():
            raise field.error(_MISPLACED.get(text, _SPACE))
        elif not text.isprintable():
            raise field.error(f"There is an invisible character here (U+{ord(text):04X}). Remove it, or quote it.")
        elif text == "." and side.text[position : position + 1] == ".":
            raise field.error('Two dots leave an empty segment. If the key has one, write "a..b".')
        else:
            yield Token(DOT if text == "." else LITERAL, text, field)


def _choice(choice: Field) -> Spelling:
    return tuple(item for item in _items(choice, may_list=False) if isinstance(item, Token))


def _inside_braces(side: Field, opening: int) -> tuple[list[Field], int]:
    """What the commas separate, and the position after the closing brace."""
    choices, start, depth = [], opening + 1, 0
    for found in _TOKEN.finditer(side.text, opening):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 0 or (depth == 1 and found[0] == ","):
            choices.append(side.part(start, found.start()).stripped())
            start = found.end()
        if depth == 0:
            return choices, start
    raise side.part(opening).error("This { is never closed.")


def _tidy(tokens: list[Token]) -> Spelling:
    kept: list[Token] = []
    for token in tokens:
        if token.kind == LITERAL and kept and kept[-1].kind == LITERAL:
            kept[-1] = Token(LITERAL, kept[-1].text + token.text, kept[-1].field)
        elif token.kind != DOT or (kept and kept[-1].kind != DOT):
            kept.append(token)
    return tuple(kept[:-1] if kept and kept[-1].kind == DOT else kept)
