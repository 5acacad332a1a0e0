"""The op `quantize` on groups: each weight becomes its codes, its scales and, if packed, its shape."""

from collections.abc import Iterator

import numpy as np

from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.quantization.writing.encoding import Layout
from ckpt_widgets.model.quantization.writing.selection import reason_to_leave, tied_keys
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.matching import Hit, fault_on, renamed
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Spec
from ckpt_widgets.rules.ops.quantize import Quantize


def check_order(hits: list[Hit], rule: CompiledRule) -> None:
    """Codes and scales mean something only together, so nothing but a rename may follow `quantize`."""
    if any(isinstance(op, Quantize) for op in rule.ops[:-1]):
        raise rule.error("quantize must be the last op of its rule. Move it to the end.")
    if not rule.ops or (len(rule.ops) == 1 and isinstance(rule.ops[0], Quantize)):
        return
    if line := next(filter(None, (_quantized_on(hit.group) for hit in hits)), 0):
        raise rule.error(f"{rule.ops[0]} would change what line {line} has quantized. Move this rule above that one.")


def quantize(hits: list[Hit], op: Quantize, rule: CompiledRule, source: Side) -> Iterator[Group]:
    """The hits as the line leaves them. The new names decide what is a linear layer."""
    config, tied = config_of(source.checkpoint), tied_keys(source.checkpoint)
    is_tied = np.array([key in tied for key in source.keys], np.int64)
    for group in (each for hit in hits for each in renamed(hit, rule, source.codes)):
        if group.fault or group.is_dropped or group.is_pending or group.role.is_helper or _quantized_on(group):
            yield group
        elif group.role.scheme:
            cause = f"This weight is quantized already ({group.role.scheme}). Put dequantize before {op}."
            yield group.failing(fault_on(rule, cause))
        elif not group.count or reason_to_leave(group.key(source.codes), *group.spec, config):
            yield group
        else:
            ties = is_tied[group.order]
            for rows, is_left in group.by_outcome([False, True], ties) if ties.any() else [(group, False)]:
                if rows.count:
                    yield from [rows] if is_left else _parts(rows, op, rule.line)


def _parts(group: Group, op: Quantize, line: int) -> Iterator[Group]:
    assert group.origin is not None
    (before,) = group.origin.inputs  # the line's last step must be its rename
    before = before if group.origin.rows is None else before.take(group.origin.rows[:, 0])
    for name, part in Layout(op.scheme, *group.spec).parts.items():
        made = before.after(Quantize(op.scheme, name), Spec(part.shape, part.dtype), line)
        yield made.named(group.template + part.ending, group.numbers, line)


def _quantized_on(group: Group) -> int:
    return next((line for line, op in group.ops if isinstance(op, Quantize)), 0)
