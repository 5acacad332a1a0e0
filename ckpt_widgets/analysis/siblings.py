"""Weights whose scale is far from that of the same weight in other layers."""

import numpy as np
import pandas as pd

from ckpt_widgets.analysis import roles

# How many times the siblings' median a scale must be, above and below. Trained models reach 5 in matrices and 20 in
# gains. A bias may fade to nothing, and that of attention's keys has no effect, so it drifts to any size.
_LIMITS = {roles.MATRIX: (8, 8), roles.UPDATE: (30, np.inf), roles.GAIN: (50, 50), roles.BIAS: (100, np.inf)}
_KEY_BIAS = r"(?:^|[._/])(?:k|key|k_proj|k_lin|to_k|wk)[._/]bias"
_SPREADS = 4  # and how many of their median deviations, on a logarithmic scale
_PAIR_LIMIT = 50  # for two layers, which have no majority


def scale_outliers(table: pd.DataFrame) -> pd.DataFrame:
    """The outliers among the rows of `table`, with their `rms`, its `ratio` to the usual one, and their `siblings`.

    Siblings share a key but for its numbers. Those of one shape are preferred, where there are enough.
    """
    table = table[table["role"].isin(list(_LIMITS)) & table["quantization"].isna() & (table["min"] < table["max"])]
    templates = pd.Series(table["template"].unique(), dtype=object)
    templates = templates[~templates.str.contains(_KEY_BIAS)]
    table = table[table["template"].isin(templates)]
    loose = table["template"].map(dict(zip(templates, templates.str.replace(r"\d+", "#", regex=True), strict=True)))
    level = np.log(table["norm"]) - np.log(table["numel"] - table["nan"] - table["inf"]) / 2
    shape = pd.Series(pd.factorize(table["shape"])[0], table.index)

    found = pd.DataFrame(np.nan, table.index, ["gap", "spread", "size", "slack"])
    for by, slack in (([table["template"], shape], 1), ([loose, shape], 1), ([loose, table["shape"].map(len)], 3)):
        groups = level.groupby(level.groupby([*by, table["role"]], sort=False).ngroup())
        gap, size = level - groups.transform("median"), groups.transform("size")
        spread = gap.abs().groupby(groups.ngroup()).transform("median")
        better = ~(found["size"] >= 3) & (size > found["size"].fillna(1))
        found.loc[better] = pd.DataFrame({"gap": gap, "spread": spread, "size": size, "slack": float(slack)})[better]

    above, below = (
        np.log(table["role"].map({r: v[n] for r, v in _LIMITS.items()}).astype(float) * found["slack"]) for n in (0, 1)
    )
    is_pair = found["size"] == 2
    gap = found["gap"].where(~is_pair, 2 * found["gap"])
    is_far = ((gap > above) | (-gap > below)) & (is_pair | (gap.abs() > _SPREADS * found["spread"]))
    # Of two, blame the one that is further from the file's other tensors of its role.
    from_usual = level - level.groupby(table["role"]).transform("median")
    is_far &= ~is_pair | ((gap.abs() > np.log(_PAIR_LIMIT)) & (from_usual.abs() > (from_usual - gap).abs() - 1e-9))
    return pd.DataFrame({"rms": np.exp(level), "ratio": np.exp(gap), "siblings": found["size"] - 1})[is_far]
