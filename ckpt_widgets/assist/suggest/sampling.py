"""A model of 100,000 keys is a few dozen templates, so its rules can be found on a copy with few layers and experts."""

from dataclasses import replace

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.keys import fold
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.plan.planner import Planner

_FEWEST_KEYS = 3000
_KEPT = 11  # of a long run of numbers; a size that few real axes have
_LONG = 16


def miniature(planner: Planner) -> Planner | None:
    """The planner of the first few of each long run of keys, or None where the model is small as it is."""
    if not planner.target_side or max(len(planner.source), len(planner.target_side.keys)) < _FEWEST_KEYS:
        return None
    sides = planner.source_side, planner.target_side
    thinned = [_thinned(side) for side in sides]
    if sum(len(rows) for rows, _ in thinned) > sum(len(side.keys) for side in sides) / 2:
        return None
    checkpoints = []
    for side, other, (rows, _), (_, lengths) in zip(sides, sides[::-1], thinned, thinned[::-1], strict=True):
        theirs = {spec.shape for spec in other.specs}
        records = {side.keys[row]: side.records[row] for row in rows if side.keys[row] not in side.implied}
        for key, record in records.items():
            is_stack = any((record.shape[0] == length) for length in lengths if len(record.shape) > 1)
            if is_stack and record.shape not in theirs and (len(record.shape) > 2 or record.shape[::-1] not in theirs):
                records[key] = record.narrow(0, 0, _KEPT)
        checkpoints.append(Checkpoint(replace(side.checkpoint.contents, groups={side.checkpoint.group: records})))
    small = Planner(checkpoints[0], checkpoints[1], planner.hooks)
    small.source_object, small.target_object = planner.source_object, planner.target_object
    return small


def carries_over(small: Plan, full: Plan) -> bool:
    """Whether the rules do for the whole model what they do for its miniature."""
    if any(full.counts[fault] for fault in ("error", "collision", "shape_mismatch")):
        return False
    if full.counts["missing"] != small.counts["missing"]:
        return False
    # Spare layers at the end are no sign of a mistake, as long as no rule counts.
    counts_layers = any(step.rule.conditions or _has_arithmetic(step.rule.text) for step in small.steps)
    spare = [{fold(row.example) for row in plan.folded if row.status == "unexpected"} for plan in (small, full)]
    return spare[1] <= spare[0] or not counts_layers


def _has_arithmetic(rule: str) -> bool:
    return any(set(braces.partition("}")[0]) & set("+-*/%") for braces in rule.split("{")[1:])


def _thinned(side: Side) -> tuple[list[int], set[int]]:
    """The positions of the keys to keep, and the lengths of the runs that were cut."""
    numbers = np.array([int(spelling[:18]) for spelling in side.codes.spellings], np.int64)
    kept, lengths = [np.zeros(0, np.int64)], set()
    for group in side.groups:
        keep = np.ones(group.count, bool)
        for column in (numbers[codes] for codes in group.numbers if not isinstance(codes, int)):
            if len(values := np.unique(column)) > _LONG:
                keep &= column <= values[_KEPT - 1]
                lengths.add(len(values))
        kept.append(group.order[keep])
    return np.sort(np.concatenate(kept)).tolist(), lengths
