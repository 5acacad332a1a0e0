"""Sizes at other precisions and after pruning. This is arithmetic: it knows nothing of speed or accuracy."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.modules import max_depth, module_names, modules_at, separator_of
from ckpt_widgets.analysis.summary import counted_once, sum_groups
from ckpt_widgets.core.columns import number_values
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order

BITS = {"fp32": 32, "fp16": 16, "int8": 8, "int4": 4}
PRECISIONS = ("stored", *BITS)

_ENOUGH_MODULES = 5


@dataclass(frozen=True)
class WhatIf:
    """What is left after pruning, and how many times smaller that is than the bytes stored now."""

    params: int
    nbytes: int
    compression: float
    params_before: int
    nbytes_before: int


def footprint(frame: pd.DataFrame, depth: int | None = None) -> pd.DataFrame:
    """The modules of one depth, largest first, with their bytes as stored and at each precision."""
    if depth is not None and depth < 1:
        raise CheckpointError(f"depth counts a module's segments, so it starts at 1, not {depth}.")
    codes, names = number_values(_whole_modules(frame, depth or telling_depth(frame)))
    table = sum_groups(codes, pd.Index(names, dtype=object, name="module"), *counted_once(frame))
    table["share"] = table["params"] / max(table["params"].sum(), 1)
    table = table.loc[sorted(table.index, key=natural_order)]
    sizes = {name: (table["params"] * bits + 7) // 8 for name, bits in BITS.items()}
    return table.assign(**sizes).sort_values(["params", "nbytes"], ascending=False, kind="stable")


def _whole_modules(frame: pd.DataFrame, depth: int) -> list[str]:
    """Each row's module. A tensor beside submodules stands for itself, so that a name has one size at every depth."""
    names, separator = module_names(frame, depth), separator_of(frame.index)
    paths = [name.split(separator) for name in set(names)]
    parents = {separator.join(path[:length]) for path in paths for length in range(1, len(path))}
    return [key if name in parents else name for key, name in zip(frame.index.tolist(), names, strict=True)]


def telling_depth(frame: pd.DataFrame) -> int:
    """The first depth at which the model falls into several parts, none of them most of it."""
    deepest = max_depth(frame)
    for depth in range(1, deepest):
        shares = modules_at(frame, depth)["share"]
        if len(shares) >= _ENOUGH_MODULES and shares.max() < 2 / 3:
            return depth
    return deepest


def what_if(frame: pd.DataFrame, prune: float, precision: str, pruned: np.ndarray | None = None) -> WhatIf:
    """Remove the share `prune` of the parameters of the `pruned` rows, or of all, and store the rest at `precision`."""
    if not 0 <= prune <= 1:
        raise CheckpointError(f"prune is the share of parameters to remove, from 0 to 1, not {prune}.")
    if precision not in PRECISIONS:
        raise CheckpointError(f"There is no precision {precision!r}. Pick one of: {', '.join(PRECISIONS)}.")
    params, nbytes = counted_once(frame)
    chosen = slice(None) if pruned is None else _with_ties(frame, pruned)
    left, stored = (int(each.sum()) - round(int(each[chosen].sum()) * prune) for each in (params, nbytes))
    size = stored if precision == "stored" else (left * BITS[precision] + 7) // 8
    before = int(nbytes.sum())
    return WhatIf(left, size, before / size if size else math.inf if before else 1.0, int(params.sum()), before)


def _with_ties(frame: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
    """Pruning a tied tensor prunes the one that is counted for it."""
    firsts = frame["tied_to"][rows].dropna()
    return rows | frame.index.isin(firsts) | frame["tied_to"].isin(firsts).to_numpy()
