"""Writing torch's zip format as a stream, without torch."""

import struct
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from copy import copy
from typing import Any

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.torch_pickle import spell
from ckpt_widgets.formats.writers.writer import Payload, Writer

_ALIGNMENT = 64  # of each storage in the file, for torch.load(mmap=True)
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES, _FIELD_HEADER_BYTES = 30, 20, 4
_ZIP64_FROM = 2**30  # below the size at which zipfile would add that field unasked


def write(payload: Payload, sink: Sink) -> None:
    """Write an archive from the sink's position on, as if the file began there."""
    index, stored = spell(_saved_object(payload))
    window: Any = _Window(sink)
    with zipfile.ZipFile(window, "w") as archive:
        _add(archive, "data.pkl", len(index), [index])
        _add(archive, "byteorder", 6, [b"little"])
        for number, record in enumerate(stored):
            _add(archive, f"data/{number}", record.nbytes, sink.blocks(record))
        _add(archive, "version", 2, [b"3\n"])


class _Window:
    """The sink from its present position on."""

    def __init__(self, sink: Sink) -> None:
        self.write, self.flush, self._sink, self._start = sink.write, sink.flush, sink, sink.tell()

    def tell(self) -> int:
        return self._sink.tell() - self._start

    def seek(self, position: int) -> None:
        self._sink.seek(self._start + position)


def _add(archive: zipfile.ZipFile, name: str, size: int, blocks: Iterable[bytes | memoryview]) -> None:
    member, is_large = zipfile.ZipInfo(f"archive/{name}"), size >= _ZIP64_FROM
    member.create_system = 3  # the default depends on the platform
    header = _LOCAL_HEADER_BYTES + len(member.filename) + _FIELD_HEADER_BYTES + _ZIP64_FIELD_BYTES * is_large
    padding = -(archive.start_dir + header) % _ALIGNMENT
    member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    with archive.open(member, "w", force_zip64=is_large) as file:
        for block in blocks:
            file.write(block)
    member.extra = b""  # the central directory needs no padding


def _saved_object(payload: Payload) -> Any:
    """Metadata is an attribute of the state dict, so that `load_state_dict` does not see it."""
    saved = OrderedDict(payload.tensors) if payload.tree is None else payload.tree
    if payload.meta and not payload.nest:
        saved = copy(saved)
        vars(saved)["metadata"] = payload.meta
    for name in reversed(payload.nest):
        saved = {name: saved}
    return payload.meta | saved if payload.nest else saved


WRITER = Writer(
    "torch",
    (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"),
    write,
    ITEMSIZE,
    keeps_ties=True,
    keeps_meta=True,
    nests=True,
    shards=True,
    keeps_trees=True,
    folder_file="pytorch_model.bin",
)
