"""The charts of the index. Each takes any source, or rows of a frame such as `explorer.selection`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from ckpt_widgets.analysis import footprint as footprints
from ckpt_widgets.analysis import summary
from ckpt_widgets.analysis.modules import separator_of
from ckpt_widgets.analysis.shapes import rank_shapes
from ckpt_widgets.analysis.tree import Tree, outline
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import format_bytes, format_count
from ckpt_widgets.plots.axes import BAR_COLOR, KIND_COLORS, as_label, axes_or_new, frame_of, ranked_axes

_PRECISION_COLORS = ("#173f94", "#3f6fd1", "#7ba3ea", "#b9cff5")
_MIXED_COLOR = "#cbd0d8"
_LABEL_FROM_SHARE = 0.04


def breakdown(source: Any, *, by: str = "kind", ax: Axes | None = None) -> Axes:
    """Parameters by "kind", "dtype", or another column of the frame."""
    frame = frame_of(source)
    if by not in frame:
        raise CheckpointError(f"The frame has no column {by!r}. Pick one of: {', '.join(frame.columns)}.")
    table = summary.breakdown(frame, by)
    ax = ranked_axes(ax, [str(value) for value in table.index], format_count)
    colors = [KIND_COLORS.get(value, BAR_COLOR) for value in table.index]
    bars = ax.barh(range(len(table)), table["params"], color=colors)
    ax.bar_label(bars, [f"{share:.1%}" for share in table["share"]], padding=3)
    ax.set_xlabel(f"{summary.totals(frame).unit.capitalize()} by {by}")
    return ax


def shape_histogram(source: Any, *, rank_by: str = "count", top: int = 20, ax: Axes | None = None) -> Axes:
    """The `top` shapes by "count" or by "nbytes"."""
    table = rank_shapes(frame_of(source), rank_by).head(top)
    labels = [" × ".join(map(str, shape)) or "scalar" for shape in table["shape"]]
    ax = ranked_axes(ax, labels, format_count if rank_by == "count" else format_bytes)
    bars = ax.barh(range(len(table)), table[rank_by], color=BAR_COLOR)
    ax.bar_label(bars, [f"{share:.1%}" for share in table["share"]], padding=3)
    ax.set_xlabel("Tensors" if rank_by == "count" else "Size")
    return ax


def footprint(source: Any, *, depth: int | None = None, top: int = 10, ax: Axes | None = None) -> Axes:
    """The `top` modules of a depth, at FP32, FP16, INT8 and INT4."""
    table = footprints.footprint(frame_of(source), depth).head(top)
    ax = ranked_axes(ax, list(table.index), format_bytes, row_inches=0.45)
    for place, (precision, color) in enumerate(zip(footprints.BITS, _PRECISION_COLORS, strict=True)):
        ax.barh(
            np.arange(len(table)) + (place - 1.5) * 0.2, table[precision], 0.2, color=color, label=precision.upper()
        )
    ax.set_xlabel("Size")
    ax.legend(frameon=False, loc="lower right")
    return ax


def icicle(source: Any, *, levels: int = 4, ax: Axes | None = None) -> Axes:
    """Where the bytes sit in the tree, coloured by layer kind."""
    frame = frame_of(source)
    cells = outline.icicle(Tree(frame, separator_of(frame.index)), levels)
    depth = max((len(cell.address) for cell in cells), default=1)
    ax = axes_or_new(ax, (9.0, 1.2 + 0.4 * depth))
    for cell in cells:
        color = KIND_COLORS.get(cell.kind, _MIXED_COLOR)
        [box] = ax.barh(len(cell.address), cell.width, 1, cell.start, color=color, alpha=0.6, edgecolor="white")
        if cell.width >= _LABEL_FROM_SHARE:
            label = as_label(cell.label + (f" ×{cell.repeats}" if cell.repeats > 1 else ""))
            ax.text(cell.start + 0.004, len(cell.address), label, va="center", size=8, clip_on=True).set_clip_path(box)
    ax.set(xlim=(0, 1), ylim=(depth + 0.5, 0.5), yticks=[], xlabel="Share of the bytes")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.spines[["top", "right", "left"]].set_visible(False)
    kinds = {cell.kind for cell in cells}
    if keys := [Patch(color=color, alpha=0.6, label=kind) for kind, color in KIND_COLORS.items() if kind in kinds]:
        ax.legend(handles=keys, frameon=False, ncols=len(keys), loc="lower left", bbox_to_anchor=(0, 1))
    return ax
