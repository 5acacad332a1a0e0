"""Tensor shapes, ranked."""

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.summary import counted_once, sum_groups
from ckpt_widgets.core.errors import CheckpointError

_EXAMPLES = 3


def rank_shapes(frame: pd.DataFrame, by: str = "count") -> pd.DataFrame:
    """A row for each shape: count, params, nbytes, its share of what it is ranked `by`, and example keys."""
    if by not in ("count", "nbytes"):
        raise CheckpointError(f'Shapes cannot be ranked by {by!r}. Pick "count" or "nbytes".')
    codes, shapes = pd.factorize(frame["shape"].to_numpy())
    table = sum_groups(codes, pd.RangeIndex(len(shapes)), *counted_once(frame)).rename(columns={"tensors": "count"})
    table.insert(0, "shape", shapes)
    keys, counts = frame.index.to_numpy()[np.argsort(codes, kind="stable")], table["count"].to_numpy()
    starts = np.cumsum(counts) - counts
    table["share"] = table[by] / max(table[by].sum(), 1)
    table["examples"] = [tuple(keys[at : at + min(n, _EXAMPLES)]) for at, n in zip(starts, counts, strict=True)]
    other = "nbytes" if by == "count" else "count"
    return table.sort_values([by, other], ascending=False, ignore_index=True)
