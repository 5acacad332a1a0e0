"""Rounding a matrix to the nearest codes of a scheme, with symmetric scales from each group's largest magnitude."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from ckpt_widgets.core import kernels
from ckpt_widgets.core.computed.blocks import BLOCK_ELEMENTS, Block, BlockBlob, block_record, in_c_order
from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape

SchemeName = Literal["int8", "float8", "int4"]
SCHEME_NAMES: tuple[SchemeName, ...] = get_args(SchemeName)
CODES, SCALES, SHAPE = "codes", "scales", "shape"

_BLOCK = 128
_GROUPS = (128, 64, 32)  # loaders need groups that divide the row


class Part(NamedTuple):
    """One of the tensors that a quantized weight is stored as."""

    ending: str  # follows the weight's key
    shape: Shape
    dtype: str


class _Range(NamedTuple):
    low: float
    high: float


_RANGES = {"int8": _Range(-128, 127), "float8": _Range(-448, 448), "int4": _Range(-8, 7)}


@dataclass(frozen=True)
class Layout:
    """One scheme on one matrix."""

    scheme: str
    shape: Shape
    dtype: str  # of the weight, and so of its scales: a loader would round wider ones

    @property
    def rows(self) -> int:
        """How many rows share a scale."""
        return _BLOCK if self.scheme == "float8" else 1

    @property
    def columns(self) -> int:
        width = self.shape[1]
        if self.scheme == "int4":
            return next((size for size in _GROUPS if width % size == 0), width)
        return _BLOCK if self.scheme == "float8" else width

    @property
    def parts(self) -> dict[str, Part]:
        height, width = self.shape
        scales = Part("_scale", (-(-height // self.rows), -(-width // self.columns)), self.dtype)
        if self.scheme == "int4":
            codes = Part("_packed", (height, -(-width // 8)), "int32")
            return {CODES: codes, SCALES: scales, SHAPE: Part("_shape", (2,), "int64")}
        return {CODES: Part("", self.shape, "int8" if self.scheme == "int8" else "float8_e4m3fn"), SCALES: scales}

    @property
    def band(self) -> int:
        """How many rows to work on at a time."""
        return max(BLOCK_ELEMENTS // self.shape[1] // self.rows, 1) * self.rows

    def scales(self, values: np.ndarray) -> np.ndarray:
        """For float32 rows that start a block. The scales are float32, rounded to what is stored."""
        largest = np.abs(values)
        if self.rows > 1:
            largest = np.stack([largest[row : row + self.rows].max(axis=0) for row in range(0, len(values), self.rows)])
        # As integers, which are ordered as the magnitudes are and compare faster.
        starts = np.arange(0, self.shape[1], self.columns)
        largest = np.maximum.reduceat(largest.view(np.int32), starts, axis=1).view(np.float32)
        low, high = _RANGES[self.scheme]
        exact = largest / np.float32((high - low) / 2)
        scales = exact.astype(NUMPY[self.dtype])
        # Among subnormals the nearest scale may be far too small, or zero, and would clip the group.
        is_low = (scales.astype(np.float32) < 0.99 * exact) | (scales == 0)
        scales.view(f"u{scales.itemsize}")[is_low] += 1
        scales[largest == 0] = 1
        return scales.astype(np.float32)

    def codes(self, values: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """As float8, or as whole numbers in float32. It overwrites `values`."""
        values /= np.repeat(self._by_row(scales, len(values)), self.columns, axis=1)[:, : self.shape[1]]
        np.clip(values, *_RANGES[self.scheme], out=values)
        return kernels.converted(values, "float8_e4m3fn") if self.scheme == "float8" else np.rint(values, out=values)

    def restored(self, values: np.ndarray) -> np.ndarray:
        """What dequantizing gives for these float32 rows."""
        scales, out = self.scales(values), np.empty_like(values)
        kernels.scale_groups(self.codes(values.copy(), scales), self._by_row(scales, len(values)), self.columns, out)
        return out

    def _by_row(self, scales: np.ndarray, height: int) -> np.ndarray:
        return scales if self.rows == 1 else scales[np.arange(height) // self.rows]


def encoded(key: str, weight: TensorRecord, scheme: str, part: str) -> TensorRecord:
    layout = Layout(scheme, weight.shape, weight.dtype)
    _, shape, dtype = layout.parts[part]
    step = layout.rows if part == CODES else 1
    return block_record(Encoder(key, layout, part), dtype, shape, [in_c_order(weight)], step=step)


def encoder_of(record: TensorRecord) -> "Encoder | None":
    """For a tensor that `encoded` made, and None for any other."""
    blob = record.blob
    return blob.compute if isinstance(blob, BlockBlob) and isinstance(blob.compute, Encoder) else None


@dataclass(frozen=True)
class Encoder:
    key: str
    layout: Layout
    part: str

    def __call__(self, block: Block, weight: TensorRecord) -> None:
        layout = self.layout
        if self.part == SHAPE:
            block.out[...] = layout.shape
            return
        # A block of the result may stand for far more of the weight than fits the cache.
        shared = layout.rows if self.part == SCALES else 1
        start, stop = block.index[0].start * shared, min(block.index[0].stop * shared, layout.shape[0])
        size = min(layout.band, stop - start), layout.shape[1]
        stored, wide = block.scratch(size, weight.dtype), block.scratch(size, "float32")
        for first in range(start, stop, layout.band):
            count = min(layout.band, stop - first)
            values = wide[:count]
            if not kernels.convert(block.read(weight, (slice(first, first + count),), stored[:count]), values):
                raise CheckpointError(
                    f"{self.key} holds NaN or infinity, which no scale can cover, so it cannot be quantized. "
                    "Repair it, or leave it out of the rule."
                )
            scales, out = layout.scales(values), block.out[(first - start) // shared :]
            if self.part == SCALES:
                kernels.convert(scales, out[: len(scales)])
            elif layout.scheme == "int4":
                _pack(layout.codes(values, scales), out[:count])
            else:
                out[:count] = layout.codes(values, scales)


def _pack(codes: np.ndarray, words: np.ndarray) -> None:
    """Each code plus 8 in four bits, lowest first."""
    nibbles = np.zeros((len(words), words.shape[1] * 8), np.uint8)
    codes += 8
    nibbles[:, : codes.shape[1]] = codes
    pairs = nibbles.view(np.uint16)
    words.view(np.uint8)[...] = pairs | (pairs >> 4)
