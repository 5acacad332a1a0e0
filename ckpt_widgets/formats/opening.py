"""From whatever the user passes as a source to its contents."""

import os
from typing import Any

from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.in_memory import LiveTensors
from ckpt_widgets.formats.location import LocalPath
from ckpt_widgets.formats.probe import Probe
from ckpt_widgets.formats.single_file import index_file


def open_source(source: Any) -> Contents:
    if isinstance(source, str | os.PathLike):
        return index_file(Probe(LocalPath(source)))
    return contents_of(source, type(source).__name__, LiveTensors().record)
