"""What every op is: a shape rule, a value rule and an inverse."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.limits import is_valid_shape
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.core.strides import Shape

_DTYPE_ALIASES = {
    **dict.fromkeys(("half", "fp16", "f16"), "float16"),
    **dict.fromkeys(("float", "fp32", "f32"), "float32"),
    **dict.fromkeys(("double", "fp64", "f64"), "float64"),
    "bf16": "bfloat16",
    "int": "int32",
    "long": "int64",
}


class OpError(CheckpointError):
    """An op that does not fit its arguments or its tensor."""


class NoInverseError(CheckpointError):
    """Says why an op cannot be undone."""


class Spec(NamedTuple):
    shape: Shape
    dtype: str

    @classmethod
    def of(cls, record: TensorRecord) -> "Spec":
        return cls(record.shape, record.dtype)

    def axis(self, axis: int, op: "Op", extra: int = 0) -> int:
        """The axis counted from the front; `extra` allows for axes that the op adds."""
        ndim = len(self.shape) + extra
        if not -ndim <= axis < ndim:
            raise OpError(f"{op}: shape {list(self.shape)} has no axis {axis}. Narrow the rule, as with where ndim=2.")
        return axis % ndim

    def shaped(self, shape: Sequence[int]) -> "Spec":
        if not is_valid_shape(tuple(shape)):
            raise OpError(f"No tensor can have the shape {list(shape)}.")
        return Spec(tuple(shape), self.dtype)

    def resized(self, axis: int, size: int) -> "Spec":
        return self.shaped((*self.shape[:axis], size, *self.shape[axis + 1 :]))


@dataclass(frozen=True)
class Op:
    word: ClassVar[str]
    arguments: ClassVar[str] = ""  # as the manual writes them
    keeps_count: ClassVar[bool] = True  # whether as many elements come out as go in
    discards: ClassVar[bool] = False  # whether values go in that the result cannot give back, rounding aside

    @classmethod
    def read(cls, words: list[str]) -> "Op":
        """The op for its arguments. Raises ValueError or TypeError where they do not fit."""
        return cls(*map(whole_number, words))

    def __str__(self) -> str:
        values = [getattr(self, field.name) for field in fields(self)]
        flat = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
        return " ".join([self.word, *(str(item) for item in flat if item is not None)])


class TensorOp(Op, ABC):
    """One tensor in, one out."""

    @abstractmethod
    def plan(self, source: Spec) -> Spec: ...

    @abstractmethod
    def apply(self, record: TensorRecord) -> TensorRecord: ...

    @abstractmethod
    def inverse(self, source: Spec) -> Op: ...

    def changes(self, source: Spec) -> bool:
        return True


class Cut(Op, ABC):
    """One tensor in, several out. `count` is the length of the brace list."""

    @abstractmethod
    def plan(self, source: Spec, count: int) -> list[Spec]: ...

    @abstractmethod
    def apply(self, record: TensorRecord, part: int, count: int) -> TensorRecord: ...

    @abstractmethod
    def inverse(self) -> Op: ...


class Join(Op, ABC):
    """Several tensors in, one out."""

    @abstractmethod
    def plan(self, sources: Sequence[Spec]) -> Spec: ...

    @abstractmethod
    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord: ...

    @abstractmethod
    def inverse(self, sources: Sequence[Spec]) -> Op: ...


@dataclass(frozen=True)
class Drop(Op):
    """Leave the tensor out."""

    word = "drop"


@dataclass(frozen=True)
class Copy(Op):
    """Keep the original under its name; later ops act on the copy."""

    word = "copy"


@dataclass(frozen=True)
class Dequantize(Op):
    """Fold a weight's scales into it, giving float32."""

    word, keeps_count = "dequantize", False


@dataclass(frozen=True)
class Named(Op):
    name: str

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (name,) = (word.strip("{}") for word in words)
        if not name.isidentifier():
            raise ValueError(name)
        return cls(name)


@dataclass(frozen=True)
class Call(Named):
    """Pass the tensor through a function from the Converter's `functions`."""

    word, arguments, keeps_count = "call", "NAME", False
    discards = True  # for all that we know


def whole_number(word: str) -> int:
    return int(re.sub("^[−–]", "-", word))


def dtype_named(dtype: Any) -> str:
    """Our name for a dtype given as a word, or as torch's or numpy's own."""
    word = str(getattr(dtype, "__name__", dtype)).lower().rpartition(".")[2]
    name = _DTYPE_ALIASES.get(word, word)
    if name not in NUMPY:
        raise OpError(f"{dtype} is no dtype. Use one such as float32, bfloat16, float16 or int64.")
    return name


def derived(
    compute: Callable[..., np.ndarray], result: Spec, inputs: Sequence[TensorRecord], *more: Any
) -> TensorRecord:
    """The record whose values are `compute(inputs, *more)`. It has none if an input has none."""
    if any(record.blob is None for record in inputs):
        return TensorRecord(result.dtype, result.shape, backend=inputs[0].backend)
    return computed_record(partial(compute, inputs, *more), result.dtype, result.shape, backend=inputs[0].backend)
