"""Ops that change each element on its own. They work as the bytes are read, so they hold no whole tensor."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

import numpy as np

from ckpt_widgets.core import strides
from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp, dtype_named

_BITS_ONLY = ("complex32", "float4_e2m1fn_x2")


class Elementwise(TensorOp):
    @abstractmethod
    def compute(self, values: np.ndarray) -> np.ndarray:
        """The new values of a flat block."""

    def apply(self, record: TensorRecord, key: str = "A tensor") -> TensorRecord:
        """`key` names the tensor if a value does not fit."""
        if not self.changes(Spec.of(record)):
            return record
        dtype = self.plan(Spec.of(record)).dtype
        # Work in the order of the storage, and lay the same axes over the result.
        axes = range(len(record.shape))
        order = tuple(axes) if record.is_contiguous else strides.storage_order(record.strides)
        stored = record.permute(order)
        result = block_record(partial(self._fill, key), dtype, stored.shape, [stored], whole_axes=0)
        return result if record.is_contiguous else result.permute([order.index(axis) for axis in axes])

    def _fill(self, key: str, block: Block, source: TensorRecord) -> np.ndarray:
        values = block.read(source, block.index).reshape(-1)
        try:
            return self.compute(values)
        except OpError as error:
            raise OpError(f"{key}: {error}") from None


def _fitted(op: Op, given: np.ndarray, exact: np.ndarray, dtype: str) -> np.ndarray:
    """`exact` in a dtype that must be able to hold it. `given` is what the op started from."""
    result = exact.astype(NUMPY[dtype])
    if dtype == "bool":
        return result
    if result.dtype.kind in "iu":
        limits = np.iinfo(result.dtype)
        wide = exact if exact.dtype.kind in "iu" else np.trunc(exact.astype(np.float64))
        fits = limits.min <= wide.min().item() and wide.max().item() <= limits.max
        lost = np.zeros(1, bool) if fits else np.ones(given.size, bool)
    else:
        lost = ~np.isfinite(result)
        if lost.any():
            # A type with no infinity turns one into NaN, which is an overflow as well.
            lost &= np.isfinite(given) | (np.isnan(result) & ~np.isnan(given))
    if lost.any():
        worst = given[lost][np.argmax(np.abs(given[lost].astype(np.complex128)))]
        raise OpError(f"{op} overflows: {dtype} cannot hold the result for {worst}. Use a dtype with a wider range.")
    return result


@dataclass(frozen=True)
class Cast(Elementwise):
    """Change the dtype. A value that overflows stops the conversion."""

    dtype: str
    word, arguments = "cast", "DTYPE"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (word,) = words
        return cls(dtype_named(word))

    def changes(self, source: Spec) -> bool:
        return source.dtype != self.dtype

    def plan(self, source: Spec) -> Spec:
        if self.changes(source) and (source.dtype in _BITS_ONLY or self.dtype in _BITS_ONLY):
            raise OpError(f"{self}: there is no cast from {source.dtype} to {self.dtype}.")
        if source.dtype.startswith("complex") and not self.dtype.startswith("complex"):
            raise OpError(f"{self} would lose the imaginary part of a {source.dtype} tensor.")
        return Spec(source.shape, self.dtype)

    def compute(self, values: np.ndarray) -> np.ndarray:
        # ml_dtypes has no casts between its own types, and float32 holds every value of each.
        exact = values.astype(np.float32) if values.dtype.name.startswith(("bfloat", "float8")) else values
        return _fitted(self, exact, exact, self.dtype)

    def inverse(self, source: Spec) -> Op:
        if not holds_every_value(self.dtype, source.dtype):
            raise NoInverseError(f"{self.dtype} cannot hold every {source.dtype} value")
        return Cast(source.dtype)


def holds_every_value(wide: str, narrow: str) -> bool:
    if wide == narrow or narrow == "bool":
        return True
    if not is_floating(narrow):
        is_inexact = wide == "float64" and ITEMSIZE[narrow] == 8
        return bool(np.can_cast(NUMPY[narrow], NUMPY[wide])) and not is_inexact and NUMPY[wide].kind in "iufc"
    if not is_floating(wide):
        return False
    import ml_dtypes

    big, small = ml_dtypes.finfo(NUMPY[wide]), ml_dtypes.finfo(NUMPY[narrow])
    return bool(big.nmant >= small.nmant and big.maxexp >= small.maxexp and ITEMSIZE[wide] > ITEMSIZE[narrow])


@dataclass(frozen=True)
class Arithmetic(Elementwise):
    number: float
    arguments = "NUMBER"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (word,) = words
        above, slash, below = word.replace("−", "-").replace("–", "-").partition("/")
        number = float(above) / (float(below) if slash else 1)
        if not math.isfinite(number):
            raise ValueError(word)
        return cls(number)

    def __str__(self) -> str:
        return f"{self.word} {repr(self.number).removesuffix('.0')}"

    def plan(self, source: Spec) -> Spec:
        is_whole = "int" in source.dtype
        if source.dtype in ("bool", *_BITS_ONLY) or (is_whole and not self.number.is_integer()):
            raise OpError(f"{self} does not fit a tensor of {source.dtype}. Cast it first, or exclude it with where.")
        return source

    def compute(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "iu":
            exact, limits = self._combine(values.astype(object), int(self.number)), np.iinfo(values.dtype)
            if exact.min() < limits.min or exact.max() > limits.max:
                raise OpError(f"{self} overflows {values.dtype}. Cast to a wider dtype first.")
            return exact.astype(values.dtype)
        given = values.astype(np.float32) if values.itemsize < 4 else values
        return _fitted(self, given, self._combine(given, self.number), values.dtype.name)

    @abstractmethod
    def _combine(self, values: np.ndarray, number: float) -> np.ndarray: ...


@dataclass(frozen=True)
class Scale(Arithmetic):
    """Multiply every element."""

    word = "scale"

    def _combine(self, values: np.ndarray, number: float) -> np.ndarray:
        return values * number

    def inverse(self, source: Spec) -> Op:
        if not self.number or not math.isfinite(1 / self.number):
            raise NoInverseError(f"{self} throws values away")
        return Scale(1 / self.number)


@dataclass(frozen=True)
class Add(Arithmetic):
    """Add to every element."""

    word = "add"

    def _combine(self, values: np.ndarray, number: float) -> np.ndarray:
        return values + number

    def inverse(self, source: Spec) -> Op:
        return Add(-self.number)
