"""The Layout tab: strides and verdicts, the check of C indexing, and shapes against stated sizes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.layout import check_c_indexing, describe_layouts, summarize_layouts
from ckpt_widgets.checks import check_dimensions
from ckpt_widgets.core.wording import listed
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Page, Panel, Scope, Table, Tone, answers
from ckpt_widgets.widgets.base.panel import Request

_SAVED_CHECKS = 100  # views whose check of C indexing a saved page holds
_CHECKED_AT_ONCE = 2000  # tensors; for more, the tab's badge waits until the tab is opened


@dataclass
class Summary:
    sentence: str
    blame: str
    views: int
    layouts: list[tuple[str, int]]
    checks: int
    mismatches: int


class Layout(TypedDict):
    key: str
    shape: list[int]
    stride: list[int]
    expected_stride: list[int]
    offset: int
    layout: str
    verdict: str
    storage_nbytes: int
    note: str


@dataclass
class Checked:
    rows: Table[Layout]  # the tensor's one row
    c_safe: bool
    c_check: str


class Dimension(TypedDict):
    tensors: str
    count: int
    ok: bool
    message: str


class LayoutPanel(Panel):
    name, title = "layout", "Layout"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self._described: tuple[pd.DataFrame, pd.DataFrame] | None = None
        self._badge: tuple[str, Tone] | None = None
        if len(self.scope.checkpoint) <= _CHECKED_AT_ONCE:
            self._frames()

    def tab_badge(self) -> tuple[str, Tone] | None:
        return self._badge

    def saved_requests(self) -> Iterable[Request]:
        layouts = self._frames()[0]
        checks = [("tensor", {"key": key}) for key in layouts.index[_is_odd(layouts)][:_SAVED_CHECKS]]
        return [("summary", {}), ("rows", FIRST_PAGE), ("dimensions", FIRST_PAGE), *checks]

    @answers
    def summary(self) -> Summary:
        layouts, dimensions = self._frames()
        counts = self.scope.frame("layout")["layout"].value_counts()
        return Summary(
            sentence=summarize_layouts(layouts),
            blame=self._blame(layouts),
            views=int(_is_odd(layouts).sum()),
            layouts=list(zip(counts.index, counts, strict=True)),
            checks=len(dimensions),
            mismatches=int((~dimensions["ok"]).sum()),
        )

    @answers
    def rows(self, start: int, stop: int) -> Page[Layout]:
        """The selected tensors, the odd ones first."""
        layouts = self._frames()[0][self.scope.mask()]
        return Page.of(Layout, layouts.iloc[np.argsort(~_is_odd(layouts), kind="stable")], start, stop)

    @answers
    def dimensions(self, start: int, stop: int) -> Page[Dimension]:
        return Page.of(Dimension, self._frames()[1], start, stop)

    @answers
    def tensor(self, key: str) -> Checked:
        return Checked(
            Table(Layout, self._frames()[0].loc[[key]]), *check_c_indexing(self.scope.checkpoint.records[key])
        )

    def _blame(self, layouts: pd.DataFrame) -> str:
        """Whether the tensors in which the scan found NaN or infinity lie oddly."""
        masks = [mask for badge, mask in self.scope.badges.get("health", []) if badge.tone == "error"]
        if not masks:
            return ""
        broken = layouts["layout"][np.logical_or.reduce(masks)]
        if len(views := broken.index[broken != "contiguous"]):
            return f"The NaN or infinity in {listed(views)} is in the stored bits, however they are indexed."
        verb = "is" if len(broken) == 1 else "are"
        return f"{listed(broken.index)}, with NaN or infinity, {verb} contiguous: that is no fault of layout."

    def _frames(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The layouts and the checks of dimensions. Both come from the index alone."""
        if self._described is None:
            self._described = describe_layouts(self.scope.checkpoint), check_dimensions(self.scope.checkpoint)
            self._set_badges(*self._described)
        return self._described

    def _set_badges(self, layouts: pd.DataFrame, dimensions: pd.DataFrame) -> None:
        views, mismatches = int(_is_odd(layouts).sum()), int((~dimensions["ok"]).sum())
        self._badge = (f"{mismatches:,}", "warning") if mismatches else (f"{views:,}", "info") if views else None
        badges = [
            Badge(str(layout), "info", list(keys))
            for layout, keys in layouts.groupby("layout").groups.items()
            if layout != "contiguous"
        ]
        self.scope.set_badges("layout", badges)


def _is_odd(layouts: pd.DataFrame) -> np.ndarray:
    return ((layouts["layout"] != "contiguous") | (layouts["note"] != "")).to_numpy()
