"""Quantized weights that the rules put out of step with their scales."""

from collections.abc import Iterator
from fractions import Fraction
from math import prod

import numpy as np

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.quantized import essential_helpers, kept_helpers
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.hooks import Hooked
from ckpt_widgets.plan.lints.base import Notice, Result
from ckpt_widgets.rules.ops.base import Dequantize, Join, Op
from ckpt_widgets.rules.ops.layout import Permute, Reshape, Squeeze, Transpose, Unsqueeze
from ckpt_widgets.rules.ops.numeric import Elementwise
from ckpt_widgets.rules.ops.parts import Concat, Split, Stack, Unstack
from ckpt_widgets.rules.ops.quantize import Quantize
from ckpt_widgets.rules.patterns import SLOT

_Landing = tuple[list[Group], np.ndarray, np.ndarray]  # groups, and for each source key the group and row that keep it
_TILED_OR_ROTATED = ("mxfp8", "int8-convrot")


def parted_scales(table: Table, results: list[Result]) -> Iterator[Notice]:
    source, verdict = table.source, table.verdict
    if not (weights := [each for each in results if each.group.role.scheme]):
        return
    landings = list(_landings(verdict.groups, source))
    found: dict[str, list[Group]] = {}
    for weight in weights:
        if _outgrows_description(weight.group, source):
            found.setdefault("has its shape changed, which the tensor that describes it does not follow", []).append(
                weight.group
            )
            continue
        for helpers in essential_helpers(weight.group, source)[:, 0].T:
            if cause := _unmatched(source, weight, helpers, landings):
                found.setdefault(cause, []).append(weight.group)
    for cause, groups in found.items():
        names = listed(dict.fromkeys(group.label(table.codes) for group in groups))
        message = f"{names}: this quantized weight {cause}. Dequantize it first, or keep the two in step."
        yield Notice("quantized", message, groups=tuple(dict.fromkeys(groups)))


def idle_rules(table: Table, results: list[Result]) -> Iterator[Notice]:
    """`quantize` and `dequantize` pass over what they cannot change, which may be all that the user meant."""
    for step in table.steps:
        line, ops = step.rule.line, step.rule.ops
        if not any(isinstance(op, Quantize | Dequantize) for op in ops):
            continue
        met = [group for group in step.groups if line in group.lines and not group.is_dropped]
        if not met or any(group.fault or group.is_pending for group in met):
            continue
        if isinstance(ops[-1], Quantize):
            if not any(isinstance(op, Quantize) for group in met for _, op in group.ops):
                message = (
                    f"Line {line} quantizes nothing. It changes only the matrices of linear layers, and no vectors, "
                    "embeddings, tied weights, routers, convolutions or GPT-2's Conv1D."
                )
                yield Notice("quantized", message, line)
        elif bare := [group for group in met if _is_bare_float8(group, table.source)]:
            names = listed(dict.fromkeys(group.label(table.codes) for group in bare))
            message = (
                f"Line {line} finds no scale for {names}, and does not change those float8 values. If they were "
                "only cast, use dtype= or cast. If they have scales, first export them under the keys KEY_scale."
            )
            yield Notice("quantized", message, line, groups=tuple(bare))


def _is_bare_float8(group: Group, source: Side) -> bool:
    is_matrix = len(group.spec.shape) > 1 and not group.role.is_helper and not group.role.scheme
    if not is_matrix or not group.count or any(isinstance(op, Dequantize) for _, op in group.ops):
        return False
    return source.records[group.order[0]].dtype.startswith("float8")


def _outgrows_description(weight: Group, source: Side) -> bool:
    """Whether a helper states the weight's shape or format as text or numbers, which an op can only spoil."""
    if not any(role.startswith(("shape", "descriptor", "quant_state")) for role in weight.role.helper_roles):
        return False
    return weight.spec.shape != source.records[weight.order[0]].shape


def _landings(groups: list[Group], source: Side) -> Iterator[_Landing]:
    """Where the helpers end up. One that is split or copied ends up in several places, each in a landing of its own."""
    groups = [group for group in groups if group.role.is_helper and not group.is_dropped and group.count]
    while groups:
        numbers, rows = kept_helpers(groups, source)
        yield groups, numbers, rows
        is_listed = np.bincount(numbers + 1, minlength=len(groups) + 1)[1:] > 0
        groups = [group for group, done in zip(groups, is_listed, strict=True) if not done]


def _unmatched(source: Side, weight: Result, helpers: np.ndarray, landings: list[_Landing]) -> str:
    """Why some row of a weight has no part or copy of its helper that is still in step with it, if that is so."""
    waiting, causes = np.ones(len(helpers), bool), []
    for groups, numbers, rows in landings:
        places = np.where(waiting, numbers[helpers], -1)
        for number in np.flatnonzero(np.bincount(places + 1)[1:]).tolist():
            own = np.flatnonzero(places == number)
            if cause := _parting(source, weight, own, groups[number], rows[helpers[own]]):
                causes.append(cause)
            else:
                waiting[own] = False
    return causes[0] if causes and waiting.any() else ""


def _parting(source: Side, result: Result, rows: np.ndarray, helper: Group, helper_rows: np.ndarray) -> str:
    """How the weight's rows and those of a helper have come apart, if they have."""
    weight = result.group
    old_weight, old_helper = (source.records[each.order[0]] for each in (weight, helper))
    if result.is_hooked and (weight.spec.dtype != old_weight.dtype or weight.spec.shape != old_weight.shape):
        return "is cast or reshaped by a hook, without its scales being folded in"
    moves = [[type(op) for _, op in each.ops if not isinstance(op, Elementwise | Hooked)] for each in (weight, helper)]
    if moves[0] != moves[1] and (old_helper.numel > 1 or any(issubclass(op, Join) for op in moves[0])):
        return "and its scales go through different ops, so they may no longer line up"
    if old_helper.numel > 1 and (op := _misaligning(weight, helper, old_weight, old_helper)):
        return f"is packed or scaled in blocks, which {op.word} does not keep in line with its scales"
    was_stem = source.keys[helper.order[helper_rows[0]]].startswith(source.keys[weight.order[rows[0]]])
    # A target that has the weight's key settles what the scales are called; it cannot settle whose they are.
    stem = weight.template if was_stem and result.target < 0 else "".join(weight.template.rpartition(".")[:2])
    slots = range(stem.count(SLOT))
    if not helper.template.startswith(stem) or not all(
        np.array_equal(
            np.broadcast_to(weight.numbers[slot], weight.count)[rows],
            np.broadcast_to(helper.numbers[slot], helper.count)[helper_rows],
        )
        for slot in slots
    ):
        return "is renamed apart from its scales"
    return ""


def _misaligning(weight: Group, helper: Group, old_weight: TensorRecord, old_helper: TensorRecord) -> Op | None:
    """The first op after which a scale may cover other elements, though it was run on the scales too."""
    keeps_ratio = prod(weight.spec.shape) * old_helper.numel == prod(helper.spec.shape) * old_weight.numel
    helper_ops = [op for _, op in helper.ops]
    for _, op in weight.ops:
        if isinstance(op, Stack | Unstack | Squeeze | Unsqueeze | Elementwise | Hooked):
            continue
        if isinstance(op, Transpose | Permute):
            is_safe = weight.role.scheme in ("float8", "int8") and op in helper_ops
        elif isinstance(op, Split | Concat) and (op.groups or 1) == 1:
            is_safe = keeps_ratio and _joins_evenly(weight, helper) and weight.role.scheme not in _TILED_OR_ROTATED
        else:  # it moves single rows, so each needs a scale of its own
            axis = getattr(op, "axis", 0)
            has_own = old_weight.shape[axis:][:1] == old_helper.shape[axis:][:1]
            is_safe = has_own and keeps_ratio and not isinstance(op, Reshape) and op in helper_ops
        if not is_safe:
            return op
    return None


def _joins_evenly(weight: Group, helper: Group) -> bool:
    """Whether a scale covers as many elements in each part of a concat as in the others."""
    sizes = zip(_joined_sizes(weight), _joined_sizes(helper), strict=False)
    return len({Fraction(values, scales) for values, scales in sizes if scales}) <= 1


def _joined_sizes(group: Group) -> list[int]:
    while group.origin is not None and not isinstance(group.origin.op, Concat):
        group = group.origin.inputs[0]
    return [prod(part.spec.shape) for part in group.origin.inputs] if group.origin else []
