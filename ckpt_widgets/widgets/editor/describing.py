"""A plan's parts as the editor's messages, and as plain HTML for where widgets do not run."""

from dataclasses import replace
from html import escape

from ckpt_widgets.analysis.overlap import key_overlap, top_prefixes
from ckpt_widgets.assist.editing.listing import MOST_SOURCES
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.plan.plan import FITTING, Notice, Plan, Row
from ckpt_widgets.rules import RuleError, print_rule
from ckpt_widgets.rules.proposal import Proposal
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.editor.messages import Guess, Mistake, PlanNotice, Side, Step

_MAX_ROWS = 20


def sides(plan: Plan) -> tuple[Side, Side | None]:
    source, target = plan.source, plan.target
    if target is None:
        return Side(source.name, len(source), 0, top_prefixes(source)), None
    shared = key_overlap(source, target).shared
    first, second = (Side(side.name, len(side), shared, top_prefixes(side)) for side in (source, target))
    return first, second


def mistakes(error: CheckpointError | None) -> list[Mistake]:
    if isinstance(error, RuleError):
        return [Mistake(each.line, each.column, each.end_column, each.cause) for each in error.errors]
    if error and "pathlib.Path" in str(error):
        return [Mistake(1, 1, 1, "This looks like the name of a file. Press Load to read the rules in it.")]
    return [Mistake(1, 1, 1, str(error))] if error else []


def notice(found: Notice) -> PlanNotice:
    return PlanNotice(found.kind, name_controls(found.message), found.line, found.level, found.fix)


def guesses(plan: Plan, proven: frozenset[str]) -> list[Guess]:
    found = []
    for line, rule in plan.rules.items() if "check" in plan.text else ():
        if not rule.check:
            continue
        guess = Guess(
            line,
            rule.comment,
            "fits",
            Proposal("It is right", print_rule(replace(rule, check=False, comment="")), line),
        )
        rows = [row for row in plan.folded if line in row.rules and row.status != "dropped"]
        if any(row.status not in FITTING for row in rows):
            guess.state = "misfit"
        elif proven and rows and all(proven.issuperset(row.keys()) for row in rows):
            guess.state = "proven"
        found.append(guess)
    return found


def way(plan: Plan, row: Row) -> list[Step]:
    lines = plan.text.split("\n")
    return [
        Step(line, lines[line - 1].strip() if line > 0 else "", keys[:MOST_SOURCES], len(keys), shape, dtype)
        for line, keys, shape, dtype in row.trace()
    ]


def plan_html(rules: str, plan: Plan) -> str:
    counts = ", ".join(f"{count:,} {status.replace('_', ' ')}" for status, count in plan.counts.items() if count)
    rows = [
        (row.status, ", ".join(row.source_templates), row.template, row.count, row.shape, row.target_shape)
        for row in plan.folded[:_MAX_ROWS]
    ]
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    table = table_html(["Status", "Source", "New key", "Keys", "Shape", "Target shape"], cells)
    return (f"<pre>{escape(rules)}</pre>\n" if rules else "") + f"<p>{counts}</p>\n{table}"
