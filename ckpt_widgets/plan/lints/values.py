"""Tensors of the right shape whose numbers may mean something else in the target."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.config import config_of
from ckpt_widgets.model.names.roles import is_norm_gain
from ckpt_widgets.plan.engine.building import Builder
from ckpt_widgets.plan.engine.groups import Group
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.engine.status import DTYPE_MISMATCH
from ckpt_widgets.plan.engine.table import Table
from ckpt_widgets.plan.lints.base import Notice, Result, added_ops
from ckpt_widgets.rules.ops.numeric import Add, Cast, holds_every_value

_SAMPLE, _MOST_TEMPLATES = 1024, 32
_SHARE_NEAR_ZERO = 0.75  # not all, since a model may mix two kinds of norm


def norm_offsets(table: Table, results: list[Result]) -> Iterator[Notice]:
    """Some norms multiply by their gain, others by 1 + gain. A fresh target shows which: its gains are 1 or 0.

    This is the one check that reads values: the start of a few vectors for each template, once.
    """
    target, samples = table.target, table.samples
    if target is None or _is_same_code(table.source, target):
        return
    found: dict[int, list[Group]] = {}
    for each in results:
        group = each.group
        if len(group.spec.shape) == 1 and each.target >= 0 and each.status >= DTYPE_MISMATCH:
            question = "gain offset", int(group.order[0]), each.target, tuple(op for _, op in group.ops)
            if question not in samples:
                samples[question] = 0 if each.is_hooked else _offset(table, group, target, each.target)
            if samples[question]:
                found.setdefault(samples[question], []).append(group)
    for offset, groups in found.items():
        ours, theirs, layer = (1, 0, "the target's") if offset < 0 else (0, 1, "the source's")
        for label, fix, members in added_ops(table, groups, Add(offset)):
            message = (
                f"{label}: the source's norm gains are near {ours} and the target's near {theirs}, so {layer} layer "
                f"probably adds 1 to them. If so, fix it with {fix.text if fix else Add(offset)}"
            )
            yield Notice("norm-offset", message, fix=fix, groups=members)


def _is_same_code(source: Side, target: Side) -> bool:
    model_type = config_of(source.checkpoint).model_type
    return bool(model_type) and model_type == config_of(target.checkpoint).model_type


def _offset(table: Table, group: Group, target: Side, position: int) -> int:
    key = target.keys[position]
    # A batch norm may start with gains of 0, and adds nothing to them.
    if not is_norm_gain(key) or key.rpartition(".")[0] + ".running_mean" in target.tensors:
        return 0
    try:
        theirs = _sample(target.records[position])
        if not (np.abs(theirs).max() < 0.1 or (theirs == 1).all()):
            return 0
        ours = _sample(Builder(table.source).records(group, np.zeros(1, np.int64))[0])
        if theirs[0] == 1:
            return int(_is_near_zero(ours) and _stores_offsets(table))
    except CheckpointError:  # there are no values, or they cannot be read now; the conversion will say so
        return 0
    return -int(ours.min() > 0 and ours.mean() > 0.5)


def _is_near_zero(gains: np.ndarray) -> bool:
    return bool(gains.min() <= 0 and abs(gains.mean()) < 0.25 and gains.std() < 0.3)


def _stores_offsets(table: Table) -> bool:
    """Training shrinks some gains to almost nothing, the first layers' above all. A convention shows in all of them."""
    source = table.source
    if "stores offsets" not in table.samples:
        vectors = [group for group in source.groups if len(group.spec.shape) == 1]
        gains = [group.order for group in vectors if is_norm_gain(source.keys[group.order[0]])][:_MOST_TEMPLATES]
        positions = {order[at] for order in gains for at in (0, len(order) // 2, -1)}
        samples = [_sample(source.records[position]) for position in positions]
        table.samples["stores offsets"] = sum(map(_is_near_zero, samples)) >= _SHARE_NEAR_ZERO * len(samples)
    return bool(table.samples["stores offsets"])


def _sample(record: TensorRecord) -> np.ndarray:
    start = record.narrow(0, 0, _SAMPLE)
    if not is_floating(record.dtype) or record.dtype.startswith("float4") or not record.numel:
        return np.full(1, np.nan)
    if record.dtype == "bfloat16":  # by its bits, which spares planning the import of ml_dtypes
        return (read_array(replace(start, dtype="uint16")).astype(np.uint32) << 16).view(np.float32).clip(-1e6, 1e6)
    return read_array(start).astype(np.float64).clip(-1e6, 1e6)


def integer_casts(table: Table, results: list[Result]) -> Iterator[Notice]:
    source, found = table.source, dict[int, list[Group]]()
    for group, _, _ in results:
        for line, op in group.ops:
            dtype = source.records[group.order[0]].dtype
            is_counter = "int" in dtype and source.keys[group.order[0]] not in source.checkpoint.quantized
            if isinstance(op, Cast) and is_counter and is_floating(op.dtype) and not holds_every_value(op.dtype, dtype):
                found.setdefault(line, []).append(group)
    for line, groups in found.items():
        names = listed(dict.fromkeys(group.label(table.codes) for group in groups))
        message = f"Line {line} casts integers to a floating type, which rounds large ones: {names}. Add a where."
        yield Notice("integer-cast", message, line, groups=tuple(groups))
