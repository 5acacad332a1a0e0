"""Until its callers have moved."""

from ckpt_widgets.rules import RuleError, read_rules
from ckpt_widgets.rules.compiled import CompiledRule as Rule
from ckpt_widgets.rules.compiled import compile_rules as parse

__all__ = ["Rule", "RuleError", "parse", "read_rules"]
