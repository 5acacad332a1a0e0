"""Stand-ins for torch's rebuild functions. They make records, and check each view against its storage."""

from functools import partial
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core import dtypes, limits, strides
from ckpt_widgets.core.blobs import Blob, ComputedBlob
from ckpt_widgets.core.record import Encoding, TensorRecord, computed_record
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats import densify
from ckpt_widgets.formats.files.derived_blobs import DecodedBlob
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.inert import Global
from ckpt_widgets.formats.pickles.machine import Builder

STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_PACKED_BITS = {"QUInt4x2Storage": 4, "QUInt2x4Storage": 2}
_SPARSE_LAYOUTS = {f"sparse_{name}" for name in ("coo", "csr", "csc", "bsr", "bsc")}
USUAL_GLOBALS = {
    *(f"{module}.{name}Storage" for name in STORAGE_DTYPES for module in ("torch", "torch.cuda", "torch.storage")),
    *(f"torch.{name}" for name in (*dtypes.ITEMSIZE, "qint8", "quint8", "qint32", "quint4x2", "quint2x4", "strided")),
    *(f"torch.per_{scope}_{scheme}" for scope in ("tensor", "channel") for scheme in ("affine", "symmetric")),
}


class Storage(msgspec.Struct):
    dtype: str
    blob: Blob
    start: int = 0
    nbytes: int = 0
    kind: str = ""  # the name of its class

    def as_record(self) -> TensorRecord:
        """A storage saved by itself shows as a vector."""
        return TensorRecord(self.dtype, (self.nbytes // dtypes.ITEMSIZE[self.dtype],), self.blob, self.start)


def storage_dtype(kind: Global) -> str:
    name = kind.name.removesuffix("Storage") if isinstance(kind, Global) else ""
    if name not in STORAGE_DTYPES:
        raise ValueError(f"the storage type {name!r} cannot be read")
    return STORAGE_DTYPES[name]


def _named_dtype(named: Global) -> str:
    if named.name not in dtypes.ITEMSIZE:
        raise ValueError(f"{named.name} is a dtype that cannot be read")
    return named.name


class TensorBuilders:
    """`builders` is for one pickle machine: it remembers the views that it has checked."""

    def __init__(self) -> None:
        self._spans: dict[tuple[strides.Shape, strides.Shape], int] = {}
        rebuilders: dict[str, Builder] = {
            "tensor": self.view,
            "tensor_v2": self.view,
            "tensor_v3": self._tensor_of_dtype,
            "parameter": lambda tensor, *_: tensor,
            "meta_tensor_no_storage": self._meta_tensor,
            "qtensor": self._quantized,
            "sparse_tensor": _sparse,
            "sparse_csr_tensor": _sparse,
        }
        self.builders: dict[str, Builder] = {
            **{f"torch._utils._rebuild_{name}": builder for name, builder in rebuilders.items()},
            "torch.Size": lambda sizes: tuple(sizes),
            "torch.device": lambda kind, index=None: kind if index is None else f"{kind:s}:{index:d}",
            "torch.serialization._get_layout": lambda name: name,
        }

    def _span(self, shape: Any, stride: Any) -> int:
        is_short = type(shape) is type(stride) is tuple and len(shape) == len(stride) <= limits.MAX_AXES
        is_plain = is_short and {*map(type, shape), *map(type, stride)} <= {int}
        if is_plain and (known := self._spans.get((shape, stride))) is not None:
            return known
        if not (is_plain and limits.is_valid_shape(shape)):
            raise ValueError("a tensor's shape or strides are not valid")
        if not all(0 <= step < 2**56 for step in stride):
            raise ValueError("a tensor's strides point outside its storage")
        return self._spans.setdefault((shape, stride), strides.span(shape, stride))

    def view(self, storage: Storage, offset: int, shape: Any, stride: Any, *rest: Any) -> TensorRecord:
        span = self._span(shape, stride)
        end = (offset + span) * dtypes.ITEMSIZE[storage.dtype] if type(offset) is int and 0 <= offset < 2**56 else None
        if end is None or (span and end > storage.nbytes):
            raise ValueError(f"the offset or strides of a tensor of shape {list(shape)} point outside its storage")
        record = TensorRecord(storage.dtype, shape, storage.blob, storage.start, stride, offset, storage.nbytes)
        if len(rest) > 2 and rest[2]:  # torch conjugates and negates lazily, by a flag
            flags = {name: bool(rest[2].get(name)) for name in ("conj", "neg")}
            return computed_record(partial(_resolve, record, **flags), record.dtype, shape, file=storage.blob.name)
        return record

    def _tensor_of_dtype(
        self, storage: Storage, offset: int, shape: Any, stride: Any, grad: Any, hooks: Any, dtype: Global, *rest: Any
    ) -> TensorRecord:
        return self.view(replace(storage, dtype=_named_dtype(dtype)), offset, shape, stride, grad, hooks, *rest)

    def _meta_tensor(self, dtype: Global, shape: Any, stride: Any, *_: Any) -> TensorRecord:
        self._span(shape, stride)
        return TensorRecord(_named_dtype(dtype), shape, stride=stride)

    def _quantized(self, storage: Storage, offset: int, shape: Any, stride: Any, params: Any, *_: Any) -> TensorRecord:
        name, nbytes = f"q{storage.dtype}", None
        if bits := _PACKED_BITS.get(storage.kind):
            name, nbytes = storage.kind.removesuffix("Storage").lower(), storage.nbytes
            packed = Window(storage.blob, storage.start, storage.nbytes)
            unpacked = DecodedBlob(packed, 1, 8 // bits, partial(densify.unpack_bits, bits))
            storage = Storage("uint8", unpacked, 0, unpacked.size)
        integers = self.view(storage, offset, shape, stride)
        _scheme, scale, zero_point, *axis = params[:4]
        if not all(_is_stored(factor) for factor in (scale, zero_point) if isinstance(factor, TensorRecord)):
            raise ValueError("a quantized tensor's scales are not valid")
        compute = partial(densify.dequantize_affine, integers, scale, zero_point, *axis)
        encoding = Encoding(name, nbytes or integers.nbytes)
        return computed_record(compute, "float32", shape, file=storage.blob.name, encoding=encoding)


def _resolve(record: TensorRecord, *, conj: bool, neg: bool) -> np.ndarray:
    values = read_array(record)
    if conj and values.dtype.kind == "c":
        np.conjugate(values, out=values)
    return np.negative(values, out=values) if neg and values.dtype.kind != "b" else values


def _is_stored(part: Any) -> bool:
    return isinstance(part, TensorRecord) and part.blob is not None and not isinstance(part.blob, ComputedBlob)


def _sparse(layout: str, data: Any) -> TensorRecord:
    layout = layout.removeprefix("torch.")
    if layout not in _SPARSE_LAYOUTS:
        raise ValueError("a sparse tensor's layout is unknown")
    count = 2 if layout == "sparse_coo" else 3
    parts, shape = tuple(data[:count]), data[count]
    if not limits.is_valid_shape(shape) or not all(map(_is_stored, parts)):
        raise ValueError("a sparse tensor is not valid")
    values = parts[-1]
    encoding = Encoding(layout, sum(part.nbytes for part in parts))
    compute = partial(densify.sparse_to_dense, layout, parts, shape)
    return computed_record(compute, values.dtype, shape, file=values.blob.name, encoding=encoding)
