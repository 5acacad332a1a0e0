"""LoRA adapters and MoE experts: their figures, what is wrong with them, and whether they fit a base."""

from concurrent.futures import Executor
from typing import Any

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.lora.merging.fit import Fit, fit_adapter
from ckpt_widgets.lora.reading.adapter import AdapterIndex, read_adapter
from ckpt_widgets.lora.reading.layout import Layout
from ckpt_widgets.lora.reading.modules import Note
from ckpt_widgets.lora.reading.plain import plain_experts
from ckpt_widgets.lora.scanning.scan import ExpertScan, scan_experts
from ckpt_widgets.model.names.adapters import is_factor

__all__ = [
    "AdapterIndex",
    "ExpertScan",
    "Fit",
    "Layout",
    "Note",
    "fit_adapter",
    "has_experts",
    "is_adapter",
    "lora_experts",
    "rank_checks",
    "read_adapter",
    "scan_experts",
]


def lora_experts(
    source: Any,
    *,
    base: Any = None,
    scale: float | None = None,
    order: str = "auto",
    orientation: str = "auto",
    shared: str = "auto",
    experts: int | None = None,
    executor: Executor | None = None,
) -> pd.DataFrame:
    """A row for each module, matrix and expert, with its figures and a `flag` that is empty if it is healthy.

    `matrix` is "A", "B" or the scaled update "BA", and "W" for a model's own experts. `scale` replaces
    alpha / rank. `order`, `orientation`, `shared` and `experts` say how stacked or fused factors are laid out;
    `base` tells the number of experts where nothing else does.
    """
    layout = Layout(order, orientation, shared, experts)
    adapter = read_adapter(source, layout, base=None if base is None else as_checkpoint(base), scale=scale)
    return scan_experts(adapter, executor=executor).frame


def is_adapter(checkpoint: Checkpoint) -> bool:
    return any(map(is_factor, checkpoint.records))


def has_experts(checkpoint: Checkpoint) -> bool:
    """Whether the heatmap has something to show: an adapter, or a model's own experts."""
    return next(plain_experts(checkpoint), None) is not None or is_adapter(checkpoint)


def rank_checks(checkpoint: Checkpoint) -> pd.DataFrame:
    """A's rank against B's, for each whole pair."""
    modules = read_adapter(checkpoint, scale=1.0).modules if is_adapter(checkpoint) else []
    rows = [
        (module.keys["A"], module.keys["B"], module.ranks["A"], module.ranks["B"])
        for module in modules
        if len(module.ranks) == 2
    ]
    frame = pd.DataFrame(rows, columns=["a_key", "b_key", "a_rank", "b_rank"])
    return frame.assign(ok=frame["a_rank"] == frame["b_rank"])
