"""The one place where rule text is written."""

import re
from collections.abc import Iterable

from ckpt_widgets.rules.tree import (
    DTYPE,
    NUMBER,
    SEGMENTS,
    TEXT,
    And,
    Capture,
    Choices,
    Comment,
    Compare,
    Condition,
    Formula,
    Line,
    Name,
    Not,
    Or,
    Pattern,
    Property,
    Quoted,
    Regex,
    Rule,
    Size,
    Value,
)

_PLAIN = re.compile(r"[\w:/@+=-]*")
_STARS = {NUMBER: "", TEXT: "*", SEGMENTS: "**"}
_BINDING = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


def print_rules(lines: Iterable[Line], after: str = "") -> str:
    """The lines, each with its line end, following the text `after`."""
    if after and not after.endswith("\n"):
        after += "\n"
    return after + "".join(f"{print_rule(line)}\n" for line in lines)


def replace_line(text: str, number: int, lines: Iterable[Line]) -> str:
    """The text with `lines` in place of one line, counted from 1. The others stay as they were typed."""
    old = text.split("\n")
    return "\n".join([*old[: number - 1], *map(print_rule, lines), *old[number:]])


def print_rule(line: Line) -> str:
    remark = line.comment
    if line.check:
        remark = f"check: {remark}" if remark else "check"
    if isinstance(line, Comment):
        return f"# {remark}" if remark else ""
    return f"{_rule(line)}  # {remark}" if remark else _rule(line)


def _pattern(pattern: Pattern | Regex) -> str:
    if isinstance(pattern, Regex):
        return f"/{pattern.source}/"
    start, end = "^" if pattern.at_start else "", "$" if pattern.at_end else ""
    return start + print_name(pattern.name, with_kinds=True) + end


def print_name(name: Name, *, with_kinds: bool = False) -> str:
    """`with_kinds` is for the left of a rule, where stars say what a capture takes."""
    texts: list[str] = []
    for part, following in zip(name.parts, [*name.parts[1:], None], strict=False):
        if isinstance(part, str):
            texts.append(_literal(part, is_first=not texts))
        elif isinstance(part, Quoted):
            texts.append(_quoted(part.text))
        elif isinstance(part, Choices):
            texts.append("{" + ",".join(print_name(item, with_kinds=with_kinds) for item in part.items) + "}")
        elif isinstance(part, Formula):
            texts.append("{" + print_value(part) + "}")
        elif part.name.isdigit():
            is_before_digit = isinstance(following, str) and following[0].isdigit()
            texts.append(f"\\g<{part.name}>" if is_before_digit else f"\\{part.name}")
        else:
            texts.append("{" + (_STARS[part.kind] if with_kinds else "") + part.name + "}")
    return "".join(texts)


def print_condition(condition: Condition) -> str:
    if isinstance(condition, Compare):
        sign = f" {condition.sign} " if condition.sign.endswith("in") else condition.sign
        is_dtype = DTYPE in (condition.left, condition.right)
        return sign.join(print_value(side, bare_words=is_dtype) for side in (condition.left, condition.right))
    if isinstance(condition, Not):
        return f"not {_bracketed(condition.condition, (And, Or))}"
    word = " and " if isinstance(condition, And) else " or "
    return word.join(_bracketed(each, (Or,)) for each in condition.conditions)


def print_value(value: Value, *, bare_words: bool = False) -> str:
    if isinstance(value, Formula):
        binding = _BINDING[value.sign]
        return _operand(value.left, binding) + value.sign + _operand(value.right, binding + 1)
    if isinstance(value, tuple):
        return "[" + ",".join(print_value(item, bare_words=bare_words) for item in value) + "]"
    if isinstance(value, Size):
        return f"shape[{print_value(value.axis)}]"
    if isinstance(value, Capture | Property):
        return value.name
    return _quoted(value) if isinstance(value, str) and not bare_words else str(value)


def _rule(rule: Rule) -> str:
    head = _pattern(rule.pattern)
    if rule.template is not None:
        head = f"{head} -> {print_name(rule.template)}".rstrip()
    clauses = [head]
    if rule.where:
        condition = And(*rule.where) if len(rule.where) > 1 else rule.where[0]
        clauses.append(f"where {print_condition(condition)}")
    return " | ".join([*clauses, *map(str, rule.ops)]).lstrip()


def _literal(text: str, *, is_first: bool) -> str:
    segments = [segment if _PLAIN.fullmatch(segment) else _quoted(segment) for segment in text.split(".")]
    if is_first and segments[0].startswith("/"):  # it would open a regular expression
        segments[0] = _quoted(segments[0])
    return ".".join(segments)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _bracketed(condition: Condition, weaker: tuple[type, ...]) -> str:
    text = print_condition(condition)
    return f"({text})" if isinstance(condition, weaker) else text


def _operand(value: Value, binding: int) -> str:
    text = print_value(value)
    return f"({text})" if isinstance(value, Formula) and _BINDING[value.sign] < binding else text
