"""Finding single keys in a folded plan, without spelling out more than one template's keys."""

from ckpt_widgets.assist.fixes.pairing import skeleton
from ckpt_widgets.core.keys import fold
from ckpt_widgets.plan.plan import FoldedRow, Plan


def template_of(row: FoldedRow) -> str:
    """The row's template, even where it has one key only."""
    return row.template if row.count > 1 else fold(row.example)


def find_row(plan: Plan, key: str, source: str) -> tuple[FoldedRow, int] | None:
    """The row that was clicked, in a plan that may have changed since: a source key outlasts every rename."""
    named = [(row, found) for row in plan.folded if (found := _member_named(plan, row, key)) is not None]
    for row, found in named:
        if not source or source in plan.sources([found])[0]:
            return row, found
    wanted = skeleton(source)
    for row in plan.folded if source else ():
        if any(skeleton(template) == wanted for template in row.source_templates):
            for members in (row.rows[:1], row.rows[1:]):
                for found, sources in zip(members, plan.sources(members), strict=True):
                    if source in sources:
                        return row, found
    return next(iter(named), None)


def neighbour(plan: Plan, row: FoldedRow, key: str) -> tuple[int, str] | None:
    """The place of the one segment in which a key of the row differs from `key`, and that key."""
    own, other = key.split("."), template_of(row).split(".")
    if len(own) != len(other):
        return None
    places = [
        place
        for place, (segment, template) in enumerate(zip(own, other, strict=True))
        if segment != template and not ("#" in template and skeleton(segment) == skeleton(template))
    ]
    if len(places) != 1:
        return None
    own[places[0]] = other[places[0]]
    return None if _member_named(plan, row, ".".join(own)) is None else (places[0], ".".join(own))


def _member_named(plan: Plan, row: FoldedRow, key: str) -> int | None:
    if row.example == key:
        return row.rows[0]
    if row.count == 1 or skeleton(row.example) != skeleton(key):
        return None
    keys = plan.keys(row.rows)
    return row.rows[keys.index(key)] if key in keys else None
