"""GGUF: typed metadata, a table of tensors, then their aligned bytes.

The gguf package gives the block sizes and dequantizes. Its reader is not used, because it maps the file.
"""

import struct
from functools import partial
from math import prod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.core.record import Encoding, TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.formats.files.cursor import Cursor, parsing
from ckpt_widgets.formats.files.derived_blobs import DecodedBlob, UnreadableBlob, from_big_endian
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import checked_window

_PLAIN_TYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
}
_NUMBER_LAYOUTS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_DEFAULT_ALIGNMENT = 32


class _Entry(NamedTuple):
    key: str
    shape: Shape
    type_id: int
    offset: int


class _Header:
    def __init__(self, cursor: Cursor, order: str) -> None:
        self._cursor, self._order = cursor, order

    def number(self, layout: str) -> Any:
        return self._cursor.unpack(self._order + layout)

    def text(self) -> str:
        return self._cursor.take(self.number("Q")).decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBER_LAYOUTS:
            return self.number(_NUMBER_LAYOUTS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        limits.check_limit(self._cursor.blob.name, "nesting", depth, limits.MAX_NESTING)
        kind, count = self.number("I"), self._cursor.count_entries(self.number("Q"))
        if kind not in _NUMBER_LAYOUTS:
            return [self.value(kind, depth + 1) for _ in range(count)]
        layout = f"{self._order}{count}{_NUMBER_LAYOUTS[kind]}"
        return list(struct.unpack(layout, self._cursor.take(struct.calcsize(layout))))

    def entry(self) -> _Entry:
        key, axes = self.text(), self.number("I")
        limits.check_limit(self._cursor.blob.name, "axes", axes, limits.MAX_AXES)
        shape = tuple(reversed([self.number("Q") for _ in range(axes)]))  # GGUF lists the fastest axis first
        return _Entry(key, limits.checked_shape(shape), self.number("I"), self.number("Q"))


def sniff(file: Probe) -> bool:
    return file.head.startswith(b"GGUF")


def index(file: Probe) -> Contents:
    gguf = require("gguf", extra="gguf", purpose=f"Opening {file.name}, a GGUF file,")
    order = "<" if any(file.head[4:6]) else ">"  # the version is a small number
    with file.blob.open() as reader, parsing(file.name, "GGUF header"):
        cursor = Cursor(file.blob, reader)
        header = _Header(cursor, order)
        cursor.skip(4)
        if (version := header.number("I")) not in (2, 3):
            raise CheckpointError(f"{file.name} is GGUF version {version}; 2 and 3 open. Convert the model again.")
        tensor_count, value_count = header.number("Q"), cursor.count_entries(header.number("Q"))
        limits.check_limit(file.name, "keys", tensor_count, limits.MAX_KEYS)
        meta = {header.text(): header.value(header.number("I")) for _ in range(value_count)}
        entries = [header.entry() for _ in range(tensor_count)]
        alignment = meta.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"the alignment {alignment!r} is no power of two")
        data_start = cursor.position + -cursor.position % alignment
        tensors = _records(gguf, file.blob, entries, data_start, is_big_endian=order == ">")
    problems = [each.blob.reason for each in tensors.values() if isinstance(each.blob, UnreadableBlob)]
    problems += _restore_shapes(tensors, meta, file.name)
    return Contents({MAIN_GROUP: tensors}, meta, list(dict.fromkeys(problems)))


def _restore_shapes(tensors: Tensors, meta: dict[str, Any], name: str) -> list[str]:
    """ComfyUI's converter reshapes a tensor to fit the quantizer's blocks, and notes the true shape."""
    unfit = []
    for key, record in tensors.items():
        if (stated := meta.get(_TRUE_SHAPE + key)) is None:
            continue
        shape = tuple(stated) if isinstance(stated, list) else ()
        if limits.is_valid_shape(shape) and prod(shape) == record.numel:
            tensors[key] = replace(record, shape=shape)
        else:
            unfit.append(key)
    return (
        [f"The shapes that {name} notes for {listed(unfit)} do not fit, so they are shown as stored."] if unfit else []
    )


def _records(gguf: ModuleType, file: Blob, entries: list[_Entry], data_start: int, *, is_big_endian: bool) -> Tensors:
    offsets = sorted({entry.offset for entry in entries})
    ends = dict(zip(offsets, [*offsets[1:], file.size - data_start], strict=False))
    tensors: Tensors = {}
    for entry in entries:
        if entry.key in tensors:
            raise ValueError(f"it lists {entry.key} twice")
        room = max(ends[entry.offset] - entry.offset, 0)
        record = _record(gguf, file, entry, data_start + entry.offset, room, is_big_endian)
        if (record.encoding or record).nbytes > room:
            raise ValueError(f"the bytes of {entry.key} overlap those of the next tensor")
        tensors[entry.key] = record
    return tensors


def _record(gguf: ModuleType, file: Blob, entry: _Entry, start: int, room: int, is_big_endian: bool) -> TensorRecord:
    def unreadable(name: str, nbytes: int, advice: str) -> TensorRecord:
        reason = f"{file.name} holds {name} tensors, whose values cannot be read. {advice}"
        blob = UnreadableBlob(file.name, prod(entry.shape) * 4, reason)
        return TensorRecord("float32", entry.shape, blob, backend="gguf", encoding=Encoding(name, nbytes))

    if entry.type_id not in gguf.GGML_QUANT_SIZES:
        return unreadable(f"type-{entry.type_id}", room, "A newer gguf package may know the type: pip install -U gguf")
    kind = gguf.GGMLQuantizationType(entry.type_id)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if (entry.shape or (1,))[-1] % block_values:
        raise ValueError(f"the rows of {entry.key} are no whole number of {kind.name} blocks")
    nbytes = prod(entry.shape) // block_values * block_bytes
    stored = checked_window(file, start if nbytes else 0, nbytes)
    if dtype := _PLAIN_TYPES.get(kind.name):
        if is_big_endian:
            return TensorRecord(dtype, entry.shape, from_big_endian(stored, dtype), backend="gguf")
        return TensorRecord(dtype, entry.shape, file, stored.start, backend="gguf")
    if is_big_endian:
        return unreadable(kind.name, nbytes, "The file is big-endian: convert it with gguf-convert-endian.")
    blob = DecodedBlob(stored, block_bytes, block_values * 4, partial(_dequantize, file.name, entry.type_id))
    return TensorRecord("float32", entry.shape, blob, backend="gguf", encoding=Encoding(kind.name, nbytes))


def _dequantize(name: str, type_id: int, blocks: np.ndarray) -> np.ndarray:
    gguf = require("gguf", extra="gguf", purpose=f"Reading {name}")
    kind = gguf.GGMLQuantizationType(type_id)
    try:
        return gguf.dequantize(blocks.reshape(1, -1), kind)  # as one row, because it loops over rows in Python
    except NotImplementedError as error:
        raise CheckpointError(
            f"{name} holds {kind.name} tensors, which the gguf package cannot dequantize. "
            "A newer one may: pip install -U gguf"
        ) from error
