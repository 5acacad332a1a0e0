"""Which experts are non-finite, dead or far from their peers."""

import numpy as np
import pandas as pd

from ckpt_widgets.model.templates import split_layer

NON_FINITE, INCOMPLETE, OUTLIER, DEAD, UNTRAINED = FLAGS = ("non-finite", "incomplete", "outlier", "dead", "untrained")

# An outlier must be both this many times its peers' median and this many robust deviations from it. Routing is
# uneven, so a seldom-used expert may be much smaller than the rest; layers differ more than one layer's experts do.
_ABOVE_EXPERTS, _BELOW_EXPERTS = 5.0, 30.0
_ABOVE_LAYERS, _BELOW_LAYERS = 20.0, 1000.0
_DEVIATIONS = 5.0
_FEWEST_PEERS = 3
_MAD_TO_DEVIATION = 1.4826
_ABSURD_FACTOR_VALUE = 1e4  # no trained factor holds such a value, so this needs no peers


def flag_experts(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Each row's flag, and its size as a multiple of its peers' median.

    Beside the figures, `frame` has `cell` (the same for the rows of one expert of one module), `elements`,
    `is_incomplete` and `starts_at_zero` (for the factor that is zero before training).
    """
    is_update = (frame["matrix"] == "BA").to_numpy()
    is_factor = frame["matrix"].isin(["A", "B"]).to_numpy()
    cells, rows = frame["cell"].to_numpy(), frame.groupby(["module", "matrix"], sort=False).ngroup().to_numpy()

    def with_update(marked: np.ndarray) -> np.ndarray:
        return marked | (is_update & (np.bincount(cells, marked)[cells] > 0))

    non_finite = with_update((frame["nan"] + frame["inf"] > 0).to_numpy())
    zero = (frame["norm"] == 0).to_numpy() & ~non_finite
    absurd = with_update(is_factor & (np.maximum(-frame["min"], frame["max"]) > _ABSURD_FACTOR_VALUE).to_numpy())
    sound = (frame["norm"] > 0).to_numpy() & ~non_finite & ~absurd

    is_idle_row = np.bincount(rows, sound)[rows] == 0
    untrained = zero & is_idle_row & frame["starts_at_zero"].to_numpy()
    # With both factors zero neither gets a gradient, so that pair will never learn.
    untrained = with_update(untrained & (np.bincount(cells, zero & is_factor)[cells] < 2))

    with np.errstate(divide="ignore", invalid="ignore"):
        size = np.log(frame["norm"].to_numpy() / np.sqrt(frame["elements"].to_numpy()))
    far, ratio = _find_outliers(np.where(sound, size, np.nan), rows, frame)
    marks = [non_finite, frame["is_incomplete"].to_numpy(), absurd | far, untrained, zero]
    return np.select(marks, [NON_FINITE, INCOMPLETE, OUTLIER, UNTRAINED, DEAD], "").astype(object), ratio


def _find_outliers(size: np.ndarray, rows: np.ndarray, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Judge each expert against its own row, then each row against the same projection in other layers."""
    firsts = frame.iloc[np.unique(rows, return_index=True)[1]]
    templates = [
        f"{split_layer(module)[0]} {matrix}" for module, matrix in zip(firsts["module"], firsts["matrix"], strict=True)
    ]
    families = pd.factorize(np.array(templates, object))[0]
    among_experts, expert_gap = _compare(size, rows, families[rows], _ABOVE_EXPERTS, _BELOW_EXPERTS)
    row_size = pd.Series(size).groupby(rows).median().to_numpy()
    among_layers, layer_gap = _compare(row_size, families, families, _ABOVE_LAYERS, _BELOW_LAYERS)
    with_row = among_layers[rows] & ~np.isnan(size)
    gap = np.where(with_row, layer_gap[rows] + expert_gap, expert_gap)
    return among_experts | with_row, np.exp(gap)


def _compare(
    size: np.ndarray, peers: np.ndarray, pool: np.ndarray, above: float, below: float
) -> tuple[np.ndarray, np.ndarray]:
    """Sizes are logarithms. A few peers tell little of the spread, so it is at least that of the whole `pool`."""
    by_peers = pd.Series(size).groupby(peers)
    gap = size - by_peers.transform("median").to_numpy()
    has_peers = by_peers.transform("count").to_numpy() >= _FEWEST_PEERS
    distance = pd.Series(np.where(has_peers, np.abs(gap), np.nan))
    spread = np.maximum(*(distance.groupby(group).transform("median").to_numpy() for group in (peers, pool)))
    is_rare = np.abs(gap) > _DEVIATIONS * _MAD_TO_DEVIATION * spread
    return has_peers & is_rare & ((gap > np.log(above)) | (gap < -np.log(below))), gap
