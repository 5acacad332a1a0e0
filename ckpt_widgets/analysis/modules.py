"""Sizes by module: a module is a run of leading segments that some keys share."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.summary import counted_once, sum_groups
from ckpt_widgets.core.columns import number_values


def separator_of(keys: Sequence[str] | pd.Index) -> str:
    """A dot, but for the checkpoints that name their tensors like paths."""
    sample = "".join(keys[:100])
    return "/" if sample.count("/") > sample.count(".") else "."


def modules_at(frame: pd.DataFrame, depth: int) -> pd.DataFrame:
    """The modules `depth` segments deep, in file order. Each tensor is in one, so a shallow one keeps its own."""
    codes, names = number_values(module_names(frame, depth))
    table = sum_groups(codes, pd.Index(names, dtype=object, name="module"), *counted_once(frame))
    return table.assign(share=table["params"] / max(table["params"].sum(), 1))


def module_names(frame: pd.DataFrame, depth: int) -> list[str]:
    """Each row's module at a depth. A tensor at the very top stands for itself."""
    separator = separator_of(frame.index)
    return [separator.join(key.split(separator, depth)[:-1]) or key for key in frame.index.tolist()]


def max_depth(frame: pd.DataFrame) -> int:
    separator = separator_of(frame.index)
    return max(max((key.count(separator) for key in frame.index.tolist()), default=1), 1)


def module_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Every module at every depth, each before its children, with all that it holds."""
    separator = separator_of(frame.index)
    codes, parents = number_values(key.rpartition(separator)[0] for key in frame.index.tolist())
    own = sum_groups(codes, pd.RangeIndex(len(parents)), *counted_once(frame))
    pairs = [(name, row) for row, parent in enumerate(parents) for name in _ancestors(parent, separator)]
    codes, names = number_values(name for name, _ in pairs)
    table = own.iloc[[row for _, row in pairs]].groupby(codes).sum()
    table.index = pd.Index(names, dtype=object, name="module")
    table.insert(0, "depth", [name.count(separator) + 1 for name in names])
    return table.assign(share=table["params"] / max(own["params"].sum(), 1))


def in_module(frame: pd.DataFrame, module: str) -> np.ndarray:
    """Which rows belong to a module, by whole segments: `layer.1` does not hold `layer.10`."""
    separator = separator_of(frame.index)
    prefix = module.removesuffix(separator) + separator
    return np.array([key == module or key.startswith(prefix) for key in frame.index.tolist()], bool)


def _ancestors(module: str, separator: str) -> list[str]:
    segments = module.split(separator) if module else []
    return [separator.join(segments[: depth + 1]) for depth in range(len(segments))]
