"""Ops that change each element on its own. They work as the bytes are read, so they hold no whole tensor."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.casts import mapped
from ckpt_widgets.core.dtypes import ITEMSIZE, NATIVE, NUMPY
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp, dtype_named

_BITS_ONLY = ("complex32", "float4_e2m1fn_x2")


class Elementwise(TensorOp):
    @abstractmethod
    def compute(self, values: np.ndarray) -> np.ndarray:
        """The new values of a flat block."""

    def try_compiled(self, values: np.ndarray, out: np.ndarray) -> bool:
        """Fill `out` faster than `compute` would, if every result is finite."""
        return False

    def apply(self, record: TensorRecord, key: str = "A tensor") -> TensorRecord:
        """`key` names the tensor if a value does not fit."""
        if not self.changes(Spec.of(record)):
            return record
        return mapped(record, partial(self._fill, key), self.plan(Spec.of(record)).dtype)

    def _fill(self, key: str, values: np.ndarray, out: np.ndarray) -> None:
        try:
            if not self.try_compiled(values, out):
                out[...] = self.compute(values)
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

    def try_compiled(self, values: np.ndarray, out: np.ndarray) -> bool:
        return kernels.try_map("copy", values, out)

    def compute(self, values: np.ndarray) -> np.ndarray:
        # ml_dtypes has no casts between its own types, and float32 holds every value of each.
        exact = values.astype(np.float32) if values.dtype.name.startswith(("bfloat", "float8")) else values
        return _fitted(self, exact, exact, self.dtype)

    def inverse(self, source: Spec) -> Op:
        if not holds_every_value(self.dtype, source.dtype):
            raise NoInverseError(f"{self.dtype} cannot hold every {source.dtype} value")
        return Cast(source.dtype)


@cache
def holds_every_value(wide: str, narrow: str) -> bool:
    """Whether a cast to `wide` and back changes no value."""
    if wide == narrow:
        return True
    if wide in _BITS_ONLY or narrow in _BITS_ONLY:
        return False
    if ITEMSIZE[narrow] > 2:
        is_inexact = "int" in narrow and "int" not in wide and ITEMSIZE[narrow] == 8
        return wide in NATIVE and bool(np.can_cast(NUMPY[narrow], NUMPY[wide])) and not is_inexact
    patterns = np.arange(2 if narrow == "bool" else 256 ** ITEMSIZE[narrow], dtype=f"u{ITEMSIZE[narrow]}")
    with np.errstate(all="ignore"):
        values = patterns.view(NUMPY[narrow]).astype(np.float32)
        back = values.astype(NUMPY[wide]).real.astype(np.float64)
    keeps_signs = np.signbit(back[values == 0]) == np.signbit(values[values == 0])
    return np.array_equal(back, values, equal_nan=True) and bool(keeps_signs.all())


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

    def try_compiled(self, values: np.ndarray, out: np.ndarray) -> bool:
        return kernels.try_map(self.word, values, out, self.number)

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

    @property
    def discards(self) -> bool:  # type: ignore[override]
        return not self.number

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
