"""Writing torch's zip format as a stream, without torch.

The pickle is spelt out in the few opcodes that `torch.load(weights_only=True)` accepts. Metadata becomes an
attribute of the state dict, so that `load_state_dict` sees tensors only.
"""

import pickle
import struct
import zipfile
from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.strides import Shape, contiguous_strides
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.opcodes import push_global, push_plain, push_text
from ckpt_widgets.formats.writers.writer import Payload, Writer

_STORAGE_CLASSES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_ALIGNMENT = 64  # of each storage in the file, for torch.load(mmap=True)
_LOCAL_HEADER_BYTES, _ZIP64_FIELD_BYTES, _FIELD_HEADER_BYTES = 30, 20, 4
_ZIP64_FROM = 2**30  # below the size at which zipfile would add that field unasked


def write(payload: Payload, sink: Sink) -> None:
    """Write an archive from the sink's position on, as if the file began there."""
    ties = payload.shared
    stored = [key for key in payload.tensors if key not in ties]
    numbers = {key: number for number, key in enumerate(stored)}
    index = _pickle(payload, {key: numbers[ties.get(key, key)] for key in payload.tensors})
    window: Any = _Window(sink)
    with zipfile.ZipFile(window, "w") as archive:
        _add(archive, "data.pkl", len(index), [index])
        _add(archive, "byteorder", 6, [b"little"])
        for key, number in numbers.items():
            _add(archive, f"data/{number}", payload.tensors[key].nbytes, sink.blocks(payload.tensors[key]))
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


def _pickle(payload: Payload, storages: dict[str, int]) -> bytes:
    parts = [_empty_ordered_dict(), pickle.MARK]
    for key, record in payload.tensors.items():
        before, after = _around_storage_key(record.dtype, record.shape)
        parts += push_text(key), before, push_text(str(storages[key])), after
    body = b"".join(parts) + pickle.SETITEMS
    for name in reversed(payload.nest):
        beside = {key: value for key, value in payload.meta.items() if key != name} if name == payload.nest[0] else {}
        body = push_plain(beside) + push_text(name) + body + pickle.SETITEM
    if payload.meta and not payload.nest:
        body += push_plain({"metadata": payload.meta}) + pickle.BUILD
    return pickle.PROTO + b"\x02" + body + pickle.STOP


@lru_cache(maxsize=1024)
def _around_storage_key(dtype: str, shape: Shape) -> tuple[bytes, bytes]:
    """The opcodes of a tensor, before and after the name of its storage."""
    if dtype in _STORAGE_CLASSES:
        rebuild, storage = "_rebuild_tensor_v2", push_global("torch", f"{_STORAGE_CLASSES[dtype]}Storage")
        count, last_argument = prod(shape), b""
    else:  # newer dtypes have no storage class of their own
        rebuild, storage = "_rebuild_tensor_v3", push_global("torch.storage", "UntypedStorage")
        count, last_argument = prod(shape) * ITEMSIZE[dtype], push_global("torch", dtype)
    before = push_global("torch._utils", rebuild) + pickle.MARK + pickle.MARK + push_text("storage") + storage
    end_of_storage = push_text("cpu") + push_plain(count) + pickle.TUPLE + pickle.BINPERSID
    view = b"".join(map(push_plain, (0, shape, contiguous_strides(shape), False)))
    return before, end_of_storage + view + _empty_ordered_dict() + last_argument + pickle.TUPLE + pickle.REDUCE


def _empty_ordered_dict() -> bytes:
    return push_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE


WRITER = Writer(
    "torch",
    (".pt", ".pth", ".bin", ".ckpt", ".pt.tar", ".pth.tar"),
    write,
    ITEMSIZE,
    keeps_ties=True,
    keeps_meta=True,
    nests=True,
    shards=True,
    folder_file="pytorch_model.bin",
)
