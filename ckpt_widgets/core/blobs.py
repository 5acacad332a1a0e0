"""Runs of bytes that can be read by position, wherever they live."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.errors import CheckpointError

_ReaderT = TypeVar("_ReaderT", bound="Reader")


class Reader(ABC):
    """An open blob, for one thread. It holds whatever is costly to hold: a file, a decoded tensor."""

    @abstractmethod
    def read_into(self, position: int, buffer: memoryview) -> None:
        """Fill the whole of `buffer`, a view of bytes, or raise `CheckpointError`."""

    def read(self, position: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(position, memoryview(buffer))
        return bytes(buffer)

    def close(self) -> None:  # noqa: B027 - most readers hold nothing
        """Let go of what the reader holds."""

    def __enter__(self: _ReaderT) -> _ReaderT:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Blob(ABC):
    """A picklable handle that holds nothing open. Two tensors share a storage only if they share the object."""

    name: str  # the file that the bytes come from, for frames and messages; empty for memory
    size: int
    stamp: object = None  # for a file, what changes when it is written
    modified = 0.0  # for a file, when it was written, where that is known
    is_seekable = True  # False where reading a late range costs as much as reading all before it

    @abstractmethod
    def open(self) -> Reader: ...

    def sources(self) -> "list[Blob]":
        """The blobs that its blocks are computed from, at any depth, or else itself."""
        return [self]


class ArrayReader(Reader):
    def __init__(self, array: np.ndarray, name: str = "") -> None:
        self.bytes = as_bytes(array)
        self._name = name

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) > self.bytes.size:
            raise CheckpointError(f"{self._name or 'A tensor'} holds fewer bytes than its shape needs. Get it again.")
        buffer[:] = self.bytes[position : position + len(buffer)].data

    def close(self) -> None:
        self.bytes = np.empty(0, np.uint8)


class ArrayBlob(Blob):
    """The C-order bytes of an array in memory."""

    def __init__(self, array: np.ndarray, name: str = "") -> None:
        self.array, self.name, self.size = array, name, array.nbytes

    def open(self) -> Reader:
        return ArrayReader(self.array, self.name)


class ComputedBlob(Blob):
    """The C-order bytes of an array that is computed whole on each opening.

    `compute` must pickle (a `functools.partial` of a module's function does), so that workers can run it.
    """

    is_seekable = False

    def __init__(self, compute: Callable[[], np.ndarray], size: int, name: str = "") -> None:
        self.compute, self.size, self.name = compute, size, name

    def open(self) -> Reader:
        values = self.compute()
        if values.nbytes != self.size:
            raise CheckpointError(
                f"A tensor came out at {values.nbytes:,} bytes where {self.size:,} were planned. "
                "A hook must give the same shape and dtype each time that it is called."
            )
        return ArrayReader(values, self.name)
