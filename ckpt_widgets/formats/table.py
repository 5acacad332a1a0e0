"""The formats that open. A new format is one module and one row here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ckpt_widgets.formats import safetensors, torch_legacy, torch_zip
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.location import Location
from ckpt_widgets.formats.probe import Probe

_Source = TypeVar("_Source", Probe, Location)


@dataclass(frozen=True)
class Format(Generic[_Source]):
    name: str
    sniff: Callable[[_Source], bool]
    index: Callable[[_Source], Contents]


# Tried in order. Where a folder holds the same weights twice, the earlier format is the one shown.
FILE_FORMATS: list[Format[Probe]] = [
    Format("safetensors", safetensors.sniff, safetensors.index),
    Format("torch", torch_zip.sniff, torch_zip.index),
    Format("torch legacy", torch_legacy.sniff, torch_legacy.index),
]

# Folders that are one checkpoint, not a collection of files.
FOLDER_FORMATS: list[Format[Location]] = [
    Format("torch", torch_zip.sniff_folder, torch_zip.index_folder),
]
