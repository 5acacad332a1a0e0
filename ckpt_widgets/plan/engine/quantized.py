"""Keeping a quantized weight and its scales together."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.model.quantization.weight import is_essential
from ckpt_widgets.plan.engine.groups import PLAIN, Group, Origin
from ckpt_widgets.plan.engine.matching import Hit, fault_on
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.hooks import Fault
from ckpt_widgets.rules.compiled import CompiledRule
from ckpt_widgets.rules.ops.base import Dequantize, OpError, Spec, TensorOp
from ckpt_widgets.rules.ops.numeric import Elementwise
from ckpt_widgets.rules.ops.parts import Concat

_ONE_BLOCK = (128, 128)  # such a weight has one scale even where scales are for blocks


def check_op(group: Group, op: TensorOp) -> None:
    if group.role.scheme and isinstance(op, Elementwise) and op.changes(group.spec):
        raise OpError(
            f"{op} would change the stored numbers of a quantized ({group.role.scheme}) weight without its scales. "
            "Put dequantize before it, or exclude the weight with where."
        )


def dequantize(hits: list[Hit], rest: list[Group], rule: CompiledRule, source: Side) -> tuple[list[Hit], list[Group]]:
    """The hits with their weights dequantized, and both lists without the helpers that went into them."""
    changed_helpers = np.zeros(len(source.keys), bool)
    for group in [*rest, *(hit.group for hit in hits)]:
        if group.role.is_helper and group.ops:
            changed_helpers[group.sources(np.arange(group.count))] = True
    used, results = np.zeros(len(source.keys), bool), []
    for group, match in hits:
        if group.role.scheme and not group.fault:
            helpers = source.helpers[group.order, : len(group.role.helper_roles)]
            if cause := _obstacle(group, source, bool(changed_helpers[helpers].any())):
                group = group.failing(fault_on(rule, cause))
            else:
                used[helpers] = True
                group = _dequantized(group, helpers, rule, source)
        results.append(Hit(group, match))
    hits = [Hit(kept, match) for group, match in results for kept in _unused(group, used)]
    # A copy leaves the quantized original behind, which still needs them.
    for group in rest:
        if group.role.scheme and not group.is_dropped:
            used[source.helpers[group.order, : len(group.role.helper_roles)]] = False
    return hits, [kept for group in rest for kept in _unused(group, used)]


def _obstacle(group: Group, source: Side, has_changed_helpers: bool) -> str:
    if group.ops or has_changed_helpers:
        return "dequantize must come before any other op on the weight or its scales. Move it up."
    weights = (source.checkpoint.quantized[source.keys[position]] for position in group.order.tolist())
    return next((weight.refusal for weight in weights if weight.refusal), "")


def _dequantized(group: Group, helpers: np.ndarray, rule: CompiledRule, source: Side) -> Group:
    result = group.after(Dequantize(), Spec(group.role.dense_shape or (), "float32"), rule.line)
    inputs = (group, *[_every_key(len(source.keys))] * helpers.shape[1])
    origin = Origin(inputs, np.column_stack([np.arange(group.count), helpers]), Dequantize())
    return replace(result, origin=origin, role=PLAIN)


@lru_cache(maxsize=4)
def _every_key(count: int) -> Group:
    """Stands for the whole source, where only positions matter."""
    return Group("", (), Spec((), ""), np.arange(count))


def _unused(group: Group, used: np.ndarray) -> Iterator[Group]:
    if not group.role.is_helper:
        yield group
    elif len(rows := np.flatnonzero(~used[group.order])):
        yield group.only(rows)


def kept_helpers(groups: list[Group], source: Side) -> tuple[np.ndarray, np.ndarray]:
    """For each source key that is a helper, the position of a group that keeps it (or -1), and its row there."""
    landing, rows = np.full(len(source.keys), -1), np.zeros(len(source.keys), np.int64)
    for position, group in enumerate(groups):
        if group.role.is_helper and not group.is_dropped:
            sources = group.sources(np.arange(group.count))
            landing[sources], rows[sources] = position, np.arange(group.count)[:, None]
    return landing, rows


def essential_helpers(group: Group, source: Side) -> np.ndarray:
    """[row, source, role]: the essential helpers of the weights that each row is made from."""
    roles = [position for position, role in enumerate(group.role.helper_roles) if is_essential(role)]
    return source.helpers[group.sources(np.arange(group.count))][:, :, roles]


def with_parted_weights_failing(groups: list[Group], source: Side) -> list[Group]:
    if not source.checkpoint.quantized:
        return groups
    landing, checked = kept_helpers(groups, source)[0], list[Group]()
    for group in groups:
        if not group.role.scheme or group.is_dropped or group.fault:
            checked.append(group)
            continue
        if cause := _joins_whole_scales(group, source):
            checked.append(group.failing(Fault(cause)))
            continue
        is_parted = (landing[essential_helpers(group, source)] < 0).any(axis=(1, 2))
        fault = Fault(
            f"This weight is quantized ({group.role.scheme}), and its scales are dropped. Keep them, or dequantize it."
        )
        parts = group.by_outcome([False, True], is_parted.astype(np.int64)) if is_parted.any() else [(group, False)]
        checked += [part.failing(fault) if is_at_fault else part for part, is_at_fault in parts if part.count]
    return checked


def _joins_whole_scales(group: Group, source: Side) -> str:
    """One scale for each part would become a few scales for the whole, which a reader spreads over equal shares."""
    if not group.count or not any(isinstance(op, Concat) for _, op in group.ops):
        return ""
    for position in group.sources(np.arange(1))[0].tolist():
        key = source.keys[position]
        weight = source.checkpoint.quantized.get(key)
        if weight is None or weight.shape == _ONE_BLOCK:
            continue
        if single := [name for name in weight.essential_keys if source.tensors[name].numel == 1]:
            return (
                f"{key} is quantized ({weight.scheme}) with one number for all of it, {single[0]}, so concat would "
                "give the joined weight scales of another meaning. Put dequantize before it."
            )
    return ""
