"""The heatmap's half in the kernel, as a tab of the explorer or alone."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from html import escape
from typing import Any

import numpy as np
import traitlets

from ckpt_widgets.analysis.nonfinite import locate_nonfinite
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.lora import (
    ExpertScan,
    Fit,
    Layout,
    Note,
    fit_adapter,
    has_experts,
    is_adapter,
    scan_experts,
)
from ckpt_widgets.lora.merging.merge import read_renamed
from ckpt_widgets.lora.reading.layout import CHOICES
from ckpt_widgets.lora.reading.modules import ERROR
from ckpt_widgets.lora.scanning.assumptions import layout_assumptions
from ckpt_widgets.lora.scanning.detail import Detail, Expert, as_stored, describe_expert, expert_at, raw_values
from ckpt_widgets.lora.scanning.flags import FLAGS, UNTRAINED
from ckpt_widgets.lora.scanning.grid import MATRICES, METRICS, Grid, grids
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.widgets.base import Page, Panel, Tone, answers
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.scope import Scope
from ckpt_widgets.widgets.lora.messages import (
    BadValues,
    FitSummary,
    GridRow,
    Pictures,
    RawRow,
    Scanned,
    Sentence,
    Waiting,
    Written,
)
from ckpt_widgets.widgets.lora.writing import save_repaired, write_or_ask

# Up to these, a scan is over before a progress bar could show; past the last, it waits to be asked.
_INSTANT_TENSORS, _INSTANT_BYTES, _UNASKED_BYTES = 1000, 32 * 10**6, 4 * 10**9
_FIRST_SCREEN_CELLS = 3000
_LARGEST = float(np.finfo(np.float32).max)
_MOST_NOTES = _MOST_STOPS = 200
_READING = ("order", "orientation", "shared", "experts", "scale", "adapter_rules", "adapter_untie")


class LoraSettings(traitlets.HasTraits):
    """What the user chooses, in Python or in the browser."""

    metric = traitlets.Enum(list(METRICS), "norm").tag(sync=True)
    matrix = traitlets.Enum(MATRICES, "BA").tag(sync=True)
    order = traitlets.Enum(["auto", *CHOICES["order"]], "auto").tag(sync=True)
    orientation = traitlets.Enum(["auto", *CHOICES["orientation"]], "auto").tag(sync=True)
    shared = traitlets.Enum(["auto", *CHOICES["shared"]], "auto").tag(sync=True)
    experts = traitlets.Int(None, min=1, allow_none=True).tag(sync=True)
    scale = traitlets.Float(None, allow_none=True).tag(sync=True)
    adapter_rules = traitlets.Unicode().tag(sync=True)
    adapter_untie = traitlets.Bool(False).tag(sync=True)


SETTINGS = tuple(LoraSettings.class_trait_names())


@dataclass(frozen=True)
class Reading:
    """All that follows from the file and one choice of layout."""

    scan: ExpertScan
    grids: dict[str, Grid]
    fit: Fit | None

    @cached_property
    def badge(self) -> tuple[str, Tone] | None:
        bad = sum(
            int(((grid.flags > 0) & (grid.flags <= FLAGS.index(UNTRAINED))).sum()) for grid in self.grids.values()
        )
        return (f"{bad:,}", ERROR if self.scan.findings[0].level == ERROR else "warning") if bad else None


class LoraPanel(Panel, LoraSettings):
    name, title = "lora", "Experts"

    def __init__(self, scope: Scope, base: Checkpoint | None = None, **settings: Any) -> None:
        super().__init__(scope)
        self.unobserve_all()  # a change of metric makes no answer stale
        for name, value in settings.items():
            setattr(self, name, value)
        self.base = base
        self._written: dict[str, Written] = {}
        self.observe(lambda _: self.scope.publish(), ["metric", "matrix"])
        self.observe(lambda _: self._read_again(), list(_READING))
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self._reading: Reading | None = None
        self._error, self._is_relevant = "", has_experts(self.scope.checkpoint)
        self.jobs.pop("scan", None)
        # An adapter's faults should be on its tab before anyone looks; a whole model waits until the tab is opened.
        if len(self.scope.checkpoint) <= _INSTANT_TENSORS and is_adapter(self.scope.checkpoint):
            self.begin()

    def begin(self) -> None:
        """Scan now if that is quick, in the background if not, and not at all if it is long enough to ask first."""
        if self._reading or self._error or "scan" in self.jobs:
            return
        if self._is_instant():
            try:
                self._reading = self._read()
            except CheckpointError as error:
                self._error = str(error)
            self.changed()
        elif not self._is_remote() and self._bytes_to_read() <= _UNASKED_BYTES:
            self.scan()

    def reading(self) -> Reading:
        """Wait for the scan, or do it now. While a job runs, call it without the lock."""
        if self._reading is None and "scan" in self.jobs:
            self.jobs["scan"].join()
        if self._reading is None:
            self._reading = self._read()
            self.changed()
        return self._reading

    def converter(self) -> Converter:
        if self.base is None:
            raise CheckpointError("There is no base to merge into. Pass one: LoraExpertHeatmap(adapter, base=...).")
        layout = {name: getattr(self, name) for name in (*CHOICES, "experts")}
        return Converter(
            self.base,
            adapter=self.scope.checkpoint,
            adapter_scale=self.scale,
            adapter_rules=self.adapter_rules,
            adapter_layout=layout,
            adapter_untie=self.adapter_untie,
        )

    def is_relevant(self) -> bool:
        return self._is_relevant

    def tab_badge(self) -> tuple[str, Tone] | None:
        return self._reading.badge if self._reading else None

    def first_screen(self) -> list[Request]:
        if self._reading is None:
            return [("overview", {})] if self._error or "scan" in self.jobs else []
        across, grid = next(iter(self._reading.grids.items()))
        matrices = [self.matrix] if grid.flags.size <= _FIRST_SCREEN_CELLS else []
        return [("overview", {}), *(_ask_pictures(across, matrix) for matrix in matrices)]

    def saved_requests(self) -> list[Request]:
        if self._reading is None:
            return []
        return [("overview", {}), *(_ask_pictures(across, each) for across in self._reading.grids for each in MATRICES)]

    def summary_html(self) -> str:
        notes = (
            [*self._reading.scan.notes, *(self._reading.fit.notes if self._reading.fit else ())]
            if self._reading
            else []
        )
        items = "".join(f"<li>{escape(note.text)}</li>" for note in notes[:_MOST_NOTES])
        return f"<ul>{items}</ul>".replace("$", "<span>$</span>") if items else ""

    @answers
    def overview(self) -> Scanned | Waiting:
        self.begin()
        if self._reading is None:
            return {"ready": False, "error": self._error, "size": format_bytes(self._bytes_to_read())}
        scan, fit = self._reading.scan, self._reading.fit
        assumed = fit.assumptions if fit else layout_assumptions(scan.adapter)
        is_plain = scan.adapter.is_plain
        return {
            "ready": True,
            "notes": _notes(scan.findings),
            "layout": assumed,
            "grids": list(self._reading.grids),
            "metrics": {name: title for name, title in METRICS.items() if not is_plain or name != "effective_rank"},
            "is_plain": is_plain,
            "asks_scale": not is_plain and (self.scale is not None or bool(scan.table["scale"].isna().any())),
            "fit": _summary_of(fit) if fit else None,
            "written": self._written,
        }

    @answers
    def scan(self) -> None:
        self._error = ""
        self.start_job("scan", self._read, then=lambda reading: setattr(self, "_reading", reading))

    @answers
    def pictures(self, across: str, flagged_only: bool, matrix: str) -> Pictures | None:
        """Every metric at once, so that a change of metric never waits for the kernel."""
        if self._reading is None or across not in self._reading.grids:
            return None
        grid = self._reading.grids[across]
        shown = self._rows_in_filter(grid) & (grid.flags.any(axis=1) | (not flagged_only))
        pictures = {metric: grid.picture(metric, matrix) for metric in METRICS}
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
                for metric, each in pictures.items()
            },
        }

    @answers
    def detail(self, across: str, cell: tuple[int, int]) -> Detail:
        return describe_expert(*self._experts(across, [cell]))

    @answers
    def raw(self, across: str, cells: list[tuple[int, int]], role: str, start: int, stop: int) -> Page[RawRow]:
        experts = self._experts(across, cells)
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

    @answers
    def bad_values(self, across: str, cells: list[tuple[int, int]], role: str) -> BadValues:
        experts = self._experts(across, cells)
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

    @answers
    def merge(self, path: str, dtype: str | None, overwrite: bool) -> None:
        def write(progress: Progress) -> Written:
            report = self.converter().export(path.strip(), dtype=dtype, overwrite=overwrite, progress=progress)
            return {"exists": "", "text": name_controls(str(report)), "tone": "ok"}

        self._start_writing("merge", path, write)

    @answers
    def repair(
        self, across: str, cells: list[tuple[int, int]], earlier: str, path: str, style: str | None, overwrite: bool
    ) -> None:
        adapter, experts = self._ready().scan.adapter, self._experts(across, cells)
        self._start_writing(
            "repair", path, lambda _: save_repaired(adapter, experts, earlier, path, style, overwrite=overwrite)
        )

    def _start_writing(self, job: str, path: str, write: Callable[[Progress], Written]) -> None:
        inputs = {"base": self.base, "adapter": self.scope.checkpoint}
        self._written.pop(job, None)
        self.start_job(
            job,
            lambda progress: write_or_ask(path, lambda: write(progress), inputs),
            then=lambda outcome: self._written.update({job: outcome}),
        )

    def _experts(self, across: str, cells: list[tuple[int, int]]) -> list[Expert]:
        reading = self._ready()
        return [expert_at(reading.scan, reading.grids[across], *cell) for cell in cells]

    def _ready(self) -> Reading:
        if self._reading is None:
            raise CheckpointError("The experts are being read again. Pick one when that is done.")
        return self._reading

    def _read(self, progress: Progress | None = None) -> Reading:
        layout = Layout(self.order, self.orientation, self.shared, self.experts)
        adapter = read_renamed(self.scope.checkpoint, self.adapter_rules, layout, base=self.base, scale=self.scale)
        scan = scan_experts(adapter, progress=progress)
        reading = Reading(
            scan, grids(scan), None if self.base is None else fit_adapter(adapter, self.base, untie=self.adapter_untie)
        )
        _ = reading.badge, scan.findings, reading.fit and reading.fit.notes  # here, not later under the lock
        return reading

    def _read_again(self) -> None:
        with self.scope.lock:
            self.cancel_job("scan")
            self._written = {}
            self.checkpoint_changed()
            self.begin()
            self.changed()

    def _is_instant(self) -> bool:
        is_few = len(self.scope.checkpoint) <= _INSTANT_TENSORS and not self._is_remote()
        return is_few and self._bytes_to_read() <= _INSTANT_BYTES

    def _is_remote(self) -> bool:
        return "://" in self.scope.checkpoint.name

    def _bytes_to_read(self) -> int:
        records = self.scope.checkpoint.records
        keys = list(filter(is_factor, records)) or [key for key in records if "exp" in key] or records
        return sum(records[key].nbytes for key in keys)

    def _rows_in_filter(self, grid: Grid) -> np.ndarray:
        mask, frame = self.scope.mask(), self.scope.checkpoint.frame
        if mask.all() or self.adapter_rules:
            return np.ones(len(grid.rows), bool)
        is_chosen = np.append(grid.table["key"].isin(frame.index[mask]), False)
        return np.any([is_chosen[places].any(axis=1) for places in grid.places.values()], axis=0)


def _ask_pictures(across: str, matrix: str) -> Request:
    return "pictures", {"across": across, "flagged_only": False, "matrix": matrix}


def _summary_of(fit: Fit) -> FitSummary:
    return {
        "base": fit.base.checkpoint.name,
        "notes": _notes(fit.notes),
        "ok": fit.ok,
        "rule": fit.rule,
        "is_tied": bool(fit.tie_warning),
    }


def _notes(notes: list[Note]) -> list[Sentence]:
    shown = [Sentence(level=note.level, text=name_controls(note.text)) for note in notes[:_MOST_NOTES]]
    if more := len(notes) - len(shown):
        shown.append(Sentence(level="info", text=f"{more:,} more are in .summary"))
    return shown
