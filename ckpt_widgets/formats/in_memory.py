"""Live tensors as records. A framework is recognized only once the user has imported it."""

import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ckpt_widgets.core import dtypes
from ckpt_widgets.core.blobs import ArrayBlob, Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import Encoding, TensorRecord, computed_record

if TYPE_CHECKING:
    import torch


class StorageBlob(Blob):
    """A torch storage on any device. Only the bytes asked for leave the device."""

    name = ""

    def __init__(self, tensor: "torch.Tensor") -> None:
        import torch

        storage = tensor.untyped_storage()
        self.bytes = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
        self.size = storage.nbytes()

    def open(self) -> Reader:
        return _StorageReader(self.bytes)


class _StorageReader(Reader):
    def __init__(self, storage: "torch.Tensor") -> None:
        self._storage = storage

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) > self._storage.untyped_storage().nbytes():
            raise CheckpointError("A tensor's storage was freed or resized. Gather the weights and open them again.")
        buffer[:] = self._storage[position : position + len(buffer)].cpu().numpy().data


class LiveTensors:
    """Turns tensors into records; those that share a storage share a blob."""

    def __init__(self) -> None:
        self.has_hidden_weights = False
        self._blobs: dict[Hashable, Blob] = {}
        self._whole: dict[Hashable, tuple[object, TensorRecord]] = {}

    def record(self, value: Any) -> TensorRecord | None:
        """The record of a torch, Paddle, JAX or numpy tensor, or of a Keras or Flax variable; else None."""
        torch, paddle = sys.modules.get("torch"), sys.modules.get("paddle")
        if torch and isinstance(value, torch.Tensor):
            return self._torch_record(value)
        if isinstance(value, np.ndarray) and (dtype := dtypes.name_of(value.dtype)):
            native = value.astype(dtypes.NUMPY[dtype], copy=False)
            return self._once(value, TensorRecord(dtype, value.shape, ArrayBlob(native), backend="numpy"))
        if paddle and isinstance(value, paddle.Tensor):
            return self._once(value, _paddle_record(value))
        self.has_hidden_weights |= bool(torch and isinstance(value, torch.ScriptObject))
        return self._foreign_record(value)

    def _foreign_record(self, value: Any) -> TensorRecord | None:
        if _is_a(value, "keras", "Variable"):
            read, backend = value.numpy, "keras"
        elif _is_a(value, "flax.nnx", "Variable") and hasattr(value.get_value(), "dtype"):
            if _is_a(value.get_value(), "jax", "ShapeDtypeStruct"):
                return self._foreign_record(value.get_value())
            read, backend = value.get_value, "flax"
        elif _is_a(value, "jax", "Array") or _is_a(value, "jax", "ShapeDtypeStruct"):
            read, backend = partial(np.asarray, value), "flax"
        else:
            return None
        dtype, shape = str(value.dtype), tuple(value.shape)
        if dtype not in dtypes.NUMPY:  # the key of a random generator
            return None
        if _is_a(value, "jax", "ShapeDtypeStruct"):
            return TensorRecord(dtype, shape, backend=backend)
        return self._once(value, computed_record(partial(_array_from, read), dtype, shape, backend=backend))

    def _once(self, value: object, record: TensorRecord) -> TensorRecord:
        return self._whole.setdefault(id(value), (value, record))[1]

    def _torch_record(self, tensor: "torch.Tensor") -> TensorRecord:
        import torch

        if torch.nn.parameter.is_lazy(tensor):
            raise CheckpointError("The model has a lazy parameter with no shape yet. Run it once, then open it.")
        dtype = "float32" if tensor.is_quantized else dtypes.name_of(tensor.dtype)
        if dtype is None or tensor.is_nested or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CheckpointError(
                f"A {type(tensor).__name__} of dtype {tensor.dtype} cannot be read. "
                "Convert it to a plain tensor first, with .full_tensor() or .dequantize()."
            )
        shape = tuple(tensor.shape)
        if tensor.is_quantized or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            dense = partial(dtypes.from_torch, tensor)
            return self._once(tensor, computed_record(dense, dtype, shape, encoding=_encoding(tensor)))
        storage, stride, offset = tensor.untyped_storage(), tuple(tensor.stride()), int(tensor.storage_offset())
        if tensor.is_meta:
            return TensorRecord(dtype, shape, None, 0, stride, offset, storage.nbytes(), alias=storage._cdata)
        place = tensor.device, storage.data_ptr(), storage.nbytes()
        blob = self._blobs.get(place) or self._blobs.setdefault(place, StorageBlob(tensor))
        return TensorRecord(dtype, shape, blob, 0, stride, offset, blob.size)


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _array_from(read: Callable[[], Any]) -> np.ndarray:
    return np.array(read(), order="C")


def _encoding(tensor: "torch.Tensor") -> Encoding | None:
    if tensor.is_quantized:
        return Encoding(str(tensor.dtype).removeprefix("torch."), tensor.untyped_storage().nbytes())
    layout = str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        parts = [tensor._indices(), tensor._values()]
    elif layout in ("sparse_csr", "sparse_bsr"):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif layout in ("sparse_csc", "sparse_bsc"):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        return None
    return Encoding(layout, sum(part.nbytes for part in parts))


def _paddle_record(tensor: Any) -> TensorRecord:
    dtype = str(tensor.dtype).rpartition(".")[2].lower()
    if dtype not in dtypes.NUMPY:
        raise CheckpointError(f"The Paddle tensor {tensor.name} has dtype {dtype}, which cannot be read. Cast it.")
    record = computed_record(partial(_paddle_values, tensor, dtype), dtype, tuple(tensor.shape))
    return TensorRecord(dtype, record.shape, record.blob, backend="paddle", native_name=tensor.name)


def _paddle_values(tensor: Any, dtype: str) -> np.ndarray:
    # Paddle hands bfloat16 over as uint16.
    return dtypes.as_bytes(tensor.numpy()).view(dtypes.NUMPY[dtype]).reshape(tuple(tensor.shape))
