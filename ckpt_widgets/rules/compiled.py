"""Rules as the planner runs them: the tree, its place in the text, and its two sides ready to match and fill."""

from dataclasses import dataclass
from functools import lru_cache

from ckpt_widgets.rules.fields import Field, RuleError
from ckpt_widgets.rules.ops.base import Op
from ckpt_widgets.rules.parser import Located, parse_located
from ckpt_widgets.rules.patterns import CompiledPattern, compile_pattern
from ckpt_widgets.rules.templates import CompiledTemplate, compile_template
from ckpt_widgets.rules.tree import Name, Pattern, Regex, Rule


@dataclass(frozen=True)
class CompiledRule:
    line: int
    typed: Located
    pattern: CompiledPattern
    template: CompiledTemplate | None

    @property
    def tree(self) -> Rule:
        return self.typed.rule

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(self.tree.ops)

    def error(self, cause: str, field: Field | None = None) -> RuleError:
        """At the pattern, or at `field`."""
        error = (field or self.typed.pattern_field).error(cause)
        return RuleError(cause, self.line, error.column, error.end_column)


@lru_cache(maxsize=4)
def compile_rules(text: str) -> tuple[CompiledRule, ...]:
    lines = enumerate(parse_located(text), 1)
    return tuple(
        CompiledRule(number, line, *_sides(line.rule.pattern, line.rule.template))
        for number, line in lines
        if isinstance(line, Located)
    )


@lru_cache(maxsize=4096)
def _sides(pattern: Pattern | Regex, template: Name | None) -> tuple[CompiledPattern, CompiledTemplate | None]:
    if template is None:
        return compile_pattern(pattern), None
    return compile_pattern(pattern), compile_template(template, after_regex=isinstance(pattern, Regex))
