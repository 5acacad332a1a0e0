"""The matplotlib twin of `LoraExpertHeatmap`."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.lora import Layout, read_adapter, scan_experts
from ckpt_widgets.lora.scanning.assumptions import layout_assumptions
from ckpt_widgets.lora.scanning.flags import FLAGS
from ckpt_widgets.lora.scanning.grid import grids
from ckpt_widgets.plots.axes import as_label, axes_or_new

_MARKERS = dict(zip(FLAGS, ("X", "s", "^", "o", "_"), strict=True))
_COLORS = dict(zip(FLAGS, ("#b9232e", "#b9232e", "#f2b600", "#1c2128", "#59626e"), strict=True))
_MOST_TICKS = 32


def lora_heatmap(
    source: Any,
    *,
    metric: str = "norm",
    matrix: str = "BA",
    across: str | None = None,
    scale: float | None = None,
    order: str = "auto",
    orientation: str = "auto",
    shared: str = "auto",
    experts: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Experts across and modules down, with flagged experts marked.

    `across` is "expert" or "layer", for a file with both kinds of module. The rest are as in `LoraExpertHeatmap`.
    """
    adapter = read_adapter(source, Layout(order, orientation, shared, experts), scale=scale)
    found = grids(scan_experts(adapter))
    if across not in (None, *found):
        raise CheckpointError(
            f"{adapter.checkpoint.name} cannot be drawn across {across!r}. Use {next(iter(found))!r}."
        )
    grid = found[across or next(iter(found))]
    picture = grid.picture(metric, matrix)

    ax = axes_or_new(ax, (9.0, min(2.0 + 0.25 * len(grid.rows), 9.0)))
    colors = colormaps["RdBu_r" if picture.is_diverging else "Blues"].with_extremes(bad="#fdebec")
    low, high = picture.domain
    image = ax.imshow(picture.values, colors, vmin=low, vmax=high, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, pad=0.02)
    for code, flag in reversed(list(enumerate(FLAGS, 1))):
        rows, columns = np.nonzero(grid.flags == code)
        if len(rows):
            edge: dict[str, Any] = {} if _MARKERS[flag] == "_" else {"edgecolors": "white", "linewidths": 0.6}
            ax.scatter(columns, rows, 48, _COLORS[flag], marker=_MARKERS[flag], label=f"{flag} ({len(rows):,})", **edge)
    if grid.flags.any():
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0, reverse=True)

    numbers = ["other" if number is None else str(number) for number in grid.columns]
    for axis, labels in ((ax.xaxis, numbers), (ax.yaxis, grid.labels)):
        step = -(-len(labels) // _MOST_TICKS)
        axis.set_ticks(range(0, len(labels), step), [as_label(label) for label in labels[::step]], fontsize="small")
    assumed = layout_assumptions(adapter).text if grid.across == "expert" else ""
    ax.set_xlabel(f"{grid.across}\n{assumed}".strip(), fontsize="small", wrap=True)
    ax.set_title(picture.title, loc="left")
    return ax
