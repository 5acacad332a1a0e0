"""Cutting a rule line into its fields, each of which remembers where it stands."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckpt_widgets.core.errors import CheckpointError

QUOTED = r""""(?:\\.|[^"\\])*"|“[^”]*”|(?<!\w)'[^']*'|‘[^’]*’"""  # noqa: RUF001 - as word processors write them
_MARK = re.compile(rf"(?P<quoted>{QUOTED})|(?P<arrow>->|→)|(?P<bar>\|)|(?P<comment>(?<!\S)#)|(?P<open>[\"“])")
_REGEX = re.compile(r"\s*/(?:\\.|[^\\])*?/(?=\s*(?:->|→|\||$)|\s+#)")


class RuleError(CheckpointError):
    """A rule that cannot run. Lines and columns count from 1; `errors` has one error for each bad line."""

    def __init__(
        self, cause: str, line: int = 0, column: int = 1, end_column: int = 1, others: Sequence["RuleError"] = ()
    ) -> None:
        super().__init__(cause, line, column, end_column, others)
        self.cause, self.line, self.column, self.end_column = cause, line, column, max(end_column, column + 1)
        self._others = others

    @property
    def errors(self) -> list["RuleError"]:
        return [self, *self._others]

    def __str__(self) -> str:
        return "\n".join(f"Rules, line {each.line}, column {each.column}: {each.cause}" for each in self.errors[:10])


@dataclass(frozen=True)
class Field:
    text: str
    start: int  # in the line, from 0

    def part(self, start: int, stop: int | None = None) -> "Field":
        return Field(self.text[start:stop], self.start + start)

    def stripped(self) -> "Field":
        return Field(self.text.strip(), self.start + len(self.text) - len(self.text.lstrip()))

    def words(self) -> list["Field"]:
        """Commas and brackets only separate, so that `reshape [-1, 64]` can be pasted."""
        text = re.sub(r"\s*=\s*", lambda mark: "=".ljust(len(mark[0]), "\0"), self.text)
        found = re.finditer(r"[^\s,()\[\]]+", text)
        return [Field(word[0].replace("\0", ""), self.start + word.start()) for word in found]

    def error(self, cause: str) -> RuleError:
        return RuleError(cause, 0, self.start + 1, self.start + len(self.text) + 1)


def cut_line(line: str) -> tuple[Field, Field | None, list[Field]]:
    """The pattern, the template if there is an arrow, and the ops."""
    (_, pattern), *rest = _fields(line)
    for position, (mark, field) in enumerate(rest):
        if mark.text != "|" and position:
            raise mark.error("A rule has one arrow, before its ops: pattern -> template | op.")
        if mark.text == "|" and not field.text:
            raise mark.error("An op must follow |, such as transpose.")
    if rest and rest[0][0].text != "|":
        return pattern, rest[0][1], [field for _, field in rest[1:]]
    return pattern, None, [field for _, field in rest]


def cut_comment(line: str) -> str:
    """What follows the `#` of a line that `cut_line` accepts."""
    regex = _REGEX.match(line)
    marks = _MARK.finditer(line, regex.end() if regex else 0)
    return next((line[mark.end() :] for mark in marks if mark.lastgroup == "comment"), "")


def unquote(text: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", text[1:-1]) if text[0] == '"' else text[1:-1]


def _fields(line: str) -> Iterator[tuple[Field, Field]]:
    """Each field, after the mark that opens it."""
    whole, regex = Field(line, 0), _REGEX.match(line)
    if not regex and line.lstrip().startswith("/"):
        raise whole.stripped().error('This regular expression has no closing /. For a key with a slash, write "/a".')
    opening, start, stop = Field("", 0), 0, len(line)
    for mark in _MARK.finditer(line, regex.end() if regex else 0):
        if mark.lastgroup == "open":
            raise whole.part(mark.start()).error("This quote is never closed.")
        if mark.lastgroup == "comment":
            stop = mark.start()
            break
        if mark.lastgroup != "quoted":
            yield opening, whole.part(start, mark.start()).stripped()
            opening, start = whole.part(*mark.span()), mark.end()
    yield opening, whole.part(start, stop).stripped()
