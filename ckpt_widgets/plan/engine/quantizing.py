"""The op `quantize` on groups: each weight becomes its codes, its scales and, if packed, its shape."""

from collections.abc import Iterator

import numpy as np

from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.quantization.plain import with_plain_ending
from ckpt_widgets.model.quantization.writing.encoding import Layout
from ckpt_widgets.model.quantization.writing.selection import reason_to_leave, tied_keys
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.matching import Hit, fault_on, renamed
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Dequantize, Spec
from ckpt_widgets.rules.ops.layout import Permute, Transpose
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
        elif group.count:
            ties = is_tied[group.order]
            for rows, is_left in group.by_outcome([False, True], ties) if ties.any() else [(group, False)]:
                if not rows.count:
                    continue
                plain = _as_plain_weight(rows, source, rule.line)
                is_left = is_left or bool(reason_to_leave(plain.key(source.codes), *plain.spec, config))
                yield from [rows] if is_left else _parts(plain, op, rule.line)


def _as_plain_weight(group: Group, source: Side, line: int) -> Group:
    """`dequantize` keeps a packed weight's key and orientation, but a new scheme starts from the plain model's."""
    ops = [op for _, op in group.ops]
    if not any(isinstance(op, Dequantize) for op in ops):
        return group
    stored_key = source.keys[group.order[0]]
    weight = source.checkpoint.quantized.get(stored_key)
    template = weight and with_plain_ending(group.template, stored_key, weight)
    if not weight or not template:
        return group
    before = _before_rename(group)
    if weight.is_transposed and not any(isinstance(op, Transpose | Permute) for op in ops):
        before = before.after(Transpose(), Transpose().plan(before.spec), line)
    return before.named(template, group.numbers, line)


def _before_rename(group: Group) -> Group:
    assert group.origin is not None
    (before,) = group.origin.inputs  # the line's last step must be its rename
    return before if group.origin.rows is None else before.take(group.origin.rows[:, 0])


def _parts(group: Group, op: Quantize, line: int) -> Iterator[Group]:
    before = _before_rename(group)
    for name, part in Layout(op.scheme, *group.spec).parts.items():
        made = before.after(Quantize(op.scheme, name), Spec(part.shape, part.dtype), line)
        yield made.named(group.template + part.ending, group.numbers, line)


def _quantized_on(group: Group) -> int:
    return next((line for line, op in group.ops if isinstance(op, Quantize)), 0)
