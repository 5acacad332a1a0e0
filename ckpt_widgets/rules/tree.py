"""The syntax tree of rules. Nodes are frozen, and put themselves in the one form that the parser gives."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal, TypeAlias

from ckpt_widgets.rules.ops.base import Op

Kind = Literal["number", "text", "segments"]
NUMBER: Kind = "number"
TEXT: Kind = "text"
SEGMENTS: Kind = "segments"

_CHECK = re.compile(r"check(?::\s*|$)")


class _Arithmetic:
    """Lets `(i - 1) // 3` build a formula. Adding 0 or multiplying by 1 builds nothing."""

    def __add__(self: "Value", other: "Value") -> "Value":  # type: ignore[misc]
        if isinstance(other, int) and other <= 0:
            return Formula(self, "-", -other) if other else self
        return Formula(self, "+", other)

    def __sub__(self: "Value", other: "Value") -> "Value":  # type: ignore[misc]
        if isinstance(other, int) and other <= 0:
            return Formula(self, "+", -other) if other else self
        return Formula(self, "-", other)

    def __rsub__(self: "Value", other: int) -> "Value":  # type: ignore[misc]
        return Formula(other, "-", self)

    def __rmul__(self: "Value", other: int) -> "Value":  # type: ignore[misc]
        return self if other == 1 else Formula(other, "*", self)

    def __floordiv__(self: "Value", other: int) -> "Value":  # type: ignore[misc]
        return self if other == 1 else Formula(self, "//", other)

    def __mod__(self: "Value", other: int) -> "Value":  # type: ignore[misc]
        return Formula(self, "%", other)


@dataclass(frozen=True)
class Capture(_Arithmetic):
    """`{i}`, `{*name}` or `{**path}`, on either side. A group of a regular expression is text, and named "1"."""

    name: str
    kind: Kind = NUMBER


@dataclass(frozen=True)
class Formula(_Arithmetic):
    left: "Value"
    sign: str  # + - * // %
    right: "Value"


@dataclass(frozen=True)
class Property:
    """What a condition may ask of the tensor."""

    name: str


NDIM, SHAPE, DTYPE = Property("ndim"), Property("shape"), Property("dtype")


@dataclass(frozen=True)
class Size:
    """`shape[axis]`."""

    axis: "Value"


Value: TypeAlias = int | str | Capture | Formula | Property | Size | tuple["Value", ...]


@dataclass(frozen=True)
class Compare:
    left: Value
    sign: str  # = != < <= > >= in, or "not in"
    right: Value


@dataclass(frozen=True)
class Not:
    condition: "Condition"


@dataclass(frozen=True, init=False)
class _Junction:
    """Of two conditions or more."""

    conditions: tuple["Condition", ...]

    def __init__(self, *conditions: "Condition") -> None:
        object.__setattr__(self, "conditions", _flattened(conditions, type(self)))


class And(_Junction):
    pass


class Or(_Junction):
    pass


Condition: TypeAlias = Compare | Not | And | Or


@dataclass(frozen=True)
class Quoted:
    """Text whose dots are kept as they are, at its ends too. `Name.key` uses it where a key has an empty segment."""

    text: str


@dataclass(frozen=True)
class Choices:
    """A brace list. Its items hold no further list."""

    items: tuple["Name", ...]


Part: TypeAlias = str | Quoted | Capture | Formula | Choices


@dataclass(frozen=True, init=False)
class Name:
    """One side of a rule: `Name("layers.", i - 1, ".fc")`. Strings mean themselves; a dot at either end is ignored."""

    parts: tuple[Part, ...]

    def __init__(self, *parts: "Value | Part | Name") -> None:
        merged: list[Part] = []
        for part in _plain_parts(parts):
            if isinstance(part, str) and merged and isinstance(merged[-1], str):
                merged[-1] += part
            else:
                merged.append(part)
        object.__setattr__(self, "parts", tuple(piece for part in merged for piece in _with_dots_kept(part)))

    @classmethod
    def key(cls, key: str) -> "Name":
        """Exactly this key, or this run of segments."""
        return cls(Quoted(key))

    @classmethod
    def numbered(cls, template: str, numbers: Iterable[Value] | None = None) -> "Name":
        """`layers.#.fc` becomes `layers.{i}.fc`, or has each `#` filled from `numbers`."""
        fills = iter(number_captures() if numbers is None else numbers)
        segments = []
        for segment in template.split("."):
            pieces = [next(fills) if piece == "#" else piece for piece in re.split("(#)", segment)]
            segments.append(cls(*pieces) if segment else cls.key(""))
        return cls.dotted(segments)

    @classmethod
    def dotted(cls, segments: Iterable["Value | Part | Name"]) -> "Name":
        """The segments with dots between them. Empty ones are left out."""
        names = [name for segment in segments if (name := cls(segment)).parts]
        return cls(*[part for name in names for part in (".", name)][1:])

    @classmethod
    def one_of(cls, names: Sequence["Name"]) -> "Name":
        """One name, or a brace list around the segments in which several differ."""
        split = [name.segments for name in names]
        head = _shared_length([each[:-1] for each in split])
        tail = _shared_length([each[head + 1 :][::-1] for each in split])
        middles = tuple(cls.dotted(each[head : len(each) - tail]) for each in split)
        return cls.dotted([*split[0][:head], Choices(middles), *split[0][len(split[0]) - tail :]])

    @property
    def segments(self) -> list["Name"]:
        """What the dots separate. A brace list stays whole."""
        segments: list[list[Part]] = [[]]
        for part in self.parts:
            first, *rest = part.split(".") if isinstance(part, str) else [part]
            segments[-1].append(first)
            segments += ([text] for text in rest)
        return [name for parts in segments if (name := Name(*parts)).parts]

    @property
    def spellings(self) -> list["Name"]:
        """The name once for each position in its brace lists, without the dots that separate nothing."""
        width = max((len(part.items) for part in self.parts if isinstance(part, Choices)), default=1)
        return [self._spelling(choice) for choice in range(width)]

    @property
    def captures(self) -> tuple[Capture, ...]:
        return captures_in(self)

    def _spelling(self, choice: int) -> "Name":
        parts: list[Part] = []
        for part in self.parts:
            for piece in part.items[choice].parts if isinstance(part, Choices) else [part]:
                follows_dot = not parts or (isinstance(parts[-1], str) and parts[-1].endswith("."))
                kept = piece.removeprefix(".") if follows_dot and isinstance(piece, str) else piece
                if kept != "":
                    parts.append(kept)
        if parts and isinstance(parts[-1], str):
            parts[-1] = parts[-1].removesuffix(".")
        return Name(*parts)


@dataclass(frozen=True)
class Pattern:
    name: Name
    at_start: bool = False
    at_end: bool = False

    @classmethod
    def whole(cls, name: Name) -> "Pattern":
        return cls(name, at_start=True, at_end=True)


@dataclass(frozen=True)
class Regex:
    source: str  # as it stands between the slashes


@dataclass(frozen=True)
class Rule:
    """`pattern -> template | where ... | op  # check: comment`."""

    pattern: Pattern | Regex
    template: Name | None = None  # None keeps the name; `Name()` removes the match
    ops: Sequence[Op] = ()
    where: Sequence[Condition] = ()  # all must hold
    comment: str = ""
    check: bool = False  # it rests on a guess

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(self.ops))
        object.__setattr__(self, "where", _flattened(self.where, And))
        _settle_comment(self)

    def has(self, *kinds: type) -> bool:
        """Whether it holds an op or a node of one of these classes, as in `rule.has(Transpose, Formula)`."""
        return any(isinstance(node, kinds) for node in walk(self))


@dataclass(frozen=True)
class Comment:
    """A line with no rule. With no text either, it is blank."""

    comment: str = ""
    check: bool = False

    def __post_init__(self) -> None:
        _settle_comment(self)


Line: TypeAlias = Rule | Comment


def walk(node: object) -> Iterator[object]:
    """The node and all below it, from left to right."""
    yield node
    if isinstance(node, tuple):
        for item in node:
            yield from walk(item)
    elif isinstance(node, Rule | Pattern | Name | Choices | Formula | Size | Compare | Not | _Junction):
        for child in vars(node).values():
            yield from walk(child)


def captures_in(node: object) -> tuple[Capture, ...]:
    """The named captures that a node holds or reads, each once."""
    return tuple(dict.fromkeys(each for each in walk(node) if isinstance(each, Capture) and each.name))


def number_captures() -> Iterator[Capture]:
    """{i}, {j}, {k} and so on."""
    yield from map(Capture, "ijklmn")
    yield from (Capture(f"n{number}") for number in count(1))


def _flattened(conditions: Iterable[Condition], junction: type[_Junction]) -> tuple[Condition, ...]:
    return tuple(part for each in conditions for part in (each.conditions if isinstance(each, junction) else [each]))


def _plain_parts(parts: Iterable["Value | Part | Name"]) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Name):
            yield from part.parts
        elif isinstance(part, Choices) and len(part.items) == 1:
            yield from part.items[0].parts
        elif isinstance(part, Quoted) and "" not in part.text.split("."):
            yield part.text
        elif isinstance(part, int):
            yield str(part)
        elif isinstance(part, Property | Size | tuple):
            raise TypeError(f"{part} cannot be part of a name.")
        elif part != "":
            yield part


def _with_dots_kept(part: Part) -> list[Part]:
    """Two dots in a row can only be written in quotes."""
    if not isinstance(part, str) or ".." not in part:
        return [part]
    return [Quoted(text) if text.startswith("..") else text for text in re.split(r"(\.{2,})", part) if text]


def _shared_length(lists: list[list[Name]]) -> int:
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _settle_comment(line: Line) -> None:
    comment = re.sub(r"[\r\n]+", " ", line.comment).strip()  # a line break would turn the rest into a rule
    while mark := _CHECK.match(comment):
        comment = comment[mark.end() :]
        object.__setattr__(line, "check", True)
    object.__setattr__(line, "comment", comment)


EVERY_KEY = Pattern(Name(), at_start=True)
