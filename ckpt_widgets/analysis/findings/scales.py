"""Weights whose scale is far from that of the same weight in other layers, or of the rest of the file."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.findings.finding import WARNING, Finding
from ckpt_widgets.core.wording import counted
from ckpt_widgets.model.names import roles
from ckpt_widgets.model.templates import fold_digits

# How many times the siblings' median a scale must be, above and below. Trained models reach 5 in matrices and 20 in
# gains. A bias may fade to nothing, and that of attention's keys has no effect, so it drifts to any size.
_ABOVE = {roles.MATRIX: 8, roles.UPDATE: 30, roles.GAIN: 50, roles.BIAS: 100}
_BELOW = {roles.MATRIX: 8, roles.UPDATE: np.inf, roles.GAIN: 50, roles.BIAS: np.inf}
_KEY_BIAS = re.compile(r"(^|[._/])(k|key|k_proj|k_lin|wk)[._/]bias")
_SPREADS = 4  # and how many of their median deviations, on a logarithmic scale
_PAIR_LIMIT = 50  # for two layers, which have no majority
_OTHER_SHAPE_SLACK = 3  # widens the limits among siblings of other shapes

# The same for a tensor without siblings, against the median of all the file's matrices or gains. In trained models,
# embeddings and heads lie between a twelfth of it and 45 times it (both in T5), and final norms within 7 times.
_LONE_ABOVE = {roles.MATRIX: 400, roles.GAIN: 100}
_LONE_BELOW = {roles.MATRIX: 150, roles.GAIN: 100}
_FEWEST_FOR_MEDIAN = 3


@dataclass(frozen=True)
class ScaleCheck:
    findings: list[Finding]
    unjudged: pd.Series  # by key, why its scale says nothing


def check_scales(table: pd.DataFrame) -> ScaleCheck:
    """`table` is a frame joined with its roles and statistics. A constant tensor is judged as a constant, not here."""
    table = table[table["min"] < table["max"]]
    level = np.log(table["norm"]) - np.log(table["numel"] - table["nan"] - table["inf"]) / 2  # of the rms
    is_quantized = table["quantization"].notna() | (table["role"] == roles.SCALES)
    is_key_bias = table["template"].isin([each for each in table["template"].unique() if _KEY_BIAS.search(each)])

    related = table[table["role"].isin(list(_ABOVE)) & ~is_quantized & ~is_key_bias]
    family = _families(related, level[related.index])
    found = _far_from_siblings(related, level[related.index], family)

    # Two siblings can be wrong together, as an encoder's and a decoder's embedding are, so they are tested both ways.
    is_table = (table["role"] == roles.VECTOR) & table["shape"].map(lambda shape: sum(size > 1 for size in shape) > 1)
    peer_role = table["role"].mask(is_table, roles.MATRIX)
    peers = level[table["role"].isin([roles.MATRIX, roles.GAIN]) & ~is_quantized].groupby(table["role"])
    usual = peer_role.map(peers.median()[peers.size() >= _FEWEST_FOR_MEDIAN]).astype(float)
    family_size = family["size"].reindex(table.index).fillna(1)
    is_lone = usual.notna() & ~is_quantized & (family_size < _FEWEST_FOR_MEDIAN)
    found = _far_from_the_rest(table.assign(role=peer_role)[is_lone], usual[is_lone]) | found

    reasons = {
        "Quantized: its stored numbers are not its values.": is_quantized,
        "A buffer, a mask or a counter, which may have any size.": table["role"].isin([roles.BUFFER, roles.SENTINEL]),
        "The bias of attention's keys has no effect, so it drifts to any size.": is_key_bias,
        "Nothing in the file is enough like it to compare with.": ~is_lone & (family_size == 1),
    }
    unjudged = pd.Series(np.select(list(reasons.values()), list(reasons), ""), table.index, object)
    return ScaleCheck([Finding(key, "scale", WARNING, text) for key, text in found.items()], unjudged[unjudged != ""])


def _far_from_siblings(table: pd.DataFrame, level: pd.Series, family: pd.DataFrame) -> dict[str, str]:
    is_pair = family["size"] == 2
    gap = family["gap"].where(~is_pair, 2 * family["gap"])  # from the other one, not from halfway
    above, below = (np.log(table["role"].map(limits).astype(float) * family["slack"]) for limits in (_ABOVE, _BELOW))
    # Of two, blame the one that is further from the file's other tensors of its role.
    from_usual = level - level.groupby(table["role"]).transform("median")
    is_worse_half = (gap.abs() > np.log(_PAIR_LIMIT)) & (from_usual.abs() > (from_usual - gap).abs() - 1e-9)
    stands_out = np.where(is_pair, is_worse_half, gap.abs() > _SPREADS * family["spread"])
    is_far = ((gap > above) | (-gap > below)) & stands_out
    return {
        key: _message(level[key], gap[key], f"the same weight in {counted(int(size) - 1, 'other layer')}")
        for key, size in family["size"][is_far].items()
    }


@np.errstate(all="ignore")
def _far_from_the_rest(table: pd.DataFrame, usual: pd.Series) -> dict[str, str]:
    # One huge value is no change of scale, so the largest is left out.
    largest_share = np.maximum(-table["min"], table["max"]) / table["norm"]
    others = (table["numel"] - table["nan"] - table["inf"] - 1).clip(lower=1)
    level = np.log(table["norm"]) + np.log((1 - largest_share**2) / others) / 2
    gap = level - usual
    above, below = (np.log(table["role"].map(limits).astype(float)) for limits in (_LONE_ABOVE, _LONE_BELOW))
    is_far = np.isfinite(gap) & ((gap > above) | (-gap > below))
    return {
        key: _message(level[key], gap[key], f"the file's other {'gains' if role == roles.GAIN else 'matrices'}")
        for key, role in table["role"][is_far].items()
    }


@np.errstate(over="ignore")
def _message(level: float, gap: float, others: str) -> str:
    times = np.exp(abs(gap))
    size = f"{times:,.0f}" if times < 1e6 else f"{times:.1e}"
    direction = "larger" if gap > 0 else "smaller"
    return f"Its root mean square, {np.exp(level):.3g}, is {size}× {direction} than that of {others}."


def _families(table: pd.DataFrame, level: pd.Series) -> pd.DataFrame:
    """Each row's gap from the median of its closest family of three or more, and that family's spread and size.

    Closest are the tensors of one template and shape; then numbers inside names may differ too, and then shapes.
    """
    loose = table["template"].map({each: fold_digits(each) for each in table["template"].unique()})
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
