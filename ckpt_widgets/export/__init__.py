"""Writing tensors to a file, a set of shards or a folder."""

from ckpt_widgets.export.destination import DestinationExistsError
from ckpt_widgets.export.exporting import ExportOptions, export_conversion, export_tensors, restore_source
from ckpt_widgets.export.report import ExportReport

__all__ = [
    "DestinationExistsError",
    "ExportOptions",
    "ExportReport",
    "export_conversion",
    "export_tensors",
    "restore_source",
]
