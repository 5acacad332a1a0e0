"""Sizes by module at each precision, a what-if on pruning, and the measured cost of quantizing."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import traitlets

from ckpt_widgets.analysis.footprint import BITS, PRECISIONS, WhatIf, footprint, telling_depth, what_if
from ckpt_widgets.analysis.modules import in_module, max_depth
from ckpt_widgets.analysis.quantization_error import measure
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.widgets.base import FIRST_PAGE, Page, View, answers, as_scope
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.quantizing import QuantizingPanel

_STATIC_ROWS = 10


class ModuleRow(TypedDict):
    module: str
    params: int
    share: float
    nbytes: int
    fp32: int
    fp16: int
    int8: int
    int4: int


@dataclass
class ModulesPage(Page[ModuleRow]):
    depth: int
    deepest: int
    largest: float


class FootprintPanel(QuantizingPanel):
    """The module that is picked, here or in the tree, is the one to prune. So this view does not filter by it."""

    name, title = "footprint", "Footprint"

    depth = traitlets.Int(None, min=1, allow_none=True).tag(sync=True)
    prune = traitlets.Float(0.0, min=0.0, max=1.0).tag(sync=True)
    precision = traitlets.Enum(PRECISIONS, "stored").tag(sync=True)

    @property
    def frame(self) -> pd.DataFrame:
        return self.scope.derive(footprint, "module", depth=self._shown_depth)

    @answers
    def rows(self, start: int, stop: int) -> ModulesPage:
        deepest, largest = self.scope.derive(max_depth, "module"), self.frame["share"].max()
        return ModulesPage.of(
            ModuleRow, self.frame, start, stop, depth=self._shown_depth, deepest=deepest, largest=largest
        )

    @property
    def picked(self) -> np.ndarray | None:
        """Which of the rows in view belong to the module that is picked."""
        picked = self.scope.filters.get("module")
        return picked.mask[self.scope.mask("module")] if picked else None

    @answers
    def estimate(self) -> WhatIf:
        return what_if(self.scope.frame("module"), self.prune, self.precision, self.picked)

    @answers
    def pick(self, module: str) -> None:
        if "module" in self.scope.filters and self.scope.filters["module"].value == module:
            self.scope.clear("module")
        else:
            self.scope.select("module", module, in_module(self.scope.checkpoint.frame, module), module)

    def first_screen(self) -> Iterable[Request]:
        return [("rows", FIRST_PAGE), ("estimate", {})]

    saved_requests = first_screen

    def summary_html(self) -> str:
        rows = (
            (module, f"{row['params']:,}", *(format_bytes(row[size]) for size in ("nbytes", *BITS)))
            for module, row in self.frame.head(_STATIC_ROWS).to_dict("index").items()
        )
        return table_html(["Module", "Parameters", "Stored", *map(str.upper, BITS)], rows)

    @property
    def _shown_depth(self) -> int:
        return self.depth or self.scope.derive(telling_depth, "module")


class Footprint(View):
    """Each module's size at FP32, FP16, INT8 and INT4, and what pruning and a precision would leave."""

    depth = traitlets.Int(None, min=1, allow_none=True)
    prune = traitlets.Float(0.0, min=0.0, max=1.0)
    precision = traitlets.Enum(PRECISIONS, "stored")

    def __init__(self, source: Any, *, group: str | None = None, **options: Any) -> None:
        self._panel = FootprintPanel(as_scope(source, group))
        super().__init__([self._panel], **options)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each module, largest first: tensors, params, nbytes, share, and bytes at fp32 to int4."""
        return self._panel.frame.copy()

    def what_if(self, *, prune: float | None = None, precision: str | None = None, module: str | None = None) -> WhatIf:
        """The params, nbytes and compression that are left after pruning the whole model, or one module.

        Each argument defaults to what the widget shows.
        """
        frame = self._scope.frame("module")
        pruned = self._panel.picked if module is None else in_module(frame, module)
        if module is not None and pruned is not None and not pruned.any():
            raise CheckpointError(f"{self.checkpoint.name} has no module {module!r}. Pick one from .frame.")
        return what_if(frame, self.prune if prune is None else prune, precision or self.precision, pruned)

    def measure(self, scheme: str) -> pd.DataFrame:
        """What `quantize SCHEME` costs each tensor: `rel_l2`, and `nbytes` with the scales. It reads every weight.

        `scheme` is "int8", "float8" or "int4". A tensor that stays as it is has no error, and its stored size.
        """
        self._panel.watch_anew()
        checkpoint = self.checkpoint
        with progress_bar(f"Measuring {scheme}") as progress:
            measurement = measure(checkpoint, scheme, progress)
        if not measurement.table["is_quantized"].any():
            message = f"No weight of {checkpoint.name} can be quantized, so every error is 0. {measurement.note}"
            warnings.warn(message.strip(), CheckpointWarning, stacklevel=2)
        with self._scope.batch():
            if self.checkpoint is checkpoint:
                self._panel.set_trait("scheme", scheme)
                self._panel.remember(measurement)
        return measurement.table[["rel_l2", "nbytes"]].copy()
