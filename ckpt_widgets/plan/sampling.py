"""A model of 100,000 keys is a few dozen templates, so its rules can be found on a copy with few layers and experts."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.plan.engine.sides import Side
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules import Formula

_FEWEST_KEYS = 3000
_KEPT = 11  # of a long run of numbers; a size that few real axes have
_LONG = 16


class _Thinning(NamedTuple):
    positions: list[int]  # of the keys to keep
    lengths: set[int]  # of the runs that were cut


def sampled(plan: Plan) -> Plan | None:
    """The plan of the first few of each long run of keys, or None where the model is small as it is."""
    source, target = plan._planner.source_side, plan._planner.target_side
    if not target or max(len(source.keys), len(target.keys)) < _FEWEST_KEYS:
        return None
    ours, theirs = _thinning(source), _thinning(target)
    if len(ours.positions) + len(theirs.positions) > (len(source.keys) + len(target.keys)) / 2:
        return None
    return plan.with_sides(_sample(source, ours, target, theirs), _sample(target, theirs, source, ours))


def carries_over(sample: Plan, full: Plan) -> bool:
    """Whether the rules do for the whole model what they do for its sample."""
    if any(full.counts[fault] for fault in ("error", "collision", "shape_mismatch")):
        return False
    if full.counts["missing"] != sample.counts["missing"]:
        return False
    # Spare layers at the end are no sign of a mistake, as long as no rule counts.
    counts_layers = any(rule.where or rule.has(Formula) for rule in sample.rules.values())
    return not counts_layers or _spare_families(full) <= _spare_families(sample)


def _spare_families(plan: Plan) -> set[str]:
    return {row.family for row in plan.folded if row.status == "unexpected"}


def _thinning(side: Side) -> _Thinning:
    numbers = np.array([int(spelling[:18]) for spelling in side.codes.spellings], np.int64)
    kept, lengths = [np.zeros(0, np.int64)], set()
    for group in side.groups:
        keep = np.ones(group.count, bool)
        for column in (numbers[codes] for codes in group.numbers if not isinstance(codes, int)):
            if len(values := np.unique(column)) > _LONG:
                keep &= column <= values[_KEPT - 1]
                lengths.add(len(values))
        kept.append(group.order[keep])
    return _Thinning(np.sort(np.concatenate(kept)).tolist(), lengths)


def _sample(side: Side, thinning: _Thinning, other: Side, other_thinning: _Thinning) -> Checkpoint:
    """A stack is cut as short as the run that the other side has in its place."""
    theirs = {spec.shape for spec in other.specs}
    records = {side.keys[at]: side.records[at] for at in thinning.positions if side.keys[at] not in side.implied}
    for key, record in records.items():
        shape = record.shape
        has_partner = shape in theirs or (len(shape) == 2 and shape[::-1] in theirs)
        if len(shape) > 1 and shape[0] in other_thinning.lengths and not has_partner:
            records[key] = record.narrow(0, 0, _KEPT)
    return Checkpoint(replace(side.checkpoint.contents, groups={side.checkpoint.group: records}))
