"""Writing Keras' `.weights.h5`. A key is the path of its dataset: `layers.dense.vars.0`.

h5py lays the file out in memory, with room for every tensor but no values. Those then stream into their places.
"""

import io
import os
from typing import Any

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.pickles.arrays import NUMPY_CODES
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.nested import nested
from ckpt_widgets.formats.writers.writer import Payload, Writer


class _Outline(io.RawIOBase):
    """A file that holds only the runs of bytes that were written to it, however far apart they are."""

    def __init__(self) -> None:
        self.runs: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        self.runs.append((self._position, bytes(data)))
        self._position += len(data)
        self.size = max(self.size, self._position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        wanted, first = bytearray(len(buffer)), self._position
        for start, data in self.runs:
            low, high = max(start, first), min(start + len(data), first + len(wanted))
            if low < high:
                wanted[low - first : high - first] = data[low - start : high - start]
        memoryview(buffer)[:] = wanted
        self._position += len(wanted)
        return len(wanted)

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size


def write(payload: Payload, sink: Sink) -> None:
    h5py = require("h5py", extra="keras", purpose="Writing a Keras file")
    if strays := [key for key in payload.tensors if key.split(".")[-2:-1] != ["vars"] or "/" in key]:
        raise CheckpointError(
            f"Keras would not find {listed(strays)}: it looks for keys such as layers.dense.vars.0. "
            "Give the Converter the Keras model as its target, and rules that lead there."
        )
    outline, places = _Outline(), dict[int, TensorRecord]()
    with h5py.File(outline, "w") as root:
        _add_group(h5py, root, nested(payload.tensors, "Keras"), places)
    sink.seek(outline.size - 1)
    sink.write(b"\0")
    for start, data in outline.runs:
        sink.seek(start)
        sink.write(data[: max(outline.size - start, 0)])
    for start, record in places.items():
        sink.seek(start)
        sink.write_tensors([record])


def _add_group(h5py: Any, group: Any, members: dict[str, Any], places: dict[int, TensorRecord]) -> None:
    for name, member in members.items():
        if isinstance(member, dict):
            _add_group(h5py, group.create_group(name), member, places)
            continue
        settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
        settings.set_obj_track_times(False)
        # HDF5 has no bfloat16, so Keras stores opaque pairs of bytes, and names the type in an attribute.
        stored = h5py.h5t.py_create(np.dtype("V2") if member.dtype == "bfloat16" else NUMPY[member.dtype], logical=True)
        space = h5py.h5s.create_simple(member.shape) if member.shape else h5py.h5s.create(h5py.h5s.SCALAR)
        dataset = h5py.Dataset(h5py.h5d.create(group.id, name.encode(), stored, space, settings))
        if member.dtype == "bfloat16":
            dataset.attrs["dtype"] = "bfloat16"
        if member.numel:
            places[dataset.id.get_offset()] = member


WRITER = Writer("keras", (".weights.h5",), write, {*NUMPY_CODES.values(), "bfloat16"})
