"""What the charts share: their axes, their colours, and labels that stay text."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from ckpt_widgets.checkpoint import as_checkpoint

BAR_COLOR = "#6b93e6"
KIND_COLORS = {
    "attention": "#5b8def",
    "feed-forward": "#eb9a4b",
    "convolution": "#3fb5a3",
    "embedding": "#a583e6",
    "normalization": "#e377a0",
    "other": "#9aa3b0",
}
_MAX_LABEL_CHARACTERS = 48


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (7.0, 4.0)) -> Axes:
    return ax or pyplot.subplots(figsize=size, layout="constrained")[1]


def frame_of(source: Any) -> pd.DataFrame:
    """The rows to draw: a selection as it is, or the whole frame of any source."""
    return source if isinstance(source, pd.DataFrame) else as_checkpoint(source).frame


def as_label(text: str) -> str:
    """A key, shortened, and with no dollar sign to open a formula."""
    short = text if len(text) <= _MAX_LABEL_CHARACTERS else "…" + text[1 - _MAX_LABEL_CHARACTERS :]
    return "".join(each if each.isprintable() else "?" for each in short).replace("$", r"\$")


def ranked_axes(ax: Axes | None, labels: Sequence[str], unit: Callable[[float], str], row_inches: float = 0.28) -> Axes:
    """Axes for horizontal bars at 0, 1, 2 and so on, the first at the top."""
    ax = axes_or_new(ax, (7.0, 1.1 + row_inches * max(len(labels), 2)))
    ax.set_yticks(range(len(labels)), [as_label(label) for label in labels])
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: unit(value)))
    ax.margins(x=0.12)
    ax.tick_params(axis="y", length=0)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
