"""Element types, under torch's names, and the way between numpy and torch without changing a bit."""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import torch

_PLAIN = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128"
_SMALL_FLOATS = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"

NATIVE: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in _PLAIN.split()}
# numpy has no such types: these carry the bits, and `as_numbers` decodes them.
_CARRIERS = {"complex32": np.dtype([("real", "f2"), ("imag", "f2")]), "float4_e2m1fn_x2": np.dtype([("pair", "u1")])}
ITEMSIZE: dict[str, int] = {name: dtype.itemsize for name, dtype in (NATIVE | _CARRIERS).items()}
ITEMSIZE |= {name: 2 if name == "bfloat16" else 1 for name in _SMALL_FLOATS.split()}


class _NumpyDtypes(Mapping[str, np.dtype[Any]]):
    """Imports ml_dtypes only when values are read: that takes longer than opening a file."""

    def __init__(self) -> None:
        self._made = NATIVE | _CARRIERS

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self._made and name in ITEMSIZE:
            self._made[name] = np.dtype(getattr(import_module("ml_dtypes"), name))
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in ITEMSIZE

    def __iter__(self) -> Iterator[str]:
        return iter(ITEMSIZE)

    def __len__(self) -> int:
        return len(ITEMSIZE)


NUMPY = _NumpyDtypes()


def is_floating(name: str) -> bool:
    return name.startswith(("float", "bfloat"))


@cache
def name_of(dtype: Any) -> str | None:
    """Our name for a numpy or torch dtype, or None if we do not know it."""
    if isinstance(dtype, np.dtype) and dtype.names:
        return next((name for name, carrier in _CARRIERS.items() if carrier == dtype), None)
    name = dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")
    return name if name in NUMPY else None


def as_bytes(array: np.ndarray) -> np.ndarray:
    """The array's bytes in C order, as a flat uint8 array; a view where the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def as_numbers(array: np.ndarray) -> np.ndarray:
    """An array that numpy can compute on. A packed float4 pair becomes a last axis of two."""
    if array.dtype == NUMPY["complex32"]:
        return as_bytes(array).view(np.float16).astype(np.float32).view(np.complex64).reshape(array.shape)
    if array.dtype == NUMPY["float4_e2m1fn_x2"]:
        nibbles = np.stack([array["pair"] & 15, array["pair"] >> 4], axis=-1)
        return nibbles.view(import_module("ml_dtypes").float4_e2m1fn).astype(np.float32)
    return array


def to_torch(array: np.ndarray) -> "torch.Tensor":
    """The same bits as a tensor. It shares memory with a contiguous, writable array."""
    import torch

    dtype = getattr(torch, str(name_of(array.dtype)))
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype)
    raw = as_bytes(array)
    return torch.from_numpy(raw if raw.flags.writeable else raw.copy()).view(dtype).reshape(array.shape)


def from_torch(tensor: "torch.Tensor") -> np.ndarray:
    """The same bits as a C-order array. It shares memory with a contiguous CPU tensor."""
    import torch

    tensor = tensor.detach().cpu()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    dtype = NUMPY[str(tensor.dtype).removeprefix("torch.")]
    if tensor.numel() == 0:
        return np.empty(tuple(tensor.shape), dtype)
    flat = tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))
