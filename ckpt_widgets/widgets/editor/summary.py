"""The editor as plain HTML, for where widgets do not run."""

from html import escape

from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.widgets.base.static import table_html

_MAX_ROWS = 20


def plan_html(rules: str, plan: Plan) -> str:
    counts = ", ".join(f"{count:,} {status.replace('_', ' ')}" for status, count in plan.counts.items() if count)
    rows = [
        (row.status, ", ".join(row.source_templates), row.template, row.count, row.shape, row.target_shape)
        for row in plan.folded[:_MAX_ROWS]
    ]
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    table = table_html(["Status", "Source", "New key", "Keys", "Shape", "Target shape"], cells)
    return (f"<pre>{escape(rules)}</pre>\n" if rules else "") + f"<p>{counts}</p>\n{table}"
