"""Weights whose scale is far from that of the same weight in other layers."""

import re

import numpy as np
import pandas as pd

from ckpt_widgets.analysis import roles

# How many times the siblings' median a scale must be, above and below. Trained models reach 5 in matrices and 20 in
# gains. A bias may fade to nothing, and that of attention's keys has no effect, so it drifts to any size.
_ABOVE = {roles.MATRIX: 8, roles.UPDATE: 30, roles.GAIN: 50, roles.BIAS: 100}
_BELOW = {roles.MATRIX: 8, roles.UPDATE: np.inf, roles.GAIN: 50, roles.BIAS: np.inf}
_KEY_BIAS = re.compile(r"(^|[._/])(k|key|k_proj|k_lin|wk)[._/]bias")
_SPREADS = 4  # and how many of their median deviations, on a logarithmic scale
_PAIR_LIMIT = 50  # for two layers, which have no majority
_OTHER_SHAPE_SLACK = 3  # widens the limits among siblings of other shapes


def scale_outliers(table: pd.DataFrame) -> pd.DataFrame:
    """The outliers among the rows of `table`, with their `rms`, its `ratio` to the usual one, and their `siblings`."""
    key_biases = [template for template in table["template"].unique() if _KEY_BIAS.search(template)]
    is_judged = table["role"].isin(list(_ABOVE)) & ~table["template"].isin(key_biases)
    table = table[is_judged & table["quantization"].isna() & (table["min"] < table["max"])]
    level = np.log(table["norm"]) - np.log(table["numel"] - table["nan"] - table["inf"]) / 2  # of the rms
    found = _against_siblings(table, level)

    is_pair = found["size"] == 2
    gap = found["gap"].where(~is_pair, 2 * found["gap"])  # from the other one, not from halfway
    above, below = (np.log(table["role"].map(limits).astype(float) * found["slack"]) for limits in (_ABOVE, _BELOW))
    # Of two, blame the one that is further from the file's other tensors of its role.
    from_usual = level - level.groupby(table["role"]).transform("median")
    is_worse_half = (gap.abs() > np.log(_PAIR_LIMIT)) & (from_usual.abs() > (from_usual - gap).abs() - 1e-9)
    stands_out = np.where(is_pair, is_worse_half, gap.abs() > _SPREADS * found["spread"])
    is_far = ((gap > above) | (-gap > below)) & stands_out
    return pd.DataFrame({"rms": np.exp(level), "ratio": np.exp(gap), "siblings": found["size"] - 1})[is_far]


def _against_siblings(table: pd.DataFrame, level: pd.Series) -> pd.DataFrame:
    """Each row's gap from the median of its closest family of three or more, and that family's spread and size.

    Closest are the tensors of one template and shape; then numbers inside names may differ too, and then shapes.
    """
    loose = table["template"].map({each: re.sub(r"\d+", "#", each) for each in table["template"].unique()})
    shape, ndim = pd.factorize(table["shape"])[0], table["shape"].map(len)
    found = pd.DataFrame(np.nan, table.index, ["gap", "spread", "size", "slack"])
    for name, form, slack in ((table["template"], shape, 1), (loose, shape, 1), (loose, ndim, _OTHER_SHAPE_SLACK)):
        family = level.groupby([name, form, table["role"]], sort=False).ngroup()
        gap, size = level - level.groupby(family).transform("median"), level.groupby(family).transform("size")
        spread = gap.abs().groupby(family).transform("median")
        is_better = ~(found["size"] >= 3) & (size > found["size"].fillna(1))
        measured = pd.DataFrame({"gap": gap, "spread": spread, "size": size, "slack": slack}, dtype=float)
        found.loc[is_better] = measured[is_better]
    return found
