"""Python values as numpy columns."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import count
from typing import Any, TypeVar

import numpy as np

_Value = TypeVar("_Value", bound=Hashable)


def objects(values: Iterable[Any]) -> np.ndarray:
    """One element for each value; `np.array` would make an axis of tuples."""
    return np.fromiter(values, object)


def number_values(values: Iterable[_Value]) -> tuple[np.ndarray, list[_Value]]:
    """A code for each value, and the distinct values. Unlike `pd.factorize`, it reads a string past a NUL."""
    numbers: dict[_Value, int] = defaultdict(count().__next__)
    return np.fromiter(map(numbers.__getitem__, values), np.intp), list(numbers)


def first_rows(codes: np.ndarray) -> list[int]:
    """Where each code of `number_values` first stands. They count up, so the running maximum steps there."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1)).tolist()
