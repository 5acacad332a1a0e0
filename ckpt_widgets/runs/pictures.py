"""A run as a heatmap: modules or experts down, and steps across."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.modules import max_depth, module_names
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.runs.history import History, Sums

Metric = Literal["change", "norm", "nonfinite"]
Rows = Literal["modules", "experts"]

TITLES = {"change": "Change since the last step", "norm": "Norm", "nonfinite": "NaN and infinite values"}
_MOST_MODULES = 48


@dataclass(frozen=True)
class Picture:
    labels: list[str]
    groups: np.ndarray  # each part's row, or -1
    sums: Sums

    def values(self, metric: Metric) -> np.ndarray:
        """[row, step]."""
        by_metric = {"change": self.sums.change, "norm": self.sums.norm, "nonfinite": self.sums.nan + self.sums.inf}
        return by_metric[metric].T

    def domain(self, metric: Metric) -> tuple[float, float]:
        """The ends of a logarithmic scale. Flagged cells have their own colours, so they do not stretch it."""
        values = self.values(metric)
        usable = np.isfinite(values) & (values > 0)
        sound = usable & (self.sums.flag.T == 0)
        values = values[sound if sound.any() and metric != "nonfinite" else usable]
        low, high = np.quantile(values, [0.02, 1]).tolist() if len(values) else (1.0, 1.0)
        return (low, high) if low < high else (low / 10, high)


def picture_of(history: History, rows: Rows = "modules", shown: np.ndarray | None = None) -> Picture | None:
    """Modules are as fine as fits a screen. `shown` is a mask over the parts. None where that leaves no row."""
    chosen = np.flatnonzero(np.ones(len(history.parts), bool) if shown is None else shown)
    if rows == "experts":
        chosen = np.array([part for part in chosen if history.experts[part] is not None], int)
        names = [f"expert {history.experts[part]}" for part in chosen]
    else:
        names = _modules(pd.DataFrame(index=pd.Index([history.parts[part].key for part in chosen], dtype=object)))
    if not names:
        return None
    labels = sorted(set(names), key=natural_order)
    groups = np.full(len(history.parts), -1)
    groups[chosen] = pd.Index(labels, dtype=object).get_indexer(pd.Index(names, dtype=object))
    return Picture(labels, groups, history.sum_by(groups))


def _modules(frame: pd.DataFrame) -> list[str]:
    names = module_names(frame, 1)
    for depth in range(2, max_depth(frame) + 1):
        finer = module_names(frame, depth)
        # A row for each of 80 layers is better than one row for them all.
        if len(set(finer)) > (_MOST_MODULES if len(set(names)) > _MOST_MODULES // 6 else 4 * _MOST_MODULES):
            break
        names = finer
    return names
