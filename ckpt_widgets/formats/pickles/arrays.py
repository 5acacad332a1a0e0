"""Pickled numpy arrays as records that point at their bytes."""

from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes, limits
from ckpt_widgets.core.blobs import ArrayBlob, Blob
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import contiguous_strides
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.location import damaged
from ckpt_widgets.formats.pickles.machine import Builder, OldString
from ckpt_widgets.formats.windows import ByteSwapped, Latin1Text, Window, swap_width

_CODES = {dtype.str[1:]: name for name, dtype in dtypes.NUMPY.items() if dtype.kind in "biufc" and dtype.isbuiltin == 1}


class PickledArrays:
    """An array is filled in after it is made, so it stays `Inert` until the tree is walked with `recognize`."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._records: dict[Inert, TensorRecord | None] = {}

    def recognize(self, node: Any) -> TensorRecord | None:
        if not isinstance(node, Inert) or not node.class_name.startswith("numpy."):
            return None
        if node not in self._records:
            try:
                self._records[node] = self._record(node)
            except (TypeError, ValueError, LookupError) as error:
                raise damaged(self._file, f"a pickled array is malformed ({error!s:.200})") from error
        return self._records[node]

    def _record(self, node: Inert) -> TensorRecord | None:
        if node.maker.name == "_reconstruct":
            shape, described, is_fortran, data = node.state[-4:]
        elif node.maker.name == "_frombuffer":
            data, described, shape, order, *axes = node.args
            is_fortran = order == "F"
        else:
            return None
        dtype, is_big_endian = _dtype(described)
        if dtype is None:
            # An array of objects shows as its elements; text and records have no tensor to show.
            node.state, node.args = data if isinstance(data, list) else "<array that holds no numbers>", ()
            return None
        if not limits.is_valid_shape(shape):
            raise ValueError("its shape is not valid")
        itemsize = dtypes.ITEMSIZE[dtype]
        blob = self._blob(data, prod(shape) * itemsize)
        if is_big_endian and itemsize > 1:
            blob = ByteSwapped(blob, swap_width(dtype, itemsize))
        stride = contiguous_strides(shape[::-1])[::-1] if is_fortran else None
        record = TensorRecord(dtype, shape, blob, stride=stride, backend="numpy")
        if node.maker.name == "_frombuffer" and order == "K":  # the shape is in storage order
            if sorted(axes[0]) != list(range(len(shape))):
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
            return ArrayBlob(np.frombuffer(raw, np.uint8), self._file)
        raise ValueError(f"its data is not the {size:,} bytes that its shape needs")


def _dtype(node: Any) -> tuple[str | None, bool]:
    """The name of a pickled dtype, if it is one of ours, and whether it is big-endian."""
    if not isinstance(node, Inert) or not node.args:
        return None, False
    code = node.args[0]
    is_big_endian = isinstance(node.state, tuple) and len(node.state) > 1 and node.state[1] == ">"
    if isinstance(code, Global):  # ml_dtypes pickles its scalar type
        return code.name if code.name in dtypes.NUMPY else None, is_big_endian
    return _CODES.get(code) if isinstance(code, str) else None, is_big_endian


def _scalar(described: Any, data: Any = b"") -> Any:
    dtype, is_big_endian = _dtype(described)
    raw = data.raw if isinstance(data, OldString) else data
    if dtype is not None:
        value = np.frombuffer(raw, dtypes.NUMPY[dtype], 1)
        return (value.byteswap() if is_big_endian else value).item()
    is_text = isinstance(described, Inert) and isinstance(described.args[0], str) and described.args[0][:1] == "U"
    return raw.decode("utf-32-le", "replace") if is_text and isinstance(raw, bytes) else raw


BUILDERS: dict[str, Builder] = {f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")}
