"""The values of formulas and conditions."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from ckpt_widgets.core.keys import is_number
from ckpt_widgets.rules.ops.base import OpError, Spec
from ckpt_widgets.rules.printer import print_condition, print_value
from ckpt_widgets.rules.tree import (
    NDIM,
    And,
    Capture,
    Compare,
    Condition,
    Formula,
    Not,
    Property,
    Size,
    Value,
    captures_in,
)

_MAX_DIGITS = 100
_NO_TENSOR = Spec((), "")
_SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda item, items: item in (items if isinstance(items, tuple) else (items,)),
    "not in": lambda item, items: item not in (items if isinstance(items, tuple) else (items,)),
}

Captured = Mapping[str, str | int]


def typed(text: str | int) -> int | str:
    return int(text) if isinstance(text, str) and is_number(text) and len(text) <= _MAX_DIGITS else text


def compute(formula: Value, captured: Captured) -> int:
    """The number that goes into a key. Raises `OpError` where there is none."""
    try:
        result = operator.index(_value(formula, captured, _NO_TENSOR))
    except (ZeroDivisionError, TypeError) as error:
        raise _failure(error, print_value(formula), _stated(formula, captured)) from None
    if result < 0:
        stated = _stated(formula, captured)
        raise OpError(f"{{{print_value(formula)}}} is negative for {stated}. Drop or exclude that key first.")
    if result >= 10**_MAX_DIGITS:
        raise OpError(f"{{{print_value(formula)}}} has more than {_MAX_DIGITS} digits.")
    return result


def holds(condition: Condition, captured: Captured, tensor: Spec) -> bool:
    try:
        return _holds(condition, captured, tensor)
    except IndexError:  # shape[2] of a matrix
        return False
    except (ZeroDivisionError, TypeError) as error:
        raise _failure(error, print_condition(condition), _stated(condition, captured)) from None


def _holds(condition: Condition, captured: Captured, tensor: Spec) -> bool:
    if isinstance(condition, Compare):
        left, right = _value(condition.left, captured, tensor), _value(condition.right, captured, tensor)
        return bool(_SIGNS[condition.sign](left, right))
    if isinstance(condition, Not):
        return not _holds(condition.condition, captured, tensor)
    join = all if isinstance(condition, And) else any
    return join(_holds(each, captured, tensor) for each in condition.conditions)


def _value(value: Value, captured: Captured, tensor: Spec) -> Any:
    if isinstance(value, Capture):
        return typed(captured[value.name])
    if isinstance(value, Formula):
        left, right = _value(value.left, captured, tensor), _value(value.right, captured, tensor)
        return _SIGNS[value.sign](operator.index(left), operator.index(right))
    if isinstance(value, Property):
        return len(tensor.shape) if value == NDIM else getattr(tensor, value.name)
    if isinstance(value, Size):
        return tensor.shape[_value(value.axis, captured, tensor)]
    if isinstance(value, tuple):
        return tuple(_value(item, captured, tensor) for item in value)
    return value


def _failure(error: Exception, text: str, stated: str) -> OpError:
    if isinstance(error, ZeroDivisionError):
        return OpError(f"{text} divides by zero for {stated}.")
    return OpError(f"{text} needs whole numbers, but has {stated}.")


def _stated(node: object, captured: Captured) -> str:
    return ", ".join(f"{each.name}={captured[each.name]}" for each in captures_in(node)) or "every key"
