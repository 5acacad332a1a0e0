"""The heatmap's half in the kernel, as a tab of the explorer or alone."""

from collections.abc import Callable
from html import escape
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.lora import has_experts, is_adapter
from ckpt_widgets.lora.scanning.detail import Detail, Expert, describe_expert, expert_at
from ckpt_widgets.lora.scanning.grid import MATRICES
from ckpt_widgets.widgets.base import Page, Panel, Scope, Tone, answers
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.lora import describing
from ckpt_widgets.widgets.lora.messages import BadValues, Pictures, RawRow, Scanned, Waiting, Written
from ckpt_widgets.widgets.lora.reading import (
    INSTANT_TENSORS,
    LAYOUT_SETTINGS,
    LoraSettings,
    Reading,
    bytes_to_scan,
    is_instant,
    read_experts,
    scans_unasked,
)
from ckpt_widgets.widgets.lora.writing import save_merged, save_repaired, write_or_ask

_FIRST_SCREEN_CELLS = 3000


class LoraPanel(Panel, LoraSettings):
    name, title = "lora", "Experts"

    def __init__(self, scope: Scope, base: Checkpoint | None = None, **settings: Any) -> None:
        super().__init__(scope)
        self.unobserve_all()  # a change of metric makes no answer stale
        for name, value in settings.items():
            setattr(self, name, value)
        self.base = base
        self._is_opening = False
        self.observe(lambda _: self.scope.publish(), ["metric", "matrix"])
        self.observe(lambda _: self._read_again(), [*LAYOUT_SETTINGS, "scale", "adapter_rules", "adapter_untie"])
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self._reading: Reading | None = None
        self._written: dict[str, Written] = {}
        self._error, self._is_relevant = "", has_experts(self.scope.checkpoint)
        self.jobs.pop("scan", None)
        # An adapter's faults should be on its tab before anyone looks; a whole model waits until the tab is opened.
        if len(self.scope.checkpoint) <= INSTANT_TENSORS and is_adapter(self.scope.checkpoint):
            self.begin()

    def begin(self) -> None:
        """Scan now if that is quick, in the background if not, and not at all if it is long enough to ask first."""
        if self._reading or self._error or "scan" in self.jobs:
            return
        if is_instant(self.scope.checkpoint):
            self.watch_models(self.scope.origin)
            try:
                self._reading = self._read()
            except CheckpointError as error:
                self._error = str(error)
            self.changed()
        elif scans_unasked(self.scope.checkpoint):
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
        layout = {name: getattr(self, name) for name in LAYOUT_SETTINGS}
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
        notes = self._reading.notes if self._reading else []
        items = "".join(f"<li>{escape(note.text)}</li>" for note in notes[: describing.MOST_NOTES])
        return f"<ul>{items}</ul>".replace("$", "<span>$</span>") if items else ""

    @answers
    def overview(self) -> Scanned | Waiting:
        self.begin()
        if self._reading is None:
            return {"ready": False, "error": self._error, "size": format_bytes(bytes_to_scan(self.scope.checkpoint))}
        has_scale = self.scale is not None
        return describing.scanned(self._reading, self._written, has_scale=has_scale, is_outdated=self.is_outdated)

    @answers
    def scan(self) -> None:
        self._error = ""
        self.watch_models(self.scope.origin)
        self.start_job("scan", self._read, then=lambda reading: setattr(self, "_reading", reading))

    @answers
    def scan_again(self) -> None:
        self.scope.reopen()

    @answers
    def pictures(self, across: str, flagged_only: bool, matrix: str) -> Pictures | None:
        """Every metric at once, so that a change of metric never waits for the kernel."""
        if self._reading is None or across not in self._reading.grids:
            return None
        keys = self.scope.selection.index if self.scope.filters and not self.adapter_rules else None
        return describing.pictures(across, self._reading.grids[across], matrix, keys, flagged_only=flagged_only)

    @answers
    def detail(self, across: str, cell: tuple[int, int]) -> Detail:
        return describe_expert(*self._experts(across, [cell]))

    @answers
    def raw(self, across: str, cells: list[tuple[int, int]], role: str, start: int, stop: int) -> Page[RawRow]:
        return describing.raw_rows(self._experts(across, cells), role, start, stop)

    @answers
    def bad_values(self, across: str, cells: list[tuple[int, int]], role: str) -> BadValues:
        return describing.bad_values(self._experts(across, cells), role)

    @answers
    def merge(self, path: str, dtype: str | None, overwrite: bool) -> None:
        self._start_writing(
            "merge", path, lambda progress: save_merged(self.converter(), path, dtype, progress, overwrite=overwrite)
        )

    @answers
    def repair(
        self, across: str, cells: list[tuple[int, int]], earlier: str, path: str, style: str | None, overwrite: bool
    ) -> None:
        adapter, experts = self._ready().scan.adapter, self._experts(across, cells)
        self._start_writing(
            "repair", path, lambda _: save_repaired(adapter, experts, earlier, path, style, overwrite=overwrite)
        )

    @answers
    def open_saved(self, path: str, style: str | None) -> None:
        """Go on with the adapter that was saved. The rules are in its keys, and a style states scale and layout."""
        saved = Checkpoint(path.strip())
        self._is_opening = True
        try:
            for name in ("adapter_rules", *(("scale", *LAYOUT_SETTINGS) if style else ())):
                setattr(self, name, self.trait_defaults(name))
        finally:
            self._is_opening = False
        self.scope.open(saved)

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
        return read_experts(self.scope.checkpoint, self.base, self, progress)

    def _read_again(self) -> None:
        if self._is_opening:
            return
        with self.scope.lock:
            self.cancel_job("scan")
            if self.is_outdated:
                self.scope.reopen()
            self.checkpoint_changed()
            self.begin()
            self.changed()


def _ask_pictures(across: str, matrix: str) -> Request:
    return "pictures", {"across": across, "flagged_only": False, "matrix": matrix}
