"""ONNX: the initializers of a model's graphs, and the values of its Constant nodes.

The onnx package parses a file only whole. So the outer messages are walked here, and it is handed one tensor at a time.
"""

from functools import partial
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, is_floating
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.core.record import Encoding, TensorRecord, computed_record
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, FileEntry, Tensors
from ckpt_widgets.formats.files.cursor import Cursor, parsing
from ckpt_widgets.formats.files.derived_blobs import UnreadableBlob
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.neighbours import neighbour
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import checked_window
from ckpt_widgets.formats.readers.onnx.names import NAMING_OPERATORS, Node, implied_names
from ckpt_widgets.formats.readers.onnx.protobuf import Field, fields, read_range, text

# By TensorProto.DataType.
_DTYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    24: "float8_e8m0fnu",
}
# Types that torch lacks: the name, the bits of a value, and a type that holds every value exactly.
_NARROW_TYPES = {
    21: ("uint4", 4, "uint8"),
    22: ("int4", 4, "int8"),
    23: ("float4_e2m1", 4, "float32"),
    25: ("uint2", 2, "uint8"),
    26: ("int2", 2, "int8"),
    27: ("float6_e2m3", 6, "float32"),
    28: ("float6_e3m2", 6, "float32"),
}

# Field numbers, from onnx.proto.
_MODEL_GRAPH, _MODEL_OPSET, _MODEL_PROPERTY, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 8, 14, 20, 25
_FUNCTION_NODE, _TRAINING_GRAPHS = 7, (1, 2)
_MODEL_NUMBERS = {1: "ir_version", 5: "model_version"}
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version", 4: "domain", 6: "doc_string"}
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_INPUT, _NODE_OUTPUT, _NODE_NAME, _NODE_OPERATOR, _NODE_ATTRIBUTE = 1, 2, 3, 4, 5
_ATTRIBUTE_TENSORS, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_SPARSE_TENSORS = (5, 10), (6, 11), (22, 23)
_SPARSE_VALUES, _SPARSE_INDICES = 1, 2
_TENSOR_RAW, _TENSOR_TYPED = 9, (4, 5, 6, 7, 10, 11)
_TENSOR_FIXED_WIDTH = {4: ("float32", "complex64"), 10: ("float64", "complex128")}  # packed, these are raw bytes too


def sniff(file: Probe) -> bool:
    """ONNX has no magic. Writers put the IR version first, then another of the model's fields."""
    head = file.head
    return len(head) > 3 and head[0] == 0x08 and 0 < head[1] < 64 and head[2] in b"\x12\x1a\x22\x28\x32\x3a\x42"


def index(file: Probe) -> Contents:
    with file.blob.open() as reader, parsing(file.name, "ONNX model"):
        return _Model(file, Cursor(file.blob, reader)).read()


class _Model:
    def __init__(self, file: Probe, cursor: Cursor) -> None:
        self._file, self._cursor = file, cursor
        self._initializers: Tensors = {}
        self._constants: Tensors = {}
        self._data_files: dict[str, Blob] = {}
        self._skipped: list[str] = []
        self._nodes: list[Node] = []

    def read(self) -> Contents:
        meta: dict[str, Any] = {}
        has_graph = False
        for field in fields(self._cursor, 0, self._file.blob.size):
            if field.number == _MODEL_GRAPH:
                self._graph(field, depth=0)
                has_graph = True
            elif field.number in (_MODEL_FUNCTION, _MODEL_TRAINING):
                self._extra(field)
            elif field.number in _MODEL_NUMBERS:
                meta[_MODEL_NUMBERS[field.number]] = field.value
            elif field.number in _MODEL_TEXTS:
                meta[_MODEL_TEXTS[field.number]] = text(self._cursor, field)
            elif field.number == _MODEL_OPSET:
                opset = self._parse("OperatorSetIdProto", [field])
                meta.setdefault("opset_import", {})[opset.domain or "ai.onnx"] = opset.version
            elif field.number == _MODEL_PROPERTY:
                pair = self._parse("StringStringEntryProto", [field])
                meta.setdefault("metadata_props", {})[pair.key] = pair.value
        if not has_graph:
            raise ValueError("it has no graph")
        # Some exporters keep every weight in a Constant node.
        groups = {
            name: each for name, each in ((MAIN_GROUP, self._initializers), ("constants", self._constants)) if each
        }
        contents = Contents(groups or {MAIN_GROUP: {}}, meta)
        for key, name in implied_names(self._nodes, contents.weights).items():
            contents.weights[key] = replace(contents.weights[key], native_name=name)
        if self._initializers and _matrix_bytes(self._constants) > _matrix_bytes(self._initializers):
            contents.problems.append(
                f"{self._file.name} keeps most of its matrices in its nodes. Open those with group='constants'."
            )
        if self._skipped:
            contents.problems.append(f"Skipped in {self._file.name}, as they hold no numbers: {listed(self._skipped)}.")
        for name, blob in self._data_files.items():
            error = blob.reason if isinstance(blob, UnreadableBlob) else None
            contents.files.append(FileEntry(name, "onnx data", blob.size, error=error))
            contents.stamps.append(blob.stamp)
            contents.problems += [error] if error else []
        return contents

    def _inside(self, message: Field) -> list[Field]:
        return list(fields(self._cursor, message.start, message.end))

    def _parse(self, kind: str, messages: list[Field], *, as_fields: bool = False) -> Any:
        spans = [(each.tag_start if as_fields else each.start, each.end) for each in messages]
        self._cursor.count_entries(sum(end - start for start, end in spans) // 16)
        return _parse(self._file.name, kind, b"".join(read_range(self._cursor, *span) for span in spans))

    def _graph(self, graph: Field, depth: int) -> None:
        limits.check_limit(self._file.name, "nesting", depth, limits.MAX_NESTING)
        members = self._inside(graph)
        for field in members:
            if field.number == _GRAPH_INITIALIZER:
                self._add(self._initializers, *self._tensor(field))
            elif field.number == _GRAPH_SPARSE_INITIALIZER:
                self._add(self._initializers, *self._sparse_tensor(field))
        for field in members:
            if field.number == _GRAPH_NODE:
                self._node(self._inside(field), depth)

    def _extra(self, message: Field) -> None:
        """A function has nodes of its own, and a description of training has graphs."""
        for field in self._inside(message):
            if message.number == _MODEL_FUNCTION and field.number == _FUNCTION_NODE:
                self._node(self._inside(field), depth=1)
            elif message.number == _MODEL_TRAINING and field.number in _TRAINING_GRAPHS:
                self._graph(field, depth=1)

    def _node(self, members: list[Field], depth: int) -> None:
        def texts(number: int) -> list[str]:
            return [text(self._cursor, each) for each in members if each.number == number]

        operator, outputs = "".join(texts(_NODE_OPERATOR)), texts(_NODE_OUTPUT)
        if operator in NAMING_OPERATORS:
            self._nodes.append(Node(operator, "".join(texts(_NODE_NAME)), texts(_NODE_INPUT), outputs))
        for part in [part for each in members if each.number == _NODE_ATTRIBUTE for part in self._inside(each)]:
            if part.number in _ATTRIBUTE_GRAPHS:
                self._graph(part, depth + 1)
            elif part.number in _ATTRIBUTE_TENSORS + _ATTRIBUTE_SPARSE_TENSORS and operator != "ConstantOfShape":
                read = self._tensor if part.number in _ATTRIBUTE_TENSORS else self._sparse_tensor
                self._add(self._constants, outputs[0] if outputs else operator, read(part)[1])

    def _add(self, tensors: Tensors, key: str, record: TensorRecord | None) -> None:
        if record is None:
            self._skipped.append(key)
        else:  # the two branches of an If may use one name
            tensors[f"{key}~{len(tensors)}" if key in tensors else key] = replace(record, backend="onnx")

    def _tensor(self, message: Field) -> tuple[str, TensorRecord | None]:
        members = self._inside(message)
        data = [each for each in members if each.number in (_TENSOR_RAW, *_TENSOR_TYPED)]
        described = [each for each in members if each.number not in (_TENSOR_RAW, *_TENSOR_TYPED)]
        tensor = self._parse("TensorProto", described, as_fields=True)
        key, shape = str(tensor.name), limits.checked_shape(tuple(tensor.dims))
        if tensor.data_type not in _DTYPES and tensor.data_type not in _NARROW_TYPES:
            return key, None
        if tensor.HasField("segment"):
            raise CheckpointError(
                f"{self._file.name} stores {key} in segments, which onnx cannot read. Export it again."
            )
        encoding, bits, dtype = _NARROW_TYPES.get(tensor.data_type) or ("", 0, _DTYPES[tensor.data_type])
        nbytes = -(-prod(shape) * (bits or 8 * ITEMSIZE[dtype]) // 8)
        raw = self._raw_bytes(tensor, data, dtype if not bits else "", nbytes)
        if raw and not bits:
            return key, TensorRecord(dtype, shape, *raw)
        if not raw and prod(shape) > 8 * message.size:
            raise ValueError(f"{key} has fewer values than its shape needs")
        source = checked_window(*raw, nbytes) if raw else checked_window(self._file.blob, message.start, message.size)
        decode = partial(_decode, source, tensor.SerializeToString() if raw else None, dtype)
        stored = Encoding(encoding, nbytes) if bits else None
        return key, computed_record(decode, dtype, shape, file=source.name, encoding=stored)

    def _raw_bytes(self, tensor: Any, data: list[Field], dtype: str, nbytes: int) -> tuple[Blob, int] | None:
        """Where the values lie as plain bytes, if they do."""
        if tensor.data_location == tensor.EXTERNAL:
            place = {entry.key: entry.value for entry in tensor.external_data}
            blob, start = self._data_file(place["location"]), int(place.get("offset") or 0)
            size = int(place.get("length") or nbytes)
            if isinstance(blob, UnreadableBlob):
                return UnreadableBlob(blob.name, nbytes, blob.reason), 0
        elif raw := [each for each in data if each.number == _TENSOR_RAW]:
            blob, start, size = self._file.blob, raw[-1].start, raw[-1].size
        elif len(data) == 1 and dtype in _TENSOR_FIXED_WIDTH.get(data[0].number, ()):
            blob, start, size = self._file.blob, data[0].start, data[0].size
        else:
            return None
        if size != nbytes:
            raise ValueError(f"{tensor.name} needs {nbytes:,} bytes, but has {size:,}")
        return blob, checked_window(blob, start, size).start

    def _data_file(self, name: str) -> Blob:
        if name not in self._data_files:
            place = neighbour(self._file.location, name)
            reason = f"{self._file.name} keeps values in {name}, which is missing. Put that file beside it."
            self._data_files[name] = place.blob() if place.is_file() else UnreadableBlob(str(place), 0, reason)
        return self._data_files[name]

    def _sparse_tensor(self, message: Field) -> tuple[str, TensorRecord | None]:
        members = self._inside(message)
        parts = {each.number: self._tensor(each) for each in members if each.number <= _SPARSE_INDICES}
        (key, values), (_, indices) = parts[_SPARSE_VALUES], parts[_SPARSE_INDICES]
        if values is None or indices is None:
            return key, None
        rest = [each for each in members if each.number > _SPARSE_INDICES]
        shape = limits.checked_shape(tuple(self._parse("SparseTensorProto", rest, as_fields=True).dims))
        dense = partial(_densify, self._file.name, values, indices, shape)
        stored = Encoding("sparse_coo", values.nbytes + indices.nbytes)
        return key, computed_record(dense, values.dtype, shape, file=self._file.name, encoding=stored)


def _matrix_bytes(tensors: Tensors) -> int:
    return sum(record.nbytes for record in tensors.values() if len(record.shape) > 1 and is_floating(record.dtype))


def _parse(name: str, kind: str, message: bytes) -> Any:
    onnx = require("onnx", extra="onnx", purpose=f"Opening {name}, an ONNX file,")
    from google.protobuf.message import DecodeError

    try:
        return getattr(onnx, kind).FromString(message)
    except DecodeError as error:
        raise damaged(name, f"one of its {kind} messages does not parse") from error


def _decode(source: Blob, description: bytes | None, dtype: str) -> np.ndarray:
    """`source` is a whole TensorProto, or the raw bytes of the one that `description` holds the rest of."""
    with source.open() as reader:
        data = reader.read(0, source.size)
    tensor = _parse(source.name, "TensorProto", data if description is None else description)
    if description is not None:
        tensor.raw_data = data
    tensor.data_location = tensor.DEFAULT  # so that onnx opens no file
    from onnx.numpy_helper import to_array

    with parsing(source.name, f"tensor {tensor.name}"):
        return to_array(tensor).astype(NUMPY[dtype], copy=False)


def _densify(name: str, values: TensorRecord, indices: TensorRecord, shape: tuple[int, ...]) -> np.ndarray:
    limits.check_expansion(name, values.nbytes + indices.nbytes, prod(shape) * ITEMSIZE[values.dtype])
    dense, places = np.zeros(shape, NUMPY[values.dtype]), read_array(indices)
    with parsing(name, "sparse initializer"):
        if places.dtype != np.int64 or (places < 0).any() or values.shape != places.shape[:1]:
            raise ValueError("the indices do not fit the values")
        flat = places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), shape)
        dense.reshape(-1)[flat] = read_array(values)
    return dense
