"""Writing safetensors: shapes fix every offset, so the header comes first and the tensors stream after it."""

import json
from pathlib import Path
from typing import Any

import msgspec

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.limits import MAX_HEADER_BYTES
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.readers.safetensors import DTYPES, METADATA
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.writer import Payload, Writer

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_ALIGNMENT = 8


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Shape
    data_offsets: tuple[int, int]


def write(payload: Payload, sink: Sink) -> None:
    tensors = payload.tensors
    if METADATA in tensors:
        raise CheckpointError(f"safetensors reserves the key {METADATA}. Rename that tensor, or export to .pt.")
    # Loaders map the file and view its bytes in place, which needs each tensor aligned; the format allows no
    # padding. So tensors whose size would misalign the next go last. The header keeps the order of the keys.
    sizes = {key: record.nbytes for key, record in tensors.items()}
    order = sorted(tensors, key=lambda key: -_alignment_kept_by(sizes[key]))
    entries: dict[str, Any] = {METADATA: _as_strings(payload.meta), **dict.fromkeys(tensors)}
    position = 0
    for key in order:
        record, end = tensors[key], position + sizes[key]
        entries[key] = _Entry(_CODES[record.dtype], _stated_shape(key, record), (position, end))
        position = end
    header = _encode(entries)
    sink.write(len(header).to_bytes(8, "little") + header)
    sink.write_tensors(tensors[key] for key in order)


def _alignment_kept_by(size: int) -> int:
    return (size | _ALIGNMENT) & -(size | _ALIGNMENT)


def _as_strings(meta: dict[str, Any]) -> dict[str, str]:
    texts = {name: value if isinstance(value, str) else json.dumps(value) for name, value in meta.items()}
    return {"format": "pt", **texts}  # transformers refuses a file that does not name its framework


def _stated_shape(key: str, record: TensorRecord) -> Shape:
    if _CODES[record.dtype] != "F4":
        return record.shape
    if not record.shape:
        raise CheckpointError(f"safetensors cannot hold {key}, a float4 scalar. Unsqueeze it, or export to .pt.")
    return (*record.shape[:-1], 2 * record.shape[-1])


def _encode(entries: dict[str, Any]) -> bytes:
    try:
        header = msgspec.json.encode(entries)
    except UnicodeEncodeError as error:
        raise CheckpointError(
            f"safetensors cannot hold {error.object!r:.200}, which is not valid Unicode. Rename it, or export to .pt."
        ) from error
    if len(header) > MAX_HEADER_BYTES - _ALIGNMENT:
        raise CheckpointError(
            f"These keys and metadata need a safetensors header of {len(header):,} bytes, and loaders refuse one "
            f"past {MAX_HEADER_BYTES:,}. Pass a smaller max_shard_size, or remove entries with metadata=."
        )
    return header + b" " * (-len(header) % _ALIGNMENT)


def check(path: Path) -> None:
    """The library reads the header, and checks every offset against the file's size."""
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"safetensors {safetensors.__version__} cannot open the file that was written ({error}), so nothing was "
            "changed. Upgrade safetensors, or export to .pt."
        ) from error


WRITER = Writer("safetensors", (".safetensors", ".sft"), write, _CODES, keeps_meta=True, shards=True, check=check)
