"""Where a tensor's NaN and infinite values are: by element, by row and by column."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from ckpt_widgets.core.dtypes import as_numbers
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.core.wording import listed

Kind = Literal["nan", "inf"]

_BLOCK_BYTES = 2**20
_KEPT_POSITIONS = 2**20
_LONGEST_COUNTED_AXIS = 2**24
_MOST_RANGES = 6
_FEW = 3


@dataclass(frozen=True, eq=False)
class NonFinite:
    shape: tuple[int, ...]
    nan: int
    inf: int
    positions: np.ndarray  # in C order; only the first million or so
    values: np.ndarray  # at those positions
    along: list[np.ndarray]  # for each axis, how many each of its indices holds; empty for a very long axis

    @property
    def count(self) -> int:
        return self.nan + self.inf

    def elements(self, most: int = _FEW) -> list[tuple[int, ...]]:
        """The indices of the first few."""
        return [self._element(position) for position in self.positions[:most]]

    def gravest(self) -> tuple[int, ...]:
        """The first NaN, or else the first infinity."""
        return self._element(self.positions[np.isnan(self.values).argmax()])

    def stops(self, most: int) -> list[tuple[int, ...]]:
        """Elements to visit in turn: all of them, or where they are many, the first of each row."""
        if self.count <= most or len(self.shape) < 2:
            return self.elements(most)
        firsts = np.unique(self.positions // self.shape[-1], return_index=True)[1]
        return [self._element(position) for position in self.positions[firsts[:most]]]

    def ranges(self, axis: int) -> str:
        """An axis's indices that hold any, such as "3–5, 9". Empty where that is all of them, or too many to list."""
        indices = np.flatnonzero(self.along[axis])
        if len(indices) == self.shape[axis] or np.count_nonzero(np.diff(indices) > 1) >= _MOST_RANGES:
            return ""
        return format_ranges(indices.tolist())

    @property
    def place(self) -> str:
        """Such as "at [3, 5]", "in all of row 17" or "in rows 2–4 and column 9, first at [2, 9]"."""
        if self.count == prod(self.shape):
            return "in every element"
        elements = [list(element) for element in self.elements()]
        if self.count <= _FEW:
            # In the order in which `sentence` counts them.
            return f"at {listed(elements[at] for at in np.argsort(~np.isnan(self.values), kind='stable'))}"
        named = [axis for axis in range(len(self.shape)) if self.ranges(axis)]
        for axis in named:
            if np.count_nonzero(self.along[axis]) * prod(self.shape) == self.count * self.shape[axis]:
                return f"at {self._name(axis)}" if len(self.shape) == 1 else f"in all of {self._name(axis)}"
        if not named:
            return f"scattered, first at {elements[0]}"
        return f"in {' and '.join(map(self._name, named))}, first at {elements[0]}"

    @property
    def sentence(self) -> str:
        counts = [f"{count:,} {name}" for count, name in ((self.nan, "NaN"), (self.inf, "Inf")) if count]
        return f"{' and '.join(counts)}, {self.place}." if counts else ""

    def _element(self, position: int) -> tuple[int, ...]:
        return tuple(int(index) for index in np.unravel_index(position, self.shape))

    def _name(self, axis: int) -> str:
        is_one = np.count_nonzero(self.along[axis]) == 1
        if len(self.shape) == 2:
            return f"{('row', 'column')[axis]}{'' if is_one else 's'} {self.ranges(axis)}"
        indices = f"{'index' if is_one else 'indices'} {self.ranges(axis)}"
        return indices if len(self.shape) == 1 else f"{indices} of axis {axis}"


def locate_nonfinite(record: TensorRecord, only: Kind | None = None, progress: Progress | None = None) -> NonFinite:
    """Read the tensor once, in flat memory."""
    along = [np.zeros(size if size <= _LONGEST_COUNTED_AXIS else 0, np.int64) for size in record.shape]
    kept_positions, kept_values, nan, count = [np.zeros(0, np.intp)], [np.zeros(0)], 0, 0
    for positions, values in nonfinite_blocks(record, only, progress):
        if count < _KEPT_POSITIONS:
            kept_positions.append(positions)
            kept_values.append(values)
        nan, count = nan + int(np.isnan(values).sum()), count + len(values)
        for counts, indices in zip(along, np.unravel_index(positions, record.shape or (1,)), strict=False):
            if len(counts):
                counts[indices.min() : indices.max() + 1] += np.bincount(indices - indices.min())
    return NonFinite(record.shape, nan, count - nan, np.concatenate(kept_positions), np.concatenate(kept_values), along)


def nonfinite_blocks(
    record: TensorRecord, only: Kind | None = None, progress: Progress | None = None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The positions in C order, and the values, for each block that has any."""
    done = 0
    for block in iter_blocks(record, _BLOCK_BYTES):
        values = as_real(block)
        is_bad = ~np.isfinite(values) if only is None else np.isnan(values) if only == "nan" else np.isinf(values)
        if len(found := np.flatnonzero(is_bad)):
            yield found + done, values[found]
        done += len(block)
        if progress:
            progress(done, record.numel)


def as_real(array: np.ndarray) -> np.ndarray:
    """As float64. Complex values count by magnitude, and a packed pair by its first."""
    numbers = as_numbers(array)
    numbers = numbers[..., 0] if numbers.ndim > array.ndim else numbers
    with np.errstate(all="ignore"):
        return np.abs(numbers.astype(np.complex128)) if numbers.dtype.kind == "c" else numbers.astype(np.float64)
