"""Arithmetic on captures, and `where` conditions. Python's parser reads them; nothing of Python's runs them."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt_widgets.core.keys import is_number
from ckpt_widgets.rules.fields import QUOTED, Field, unquote
from ckpt_widgets.rules.ops.base import OpError, dtype_named

NUMBER, TEXT, SEGMENTS = "number", "text", "segments"  # the kinds of capture

Values = Mapping[str, Any]
_Evaluate = Callable[[Values], Any]

_MAX_LENGTH = 400
_MAX_DIGITS = 100
_TENSOR_NAMES = ("ndim", "shape", "dtype")
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in (items if isinstance(items, tuple) else (items,)),
    ast.NotIn: lambda item, items: item not in (items if isinstance(items, tuple) else (items,)),
}
_TO_PYTHON = re.compile(
    rf"(?P<quoted>{QUOTED})|(?P<equals>(?<![=!<>])=(?!=))|(?P<sizes>\b[0-9]+(?:[x×][0-9]+)+\b)|(?P<zeros>\b0+(?=[0-9]))"
    r"|(?P<gap>(?<=[\w\])\"'])(?<!\band)(?<!\bor)(?<!\bnot)\s+(?=[A-Za-z_]\w*(?:\[-?[0-9]+\])?\s*[=!<>]))"
    r"|(?P<torch>\btorch\.)|(?P<space>\s)"
)


@dataclass(frozen=True, eq=False)
class Expression:
    text: str
    captures: tuple[str, ...]  # those that it reads
    _evaluate: _Evaluate

    def holds(self, captured: Mapping[str, str], shape: tuple[int, ...], dtype: str) -> bool:
        try:
            return bool(self._value({"ndim": len(shape), "shape": shape, "dtype": dtype}, captured))
        except IndexError:  # shape[2] of a matrix
            return False

    def number(self, captured: Mapping[str, str]) -> int:
        result = self._value({}, captured)
        if not isinstance(result, int) or result < 0:
            raise OpError(f"{{{self.text}}} is negative for {self._stated(captured)}. Drop or exclude that key first.")
        if result >= 10**_MAX_DIGITS:
            raise OpError(f"{{{self.text}}} has more than {_MAX_DIGITS} digits.")
        return result

    def _value(self, tensor: Values, captured: Mapping[str, str]) -> Any:
        try:
            return self._evaluate({**tensor, **{name: _typed(captured[name]) for name in self.captures}})
        except ZeroDivisionError:
            raise OpError(f"{self.text} divides by zero for {self._stated(captured)}.") from None
        except TypeError:
            raise OpError(f"{self.text} needs whole numbers, but has {self._stated(captured)}.") from None

    def _stated(self, captured: Mapping[str, str]) -> str:
        return ", ".join(f"{name}={captured[name]}" for name in self.captures) or "every key"


def parse_arithmetic(field: Field, text: str, kinds: Mapping[str, str]) -> Expression:
    compiler = _Compiler(field, kinds, ())
    evaluate = compiler.value(_read(field, text))
    return Expression(text, tuple(compiler.used), evaluate)


def parse_condition(field: Field, kinds: Mapping[str, str]) -> Expression:
    compiler = _Compiler(field, kinds, _TENSOR_NAMES)
    evaluate = compiler.condition(_read(field, field.text))
    return Expression(field.text, tuple(compiler.used), evaluate)


def _typed(text: str) -> int | str:
    return int(text) if is_number(text) and len(text) <= _MAX_DIGITS else text


def _read(field: Field, text: str) -> ast.expr:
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


class _Compiler:
    def __init__(self, field: Field, kinds: Mapping[str, str], tensor_names: tuple[str, ...]) -> None:
        self._field, self._kinds, self._tensor_names = field, kinds, tensor_names
        self.used: dict[str, None] = {}

    def condition(self, node: ast.expr) -> _Evaluate:
        if isinstance(node, ast.BoolOp | ast.Tuple) and (
            parts := node.values if isinstance(node, ast.BoolOp) else node.elts
        ):
            tests = [self.condition(part) for part in parts]
            join = any if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.Or) else all
            return lambda values: join(test(values) for test in tests)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            test = self.condition(node.operand)
            return lambda values: not test(values)
        if isinstance(node, ast.Compare) and all(type(sign) in _COMPARISONS for sign in node.ops):
            sides = [node.left, *node.comparators]
            tests = [self._comparison(*each) for each in zip(sides, node.ops, sides[1:], strict=False)]
            return lambda values: all(test(values) for test in tests)
        raise self._field.error("where needs a comparison, such as ndim=2, shape=[8,4], dtype=float32 or i>=12.")

    def value(self, node: ast.expr, beside: str = NUMBER) -> _Evaluate:
        """`beside` is the kind of what the value is compared with: beside text or a dtype, a bare word is a word."""
        if isinstance(node, ast.Name) and self._kind(node):
            if node.id in self._kinds:
                self.used[node.id] = None
            return operator.itemgetter(node.id)
        if isinstance(node, ast.Name) and beside not in (NUMBER, "shape"):
            return self._word(node.id, beside)
        if isinstance(node, ast.Name):
            known = ", ".join([*self._kinds, *self._tensor_names]) or "nothing"
            raise self._field.error(f"The pattern does not capture {node.id}. Known here: {known}.")
        if isinstance(node, ast.Constant) and type(node.value) is int and beside != "dtype":
            return lambda _: node.value
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and self._tensor_names:
            return self._word(node.value, beside)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            negated = self.value(node.operand)
            return lambda values: -operator.index(negated(values))
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, combine, right = self.value(node.left), _ARITHMETIC[type(node.op)], self.value(node.right)
            return lambda values: combine(operator.index(left(values)), operator.index(right(values)))
        if isinstance(node, ast.Tuple | ast.List | ast.Set) and self._tensor_names:
            items = [self.value(item, beside) for item in node.elts]
            return lambda values: tuple(item(values) for item in items)
        if isinstance(node, ast.Subscript) and self._kind(node.value) == "shape":
            axis = self.value(node.slice)
            return lambda values: values["shape"][axis(values)]
        raise self._field.error(f"{ast.unparse(node)} is not allowed here. Use whole numbers and + - * // %.")

    def _comparison(self, first: ast.expr, sign: ast.cmpop, second: ast.expr) -> _Evaluate:
        kinds = self._kind(first) or NUMBER, self._kind(second) or NUMBER
        left, right, compare = self.value(first, kinds[1]), self.value(second, kinds[0]), _COMPARISONS[type(sign)]
        if kinds[0] == "shape" and isinstance(second, ast.Constant):  # shape=768, or shape=(768)
            return lambda values: compare(left(values), (right(values),))
        return lambda values: compare(left(values), right(values))

    def _kind(self, node: ast.expr) -> str:
        name = node.id if isinstance(node, ast.Name) else ""
        return self._kinds.get(name) or (name.replace("ndim", NUMBER) if name in self._tensor_names else "")

    def _word(self, word: str, beside: str) -> _Evaluate:
        try:
            constant = dtype_named(word) if beside == "dtype" else _typed(word)
        except OpError as error:
            raise self._field.error(str(error)) from None
        return lambda _: constant
