"""A notebook workbench for model checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ckpt_widgets.core.version import __version__ as __version__

if TYPE_CHECKING:
    from ckpt_widgets import plots, samples
    from ckpt_widgets.adapter import Adapter
    from ckpt_widgets.analysis.combining import combine
    from ckpt_widgets.analysis.diff import diff
    from ckpt_widgets.analysis.findings import findings
    from ckpt_widgets.analysis.layout import layout_frame
    from ckpt_widgets.bridges.mix_module import MixModule
    from ckpt_widgets.bridges.presets import paddle_to_torch, torch_to_paddle
    from ckpt_widgets.bridges.weight_trans import WeightTrans
    from ckpt_widgets.checkpoint import Checkpoint
    from ckpt_widgets.checks import check_dimensions
    from ckpt_widgets.converter import Converter
    from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
    from ckpt_widgets.loading import load
    from ckpt_widgets.lora import lora_experts
    from ckpt_widgets.plan.hooks import DROP
    from ckpt_widgets.porting import port
    from ckpt_widgets.runs import timeline
    from ckpt_widgets.verify.recording import record_outputs
    from ckpt_widgets.widgets.editor import KeyMappingEditor
    from ckpt_widgets.widgets.explorer import CheckpointExplorer
    from ckpt_widgets.widgets.explorer.run import RunTimeline
    from ckpt_widgets.widgets.footprint import Footprint
    from ckpt_widgets.widgets.lora.widget import LoraExpertHeatmap
    from ckpt_widgets.widgets.overview import Overview
    from ckpt_widgets.widgets.shapes import ShapeHistogram
    from ckpt_widgets.widgets.tree import ParameterTree

__all__ = [
    "DROP",
    "Adapter",
    "Checkpoint",
    "CheckpointError",
    "CheckpointExplorer",
    "CheckpointWarning",
    "Converter",
    "Footprint",
    "KeyMappingEditor",
    "LoraExpertHeatmap",
    "MixModule",
    "Overview",
    "ParameterTree",
    "RunTimeline",
    "ShapeHistogram",
    "WeightTrans",
    "check_dimensions",
    "combine",
    "diff",
    "findings",
    "layout_frame",
    "load",
    "lora_experts",
    "paddle_to_torch",
    "plots",
    "port",
    "record_outputs",
    "samples",
    "timeline",
    "torch_to_paddle",
]

# Imported on first use, so that opening a file pays for neither widgets nor torch.
_HOMES = {
    "Adapter": "adapter",
    "Checkpoint": "checkpoint",
    "CheckpointError": "core.errors",
    "CheckpointExplorer": "widgets.explorer",
    "CheckpointWarning": "core.errors",
    "Converter": "converter",
    "DROP": "plan.hooks",
    "Footprint": "widgets.footprint",
    "KeyMappingEditor": "widgets.editor",
    "LoraExpertHeatmap": "widgets.lora.widget",
    "MixModule": "bridges.mix_module",
    "Overview": "widgets.overview",
    "ParameterTree": "widgets.tree",
    "RunTimeline": "widgets.explorer.run",
    "ShapeHistogram": "widgets.shapes",
    "WeightTrans": "bridges.weight_trans",
    "check_dimensions": "checks",
    "combine": "analysis.combining",
    "diff": "analysis.diff",
    "findings": "analysis.findings",
    "layout_frame": "analysis.layout",
    "load": "loading",
    "lora_experts": "lora",
    "paddle_to_torch": "bridges.presets",
    "port": "porting",
    "record_outputs": "verify.recording",
    "timeline": "runs",
    "torch_to_paddle": "bridges.presets",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
