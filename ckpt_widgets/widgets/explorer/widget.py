"""`CheckpointExplorer`: every view of a checkpoint, linked, in one widget."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.widgets.base import Panel, Scope, View, as_scope
from ckpt_widgets.widgets.base.view import Choice, Role
from ckpt_widgets.widgets.diff import DiffPanel
from ckpt_widgets.widgets.editor.panel import EditorPanel
from ckpt_widgets.widgets.explorer.saved_page import check_destination, save_page
from ckpt_widgets.widgets.footprint import FootprintPanel
from ckpt_widgets.widgets.health import HealthPanel
from ckpt_widgets.widgets.inspector import InspectorPanel
from ckpt_widgets.widgets.layout import LayoutPanel
from ckpt_widgets.widgets.lora.panel import LoraPanel
from ckpt_widgets.widgets.overview import OverviewPanel
from ckpt_widgets.widgets.picker.panel import PickerPanel
from ckpt_widgets.widgets.picker.places import Places
from ckpt_widgets.widgets.shapes import ShapesPanel
from ckpt_widgets.widgets.timeline import TimelinePanel, run_in
from ckpt_widgets.widgets.tree import TreePanel

if TYPE_CHECKING:
    from ckpt_widgets.export import ExportReport

# Past this many tensors, the views that walk every key wait for their tab, so that the overview shows at once.
_ALL_AT_ONCE_TENSORS = 5000


class CheckpointExplorer(View):
    """Every view of a checkpoint as a tab. A search, or a click in any of them, filters the others.

    `target` is a model or a checkpoint to map the keys onto, starting from `rules` (text or a Path). `compare` adds
    a tab with the differences from another checkpoint. `group` opens a group other than the model's weights.
    With no source it shows a picker, and a target, a comparison or an adapter's base can be picked on screen too.
    """

    _places = Places()  # what the picker may open

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        *,
        compare: Any = None,
        rules: str | os.PathLike[str] = "",
        group: str | None = None,
        **options: Any,
    ) -> None:
        if source is None and group is not None:
            raise CheckpointError(f"There is no source to find the group {group!r} in. Pass one, or leave group out.")
        self._has_source = source is not None
        scope = as_scope(source if self._has_source else Contents({MAIN_GROUP: {}}, name="No checkpoint"), group)
        # A live model is handed on as it is, since suggestions and checks can run it.
        converter = Converter(source if hasattr(source, "forward") and group is None else scope.checkpoint, target)
        self._names = {"target": _name_of(target), "compare": _name_of(compare)}
        self._editor = editor = EditorPanel(scope, converter, rules)
        diff = [] if compare is None else [DiffPanel(scope, compare, editor)]
        # All that may fail to open has come before these, which start to scan.
        kinds = (
            OverviewPanel,
            TreePanel,
            InspectorPanel,
            ShapesPanel,
            FootprintPanel,
            HealthPanel,
            LayoutPanel,
            LoraPanel,
        )
        self._timeline = self._first_timeline(scope)
        panels: list[Panel] = [kind(scope) for kind in kinds]
        panels.insert(1, self._timeline)
        picker = PickerPanel(scope, self._places, self._take, is_shown=not self._has_source)
        super().__init__([*panels, *diff, editor, picker], **options)
        # Someone who opens an adapter with broken experts has come to see which.
        if (badge := self._panels["lora"].tab_badge()) and badge[1] == "error":
            self._header.tab = "lora"

    @property
    def converter(self) -> Converter:
        """The conversion of the open group, with the rules as they stand in the editor."""
        return self._editor.converter

    def export(self, path: str | os.PathLike[str], **options: Any) -> "ExportReport":
        """`Converter.export` with the rules as typed. It writes the whole group, whatever is selected."""
        return self._editor.export(path, **options)

    def save_html(self, path: str | os.PathLike[str], *, scan: bool = False, overwrite: bool = False) -> Path:
        """Write one page that opens with no kernel and no network. It holds the index and findings, but no weights.

        It waits for scans that are under way. `scan=True` also starts those that have not run, reading every value.
        """
        file = check_destination(path, overwrite=overwrite)
        for panel in self._panels.values():
            if scan and isinstance(panel, HealthPanel | DiffPanel):
                panel.finish()
            elif scan and isinstance(panel, LoraPanel) and panel.is_relevant():
                panel.reading()
            elif scan and isinstance(panel, TimelinePanel) and panel.is_relevant():
                panel.finish()
            for job in list(panel.jobs.values()):
                job.join()
        save_page(self, file)
        return file

    def _shown_first(self) -> Iterable[Panel]:
        if not self._has_source:
            return [self._panels["picker"]]
        is_small = len(self.checkpoint) <= _ALL_AT_ONCE_TENSORS
        return self._panels.values() if is_small else [self._timeline, self._panels["overview"]]

    def _choices(self) -> list[Choice]:
        if not self._has_source:
            return [Choice("source", "")]
        roles: list[Role] = ["target", "compare"]
        if self._panels["lora"].is_relevant() and self._scope.derive(_has_factors, *self._scope.filters):
            roles.append("base")
        return [Choice("source", self.checkpoint.name), *(Choice(role, self._names.get(role, "")) for role in roles)]

    def _take(self, role: Role, picked: Any) -> None:
        """Use a `Checkpoint`, a model or a state_dict in a role."""
        checkpoint = as_checkpoint(picked)
        with self._scope.batch():
            if role == "source":
                self._has_source = True
                self._scope.open(checkpoint, picked)
                self._timeline = self._timeline_of(self._scope)
                self._put(self._timeline)
            elif role == "target":
                self._editor.set_target(picked)
                self._editor.generation += 1
            elif role == "compare":
                self._put(DiffPanel(self._scope, picked, self._editor))
            else:
                self._put(LoraPanel(self._scope, checkpoint, **self._panels["lora"].trait_values(sync=True)))
            self._names[role] = checkpoint.name

    def _first_timeline(self, scope: Scope) -> TimelinePanel:
        return self._timeline_of(scope)

    def _timeline_of(self, scope: Scope) -> TimelinePanel:
        """It has a tab only where the source is a local folder of steps."""
        name = scope.checkpoint.name
        is_folder = scope.checkpoint.contents.files and os.path.isdir(name)
        return TimelinePanel(scope, run_in(self._places.local(name, "")) if is_folder else None, self._show_step)

    def _show_step(self, step: Checkpoint, other: Checkpoint | None) -> None:
        self._scope.open(step)
        if other is not None:
            self._take("compare", other)


def _has_factors(frame: pd.DataFrame) -> bool:
    return any(map(is_factor, frame.index[:_ALL_AT_ONCE_TENSORS]))


def _name_of(source: Any) -> str:
    if source is None:
        return ""
    if isinstance(source, Checkpoint):
        return source.name
    return str(source) if isinstance(source, str | os.PathLike) else type(source).__name__
