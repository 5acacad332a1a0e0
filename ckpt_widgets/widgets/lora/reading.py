"""What the user says about an adapter, and the scan that follows from it."""

from dataclasses import dataclass
from functools import cached_property

import traitlets

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.lora import ExpertScan, Fit, Layout, Note, fit_adapter, scan_experts
from ckpt_widgets.lora.merging.merge import read_renamed
from ckpt_widgets.lora.reading.layout import CHOICES
from ckpt_widgets.lora.reading.modules import ERROR
from ckpt_widgets.lora.scanning.flags import FLAGS, UNTRAINED
from ckpt_widgets.lora.scanning.grid import MATRICES, METRICS, Grid, grids
from ckpt_widgets.model.names.adapters import is_factor
from ckpt_widgets.widgets.base import Tone

# Up to these, a scan is over before a progress bar could show; past the last, it waits to be asked.
INSTANT_TENSORS, _INSTANT_BYTES, _UNASKED_BYTES = 1000, 32 * 10**6, 4 * 10**9


class LoraSettings(traitlets.HasTraits):
    """What the user chooses, in Python or in the browser."""

    metric = traitlets.Enum(list(METRICS), "norm").tag(sync=True)
    matrix = traitlets.Enum(MATRICES, "BA").tag(sync=True)
    order = traitlets.Enum(["auto", *CHOICES["order"]], "auto").tag(sync=True)
    orientation = traitlets.Enum(["auto", *CHOICES["orientation"]], "auto").tag(sync=True)
    shared = traitlets.Enum(["auto", *CHOICES["shared"]], "auto").tag(sync=True)
    experts = traitlets.Int(None, min=1, allow_none=True).tag(sync=True)
    scale = traitlets.Float(None, allow_none=True).tag(sync=True)
    adapter_rules = traitlets.Unicode().tag(sync=True)
    adapter_untie = traitlets.Bool(False).tag(sync=True)


SETTINGS = tuple(LoraSettings.class_trait_names())
LAYOUT_SETTINGS = (*CHOICES, "experts")


@dataclass(frozen=True)
class Reading:
    """All that follows from the file and one choice of layout."""

    scan: ExpertScan
    grids: dict[str, Grid]
    fit: Fit | None

    @cached_property
    def badge(self) -> tuple[str, Tone] | None:
        bad = sum(
            int(((grid.flags > 0) & (grid.flags <= FLAGS.index(UNTRAINED))).sum()) for grid in self.grids.values()
        )
        return (f"{bad:,}", ERROR if self.scan.findings[0].level == ERROR else "warning") if bad else None

    @property
    def notes(self) -> list[Note]:
        """The findings, worst first; then how the adapter fits the base."""
        return [*self.scan.notes, *(self.fit.notes if self.fit else ())]


def read_experts(
    checkpoint: Checkpoint, base: Checkpoint | None, settings: LoraSettings, progress: Progress | None = None
) -> Reading:
    layout = Layout(settings.order, settings.orientation, settings.shared, settings.experts)
    adapter = read_renamed(checkpoint, settings.adapter_rules, layout, base=base, scale=settings.scale)
    scan = scan_experts(adapter, progress=progress)
    fit = None if base is None else fit_adapter(adapter, base, untie=settings.adapter_untie)
    reading = Reading(scan, grids(scan), fit)
    _ = reading.badge, scan.findings, fit and fit.notes  # here, not later under the lock
    return reading


def bytes_to_scan(checkpoint: Checkpoint) -> int:
    records = checkpoint.records
    keys = list(filter(is_factor, records)) or [key for key in records if "exp" in key] or records
    return sum(records[key].nbytes for key in keys)


def is_instant(checkpoint: Checkpoint) -> bool:
    is_few = len(checkpoint) <= INSTANT_TENSORS
    return is_few and scans_unasked(checkpoint) and bytes_to_scan(checkpoint) <= _INSTANT_BYTES


def scans_unasked(checkpoint: Checkpoint) -> bool:
    return "://" not in checkpoint.name and bytes_to_scan(checkpoint) <= _UNASKED_BYTES
