"""The chart of a training run."""

import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.plots.axes import BAR_COLOR, as_label, axes_or_new
from ckpt_widgets.runs.flags import FLAGS
from ckpt_widgets.runs.history import read_history
from ckpt_widgets.runs.pictures import TITLES, Metric, Rows, picture_of
from ckpt_widgets.runs.steps import Run
from ckpt_widgets.runs.verdict import judge

_MARKS = {
    "zero": ("o", "#59626e"),
    "jump": ("^", "#cf4a1d"),
    "huge": ("s", "#cf4a1d"),
    "inf": ("P", "#f2b600"),
    "nan": ("X", "#e0189b"),
}
_MOST_LABELS, _MOST_STEP_LABELS = 48, 12


def timeline(run: Any, *, metric: Metric = "change", rows: Rows = "modules", ax: Axes | None = None) -> Axes:
    """Modules or experts down and steps across, with flagged cells marked, under the loss and the verdict."""
    if metric not in TITLES or rows not in ("modules", "experts"):
        raise CheckpointError(
            f"A timeline has no {metric!r} by {rows!r}. Pick one of {', '.join(TITLES)}, by modules or experts."
        )
    history = read_history(Run(run))
    if not (picture := picture_of(history, rows)):
        raise CheckpointError('This run has no experts. Use rows="modules".')
    ax = top = axes_or_new(ax, (9.0, min(3.2 + 0.16 * len(picture.labels), 11.0)))
    low, high = picture.domain(metric)
    values = np.clip(picture.values(metric), low, high)
    colors = colormaps["Blues"].with_extremes(bad="#e2e5ea")
    image = ax.imshow(values, colors, LogNorm(low, high), aspect="auto", interpolation="nearest")
    ax.figure.colorbar(image, ax=ax, pad=0.02, label=TITLES[metric])
    for flag, (marker, color) in _MARKS.items():
        across, down = np.nonzero(picture.sums.flag == FLAGS.index(flag))
        if len(across):
            ax.scatter(across, down, 36, color, marker=marker, label=flag, edgecolors="white", linewidths=0.5)
    if picture.sums.flag.any():
        ax.legend(loc="upper right", bbox_to_anchor=(1, -0.05), ncols=len(_MARKS), frameon=False, fontsize="small")
    numbers = [step.number for step in history.steps]
    for axis, labels, most in ((ax.xaxis, numbers, _MOST_STEP_LABELS), (ax.yaxis, picture.labels, _MOST_LABELS)):
        every = -(-len(labels) // most)
        axis.set_ticks(
            range(0, len(labels), every), [as_label(str(each)) for each in labels[::every]], fontsize="small"
        )
    ax.set_xlabel(history.unit.capitalize())
    if history.losses:
        top = ax.inset_axes((0, 1.03, 1, 0.25), sharex=ax)
        top.plot([history.losses.values.get(number, np.nan) for number in numbers], ".-", color=BAR_COLOR)
        top.set(ylabel=history.losses.name, xlim=(-0.5, len(numbers) - 0.5))
        top.tick_params(labelbottom=False, labelsize="small")
        if min(history.losses.values.values()) > 0:
            top.set_yscale("log")
    top.set_title(
        textwrap.fill(judge(history).lines[0], 90, max_lines=3).replace("$", r"\$"), loc="left", fontsize="small"
    )
    return ax
