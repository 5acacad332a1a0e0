"""The two sides of a rule."""

import re
from collections.abc import Callable, Iterator, Mapping
from math import prod

import regex

from ckpt_widgets.rules.fields import QUOTED, Field, unquote
from ckpt_widgets.rules.parser.expressions import parse_formula
from ckpt_widgets.rules.tree import NUMBER, SEGMENTS, TEXT, Capture, Choices, Name, Part, Pattern, Quoted, Regex

_TOKEN = re.compile(rf"(?P<quoted>{QUOTED})|(?P<group>\\(?:[0-9]+|g<\w+>))|\w+|.", re.DOTALL)
_CAPTURE = re.compile(r"(\*{0,2})\s*([^\W\d]\w*|)")
_KINDS = {"": NUMBER, "*": TEXT, "**": SEGMENTS}
_MAX_REPEATS = 20_000
_MISPLACED = {
    "*": "* is no wildcard: write {*name} for text in a segment, or {**name} for whole segments.",
    "^": "^ anchors the start of a pattern, and can stand nowhere else.",
    "$": "$ anchors the end of a pattern, and can stand nowhere else.",
    "\\": "A backslash escapes nothing here. Dots need none, and quotes make any character literal.",
    ",": "A list needs braces, as in {a,b}.",
    "}": "This } closes no {.",
}
_SPACE = "A key has no space here. Write -> before a new name, | before an op, or quotes around the space."

# Reads `{...}` or `\1`, given its place and the text inside. The two sides differ in this alone.
_ReadVariable = Callable[[Field, str], Part]


def parse_pattern(field: Field) -> tuple[Pattern | Regex, dict[str, Capture]]:
    """The left of a rule, and its captures by name."""
    if field.text.startswith("/"):
        return _parse_regex(field)
    places: dict[Capture, Field] = {}

    def read_capture(place: Field, text: str) -> Part:
        if place.text.startswith("\\"):
            raise place.error("A backslash belongs in a regular expression, which stands between slashes.")
        if not (capture := _capture_in(text)):
            raise place.error("A pattern takes {i}, {*text}, {**segments} or {a,b}. Arithmetic goes on the right.")
        places[capture] = place
        return capture

    at_start, at_end = field.text.startswith("^"), field.text.endswith("$")
    name = _parse_name(field.part(at_start, len(field.text) - at_end).stripped(), read_capture)
    spellings = name.spellings
    if Name() in spellings and (len(spellings) > 1 or (at_start and at_end)):
        raise field.error("This pattern can be empty, and no key is. For every key, write ^ alone.")
    first, *others = (_checked_captures(spelling, places) for spelling in spellings)
    if any(other != first for other in others):
        raise field.error("Every item of a brace list must capture the same names.")
    return Pattern(name, at_start, at_end), first


def parse_template(field: Field, captures: Mapping[str, Capture], *, after_regex: bool) -> Name:
    def read_variable(place: Field, text: str) -> Part:
        if place.text.startswith("\\"):
            if not after_regex:
                raise place.error("Only a /regular expression/ has numbered groups. Name a capture: {i} or {*name}.")
            name = text
        elif capture := _capture_in(text):
            name = capture.name
        else:
            return parse_formula(place, text, captures)
        if name not in captures:
            known = ", ".join(captures) or "nothing"
            raise place.error(f"The pattern does not capture {name or 'this'}. It captures {known}.")
        return captures[name]

    return _parse_name(field, read_variable)


def _capture_in(text: str) -> Capture | None:
    found = _CAPTURE.fullmatch(text)
    return Capture(found[2], _KINDS[found[1]]) if found and text else None


def _checked_captures(spelling: Name, places: Mapping[Capture, Field]) -> dict[str, Capture]:
    captures: dict[str, Capture] = {}
    for segment in spelling.segments if places else []:
        for part in segment.parts:
            if not isinstance(part, Capture):
                continue
            name = part.name
            if part.kind == SEGMENTS and len(segment.parts) > 1:
                raise places[part].error(
                    f"{{**{name}}} takes whole segments. Put dots around it, or write {{*{name}}}."
                )
            if name and captures.setdefault(name, part) != part:
                raise places[part].error(f"{name} is captured twice, in different ways. Give one another name.")
    return captures


def _parse_name(side: Field, read_variable: _ReadVariable) -> Name:
    parts = list(_parts(side, read_variable, may_list=True))
    lengths = [len(part.items) for part in parts if isinstance(part, Choices)]
    if len(set(lengths)) > 1:
        raise side.error(f"Brace lists pair by position, but these have {' and '.join(map(str, lengths))} items.")
    return Name(*parts)


def _parts(side: Field, read_variable: _ReadVariable, *, may_list: bool) -> Iterator[Part]:
    position = 0
    while found := _TOKEN.match(side.text, position):
        text, field, position = found[0], side.part(*found.span()), found.end()
        if text == "{":
            items, position = _inside_braces(side, found.start())
            field = side.part(found.start(), position)
            if len(items) == 1:
                yield read_variable(field, items[0].text)
            elif may_list:
                yield Choices(tuple(Name(*_parts(item, read_variable, may_list=False)) for item in items))
            else:
                raise field.error("A brace list cannot hold another. Write out its items, or use two rules.")
        elif found.lastgroup == "quoted":
            yield Quoted(unquote(text))
        elif found.lastgroup == "group":
            yield read_variable(field, text[3:-1] if text[1] == "g" else text[1:])
        elif text in _MISPLACED or text.isspace():
            raise field.error(_MISPLACED.get(text, _SPACE))
        elif not text.isprintable():
            raise field.error(f"There is an invisible character here (U+{ord(text):04X}). Remove it, or quote it.")
        elif text == "." and side.text[position : position + 1] == ".":
            raise field.error('Two dots leave an empty segment. If the key has one, write "a..b".')
        else:
            yield text


def _inside_braces(side: Field, opening: int) -> tuple[list[Field], int]:
    """What the commas separate, and the position after the closing brace."""
    items, start, depth = [], opening + 1, 0
    for found in _TOKEN.finditer(side.text, opening):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 0 or (depth == 1 and found[0] == ","):
            items.append(side.part(start, found.start()).stripped())
            start = found.end()
        if depth == 0:
            return items, start
    raise side.part(opening).error("This { is never closed.")


def _parse_regex(field: Field) -> tuple[Regex, dict[str, Capture]]:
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
    return Regex(source), {
        name: Capture(name, TEXT) for name in [*map(str, range(search.groups + 1)), *search.groupindex]
    }
