"""The tensor record: all that is known of a tensor without reading it, and where its bytes are."""

from collections.abc import Callable, Hashable, Sequence
from math import prod

import msgspec
import numpy as np
from msgspec.structs import replace

from ckpt_widgets.core import strides
from ckpt_widgets.core.blobs import Blob, ComputedBlob
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.strides import Index, Shape


class Encoding(msgspec.Struct, frozen=True, gc=False):
    """How a tensor is stored where that differs from the values that reading gives: "Q8_0", "sparse_coo"."""

    name: str
    nbytes: int


class TensorRecord(msgspec.Struct, frozen=True, gc=False):
    """A strided view of little-endian elements in a blob."""

    dtype: str
    shape: Shape
    blob: Blob | None = None  # None where there are no values, as on the meta device
    start: int = 0  # the byte of the blob at which the storage begins
    stride: Shape | None = None  # None for C order
    offset: int = 0  # elements from the storage's start to the first of the view
    storage_nbytes: int | None = None  # None where the storage is just the tensor
    backend: str = "torch"
    encoding: Encoding | None = None
    native_name: str = ""  # the framework's own name, such as Paddle's "linear_4.w_0"
    alias: int = 0  # without a blob, a non-zero number that views of one storage share

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the values once read. `encoding` has the size as stored."""
        return prod(self.shape) * ITEMSIZE[self.dtype]

    @property
    def strides(self) -> Shape:
        return strides.contiguous_strides(self.shape) if self.stride is None else self.stride

    @property
    def is_contiguous(self) -> bool:
        return self.stride is None or strides.is_contiguous(self.shape, self.stride)

    @property
    def position(self) -> int:
        """The byte of the blob that holds the first element."""
        return self.start + self.offset * ITEMSIZE[self.dtype]

    @property
    def identity(self) -> Hashable | None:
        """Equal for tied tensors; None for one that can be tied to nothing."""
        if 0 in self.shape or not (self.blob or self.alias):
            return None
        return self.blob or self.alias, self.position, self.dtype, self.shape, self.strides

    def narrow(self, axis: int, start: int, stop: int, step: int = 1) -> "TensorRecord":
        """The view `[start:stop:step]` along an axis; `step` is positive."""
        picked = range(self.shape[axis])[start:stop:step]
        shape, stride = list(self.shape), list(self.strides)
        offset = self.offset + picked.start * stride[axis]
        shape[axis], stride[axis] = len(picked), stride[axis] * step
        return replace(self, shape=tuple(shape), stride=tuple(stride), offset=offset, encoding=None)

    def box(self, index: Index) -> "TensorRecord":
        """The view `[index]`, for slices of the leading axes that have no step."""
        shape, stride, offset = list(self.shape), self.strides, self.offset
        for axis, each in enumerate(index):
            start, stop, _ = each.indices(shape[axis])
            shape[axis], offset = max(stop - start, 0), offset + start * stride[axis]
        if tuple(shape) == self.shape:
            return self
        return replace(self, shape=tuple(shape), stride=stride, offset=offset, encoding=None)

    def unflatten(self, axis: int, sizes: Shape) -> "TensorRecord":
        """The view in which one axis has become several."""
        steps = tuple(self.strides[axis] * prod(sizes[position + 1 :]) for position in range(len(sizes)))
        shape = self.shape[:axis] + sizes + self.shape[axis + 1 :]
        return replace(self, shape=shape, stride=self.strides[:axis] + steps + self.strides[axis + 1 :])

    def select(self, axis: int, index: int) -> "TensorRecord":
        """The view `[index]` along an axis, which it removes."""
        axis = range(len(self.shape))[axis]
        offset = self.offset + range(self.shape[axis])[index] * self.strides[axis]
        shape, stride = (sizes[:axis] + sizes[axis + 1 :] for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, stride=stride, offset=offset, encoding=None)

    def permute(self, axes: Sequence[int]) -> "TensorRecord":
        shape, stride = (tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, stride=stride)

    def in_storage_order(self) -> "TensorRecord":
        """The same elements with the axes in the order that reads fastest, for work that ignores order."""
        return self if self.is_contiguous else self.permute(strides.storage_order(self.strides))


def computed_record(
    compute: Callable[[], np.ndarray],
    dtype: str,
    shape: Shape,
    *,
    file: str = "",
    backend: str = "torch",
    encoding: Encoding | None = None,
) -> TensorRecord:
    """A tensor whose values `compute` gives, in that dtype and shape, each time that they are read.

    It is held whole, so it is for what cannot be had in parts, such as a hook's result. Else use `block_record`.
    """
    blob = ComputedBlob(compute, prod(shape) * ITEMSIZE[dtype], file)
    return TensorRecord(dtype, shape, blob, backend=backend, encoding=encoding)
