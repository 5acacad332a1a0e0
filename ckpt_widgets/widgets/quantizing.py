"""The Footprint tab's measured half: what quantizing costs each module, which to keep, and the export."""

from dataclasses import dataclass
from functools import partial
from typing import TypedDict

import numpy as np
import pandas as pd
import traitlets

from ckpt_widgets.analysis.quantization_error import Measurement, measure
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.model.quantization.writing.encoding import SCHEME_NAMES
from ckpt_widgets.widgets.base import Page, Panel, Table, answers
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.scope import Scope


class WeightRow(TypedDict):
    key: str
    module: str
    rel_l2: float  # NaN for a weight that cannot be quantized
    stored: int
    nbytes: int
    is_kept: bool


@dataclass
class RankingPage(Page[WeightRow]):
    largest: float


@dataclass
class Cost:
    """Of the whole model, with the kept weights as they are stored."""

    nbytes: int
    nbytes_before: int
    rel_l2: float  # over all the weights that could be quantized
    quantized: int
    kept: int
    non_finite: int  # weights that are not kept and cannot be quantized
    note: str
    is_outdated: bool  # the model has changed since it was measured
    rules: str


@dataclass
class Exported:
    path: str
    exists: bool  # nothing was written, because something is there
    report: str


class QuantizingPanel(Panel):
    scheme = traitlets.Enum(SCHEME_NAMES, "int8").tag(sync=True)

    def __init__(self, scope: Scope) -> None:
        self.checkpoint_changed()
        super().__init__(scope)

    def checkpoint_changed(self) -> None:
        self._measured: dict[str, Measurement] = {}
        self._kept: set[str] = set()
        self._exported: Exported | None = None
        self._exported_rules = ""

    def watch_anew(self) -> None:
        """Before a measurement. Those of a model that has changed since are dropped, and the kept modules stay."""
        with self.scope.lock:
            kept = self._kept
            if self.is_outdated:
                self._measured = {}
            self.scope.refresh()
            self._kept = kept
            self.watch_models(self.scope.origin)

    def remember(self, measurement: Measurement) -> None:
        with self.scope.lock:
            self._measured[measurement.scheme] = measurement
            self.changed()

    @answers
    def start_measuring(self) -> None:
        self.watch_anew()
        self.start_job("measure", partial(measure, self.scope.checkpoint, self.scheme), then=self.remember)

    @answers
    def ranking(self, start: int, stop: int) -> RankingPage:
        rows = self._in_view().sort_values("rel_l2", ascending=False, kind="stable", na_position="first")
        shown = rows.iloc[start:stop]
        shown = shown.assign(module=list(map(weight_path, shown.index)), is_kept=shown.index.isin(self._kept))
        return RankingPage(len(rows), start, Table(WeightRow, shown), largest=rows["rel_l2"].max())

    @answers
    def keep(self, key: str | None, is_kept: bool) -> None:
        """Without a key, every weight in view."""
        keys = set(self._in_view().index) if key is None else {key}
        self._kept = self._kept | keys if is_kept else self._kept - keys
        self.changed()

    @answers
    def cost(self) -> Cost | None:
        if (measurement := self._measured.get(self.scheme)) is None:
            return None
        table = measurement.table
        is_kept = table["is_quantized"] & table.index.isin(self._kept)
        changed = table[table["is_quantized"] & ~is_kept]
        return Cost(
            nbytes=int(table["stored"].where(is_kept, table["nbytes"]).sum()),
            nbytes_before=int(table["stored"].sum()),
            rel_l2=float(np.sqrt(changed["error"].sum() / (table["norm"].sum() or 1))),
            quantized=len(changed),
            kept=int(is_kept.sum()),
            non_finite=int(changed["rel_l2"].isna().sum()),
            note=measurement.note,
            is_outdated=self.is_outdated,
            rules=self._rules(),
        )

    @answers
    def start_export(self, path: str, overwrite: bool) -> None:
        # Imported only now, since a widget that just shows sizes should start quickly.
        from ckpt_widgets.converter import Converter
        from ckpt_widgets.export import DestinationExistsError

        checkpoint, rules, folder = self.scope.checkpoint, self._rules(), path.strip().strip("\"'")
        if self.is_outdated:
            raise CheckpointError("The model has changed since it was measured. Press Measure again.")
        if not folder:
            raise CheckpointError("Type the name of a folder first.")
        if not rules:
            raise CheckpointError("No weight would be quantized. Press Measure, and leave some weights unkept.")

        def work(progress: Progress) -> Exported:
            try:
                report = Converter(checkpoint, rules=rules).export(folder, overwrite=overwrite, progress=progress)
            except DestinationExistsError:
                return Exported(path, exists=True, report="")
            return Exported(path, exists=False, report=name_controls(str(report)))

        self._exported, self._exported_rules = None, rules
        self.start_job("export", work, then=partial(setattr, self, "_exported"))
        self.changed()

    @answers
    def exported(self) -> Exported | None:
        """The last export, for as long as the choices are those that it wrote."""
        return self._exported if self._exported and self._exported_rules == self._rules() else None

    def _weights(self) -> pd.DataFrame:
        if (measurement := self._measured.get(self.scheme)) is None:
            return pd.DataFrame(columns=["rel_l2", "stored", "nbytes"], index=pd.Index([], name="key"))
        return measurement.table[measurement.table["is_quantized"]]

    def _in_view(self) -> pd.DataFrame:
        weights = self._weights()
        return weights[weights.index.isin(self.scope.selection.index)]

    def _rules(self) -> str:
        from ckpt_widgets.assist.quantizing import quantizing_rules

        keys = self._weights().index.tolist()
        return quantizing_rules(self.scheme, keys, self._kept) if keys else ""
