"""safetensors: a length, a JSON header, then the tensors' bytes."""

from itertools import chain, repeat
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.columns import first_rows, number_values
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import Encoding, TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Piece, Tensors
from ckpt_widgets.formats.files.derived_blobs import UnreadableBlob
from ckpt_widgets.formats.files.location import cut_short, damaged
from ckpt_widgets.formats.files.probe import Probe

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",  # the header counts values, where torch counts pairs
}
METADATA = "__metadata__"
_OFFSETS = "DCP_SHARDING_INFO"


class _NarrowType(NamedTuple):
    name: str
    bits: int
    cause: str  # why its values may not be readable


_NO_BIT_ORDER = "torch has no such dtype, and the format does not state the order of its bits"
_NARROW_TYPES = {
    "F4": _NarrowType("float4_e2m1", 4, "torch needs an even number of them in a row"),
    "F6_E2M3": _NarrowType("float6_e2m3", 6, _NO_BIT_ORDER),
    "F6_E3M2": _NarrowType("float6_e3m2", 6, _NO_BIT_ORDER),
}
_UNREADABLE = "unreadable"


class _Entry(msgspec.Struct, gc=False):
    """A tensor's entry. The metadata decodes as one too, which spares a second pass; hence the strings."""

    dtype: str = ""
    shape: tuple[int, ...] | str = ""
    data_offsets: tuple[int, int] | str = ""


class _Place(msgspec.Struct):
    saved_offsets: tuple[int, ...]


class _Metadata(msgspec.Struct):
    values: dict[str, Any] | None = msgspec.field(default=None, name=METADATA)


_ENTRIES = msgspec.json.Decoder(dict[str, _Entry | None])


def sniff(file: Probe) -> bool:
    return file.head[8:].lstrip().startswith(b"{") and file.head[5:8] == bytes(3)


def index(file: Probe) -> Contents:
    header_size = int.from_bytes(file.head[:8], "little")
    limits.check_limit(file.name, "header bytes", header_size, limits.MAX_HEADER_BYTES)
    data_start = 8 + header_size
    if data_start > file.blob.size:
        raise cut_short(file.blob, data_start)
    header = bytearray(header_size)
    with file.blob.open() as reader:
        reader.read_into(8, memoryview(header))
    try:
        entries = _ENTRIES.decode(header)
        metadata = _read_metadata(header) if entries.pop(METADATA, None) else {}
        limits.check_limit(file.name, "keys", len(entries), limits.MAX_KEYS)
        tensors, offsets, problems = _records(file, entries, data_start)
        problems += _check_extents(file, offsets, data_start)
        pieces = _pieces(file, tensors, metadata[_OFFSETS]) if _OFFSETS in metadata else {}
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(file.name, f"its safetensors header is not valid ({error})") from error
    return Contents({MAIN_GROUP: tensors}, metadata, problems, pieces=pieces)


def _pieces(file: Probe, tensors: Tensors, stated: Any) -> dict[TensorRecord, Piece]:
    """torch writes offsets into every file, but the tensors are pieces only where each rank wrote its own."""
    places = msgspec.json.decode(str(stated), type=dict[str, _Place])
    corners = {key: places[key].saved_offsets for key in tensors if key in places}
    if not file.location.name.startswith("shard-") and not any(map(any, corners.values())):
        return {}
    if any(
        len(corner) != len(tensors[key].shape) or not limits.is_valid_shape(corner) for key, corner in corners.items()
    ):
        raise ValueError("the offsets of a rank's piece do not fit it")
    return {tensors[key]: Piece(tuple((offset,) for offset in corner), None) for key, corner in corners.items()}


def _read_metadata(header: bytearray) -> dict[str, Any]:
    # Writers put it first, where it can be cut out without a pass over every entry.
    if header.startswith(b'{"__metadata__":') and (end := header.find(b"}")) > 0:
        try:
            return msgspec.json.decode(header[: end + 1] + b"}", type=_Metadata).values or {}
        except msgspec.DecodeError:
            pass  # that brace was inside a value
    return msgspec.json.decode(header, type=_Metadata).values or {}


def _records(file: Probe, entries: dict[str, Any], data_start: int) -> tuple[Tensors, np.ndarray, list[str]]:
    """The tensors, their offsets and their problems. It goes by columns: a loop in Python takes twice as long."""
    keys, values = list(entries), list(entries.values())
    spans = list(map(getattr, values, repeat("data_offsets"), repeat("")))
    if str in set(map(type, spans)):
        raise ValueError(f"{keys[list(map(type, spans)).index(str)]} has no offsets")
    offsets = np.fromiter(chain.from_iterable(spans), np.int64).reshape(-1, 2)
    codes, _ = number_values(map(attrgetter("dtype", "shape"), values))
    described = [_describe(file, keys[row], values[row]) for row in first_rows(codes)]
    dtypes, shapes, sizes = (np.fromiter((each[column] for each in described), object) for column in range(3))
    needed = sizes.astype(np.int64)[codes]
    for row in np.flatnonzero((offsets[:, 1] - offsets[:, 0] != needed) | (offsets < 0).any(axis=1))[:1]:
        raise ValueError(f"{keys[row]} needs {needed[row]:,} bytes, but its offsets are {list(spans[row])}")
    starts = (offsets[:, 0] + data_start).tolist()
    entries.update(zip(keys, map(TensorRecord, dtypes[codes], shapes[codes], repeat(file.blob), starts), strict=True))
    reasons = set()
    for row in np.flatnonzero((dtypes == _UNREADABLE)[codes]):
        record = entries[keys[row]] = _unreadable(file, values[row].dtype, shapes[codes[row]], int(needed[row]))
        reasons.add(record.blob.reason)  # type: ignore[union-attr]
    return entries, offsets, sorted(reasons)


def _describe(file: Probe, key: str, entry: _Entry) -> tuple[str, Shape, int]:
    if entry.dtype not in DTYPES and entry.dtype not in _NARROW_TYPES:
        raise CheckpointError(
            f"{file.name} stores {key} as {entry.dtype!r:.40}, a dtype that torch lacks. Save it in another dtype."
        )
    if isinstance(entry.shape, str) or not limits.is_valid_shape(entry.shape):
        raise ValueError(f"{key} has the shape {entry.shape!r:.80}")
    shape = entry.shape
    if entry.dtype not in _NARROW_TYPES:
        return DTYPES[entry.dtype], shape, prod(shape) * ITEMSIZE[DTYPES[entry.dtype]]
    nbytes, spare_bits = divmod(prod(shape) * _NARROW_TYPES[entry.dtype].bits, 8)
    if spare_bits:
        raise ValueError(f"{key} ends inside a byte")
    if entry.dtype == "F4" and shape[-1] % 2 == 0:
        return DTYPES["F4"], (*shape[:-1], shape[-1] // 2), nbytes
    return _UNREADABLE, shape, nbytes


def _unreadable(file: Probe, dtype: str, shape: Shape, nbytes: int) -> TensorRecord:
    name, _, cause = _NARROW_TYPES[dtype]
    reason = f"{file.name} holds {name} tensors whose values cannot be read: {cause}. Save them in a wider dtype."
    blob = UnreadableBlob(file.name, prod(shape) * 4, reason)
    return TensorRecord("float32", shape, blob, encoding=Encoding(name, nbytes))


def _check_extents(file: Probe, offsets: np.ndarray, data_start: int) -> list[str]:
    if (needed := data_start + int(offsets.max(initial=0))) > file.blob.size:
        raise cut_short(file.blob, needed)
    first, last = np.sort(offsets.T, kind="stable")
    if (first[1:] < last[:-1]).any():
        raise ValueError("the bytes of two tensors overlap")
    if unused := file.blob.size - data_start - int((last - first).sum()):
        return [f"{file.name} holds {unused:,} bytes that belong to no tensor, so the safetensors library refuses it."]
    return []
