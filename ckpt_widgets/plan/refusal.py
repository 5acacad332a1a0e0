"""Refusing a plan with problems, in words that list them."""

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.plan.engine.status import REFUSED
from ckpt_widgets.plan.plan import Plan

_MOST_LISTED = 12
_WAYS_THROUGH = {
    "missing": 'missing="skip" leaves missing keys out, and missing="target" takes the target\'s values.',
    "unexpected": 'unexpected="drop" leaves unexpected keys out, and unexpected="keep" keeps them.',
}


def refuse_problems(plan: Plan, allowed: set[str]) -> None:
    refused = [name for name in REFUSED if name not in allowed]
    if not (found := [name for name in refused if plan.counts[name]]):
        return
    lines = [f"The plan for {plan.planner.source.name} has problems, so nothing was converted."]
    for name in found:
        rows = [row for row in plan.folded if row.status == name]
        lines.append(f"{name} ({counted(plan.counts[name], 'key')}):")
        for row in rows[:_MOST_LISTED]:
            more = f" and {row.count - 3:,} more like them" if row.count > 3 else ""
            shapes = f"{list(row.shape or ())}, and the target has {list(row.target_shape or ())}. "
            detail = {"shape_mismatch": shapes, "collision": f"from {listed(plan.sources(row.rows[:1])[0])}. "}
            hint = "" if name in _WAYS_THROUGH else f": {detail.get(name, '')}{row.hint}"
            lines.append(f"  {', '.join(plan.keys(row.rows[:3]))}{more}{hint}")
        lines += [f"  and {sum(row.count for row in rows[_MOST_LISTED:]):,} more"] if rows[_MOST_LISTED:] else []
    lines += [notice.message for notice in plan.notices if notice.kind == "unmatched"][:_MOST_LISTED]
    lines += ["Mend the rules; .plan has every row.", *(_WAYS_THROUGH[name] for name in found if name in _WAYS_THROUGH)]
    raise CheckpointError("\n".join(lines))
