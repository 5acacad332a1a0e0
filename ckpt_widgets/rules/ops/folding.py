"""Ops that compute one tensor from several: two biases as one, a gain or a norm folded into a weight."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.dtypes import NUMPY, is_floating
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.rules.ops.base import Join, NoInverseError, Op, OpError, Spec, TensorOp, whole_number


class Fold(Join):
    """The result has the shape and dtype of the first part. It is computed in float64, and rounded once."""

    parts: ClassVar[str]  # as an error words them
    counts: ClassVar[Sequence[int]]
    discards = True

    @abstractmethod
    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        """`first` is the block of the first part, and `records` are all the parts."""

    def _sizes(self, first: Spec) -> Sequence[int]:
        """How many elements a later part may have."""
        return [math.prod(first.shape)]

    def plan(self, sources: Sequence[Spec]) -> Spec:
        shapes = listed((list(each.shape) for each in sources), 5)
        if len(sources) not in self.counts:
            raise OpError(f"{self} has {len(sources)} parts. It takes {self.parts}.")
        if any(math.prod(each.shape) not in self._sizes(sources[0]) for each in sources[1:]):
            raise OpError(f"{self} cannot join the shapes {shapes}. It takes {self.parts}.")
        for source in sources:
            _needs_floats(self, source)
        return sources[0]

    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord:
        return block_record(partial(_fold, self), records[0].dtype, records[0].shape, records, whole_axes=0)

    def inverse(self, sources: Sequence[Spec]) -> Op:
        raise NoInverseError(f"{self.word} makes one tensor of several, which cannot be told apart again")


def _fold(op: Fold, block: Block, first: TensorRecord, *others: TensorRecord) -> np.ndarray:
    exact = op.compute(block, block.read(first, block.index).astype(np.float64), first, *others)
    result = np.asarray(exact).astype(NUMPY[first.dtype])
    if (np.isfinite(exact) & ~np.isfinite(result)).any():
        raise OpError(f"{op} overflows {first.dtype}. Cast its parts to a wider dtype first.")
    return result


def _needs_floats(op: Op, source: Spec) -> None:
    if not is_floating(source.dtype) or source.dtype.startswith(("float4", "float8")):
        raise OpError(f"{op} does not fit a tensor of {source.dtype}. Cast or dequantize it first.")


def _along(block: Block, vector: np.ndarray, axis: int) -> np.ndarray:
    """The block's part of a vector that lies along one axis."""
    shape = [1] * len(block.index)
    shape[axis] = -1
    return vector.reshape(-1)[block.index[axis]].reshape(shape)


def _alike(block: Block, first: TensorRecord, other: TensorRecord) -> np.ndarray:
    if other.shape == first.shape:
        return block.read(other, block.index).astype(np.float64)
    if other.numel != first.numel:
        return _along(block, block.kept(other, "float64"), -1)
    return block.kept(other, "float64").reshape(first.shape)[block.index]


def _epsilon(word: str) -> float:
    if not 0 <= (epsilon := float(word)) < math.inf:
        raise ValueError(word)
    return epsilon


@dataclass(frozen=True)
class Sum(Fold):
    """Add up the names on the left. A later one may be a single row, which is added to every row."""

    word, parts, counts = "sum", "tensors of one size, or a tensor and then rows of it", range(2, 1000)

    def _sizes(self, first: Spec) -> Sequence[int]:
        return math.prod(first.shape), *first.shape[-1:]

    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        return first + sum(_alike(block, records[0], other) for other in records[1:])


@dataclass(frozen=True)
class _AlongAxis(Fold):
    axis: int

    def _sizes(self, first: Spec) -> Sequence[int]:
        return [first.shape[first.axis(self.axis, self)]]


@dataclass(frozen=True)
class Multiply(_AlongAxis):
    """Multiply the first name on the left by the second, a vector along AXIS."""

    word, arguments, parts, counts = "multiply", "AXIS", "a tensor, and a vector as long as that axis", (2,)

    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        return first * _along(block, block.kept(records[1], "float64"), self.axis)


@dataclass(frozen=True)
class FoldNorm(_AlongAxis):
    """Fold a batch norm into the weight before it, whose outputs lie along AXIS: {weight,gain,variance}."""

    epsilon: float
    word, arguments, parts, counts = "fold_norm", "AXIS EPSILON", "a weight, and the norm's gain and variance", (3,)

    @classmethod
    def read(cls, words: list[str]) -> Op:
        axis, epsilon = words
        return cls(whole_number(axis), _epsilon(epsilon))

    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        gain, variance = (_along(block, block.kept(each, "float64"), self.axis) for each in records[1:])
        return first * (gain / np.sqrt(variance + self.epsilon))


@dataclass(frozen=True)
class FoldNormBias(Fold):
    """The bias that goes with fold_norm: {bias,gain,mean,variance} of the norm, then the layer's own bias if any."""

    epsilon: float
    word, arguments, counts = "fold_norm_bias", "EPSILON", (4, 5)
    parts = "the norm's bias, gain, mean and variance, and then the layer's own bias if it has one"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        (epsilon,) = words
        return cls(_epsilon(epsilon))

    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        gain, mean, variance, *own = (_alike(block, records[0], other) for other in records[1:])
        return first + (sum(own) - mean) * gain / np.sqrt(variance + self.epsilon)


@dataclass(frozen=True)
class Lengths(TensorOp):
    """The Euclidean length of each slice along AXIS, or of the whole: the g of a weight norm."""

    axis: int | None = None
    word, arguments, keeps_count = "lengths", "[AXIS]", False
    discards = True

    def plan(self, source: Spec) -> Spec:
        _needs_floats(self, source)
        if self.axis is None:
            return source.shaped(())
        kept = source.axis(self.axis, self)
        return source.shaped([size if axis == kept else 1 for axis, size in enumerate(source.shape)])

    def apply(self, record: TensorRecord) -> TensorRecord:
        return _lengths(record, self.axis, record.dtype)

    def inverse(self, source: Spec) -> Op:
        raise NoInverseError("lengths throws values away")


def _lengths(record: TensorRecord, axis: int | None, dtype: str) -> TensorRecord:
    shape = Lengths(axis).plan(Spec.of(record)).shape
    if record.blob is None:
        return TensorRecord(dtype, shape, backend=record.backend)
    return computed_record(partial(_read_lengths, record, axis, dtype), dtype, shape, backend=record.backend)


def _read_lengths(record: TensorRecord, axis: int | None, dtype: str) -> np.ndarray:
    values = read_array(record).astype(np.float64)
    others = tuple(each for each in range(values.ndim) if axis is None or each != axis % values.ndim)
    return np.array(np.sqrt(np.square(values).sum(others, keepdims=axis is not None)), NUMPY[dtype])


@dataclass(frozen=True)
class WeightNorm(Fold):
    """Give each slice of the first name along AXIS, or the whole, the length that the second states: {v,g}."""

    axis: int | None = None
    word, arguments, parts, counts = "weight_norm", "[AXIS]", "the direction v, and then the lengths g", (2,)

    def _sizes(self, first: Spec) -> Sequence[int]:
        return [1 if self.axis is None else first.shape[first.axis(self.axis, self)]]

    def apply(self, records: Sequence[TensorRecord]) -> TensorRecord:
        return super().apply([*records, _lengths(records[0], self.axis, "float64")])

    def compute(self, block: Block, first: np.ndarray, *records: TensorRecord) -> np.ndarray:
        wanted, actual = (block.kept(each, "float64").reshape(-1) for each in records[1:])
        return first * ((wanted / actual)[0] if self.axis is None else _along(block, wanted / actual, self.axis))
