"""`CheckpointExplorer`: every view of a checkpoint, linked, in one widget."""

from typing import Any

from ckpt_widgets.widgets.base import View, as_scope
from ckpt_widgets.widgets.footprint import FootprintPanel
from ckpt_widgets.widgets.inspector import InspectorPanel
from ckpt_widgets.widgets.overview import OverviewPanel
from ckpt_widgets.widgets.shapes import ShapesPanel
from ckpt_widgets.widgets.tree import TreePanel


class CheckpointExplorer(View):
    def __init__(self, source: Any, target: Any = None, **options: Any) -> None:
        scope = as_scope(source)
        panels = [
            OverviewPanel(scope),
            TreePanel(scope),
            InspectorPanel(scope),
            ShapesPanel(scope),
            FootprintPanel(scope),
        ]
        super().__init__(panels, **options)
