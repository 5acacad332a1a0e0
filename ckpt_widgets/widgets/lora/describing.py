"""A scan's parts as the Experts tab's messages."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.nonfinite import locate_nonfinite
from ckpt_widgets.lora import Fit, Note
from ckpt_widgets.lora.scanning.assumptions import layout_assumptions
from ckpt_widgets.lora.scanning.detail import Expert, as_stored, raw_values
from ckpt_widgets.lora.scanning.flags import FLAGS
from ckpt_widgets.lora.scanning.grid import METRICS, Grid
from ckpt_widgets.widgets.base import Page
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.lora.messages import (
    BadValues,
    FitSummary,
    GridRow,
    Pictures,
    RawRow,
    Scanned,
    Sentence,
    Written,
)
from ckpt_widgets.widgets.lora.reading import Reading

MOST_NOTES = _MOST_STOPS = 200
_LARGEST = float(np.finfo(np.float32).max)


def scanned(reading: Reading, written: dict[str, Written], *, has_scale: bool, is_outdated: bool) -> Scanned:
    scan, fit = reading.scan, reading.fit
    assumed = fit.assumptions if fit else layout_assumptions(scan.adapter)
    is_plain = scan.adapter.is_plain
    return {
        "ready": True,
        "notes": _notes(scan.findings),
        "layout": assumed,
        "grids": list(reading.grids),
        "metrics": {name: title for name, title in METRICS.items() if not is_plain or name != "effective_rank"},
        "is_plain": is_plain,
        "asks_scale": not is_plain and (has_scale or bool(scan.table["scale"].isna().any())),
        "fit": _summary_of(fit) if fit else None,
        "written": written,
        "is_outdated": is_outdated,
    }


def pictures(across: str, grid: Grid, matrix: str, keys: pd.Index | None, *, flagged_only: bool) -> Pictures:
    """Of the rows that hold one of `keys`, or of all rows for None."""
    shown = grid.flags.any(axis=1) | (not flagged_only)
    if keys is not None:
        is_chosen = np.append(grid.table["key"].isin(keys), False)
        shown &= np.any([is_chosen[places].any(axis=1) for places in grid.places.values()], axis=0)
    whole = {metric: grid.picture(metric, matrix) for metric in METRICS}
    return {
        "across": across,
        "rows": [
            GridRow(id=row, name=grid.rows[row], label=grid.labels[row]) for row in np.flatnonzero(shown).tolist()
        ],
        "columns": grid.columns,
        "flags": grid.flags[shown],
        "flag_names": FLAGS,
        "metrics": {
            metric: replace(each, values=each.values[shown].clip(-_LARGEST, _LARGEST).astype(np.float32))
            for metric, each in whole.items()
        },
    }


def raw_rows(experts: list[Expert], role: str, start: int, stop: int) -> Page[RawRow]:
    sides = [raw_values(each, role, start, stop) for each in experts]
    rows = [
        RawRow(
            index=index,
            indexed=[side.indexed[at] if at < len(side.indexed) else None for side in sides],
            stored=[side.stored[at] if at < len(side.stored) else None for side in sides],
        )
        for at, index in enumerate(max(sides, key=lambda side: len(side.indices)).indices)
    ]
    total = max((each.views[role].numel for each in experts if role in each.views), default=0)
    return Page(total, start, rows)


def bad_values(experts: list[Expert], role: str) -> BadValues:
    views = [as_stored(each, role) if role in each.views else None for each in experts]
    found = [None if view is None else locate_nonfinite(view) for view in views]
    shape = next((view.shape for view in views if view is not None), ())
    stops = [
        index
        for each, view in zip(found, views, strict=True)
        if each and view and view.shape == shape
        for index in each.stops(_MOST_STOPS)
    ]
    rows = sorted({int(np.ravel_multi_index(index, shape)) for index in stops})
    return {
        "sentences": [each.sentence if each and each.count else "" for each in found],
        "rows": rows,
        "shape": list(shape),
    }


def _summary_of(fit: Fit) -> FitSummary:
    return {
        "base": fit.base.checkpoint.name,
        "notes": _notes(fit.notes),
        "ok": fit.ok,
        "rule": fit.rule,
        "is_tied": bool(fit.tie_warning),
    }


def _notes(notes: list[Note]) -> list[Sentence]:
    shown = [Sentence(level=note.level, text=name_controls(note.text)) for note in notes[:MOST_NOTES]]
    if more := len(notes) - len(shown):
        shown.append(Sentence(level="info", text=f"{more:,} more are in .summary"))
    return shown
