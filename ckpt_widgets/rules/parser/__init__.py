"""Rule text to trees: `pattern -> template | op | op`, one a line."""

import re
from dataclasses import dataclass
from functools import lru_cache

from ckpt_widgets.rules.fields import Field, RuleError, cut_comment, cut_line
from ckpt_widgets.rules.ops import parse_op
from ckpt_widgets.rules.ops.base import Copy, Cut, Drop, Join
from ckpt_widgets.rules.ops.parts import Split, Stack, Unstack
from ckpt_widgets.rules.parser.expressions import parse_condition
from ckpt_widgets.rules.parser.names import parse_pattern, parse_template
from ckpt_widgets.rules.tree import NUMBER, Capture, Comment, Line, Regex, Rule, captures_in

MAX_LINE_LENGTH = 10_000
_LINE_END = re.compile(r"\r\n?|\n")


@dataclass(frozen=True, eq=False)
class Located:
    """A rule as it was typed, and where its parts stand in that text."""

    rule: Rule
    text: str
    pattern_field: Field
    op_fields: tuple[Field, ...]


def parse(text: str) -> list[Line]:
    """A node for each line, so line n is at n - 1. A `RuleError` tells of every bad line."""
    return [line.rule if isinstance(line, Located) else line for line in parse_located(text)]


def parse_located(text: str) -> list[Located | Comment]:
    texts = _LINE_END.split(text)
    if not texts[-1]:
        texts.pop()
    lines, errors = [], []
    for number, line in enumerate(texts, 1):
        try:
            lines.append(_parse_line(line))
        except RuleError as error:
            errors.append(RuleError(error.cause, number, error.column, error.end_column))
    if errors:
        first = errors[0]
        raise RuleError(first.cause, first.line, first.column, first.end_column, errors[1:])
    return lines


@lru_cache(maxsize=4096)
def _parse_line(line: str) -> Located | Comment:
    if len(line) > MAX_LINE_LENGTH:
        raise RuleError(f"A line may have {MAX_LINE_LENGTH:,} characters at most.", column=MAX_LINE_LENGTH + 1)
    left, right, clauses = cut_line(line)
    if not left.text and right is None and not clauses:
        return Comment(cut_comment(line))
    pattern, captures = parse_pattern(left)
    if not left.text and right is not None:
        raise left.error("A pattern must stand before the arrow. To add a prefix, write ^ -> prefix.")
    wheres = [field for field in clauses if re.match(r"(?i)where\b", field.text)]
    conditions = [parse_condition(field.part(len("where")).stripped(), captures) for field in wheres]
    op_fields = tuple(field for field in clauses if field not in wheres)
    ops = [parse_op(field) for field in op_fields]
    if right is None and not ops:
        raise left.error("This rule does nothing. Add -> and a new name, or | and an op.")
    known = captures | {op.name: Capture(op.name) for op in ops if isinstance(op, Unstack)}
    template = None if right is None else parse_template(right, known, after_regex=isinstance(pattern, Regex))
    rule = Rule(pattern, template, ops, conditions, cut_comment(line))
    _check_ops(rule, captures, op_fields, right or left)
    return Located(rule, line, left, op_fields)


def _check_ops(rule: Rule, captures: dict[str, Capture], op_fields: tuple[Field, ...], template_field: Field) -> None:
    """Follow the brace lists and captures through the ops: each must be used up or brought in once."""
    wanted = len(rule.template.spellings) if rule.template else 1
    choices = 1 if isinstance(rule.pattern, Regex) else len(rule.pattern.name.spellings)
    numbers = {name for name, capture in captures.items() if capture.kind == NUMBER}
    used = {capture.name for capture in captures_in(rule.template)}
    is_parted = is_copied = False
    for position, (op, field) in enumerate(zip(rule.ops, op_fields, strict=True)):
        if isinstance(op, Drop) and position < len(rule.ops) - 1:
            raise field.error("Nothing can follow drop.")
        if not isinstance(op, Copy | Cut | Join):
            continue
        if rule.template is None:
            raise field.error(f"{op.word} needs the new name: pattern -> template | {field.text}.")
        if isinstance(op, Copy):
            if is_parted or is_copied:
                raise field.error("copy comes once, before any op that splits or joins.")
            is_copied = True
        elif isinstance(op, Stack):
            if op.name not in numbers or op.name in used:
                raise field.error(f"stack {op.name} needs {{{op.name}}} in the pattern, and not in the template.")
            numbers.remove(op.name)
        elif isinstance(op, Unstack):
            if op.name in {*numbers, *captures} or op.name not in used:
                raise field.error(f"unstack {op.name} needs {{{op.name}}} in the template, and not in the pattern.")
            numbers.add(op.name)
        elif isinstance(op, Join):
            if choices < 2:
                raise field.error(f"{op.word} needs the parts in a brace list on the left: {{a,b}} -> ab.")
            choices = 1
        else:
            if wanted < 2 or choices > 1:
                raise field.error(f"{op.word} needs the parts in a brace list on the right alone: ab -> {{a,b}}.")
            if isinstance(op, Split) and len(op.sizes) not in (0, wanted):
                raise field.error(f"split has {len(op.sizes)} sizes for {wanted} names.")
            choices = wanted
        is_parted |= not isinstance(op, Copy)
    if wanted not in (1, choices) and not (is_copied and choices == 1 and not is_parted):
        advice = "Add | split 0 or | copy." if choices == 1 else "Brace lists pair by position."
        raise template_field.error(f"The right has {wanted} names for {choices} on the left. {advice}")
