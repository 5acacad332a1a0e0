"""One row's way through the rules."""

from collections.abc import Sequence
from typing import NamedTuple

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.plan.engine.groups import HOOK_LINE, Group
from ckpt_widgets.plan.engine.sides import Side


class Stop(NamedTuple):
    """What a line left. Line 0 is the source, and -1 a hook; the shape is that of the first key."""

    line: int
    keys: tuple[str, ...]
    shape: Shape
    dtype: str


def trace(ends: Sequence[tuple[Group, int]], source: Side) -> list[Stop]:
    """`ends` are the groups and rows to go back from."""
    stops: dict[tuple[int, int], tuple[dict[str, None], Shape, str]] = {}
    waiting = list(ends)[::-1]
    while waiting:
        group, row = waiting.pop()
        if (origin := group.origin) is None:
            position = group.order[row]
            record = source.records[position]
            stops.setdefault((0, 0), ({}, record.shape, record.dtype))[0][source.keys[position]] = None
            continue
        if origin.line:
            moment = origin.line, group.depth if origin.line == HOOK_LINE else 0  # there are two hooks
            stops.setdefault(moment, ({}, *group.spec))[0][group.key(source.codes, row)] = None
        rows = [row] if origin.rows is None else origin.rows[row].tolist()
        waiting += list(zip(origin.inputs, rows, strict=True))[::-1]
    moments = sorted(stops, key=lambda moment: (moment[0] == HOOK_LINE, moment))
    return [Stop(moment[0], tuple(stops[moment][0]), *stops[moment][1:]) for moment in moments]
