"""The ops that undo a line's ops."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.groups import Group, Origin
from ckpt_widgets.plan.engine.running import Step
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.rules import Rule
from ckpt_widgets.rules.ops.base import (
    Call,
    Copy,
    Cut,
    Dequantize,
    Drop,
    Join,
    NoInverseError,
    Op,
    OpError,
    Spec,
    TensorOp,
)
from ckpt_widgets.rules.ops.numeric import Arithmetic, Scale

_ONE_WAY = {
    Drop: "drop throws tensors away",
    Dequantize: "the scales cannot be taken out of a weight again",
    Call: "a Python function cannot be run backwards",
}


class Undo(NamedTuple):
    """For each key that the line was given, the position in `ops` and `shapes` of what leads back to it."""

    ids: np.ndarray
    ops: list[tuple[Op, ...]]
    shapes: list[tuple[int, ...]]  # of what the line made of it


def check_ops(rule: Rule) -> None:
    for position, op in enumerate(rule.ops):
        if type(op) in _ONE_WAY:
            raise NoInverseError(_ONE_WAY[type(op)])
        if isinstance(op, Copy) and position:
            raise NoInverseError("it changes the original as well as the copy. Give those ops a line of their own")


def undo_ops(step: Step, size: int) -> Undo:
    undo = Undo(np.zeros(size, np.int64), [], [])
    is_copy = step.rule.tree.has(Copy)
    for group in step.groups:
        if group.lines:
            ops: list[Op] = (
                [Drop()] if is_copy else [_inverse(origin) for origin in _op_steps(group, every_input=False)]
            )
            undo.ids[group.sources(np.arange(group.count))] = len(undo.ops)
            undo.ops.append(tuple(ops))
            undo.shapes.append(group.spec.shape)
    return undo


def _op_steps(group: Group, *, every_input: bool) -> Iterator[Origin]:
    """The ops of the group's last line, from the last to the first."""
    waiting = list(group.origin.inputs if group.origin else ())
    while waiting:
        if (origin := waiting.pop().origin) and origin.op:
            yield origin
            waiting += dict.fromkeys(origin.inputs) if every_input else origin.inputs[:1]


def _inverse(origin: Origin) -> Op:
    op = origin.op
    if isinstance(op, Join):
        return op.inverse([group.spec for group in origin.inputs])
    assert isinstance(op, Cut | TensorOp)
    return op.inverse() if isinstance(op, Cut) else op.inverse(origin.inputs[0].spec)


def check_values(step: Step, source: Side) -> None:
    """`add` and `scale` round, so whether they can be undone depends on the values."""
    if not step.rule.tree.has(Arithmetic) or step.rule.tree.has(Copy):
        return
    made = [group for group in step.groups if group.origin and group.origin.line == step.rule.line]
    inputs = {(o.op, o.inputs[0]): None for group in made for o in _op_steps(group, every_input=True)}
    for op, group in inputs:
        if isinstance(op, Arithmetic):
            back = op.inverse(group.spec)
            assert isinstance(back, Arithmetic)
            for row, record in enumerate(Builder(source).records(group, np.arange(group.count))):
                if not _returns(record, op, back):
                    key = group.key(source.codes, row)
                    raise NoInverseError(f"{op} rounds the values of {key}, so {back} would not give back every bit")


def _returns(record: TensorRecord, op: Arithmetic, back: Arithmetic) -> bool:
    try:
        back.plan(Spec.of(record))
        if record.blob is None:
            return isinstance(op, Scale) and abs(math.frexp(op.number)[0]) == 0.5
        with np.errstate(all="ignore"):
            blocks = iter_blocks(record.in_storage_order())
            return all(np.array_equal(as_bytes(back.compute(op.compute(each))), as_bytes(each)) for each in blocks)
    except OpError:
        return False
