"""Rule text to rules: `pattern -> template | op | op`, one a line."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from ckpt_widgets.rules.expressions import NUMBER, Expression, parse_condition
from ckpt_widgets.rules.fields import Field, RuleError, cut_line
from ckpt_widgets.rules.files import read_rules
from ckpt_widgets.rules.ops import parse_op
from ckpt_widgets.rules.ops.base import Copy, Cut, Drop, Join, Op
from ckpt_widgets.rules.ops.parts import Stack, Unstack
from ckpt_widgets.rules.patterns import Pattern, parse_pattern
from ckpt_widgets.rules.templates import Template, parse_template

__all__ = ["Rule", "RuleError", "parse", "read_rules"]

MAX_LINE_LENGTH = 10_000
_LINE_END = re.compile(r"\r\n?")


@dataclass(frozen=True)
class Rule:
    line: int
    text: str
    pattern: Pattern
    template: Template | None  # None where the rule has no arrow
    conditions: tuple[Expression, ...]
    ops: tuple[Op, ...]
    op_fields: tuple[Field, ...]

    def error(self, cause: str, field: Field | None = None) -> RuleError:
        return _on_line((field or self.pattern.field).error(cause), self.line)


def parse(text: str) -> tuple[Rule, ...]:
    """The rules of a text. A `RuleError` tells of every bad line."""
    rules, errors = [], []
    for number, line in enumerate(_LINE_END.sub("\n", text).split("\n"), 1):
        try:
            if rule := _parse_line(line):
                rules.append(replace(rule, line=number))
        except RuleError as error:
            errors.append(_on_line(error, number))
    if errors:
        first = errors[0]
        raise RuleError(first.cause, first.line, first.column, first.end_column, errors[1:])
    return tuple(rules)


def _on_line(error: RuleError, line: int) -> RuleError:
    return RuleError(error.cause, line, error.column, error.end_column)


@lru_cache(maxsize=4096)
def _parse_line(line: str) -> Rule | None:
    if len(line) > MAX_LINE_LENGTH:
        raise RuleError(f"A line may have {MAX_LINE_LENGTH:,} characters at most.", column=MAX_LINE_LENGTH + 1)
    left, right, clauses = cut_line(line)
    if not left.text and right is None and not clauses:
        return None
    pattern = parse_pattern(left)
    if not left.text and right is not None:
        raise left.error("A pattern must stand before the arrow. To add a prefix, write ^ -> prefix.")
    wheres = [field for field in clauses if re.match(r"(?i)where\b", field.text)]
    conditions = tuple(parse_condition(field.part(len("where")).stripped(), pattern.kinds) for field in wheres)
    op_fields = tuple(field for field in clauses if field not in wheres)
    ops = tuple(parse_op(field) for field in op_fields)
    if right is None and not ops:
        raise left.error("This rule does nothing. Add -> and a new name, or | and an op.")
    kinds = pattern.kinds | {op.name: NUMBER for op in ops if isinstance(op, Unstack)}
    template = None if right is None else parse_template(right, kinds, after_regex=pattern.is_regex)
    rule = Rule(0, line, pattern, template, conditions, ops, op_fields)
    _check_ops(rule)
    return rule


def _check_ops(rule: Rule) -> None:
    """Follow the brace lists and captures through the ops: each must be used up or brought in once."""
    template = rule.template
    wanted, choices = len(template.choices) if template else 1, len(rule.pattern.searches)
    numbers = {name for name, kind in rule.pattern.kinds.items() if kind == NUMBER}
    is_parted = is_copied = False
    for position, (op, field) in enumerate(zip(rule.ops, rule.op_fields, strict=True)):
        if isinstance(op, Drop) and position < len(rule.ops) - 1:
            raise field.error("Nothing can follow drop.")
        if not isinstance(op, Copy | Cut | Join):
            continue
        if template is None:
            raise field.error(f"{op.word} needs the new name: pattern -> template | {field.text}.")
        if isinstance(op, Copy):
            if is_parted or is_copied:
                raise field.error("copy comes once, before any op that splits or joins.")
            is_copied = True
        elif isinstance(op, Stack):
            if op.name not in numbers or op.name in template.captures:
                raise field.error(f"stack {op.name} needs {{{op.name}}} in the pattern, and not in the template.")
            numbers.remove(op.name)
        elif isinstance(op, Unstack):
            if op.name in {*numbers, *rule.pattern.kinds} or op.name not in template.captures:
                raise field.error(f"unstack {op.name} needs {{{op.name}}} in the template, and not in the pattern.")
            numbers.add(op.name)
        elif isinstance(op, Join):
            if choices < 2:
                raise field.error(f"{op.word} needs the parts in a brace list on the left: {{a,b}} -> ab.")
            choices = 1
        else:
            if wanted < 2 or choices > 1:
                raise field.error(f"{op.word} needs the parts in a brace list on the right alone: ab -> {{a,b}}.")
            if (sizes := len(getattr(op, "sizes", ()))) not in (0, wanted):
                raise field.error(f"split has {sizes} sizes for {wanted} names.")
            choices = wanted
        is_parted |= not isinstance(op, Copy)
    if template and wanted not in (1, choices) and not (is_copied and choices == 1 and not is_parted):
        advice = "Add | split 0 or | copy." if choices == 1 else "Brace lists pair by position."
        raise template.field.error(f"The right has {wanted} names for {choices} on the left. {advice}")
