"""The charts of one tensor's values."""

from collections.abc import Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes

from ckpt_widgets.analysis.nonfinite import locate_nonfinite
from ckpt_widgets.analysis.slices import read_slice
from ckpt_widgets.checkpoint import as_checkpoint
from ckpt_widgets.core.errors import UnknownKeyError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning import histogram
from ckpt_widgets.plots.axes import BAR_COLOR, as_label, axes_or_new

_NOT_FINITE_COLOR = "#e0189b"


def value_histogram(source: Any, key: str, *, bins: int = 64, ax: Axes | None = None) -> Axes:
    """The histogram of every finite value of a tensor."""
    edges, counts, stats = histogram.value_histogram(_record(source, key), bins)
    ax = axes_or_new(ax, (6.0, 3.0))
    if len(counts):
        ax.stairs(
            counts, edges if edges[0] < edges[-1] else [edges[0] - 0.5, edges[0] + 0.5], fill=True, color=BAR_COLOR
        )
    left_out = f" (and {stats.nan:,} NaN, {stats.inf:,} Inf)" if stats.nan or stats.inf else ""
    ax.set(title=as_label(key), xlabel=f"Value{left_out}", ylabel="Elements")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def slice_heatmap(
    source: Any,
    key: str,
    *,
    axes: Sequence[int] | None = None,
    index: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Evenly spaced elements of the plane of two `axes` (by default the longest) through the element at `index`."""
    record = _record(source, key)
    plane = read_slice(record, axes, index, bad=locate_nonfinite(record))
    (low, high), (rows, columns), (down, across) = plane.domain, plane.shape, plane.steps
    colors = colormaps["RdBu_r" if low == -high != 0 else "Blues"].with_extremes(bad=_NOT_FINITE_COLOR)
    extent = (-across / 2, (columns - 0.5) * across, (rows - 0.5) * down, -down / 2)
    ax = axes_or_new(ax)
    image = ax.imshow(plane.values, colors, vmin=low, vmax=high, extent=extent, aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax)
    ylabel, xlabel = (f"Axis {axis}" if axis >= 0 else "" for axis in plane.axes)
    ax.set(title=as_label(key), xlabel=xlabel, ylabel=ylabel)
    return ax


def _record(source: Any, key: str) -> TensorRecord:
    checkpoint = as_checkpoint(source)
    if key not in checkpoint:
        raise UnknownKeyError(f"{checkpoint.name} has no tensor {key!r}. Its keys are the index of .frame.")
    return checkpoint.records[key]
