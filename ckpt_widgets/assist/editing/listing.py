"""A plan as the editor lists it. All of it works on folded rows, so its cost does not grow with the keys."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ckpt_widgets.analysis.overlap import key_overlap, prefix_of, top_prefixes
from ckpt_widgets.assist.editing.lookup import template_of
from ckpt_widgets.assist.fixes.pairing import skeleton
from ckpt_widgets.assist.shapes import shape_fixes
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.plan.engine.columns import Rows
from ckpt_widgets.plan.plan import FoldedRow, Plan, Stop
from ckpt_widgets.plan.planner import Planner

_MAX_UNMATCHED_TEMPLATES = 60
_MAX_SOURCES = 4

_last_search: WeakKeyDictionary[FoldedRow, tuple[str, Rows]] = WeakKeyDictionary()  # so that scrolling costs nothing


@dataclass(frozen=True)
class Filter:
    status: str = ""
    search: str = ""
    line: int = 0  # only the rows that this line touches
    selection: np.ndarray | None = None  # a mask over the source's keys


def describe_sides(planner: Planner) -> dict[str, Any]:
    """Both sides before any rule: their sizes, commonest prefixes, and the keys that they share by name."""
    sides = {"source": planner.source, "target": planner.target}
    shared = 0 if planner.target is None else key_overlap(planner.source, planner.target).shared
    return {
        role: None
        if side is None
        else {"name": side.name, "keys": len(side), "shared": shared, "prefixes": list(map(vars, top_prefixes(side)))}
        for role, side in sides.items()
    }


def list_rows(plan: Plan, wanted: Filter, unfolded: Collection[str], start: int, stop: int) -> tuple[int, list[Any]]:
    """How many lines the table has, and those from `start` to `stop`. An unfolded row is followed by its keys."""
    shown: list[tuple[FoldedRow, int, dict[str, Any]]] = []
    total = 0
    for row in plan.folded:
        if wanted.status not in ("", row.status) or (wanted.line and wanted.line not in row.rules):
            continue
        members = _members(plan, row, wanted)
        if not len(members):
            continue
        name = f"{row.template} {row.status} {row.example}"
        is_open = len(members) > 1 and name in unfolded
        if start <= total < stop:
            folded = {"name": name, "label": row.template, "count": len(members), "isOpen": is_open}
            shown.append((row, members[0], folded | _listed(row.source_templates) if len(members) > 1 else {}))
        total += 1
        if is_open:
            in_view = members[max(start - total, 0) : max(stop - total, 0)]
            shown += [(row, member, {"isMember": True}) for member in in_view]
            total += len(members)
    ids = [member for _, member, _ in shown]
    lines = zip(shown, plan.keys(ids), plan.sources(ids), strict=True)
    return total, [key_line(row, key, sources) | rest for (row, _, rest), key, sources in lines]


def unmatched_by_prefix(plan: Plan, status: str, wanted: Filter) -> list[dict[str, Any]]:
    """The templates of one status under their prefixes, largest group first. `hidden` counts keys left unlisted."""
    counts: Counter[str] = Counter()
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    for row in plan.folded:
        if row.status == status and len(members := _members(plan, row, wanted)):
            key = row.example if len(members) == row.count else plan.keys(members[:1])[0]
            counts[prefix := prefix_of(template_of(row))] += len(members)
            templates, template = groups.setdefault(prefix, {}), template_of(row)
            if template in templates:
                templates[template].update(label=template, count=templates[template]["count"] + len(members))
            else:
                shape = row.target_shape if status == "missing" else row.shape
                label = template if len(members) > 1 else key
                templates[template] = {
                    "label": label,
                    "key": key,
                    "count": len(members),
                    "shape": shape,
                    "rules": row.rules,
                }
    listed = []
    room = _MAX_UNMATCHED_TEMPLATES
    for prefix, count in counts.most_common(_MAX_UNMATCHED_TEMPLATES):
        entries = [groups[prefix][template] for template in sorted(groups[prefix], key=natural_order)[: max(room, 1)]]
        room -= len(entries)
        hidden = count - sum(entry["count"] for entry in entries)
        listed.append({"prefix": prefix, "count": count, "entries": entries, "hidden": hidden})
    return listed


def key_line(row: FoldedRow, key: str, sources: Sequence[str]) -> dict[str, Any]:
    """The table's line for one key of a row."""
    fixes = () if row.shape is None or row.target_shape is None else shape_fixes(row.shape, row.target_shape)
    return _listed(sources) | {
        "label": key,
        "count": 1,
        "key": key,
        "source": sources[0] if sources else "",
        "shape": row.shape,
        "targetShape": row.target_shape,
        "dtype": row.dtype,
        "targetDtype": row.target_dtype,
        "status": row.status,
        "hint": row.hint,
        "fix": fixes[0].kind if fixes and row.status == "shape_mismatch" else "",
        "rules": row.rules,
    }


def stop_line(stop: Stop, rule: str) -> dict[str, Any]:
    """One step of a key's way through the rules."""
    keys = {"keys": stop.keys[:_MAX_SOURCES], "keyCount": len(stop.keys)}
    return keys | {"line": stop.line, "rule": rule, "shape": stop.shape, "dtype": stop.dtype}


def _listed(sources: Sequence[str]) -> dict[str, Any]:
    return {"sources": sources[:_MAX_SOURCES], "sourceCount": len(sources)}


def _members(plan: Plan, row: FoldedRow, wanted: Filter) -> Rows:
    members = _matching(plan, row, wanted.search)
    if wanted.selection is None or row.status == "missing":
        return members
    places = plan.places[members]
    return members[(places < len(wanted.selection)) & wanted.selection.take(places, mode="clip")]


def _matching(plan: Plan, row: FoldedRow, search: str) -> Rows:
    """The row's members whose key or source holds the text. Only a search for numbers looks at single keys."""
    if not search:
        return row.rows
    search, templates = search.lower(), [text.lower() for text in (row.template, *row.source_templates)]
    if any(search in template for template in templates):
        return row.rows
    if row.count == 1 or not any(skeleton(search) in skeleton(template) for template in templates):
        return row.rows[:0]
    if _last_search.get(row, ("",))[0] != search:
        named = zip(plan.keys(row.rows), plan.sources(row.rows), strict=True)
        _last_search[row] = search, row.rows[[search in "\n".join([key, *sources]).lower() for key, sources in named]]
    return _last_search[row][1]
