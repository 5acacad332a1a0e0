"""Arithmetic and `where` conditions. Python's parser reads them; nothing of Python's runs them."""

import ast
import re
from collections.abc import Mapping

from ckpt_widgets.rules.evaluation import typed
from ckpt_widgets.rules.fields import QUOTED, Field, unquote
from ckpt_widgets.rules.ops.base import OpError, dtype_named
from ckpt_widgets.rules.tree import (
    DTYPE,
    NDIM,
    NUMBER,
    SHAPE,
    And,
    Capture,
    Compare,
    Condition,
    Formula,
    Not,
    Or,
    Property,
    Size,
    Value,
)

_MAX_LENGTH = 400
_PROPERTIES = {each.name: each for each in (NDIM, SHAPE, DTYPE)}
_ARITHMETIC: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_COMPARISONS: dict[type, str] = {
    ast.Eq: "=",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.In: "in",
    ast.NotIn: "not in",
}
_TO_PYTHON = re.compile(
    rf"(?P<quoted>{QUOTED})|(?P<equals>(?<![=!<>])=(?!=))|(?P<sizes>\b[0-9]+(?:[x×][0-9]+)+\b)|(?P<zeros>\b0+(?=[0-9]))"
    r"|(?P<gap>(?<=[\w\])\"'])(?<!\band)(?<!\bor)(?<!\bnot)\s+(?=[A-Za-z_]\w*(?:\[-?[0-9]+\])?\s*[=!<>]))"
    r"|(?P<torch>\btorch\.)|(?P<space>\s)"
)

_Variable = Capture | Property


def parse_formula(field: Field, text: str, captures: Mapping[str, Capture]) -> Formula:
    value = _Reader(field, captures, is_condition=False).value(_python_tree(field, text))
    return value if isinstance(value, Formula) else Formula(value, "+", 0)


def parse_condition(field: Field, captures: Mapping[str, Capture]) -> Condition:
    known: dict[str, _Variable] = {**captures, **_PROPERTIES, **captures}  # a capture may be called shape
    return _Reader(field, known, is_condition=True).condition(_python_tree(field, field.text))


def _python_tree(field: Field, text: str) -> ast.expr:
    def to_python(found: re.Match[str]) -> str:
        if found.lastgroup == "quoted":
            return repr(unquote(found[0]))
        if found.lastgroup == "sizes":
            return f"[{re.sub('[x×]', ',', found[0])}]"
        return {"equals": "==", "gap": " and ", "space": " "}.get(found.lastgroup or "", "")

    if len(text) > _MAX_LENGTH:
        raise field.error(f"An expression may have {_MAX_LENGTH} characters at most.")
    try:
        return ast.parse(_TO_PYTHON.sub(to_python, text), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise field.error("This is no expression. Examples: {i-1} in a template; where ndim=2 and i>=12.") from None


class _Reader:
    def __init__(self, field: Field, known: Mapping[str, _Variable], *, is_condition: bool) -> None:
        self._field, self._known, self._is_condition = field, known, is_condition

    def condition(self, node: ast.expr) -> Condition:
        if isinstance(node, ast.BoolOp):
            junction = Or if isinstance(node.op, ast.Or) else And
            return junction(*map(self.condition, node.values))
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return Not(self.condition(node.operand))
        if isinstance(node, ast.Tuple) and node.elts:
            parts = [self.condition(part) for part in node.elts]
        elif isinstance(node, ast.Compare) and all(type(sign) in _COMPARISONS for sign in node.ops):
            sides = [node.left, *node.comparators]
            parts = [self._comparison(*each) for each in zip(sides, node.ops, sides[1:], strict=False)]
        else:
            raise self._field.error("where needs a comparison, such as ndim=2, shape=[8,4], dtype=float32 or i>=12.")
        return And(*parts) if len(parts) > 1 else parts[0]

    def value(self, node: ast.expr, beside: _Variable | None = None) -> Value:
        """`beside` is what the value is compared with: beside text or a dtype, a bare word is a word."""
        if isinstance(node, ast.Name):
            if node.id in self._known:
                return self._known[node.id]
            if beside == DTYPE or (isinstance(beside, Capture) and beside.kind != NUMBER):
                return self._word(node.id, beside)
            known = ", ".join(self._known) or "nothing"
            raise self._field.error(f"The pattern does not capture {node.id}. Known here: {known}.")
        if isinstance(node, ast.Constant) and type(node.value) is int and beside != DTYPE:
            return node.value
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and self._is_condition:
            return self._word(node.value, beside)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            operand = self.value(node.operand)
            return -operand if isinstance(operand, int) else Formula(0, "-", operand)
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            return Formula(self.value(node.left), _ARITHMETIC[type(node.op)], self.value(node.right))
        if isinstance(node, ast.Tuple | ast.List | ast.Set) and self._is_condition:
            return tuple(self.value(item, beside) for item in node.elts)
        if isinstance(node, ast.Subscript) and self._variable(node.value) == SHAPE:
            return Size(self.value(node.slice))
        raise self._field.error(f"{ast.unparse(node)} is not allowed here. Use whole numbers and + - * // %.")

    def _comparison(self, first: ast.expr, sign: ast.cmpop, second: ast.expr) -> Condition:
        left, right = self.value(first, self._variable(second)), self.value(second, self._variable(first))
        if left == SHAPE and isinstance(second, ast.Constant):  # shape=768, or shape=(768)
            right = (right,)
        return Compare(left, _COMPARISONS[type(sign)], right)

    def _variable(self, node: ast.expr) -> _Variable | None:
        return self._known.get(node.id) if isinstance(node, ast.Name) else None

    def _word(self, word: str, beside: _Variable | None) -> Value:
        try:
            return dtype_named(word) if beside == DTYPE else typed(word)
        except OpError as error:
            raise self._field.error(str(error)) from None
