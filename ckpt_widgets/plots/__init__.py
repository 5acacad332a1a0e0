"""The widgets' charts in matplotlib. Each draws on `ax`, or on a new figure, and returns the axes."""

from ckpt_widgets.plots.lora import lora_heatmap
from ckpt_widgets.plots.runs import timeline
from ckpt_widgets.plots.sizes import breakdown, footprint, icicle, shape_histogram
from ckpt_widgets.plots.values import slice_heatmap, value_histogram

__all__ = [
    "breakdown",
    "footprint",
    "icicle",
    "lora_heatmap",
    "shape_histogram",
    "slice_heatmap",
    "timeline",
    "value_histogram",
]
