"""A scan as pictures: modules × experts, and for dense adapters modules × layers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.lora.scanning.flags import FLAGS
from ckpt_widgets.lora.scanning.measure import COUNTS
from ckpt_widgets.lora.scanning.scan import ExpertScan
from ckpt_widgets.model.templates import split_layer

METRICS = {
    "norm": "Norm",
    "effective_rank": "Effective rank",
    "nan": "NaN count",
    "inf": "Infinity count",
    "zero": "Zero count",
    "nonzero": "Non-zero count",
    "min": "Min of non-zero values",
    "max": "Max of non-zero values",
    "mean": "Mean of non-zero values",
}
MATRICES = ("A", "B", "BA")
_CLIPPED_SHARE = 0.002


@dataclass(frozen=True)
class Picture:
    title: str
    values: np.ndarray  # [rows, columns]; NaN where there is no figure
    domain: tuple[float, float]
    is_diverging: bool


@dataclass(frozen=True)
class Grid:
    across: str  # "expert" or "layer"
    rows: list[str]
    columns: list[int | None]
    places: dict[str, np.ndarray]  # for each matrix, each cell's row in the table, or -1
    table: pd.DataFrame

    @cached_property
    def labels(self) -> list[str]:
        """The rows without the segments that they all have."""
        separator = "_" if all(row.startswith("lora_") and "." not in row for row in self.rows) else "."  # kohya's
        split = [row.split(separator) for row in self.rows]
        common = set.intersection(*map(set, split)) - {"*"}
        labels = [
            separator.join(
                segment
                for segment, after in zip(segments, [*segments[1:], "*"], strict=True)
                if segment not in common or after == "*" or after.isdecimal()
            )
            for segments in split
        ]
        return labels if len(set(labels)) == len(labels) else self.rows

    @cached_property
    def flags(self) -> np.ndarray:
        """Each cell's worst flag, as 1 + its place in FLAGS; 0 for none."""
        healthy = len(FLAGS)
        codes = np.append(pd.Index(FLAGS).get_indexer(self.table["flag"]), -1)
        worst = np.min([np.where(codes < 0, healthy, codes)[places] for places in self.places.values()], axis=0)
        return ((worst + 1) % (healthy + 1)).astype(np.uint8)

    def picture(self, metric: str, matrix: str) -> Picture:
        """BA is never formed, so its counts, min, max and mean are those of A and B together."""
        if metric not in METRICS or matrix not in MATRICES:
            raise CheckpointError(
                f"There is no {metric!r} of {matrix!r}. The metrics are {', '.join(METRICS)}; the matrices A, B and BA."
            )
        if "W" in self.places:
            values, subject = self._column(metric, "W"), "weights"
        elif metric == "effective_rank" or (metric == "norm" and matrix == "BA"):
            values, subject = self._column(metric, "BA"), "update BA"
        elif matrix == "BA":
            values, subject = self._of_both(metric), "A and B"
        else:
            values, subject = self._column(metric, matrix), matrix
        return Picture(f"{METRICS[metric]}, {subject}", values, self._domain(values, metric), metric == "mean")

    def _column(self, metric: str, matrix: str) -> np.ndarray:
        return np.append(self.table[metric].to_numpy(float), np.nan)[self.places[matrix]]

    def _of_both(self, metric: str) -> np.ndarray:
        a, b = (self._column(metric, role) for role in "AB")
        if metric in ("min", "max"):
            return np.fmin(a, b) if metric == "min" else np.fmax(a, b)
        if metric == "mean":
            a, b = a * self._column("nonzero", "A"), b * self._column("nonzero", "B")
        total = np.where(np.isnan(a), b, a + np.nan_to_num(b))
        return total / np.maximum(self._of_both("nonzero"), 1) if metric == "mean" else total

    def _domain(self, values: np.ndarray, metric: str) -> tuple[float, float]:
        """Flagged experts do not stretch the scale, except that of a count, where they are the point."""
        finite = np.isfinite(values)
        healthy = finite & (self.flags == 0)
        shown = values[healthy if healthy.any() and metric not in COUNTS else finite]
        tail = 0 if metric in COUNTS else _CLIPPED_SHARE
        low, high = np.quantile(shown, [tail, 1 - tail], method="nearest").tolist() if shown.size else (0.0, 0.0)
        if metric == "mean":
            return -(limit := max(-low, high) or 1.0), limit
        if metric in ("min", "max") and low < high:
            return low, high
        return (low, 0.0) if high <= 0 and low < 0 else (min(low, 0.0), high or 1.0)


def grids(scan: ExpertScan) -> dict[str, Grid]:
    """By what runs across. The one with the worst flag comes first."""
    table, found = scan.table, {}
    has_expert = table["expert"].notna()
    if has_expert.any():
        found["expert"] = _grid("expert", table, table["module"][has_expert], table["expert"][has_expert])
    if not has_expert.all():
        modules = table["module"][~has_expert]
        templates, layers = zip(*map(split_layer, modules), strict=True)
        found["layer"] = _grid("layer", table, pd.Series(templates, modules.index), pd.Series(layers, dtype=float))
    return dict(sorted(found.items(), key=lambda item: item[1].flags[item[1].flags > 0].min(initial=len(FLAGS))))


def _grid(across: str, table: pd.DataFrame, rows: pd.Series, columns: pd.Series) -> Grid:
    row_of, row_names = pd.factorize(rows)
    numbers, column_of = np.unique(columns.fillna(-1).to_numpy(int), return_inverse=True)
    positions = rows.index.to_numpy()
    matrices, places = table["matrix"].to_numpy()[positions], {}
    for matrix in pd.unique(matrices):
        own = matrices == matrix
        places[matrix] = np.full((len(row_names), len(numbers)), -1)
        places[matrix][row_of[own], column_of[own]] = positions[own]
    return Grid(across, list(row_names), [None if number < 0 else int(number) for number in numbers], places, table)
