"""Refusing a plan with problems, in words that list them."""

from collections.abc import Sequence
from typing import NoReturn

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.plan.lints import Notice
from ckpt_widgets.plan.rows import FoldedRow

_MOST_ROWS, _MOST_KEYS = 12, 3
_WAYS_THROUGH = {
    "missing": 'missing="skip" leaves missing keys out, and missing="target" takes the target\'s values.',
    "unexpected": 'unexpected="drop" leaves unexpected keys out, and unexpected="keep" keeps them.',
}


def refuse_problems(name: str, statuses: list[str], folded: Sequence[FoldedRow], notices: list[Notice]) -> NoReturn:
    lines = [f"The plan for {name} has problems, so nothing was converted."]
    for status in statuses:
        rows = [row for row in folded if row.status == status]
        lines.append(f"{status} ({counted(sum(row.count for row in rows), 'key')}):")
        lines += (f"  {_problem(row)}" for row in rows[:_MOST_ROWS])
        if rest := rows[_MOST_ROWS:]:
            lines.append(f"  and {sum(row.count for row in rest):,} more")
    lines += [notice.message for notice in notices if notice.kind == "unmatched"][:_MOST_ROWS]
    lines.append("Fix the rules; .plan has every row.")
    lines += (_WAYS_THROUGH[status] for status in statuses if status in _WAYS_THROUGH)
    raise CheckpointError("\n".join(lines))


def refuse_incomplete(source: Checkpoint, way_through: str = "") -> None:
    """A source that lacks a shard would come out as a smaller model."""
    if gaps := source.contents.gaps:
        raise CheckpointError(f"{source.name} is not whole, so nothing was converted. {gaps[0]} {way_through}".strip())


def _problem(row: FoldedRow) -> str:
    keys = ", ".join(row.keys(slice(_MOST_KEYS)))
    if row.count > _MOST_KEYS:
        keys += f" and {row.count - _MOST_KEYS:,} more like them"
    if row.status == "shape_mismatch":
        return f"{keys}: {list(row.shape or ())}, and the target has {list(row.target_shape or ())}. {row.hint}"
    if row.status == "collision":
        return f"{keys}: from {listed(row.sources([0])[0])}. {row.hint}"
    return keys if row.status in _WAYS_THROUGH else f"{keys}: {row.hint}"
