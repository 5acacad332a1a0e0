"""Tensor shapes, ranked by count or by bytes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import pandas as pd
import traitlets

from ckpt_widgets.analysis.shapes import rank_shapes
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.widgets.base import FIRST_PAGE, Page, Panel, View, answers, as_scope
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html

_STATIC_ROWS = 10


class ShapeRow(TypedDict):
    shape: list[int]
    count: int
    params: int
    nbytes: int
    share: float
    examples: list[str]


@dataclass
class ShapesPage(Page[ShapeRow]):
    largest: float


class ShapesPanel(Panel):
    name, title = "shapes", "Shapes"

    rank_by = traitlets.Enum(["count", "nbytes"], "count").tag(sync=True)

    @property
    def frame(self) -> pd.DataFrame:
        return self.scope.derive(rank_shapes, "shape", by=self.rank_by)

    @answers
    def rows(self, start: int, stop: int) -> ShapesPage:
        return ShapesPage.of(ShapeRow, self.frame, start, stop, largest=self.frame["share"].max())

    def first_screen(self) -> Iterable[Request]:
        return [("rows", FIRST_PAGE)]

    saved_requests = first_screen

    def summary_html(self) -> str:
        rows = (
            (list(row["shape"]), f"{row['count']:,}", format_bytes(row["nbytes"]), row["examples"][0])
            for row in self.frame.head(_STATIC_ROWS).to_dict("records")
        )
        return table_html(["Shape", "Tensors", "Size", "Example"], rows)


class ShapeHistogram(View):
    """Tensor shapes, ranked by "count" or by "nbytes", with their share and example keys."""

    rank_by = traitlets.Enum(["count", "nbytes"], "count")

    def __init__(self, source: Any, *, group: str | None = None, **options: Any) -> None:
        self._panel = ShapesPanel(as_scope(source, group))
        super().__init__([self._panel], **options)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each shape, as ranked: shape, count, params, nbytes, share, examples."""
        return self._panel.frame.copy()
