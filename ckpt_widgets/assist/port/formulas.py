"""A formula says how ops make one tensor from the source's."""

from collections.abc import Mapping
from dataclasses import dataclass

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.rules.ops.base import Cut, Join, Op, TensorOp


@dataclass(frozen=True)
class Stored:
    key: str


@dataclass(frozen=True)
class Filled:
    """A key of the target, once its own formula has filled it."""

    key: str


@dataclass(frozen=True)
class Applied:
    op: Op
    inputs: tuple["Formula", ...]
    part: int = 0  # of a cut
    parts: int = 1


Formula = Stored | Filled | Applied


def then(formula: Formula, *ops: Op) -> Formula:
    for op in ops:
        formula = Applied(op, (formula,))
    return formula


def evaluate(formula: Formula, source: Mapping[str, TensorRecord]) -> TensorRecord:
    if not isinstance(formula, Applied):
        return source[formula.key]
    op, inputs = formula.op, [evaluate(each, source) for each in formula.inputs]
    if isinstance(op, Join):
        return op.apply(inputs)
    if isinstance(op, Cut):
        return op.apply(inputs[0], formula.part, formula.parts)
    assert isinstance(op, TensorOp)
    return op.apply(inputs[0])


def keys_in(formula: Formula) -> list[str]:
    """The source keys that it reads."""
    if isinstance(formula, Applied):
        return [key for each in formula.inputs for key in keys_in(each)]
    return [formula.key] if isinstance(formula, Stored) else []
