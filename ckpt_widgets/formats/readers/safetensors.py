"""safetensors: a length, a JSON header, then the tensors' bytes."""

from math import prod
from typing import Any

import msgspec
import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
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


class _Entry(msgspec.Struct, gc=False):
    """A tensor's entry. The metadata decodes as one too, which spares a second pass; hence the strings."""

    dtype: str = ""
    shape: tuple[int, ...] | str = ""
    data_offsets: tuple[int, int] | str = ""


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
    with file.blob.open() as reader:
        header = reader.read(8, header_size)
    try:
        entries = _ENTRIES.decode(header)
        metadata = _read_metadata(header) if entries.pop(METADATA, None) else {}
        limits.check_limit(file.name, "keys", len(entries), limits.MAX_KEYS)
        tensors, ends = _records(file, entries, data_start)
        problems = _check_extents(file, tensors, ends, data_start)
    except (ValueError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise damaged(file.name, f"its safetensors header is not valid ({error})") from error
    return Contents({MAIN_GROUP: tensors}, metadata, problems)


def _read_metadata(header: bytes) -> dict[str, Any]:
    # Writers put it first, where it can be cut out without a pass over every entry.
    if header.startswith(b'{"__metadata__":') and (end := header.find(b"}")) > 0:
        try:
            return msgspec.json.decode(header[: end + 1] + b"}", type=_Metadata).values or {}
        except msgspec.DecodeError:
            pass  # that brace was inside a value
    return msgspec.json.decode(header, type=_Metadata).values or {}


def _records(file: Probe, entries: dict[str, Any], data_start: int) -> tuple[Tensors, list[int]]:
    blob, tensors, ends = file.blob, {}, []
    known: dict[tuple[str, Shape], tuple[str, Shape, int]] = {}
    for key, entry in entries.items():
        if entry is None or type(entry.data_offsets) is str:
            raise ValueError(f"{key} has no offsets")
        signature = entry.dtype, entry.shape
        dtype, shape, nbytes = known.get(signature) or known.setdefault(signature, _describe(file, key, entry))
        begin, end = entry.data_offsets
        if end - begin != nbytes or begin < 0:
            raise ValueError(f"{key} needs {nbytes:,} bytes, but its offsets are {begin:,} and {end:,}")
        tensors[key] = TensorRecord(dtype, shape, blob, data_start + begin)
        ends.append(end)
    return tensors, ends


def _describe(file: Probe, key: str, entry: _Entry) -> tuple[str, Shape, int]:
    if entry.dtype not in DTYPES:
        raise CheckpointError(
            f"{file.name} stores {key} as {entry.dtype!r:.40}, a dtype that torch lacks. Save it in another dtype."
        )
    if isinstance(entry.shape, str) or not limits.is_valid_shape(entry.shape):
        raise ValueError(f"{key} has the shape {entry.shape!r:.80}")
    dtype, shape = DTYPES[entry.dtype], entry.shape
    if entry.dtype == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"{key} holds an odd number of 4-bit values in a row")
        shape = (*shape[:-1], shape[-1] // 2)
    return dtype, shape, prod(shape) * ITEMSIZE[dtype]


def _check_extents(file: Probe, tensors: Tensors, ends: list[int], data_start: int) -> list[str]:
    if (needed := data_start + max(ends, default=0)) > file.blob.size:
        raise cut_short(file.blob, needed)
    first = np.sort(np.array([record.start for record in tensors.values()], np.int64)) - data_start
    last = np.sort(np.array(ends, np.int64))
    if (first[1:] < last[:-1]).any():
        raise ValueError("the bytes of two tensors overlap")
    if unused := file.blob.size - data_start - int((last - first).sum()):
        return [f"{file.name} holds {unused:,} bytes that belong to no tensor, so the safetensors library refuses it."]
    return []
