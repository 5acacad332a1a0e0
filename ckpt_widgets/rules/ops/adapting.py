"""Ops that fit a trained tensor to a model of another size. They give a start for training, not the same model."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from ckpt_widgets.core.computed.joins import concatenated
from ckpt_widgets.core.computed.sums import repeated_mean
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.rules.ops.base import NoInverseError, Op, OpError, Spec, TensorOp, derived, whole_number
from ckpt_widgets.rules.ops.layout import Slice

_CUBIC_SHARPNESS = -0.5  # of Pillow's bicubic filter, which torch and timm use when they antialias
_LONGEST_GRID_SIDE = 4096


@dataclass(frozen=True)
class Adapting(TensorOp):
    axis: int
    keeps_count, discards = False, True

    def changes(self, source: Spec) -> bool:
        return self.plan(source) != source

    def apply(self, record: TensorRecord) -> TensorRecord:
        source = Spec.of(record)
        return derived(self._values, self.plan(source), [record]) if self.changes(source) else record

    def inverse(self, source: Spec) -> Op:
        if self.changes(source):
            raise NoInverseError(f"{self.word} mixes values")
        return self

    def _resized(self, source: Spec, size: int) -> Spec:
        axis = source.axis(self.axis, self)
        if not is_floating(source.dtype) or ITEMSIZE[source.dtype] < 2:
            raise OpError(f"{self} does not fit a tensor of {source.dtype}. Dequantize it or cast it first.")
        if size < 1 or not source.shape[axis]:
            raise OpError(f"{self} needs values on axis {self.axis} of shape {list(source.shape)}, before and after.")
        return source.resized(axis, size)

    def _values(self, inputs: Sequence[TensorRecord]) -> np.ndarray:
        result = self.plan(Spec.of(inputs[0]))
        values = np.empty(result.shape, NUMPY[result.dtype])
        self._fill(np.moveaxis(values, self.axis, 0), np.moveaxis(read_array(inputs[0]), self.axis, 0))
        return values

    def _fill(self, new: np.ndarray, old: np.ndarray) -> None:
        """Both have the op's axis first."""
        raise NotImplementedError


@dataclass(frozen=True)
class Grow(Adapting):
    """Add rows at the end of an axis, up to SIZE. Each is the mean of the old ones."""

    size: int
    word, arguments = "grow", "AXIS SIZE"
    discards = False

    def plan(self, source: Spec) -> Spec:
        if self.size < source.shape[source.axis(self.axis, self)]:
            raise OpError(f"{self} cannot shrink shape {list(source.shape)}. SIZE is the new size; to cut, use slice.")
        return self._resized(source, self.size)

    def inverse(self, source: Spec) -> Op:
        return Slice(self.axis, 0, source.shape[self.axis])

    def apply(self, record: TensorRecord) -> TensorRecord:
        axis = Spec.of(record).axis(self.axis, self)
        added = self.plan(Spec.of(record)).shape[axis] - record.shape[axis]
        return concatenated([record, repeated_mean(record, axis, added)], axis) if added else record


@dataclass(frozen=True)
class Channels(Adapting):
    """Give a first layer COUNT input channels: sum the old ones for 1, and else repeat and rescale them."""

    count: int
    word, arguments = "channels", "AXIS COUNT"

    def plan(self, source: Spec) -> Spec:
        return self._resized(source, self.count)

    def _fill(self, new: np.ndarray, old: np.ndarray) -> None:
        old = _widened(old)
        if self.count == 1:
            new[0] = old.sum(axis=0)
        else:
            new[...] = old[np.arange(self.count) % len(old)] * (len(old) / self.count)


@dataclass(frozen=True)
class ResizeGrid(Adapting):
    """Interpolate an image's position table to a new grid. The first tokens= entries are class tokens, and stay."""

    grid: tuple[int, int]
    tokens: int = 0
    old_grid: tuple[int, int] | None = None  # None for a square
    word, arguments = "resize_grid", "AXIS ROWSxCOLUMNS [tokens=N] [from=ROWSxCOLUMNS]"

    @classmethod
    def read(cls, words: list[str]) -> Op:
        axis, grid, *named = words
        stated = dict(word.split("=") for word in named)
        tokens = whole_number(stated.get("tokens", "0"))
        if len(stated) < len(named) or stated.keys() - {"tokens", "from"} or tokens < 0:
            raise ValueError(words)
        return cls(
            whole_number(axis), _read_grid(grid), tokens, _read_grid(stated["from"]) if "from" in stated else None
        )

    def __str__(self) -> str:
        words = [self.word, str(self.axis), "{}x{}".format(*self.grid)]
        if self.tokens:
            words.append(f"tokens={self.tokens}")
        if self.old_grid:
            words.append("from={}x{}".format(*self.old_grid))
        return " ".join(words)

    def changes(self, source: Spec) -> bool:
        return self._grid_of(source.shape[source.axis(self.axis, self)]) != self.grid

    def plan(self, source: Spec) -> Spec:
        self._grid_of(source.shape[source.axis(self.axis, self)])
        return self._resized(source, self.tokens + self.grid[0] * self.grid[1])

    def _grid_of(self, length: int) -> tuple[int, int]:
        side = isqrt(max(length - self.tokens, 1))
        rows, columns = self.old_grid or (side, side)
        if self.tokens + rows * columns != length:
            raise OpError(
                f"{self}: {length:,} positions are not {self.tokens} tokens and a grid of {rows}x{columns}. "
                "State the class tokens with tokens=, and a grid that is not square with from=."
            )
        return rows, columns

    def _fill(self, new: np.ndarray, old: np.ndarray) -> None:
        rows, columns = self._grid_of(len(old))
        grid = _widened(old[self.tokens :]).reshape(rows, columns, old[0].size)
        grid = np.tensordot(_bicubic(rows, self.grid[0]), _bicubic(columns, self.grid[1]) @ grid, axes=1)
        new[: self.tokens] = old[: self.tokens]
        new[self.tokens :] = grid.reshape(new[self.tokens :].shape)


def _read_grid(word: str) -> tuple[int, int]:
    rows, columns = map(whole_number, word.replace("×", "x").split("x"))
    if not (0 < rows <= _LONGEST_GRID_SIDE and 0 < columns <= _LONGEST_GRID_SIDE):
        raise OpError(f"A side of a grid has 1 to {_LONGEST_GRID_SIDE:,} positions, which {word} has not.")
    return rows, columns


def _widened(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32) if values.itemsize < 4 else values


def _bicubic(old: int, new: int) -> np.ndarray:
    """[new, old]: how much each old position counts. When it shrinks, the filter widens to cover them all."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new
    distance = np.abs(np.arange(old) + 0.5 - centres) / max(old / new, 1)
    near = ((_CUBIC_SHARPNESS + 2) * distance - (_CUBIC_SHARPNESS + 3)) * distance**2 + 1
    far = _CUBIC_SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.select([distance < 1, distance < 2], [near, far])
    return weights / weights.sum(axis=1, keepdims=True)
