"""`CheckpointExplorer`: every view of a checkpoint, linked, in one widget."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_widgets.checkpoint import as_checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.widgets.base import Panel, View, as_scope
from ckpt_widgets.widgets.diff import DiffPanel
from ckpt_widgets.widgets.editor.panel import EditorPanel
from ckpt_widgets.widgets.footprint import FootprintPanel
from ckpt_widgets.widgets.health import HealthPanel
from ckpt_widgets.widgets.inspector import InspectorPanel
from ckpt_widgets.widgets.layout import LayoutPanel
from ckpt_widgets.widgets.lora.panel import LoraPanel
from ckpt_widgets.widgets.overview import OverviewPanel
from ckpt_widgets.widgets.saved_page import check_destination, save_page
from ckpt_widgets.widgets.shapes import ShapesPanel
from ckpt_widgets.widgets.tree import TreePanel

if TYPE_CHECKING:
    from ckpt_widgets.export import ExportReport

# Past this many tensors, the views that walk every key wait for their tab, so that the overview shows at once.
_ALL_AT_ONCE_TENSORS = 5000


class CheckpointExplorer(View):
    """Every view of a checkpoint as a tab. A search, or a click in any of them, filters the others.

    `target` is a model or a checkpoint to map the keys onto, starting from `rules` (text or a Path). `compare` adds
    a tab with the differences from another checkpoint. `group` opens a group other than the model's weights.
    """

    def __init__(
        self,
        source: Any,
        target: Any = None,
        *,
        compare: Any = None,
        rules: str | os.PathLike[str] = "",
        group: str | None = None,
        **options: Any,
    ) -> None:
        scope = as_scope(source, group)
        # Whatever may fail to open comes before the panels that start to scan.
        other = None if compare is None else as_checkpoint(compare)
        # A live model is handed on as it is, since suggestions and checks can run it.
        converter = Converter(source if hasattr(source, "forward") and group is None else scope.checkpoint, target)
        self._editor = editor = EditorPanel(scope, converter, rules)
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
        panels: list[Panel] = [kind(scope) for kind in kinds]
        if other is not None:
            panels.append(DiffPanel(scope, other, lambda: editor.draft.converter))
        super().__init__([*panels, editor], **options)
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
            for job in list(panel.jobs.values()):
                job.join()
        save_page(self, file)
        return file

    def _shown_first(self) -> Iterable[Panel]:
        is_small = len(self.checkpoint) <= _ALL_AT_ONCE_TENSORS
        return self._panels.values() if is_small else [self._panels["overview"]]
