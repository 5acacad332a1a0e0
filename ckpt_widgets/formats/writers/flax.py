"""Writing Flax's msgpack: nested maps whose arrays are extension values, each a shape, a dtype's name and bytes.

A msgpack library writes a value only whole, so the maps and the arrays' heads are spelt out here.
"""

import struct
from typing import Any

from msgspec import msgpack

from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.pickles.arrays import NUMPY_CODES
from ckpt_widgets.formats.writers.base import Sink
from ckpt_widgets.formats.writers.nested import nested
from ckpt_widgets.formats.writers.writer import Payload, Writer

_MAP, _BYTES, _EXTENSION, _LIST_OF_THREE = b"\xdf", b"\xc6", b"\xc9", b"\x93"  # each with a length of 32 bits
_SHORT_MAP, _ARRAY = 0x80, b"\x01"
_LENGTH = struct.Struct(">I").pack
_LARGEST_CHUNK = 2**30  # bytes; Flax cuts a larger array, since a msgpack value holds 2 GiB at most


def write(payload: Payload, sink: Sink) -> None:
    tree = nested(payload.tensors, "Flax")
    for name in reversed(payload.nest):
        tree = {name: tree}
    _write_value(tree, sink)


def _write_value(value: Any, sink: Sink) -> None:
    if isinstance(value, dict):
        sink.write(bytes([_SHORT_MAP + len(value)]) if len(value) < 16 else _MAP + _LENGTH(len(value)))
        for name, item in value.items():
            sink.write(msgpack.encode(name))
            _write_value(item, sink)
    elif not isinstance(value, TensorRecord):
        sink.write(msgpack.encode(value))
    elif value.nbytes > _LARGEST_CHUNK:
        _write_value(_chunked(value), sink)
    else:
        head = (
            _LIST_OF_THREE + msgpack.encode(value.shape) + msgpack.encode(value.dtype) + _BYTES + _LENGTH(value.nbytes)
        )
        sink.write(_EXTENSION + _LENGTH(len(head) + value.nbytes) + _ARRAY + head)
        sink.write_tensors([value])


def _chunked(record: TensorRecord) -> dict[str, Any]:
    flat, step = reshaped(record, (record.numel,)), _LARGEST_CHUNK // ITEMSIZE[record.dtype]
    starts = range(0, record.numel, step)
    return {
        "__msgpack_chunked_array__": True,
        "shape": {str(axis): size for axis, size in enumerate(record.shape)},
        "chunks": {str(number): flat.narrow(0, start, start + step) for number, start in enumerate(starts)},
    }


_DTYPES = {*NUMPY_CODES.values(), "bfloat16", *(name for name in ITEMSIZE if name.startswith("float8"))}
WRITER = Writer("flax", (".msgpack",), write, _DTYPES, nests=True, folder_file="flax_model.msgpack")
