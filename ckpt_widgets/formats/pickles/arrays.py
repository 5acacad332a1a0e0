"""Pickled numpy arrays as records that point at their bytes."""

from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes, limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape, contiguous_strides
from ckpt_widgets.formats.files.derived_blobs import from_big_endian
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.windows import KeptBytes, Latin1Text, Window
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.pickles.machine import Builder, OldString

NUMPY_CODES = {dtype.str[1:]: name for name, dtype in dtypes.NATIVE.items()}


class PickledArrays:
    """An array is filled in after it is made, so it stays `Inert` until the tree is walked with `recognize`."""

    def __init__(self, file: Blob) -> None:
        self._file = file
        self._records: dict[Inert, TensorRecord | None] = {}

    def recognize(self, node: Any) -> TensorRecord | None:
        if not isinstance(node, Inert) or not node.class_name.startswith("numpy."):
            return None
        if node not in self._records:
            try:
                self._records[node] = self._record(node)
            except (TypeError, ValueError, LookupError) as error:
                raise damaged(self._file.name, f"a pickled array is malformed ({error!s:.200})") from error
        return self._records[node]

    def _record(self, node: Inert) -> TensorRecord | None:
        if node.maker.name == "_reconstruct":
            shape, described, is_fortran, data = node.state[-4:]
        elif node.maker.name == "_frombuffer":
            data, described, shape, order, *axes = node.args[:5]
            is_fortran = order == "F"
        else:
            return None
        dtype, is_big_endian = _dtype(described)
        if dtype is None:
            # An array of objects shows as its elements; text and records have no tensor to show.
            is_boxed = isinstance(data, list) and len(data) == 1 and shape == ()  # what np.save makes of a dict
            node.state = data[0] if is_boxed else data if isinstance(data, list) else "<array that holds no numbers>"
            node.args = ()
            return None
        blob = self._blob(data, prod(limits.checked_shape(shape)) * dtypes.ITEMSIZE[dtype])
        record = array_record(blob, dtype, shape, is_big_endian, bool(is_fortran))
        if node.maker.name == "_frombuffer" and order == "K":  # the shape is in storage order
            if not limits.is_valid_shape(axes[0]) or sorted(axes[0]) != list(range(len(shape))):
                raise ValueError("its axis order is not valid")
            return record.permute(axes[0])
        return record

    def _blob(self, data: Any, size: int) -> Blob:
        if isinstance(data, Latin1Text) and size <= data.text.size <= 2 * size:
            return Latin1Text(data.text, size)
        if isinstance(data, Window) and data.size == size:
            return data
        raw = data.raw if isinstance(data, OldString) else data
        if isinstance(raw, bytes) and len(raw) == size:
            return KeptBytes(raw, self._file)
        raise ValueError(f"its data is not the {size:,} bytes that its shape needs")


def array_record(data: Blob, dtype: str, shape: Shape, is_big_endian: bool, is_fortran: bool) -> TensorRecord:
    data = from_big_endian(data, dtype) if is_big_endian else data
    # On the file itself where possible, so that an export can copy the range.
    blob, start = (data.inner, data.start) if isinstance(data, Window) else (data, 0)
    stride = contiguous_strides(shape[::-1])[::-1] if is_fortran else None
    return TensorRecord(dtype, shape, blob, start, stride, backend="numpy")


def _dtype(node: Any) -> tuple[str | None, bool]:
    """The name of a pickled dtype, if it is one of ours, and whether it is big-endian."""
    if not isinstance(node, Inert) or not isinstance(node.args, tuple) or not node.args:
        return None, False
    code = node.args[0]
    is_big_endian = isinstance(node.state, tuple) and len(node.state) > 1 and node.state[1] == ">"
    if isinstance(code, Global):  # ml_dtypes pickles its scalar type
        return code.name if code.name in dtypes.ITEMSIZE else None, is_big_endian
    return NUMPY_CODES.get(code) if isinstance(code, str) else None, is_big_endian


def _scalar(described: Any, data: Any = b"") -> Any:
    dtype, is_big_endian = _dtype(described)
    raw = data.raw if isinstance(data, OldString) else data
    if dtype is not None:
        value = np.frombuffer(raw, dtypes.NUMPY[dtype], 1)
        return (value.byteswap() if is_big_endian else value).item()
    is_text = isinstance(described, Inert) and isinstance(described.args[0], str) and described.args[0][:1] == "U"
    return raw.decode("utf-32-le", "replace") if is_text and isinstance(raw, bytes) and len(raw) < 256 else raw


BUILDERS: dict[str, Builder] = {f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")}
