"""`RunTimeline`: the explorer of a training run, opened on its timeline."""

from typing import Any

import pandas as pd

from ckpt_widgets.runs.steps import Run
from ckpt_widgets.widgets.base import Scope
from ckpt_widgets.widgets.explorer.widget import CheckpointExplorer
from ckpt_widgets.widgets.timeline import TimelinePanel

_WAIT_SECONDS = 2  # a short run is read before the widget shows, so that its first screen has the verdict


class RunTimeline(CheckpointExplorer):
    """When a run went wrong, and where: a verdict over a heatmap of modules by step.

    `run` is a folder of steps, or a list of sources. `group` follows other tensors than the weights, such as "ema".
    The other tabs, `.checkpoint` and `.export` are about the step that is open: at first, the last one.
    """

    def __init__(self, run: Any, *, group: str | None = None, **options: Any) -> None:
        self._run = Run(run, group)
        super().__init__(self._run.open().steps[-1].checkpoint, **options)
        self._header.tab = "timeline"

    @property
    def frame(self) -> pd.DataFrame:
        """What `timeline` gives. It waits for the steps to be read."""
        return self._timeline.finish()[0].frame

    @property
    def summary(self) -> list[str]:
        """The verdict in words, the most important first."""
        return list(self._timeline.finish()[1].lines)

    def refresh(self) -> None:
        """Read the steps that have been saved since."""
        self._timeline.read()
        self._timeline.finish()

    def _first_timeline(self, scope: Scope) -> TimelinePanel:
        panel = TimelinePanel(scope, self._run, self._show_step)
        panel.read()
        panel.jobs["read"].join(_WAIT_SECONDS)
        return panel
