"""`LoraExpertHeatmap`: which experts of an adapter or a MoE model are bad, and how."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from ckpt_widgets.checkpoint import as_checkpoint
from ckpt_widgets.converter import Converter
from ckpt_widgets.widgets.base import View, as_scope
from ckpt_widgets.widgets.lora.panel import LoraPanel
from ckpt_widgets.widgets.lora.reading import SETTINGS, LoraSettings

if TYPE_CHECKING:
    from ckpt_widgets.export import ExportReport


class LoraExpertHeatmap(View, LoraSettings):
    """Experts across, layers and projections down, with the bad ones marked and named.

    With `base`, it also says whether the adapter fits that model, and merges the two. The keywords `metric`,
    `matrix`, `order`, `orientation`, `shared`, `experts`, `scale`, `adapter_rules` and `adapter_untie` are traits too.
    """

    def __init__(self, source: Any, *, base: Any = None, group: str | None = None, **options: Any) -> None:
        settings = {name: options.pop(name) for name in SETTINGS if name in options}
        self._panel = LoraPanel(as_scope(source, group), None if base is None else as_checkpoint(base), **settings)
        if not self._panel.is_relevant():
            self._panel.close()
            self._panel.reading()  # raises, with what was looked for
        self._panel.begin()
        super().__init__([self._panel], **options)

    @property
    def frame(self) -> pd.DataFrame:
        """What `lora_experts` gives for the layout that is shown."""
        return self._panel.reading().scan.frame.copy()

    @property
    def summary(self) -> list[str]:
        """The findings in words, worst first; then, with a base, how the adapter fits it."""
        return [note.text for note in self._panel.reading().notes]

    @property
    def fit(self) -> pd.DataFrame | None:
        """A row for each module and saved tensor: module, key (in the base), status, hint. None without a base."""
        fit = self._panel.reading().fit
        return fit.frame.copy() if fit else None

    @property
    def converter(self) -> Converter:
        """The base with the adapter merged in, as the widget reads it."""
        return self._panel.converter()

    def export(self, path: str | Path, **options: Any) -> "ExportReport":
        """Write the merged model. The options are those of `Converter.export`."""
        return self.converter.export(path, **options)
