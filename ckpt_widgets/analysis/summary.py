"""Totals and breakdowns of a checkpoint's frame, or of any selection of its rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ckpt_widgets.model.names.roles import is_attention_mask


@dataclass(frozen=True)
class Totals:
    tensors: int
    params: int
    nbytes: int
    tied: int  # tensors that another of these already counts
    unit: str  # "parameters", or "stored elements" where some packing is unknown
    masks: int = 0  # of `params`, those in attention masks, which nobody learns


def counted_once(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each row's parameters and bytes. Of the rows that are tied to one another, only the first has any."""
    params, nbytes = frame["params"].to_numpy().copy(), frame["nbytes"].to_numpy().copy()
    tied = np.flatnonzero(frame["tied_to"].notna().to_numpy())
    if len(tied):
        firsts = frame["tied_to"].iloc[tied]
        is_copy = (firsts.isin(frame.index) | firsts.duplicated()).to_numpy()
        nbytes[tied[is_copy]] = 0
        # A selection may hold a tied tensor without the one that it names.
        alone = tied[~is_copy]
        params[alone] = frame["numel"].to_numpy()[alone] * frame["helper_of"].iloc[alone].isna().to_numpy()
    return params, nbytes


def totals(frame: pd.DataFrame) -> Totals:
    params, nbytes = counted_once(frame)
    tied = int(np.count_nonzero(nbytes != frame["nbytes"].to_numpy()))
    unit = "stored elements" if (frame["quantization"].to_numpy() == "unknown").any() else "parameters"
    return Totals(len(frame), int(params.sum()), int(nbytes.sum()), tied, unit, int(params[mask_rows(frame)].sum()))


def mask_rows(frame: pd.DataFrame) -> list[int]:
    """The positions of the attention masks."""
    keys, shapes = frame.index.tolist(), frame["shape"].tolist()
    # A one-dimensional tensor is the common case, a bias, and is not worth asking about.
    likely = [row for row, key in enumerate(keys) if key.endswith(("bias", "mask")) and len(shapes[row]) != 1]
    return [row for row in likely if is_attention_mask(keys[row], shapes[row])]


def breakdown(frame: pd.DataFrame, by: str) -> pd.DataFrame:
    """Tensors, parameters, bytes and share of the parameters for each value of a column, largest first."""
    codes, values = pd.factorize(frame[by].to_numpy(), use_na_sentinel=False)
    table = sum_groups(codes, pd.Index(values, dtype=object, name=by, tupleize_cols=False), *counted_once(frame))
    table["share"] = table["params"] / max(table["params"].sum(), 1)
    return table.sort_values(["params", "nbytes"], ascending=False, kind="stable")


def sum_groups(codes: np.ndarray, index: pd.Index, params: np.ndarray, nbytes: np.ndarray) -> pd.DataFrame:
    """Tensors, parameters and bytes for each code, which is a position in `index`."""
    weights = {"tensors": None, "params": params, "nbytes": nbytes}
    sums = {name: np.bincount(codes, each, len(index)).astype(np.int64) for name, each in weights.items()}
    return pd.DataFrame(sums, index)
