"""Columns of numbers, and folding keys into a template and such columns."""

import threading
from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import pandas as pd

from ckpt_widgets.rules.patterns import DIGITS, SLOT

Column = int | np.ndarray  # a plain int where every row has the same value
Rows = np.ndarray

_FEW_ROWS = 48  # below this, a dict is quicker than a call to pandas


class Numbers(dict[str, int]):
    """A small code for each spelling of a number. Columns hold codes, so `01` and 30-digit numbers cost nothing."""

    def __init__(self) -> None:
        self.spellings: list[str] = []
        self.lock = threading.RLock()  # held by whoever may add spellings
        self._values = np.empty(0, np.int64)

    def __missing__(self, spelling: str) -> int:
        self[spelling] = code = len(self.spellings)
        self.spellings.append(spelling)
        return code

    def values_of_codes(self) -> np.ndarray:
        """The number that each code spells. One of more than 18 digits is cut short."""
        if len(self._values) < len(self.spellings):
            self._values = np.array([int(each.lstrip("0")[:18] or 0) for each in self.spellings], np.int64)
        return self._values

    def at(self, column: Column, row: int) -> str:
        return self.spellings[column if isinstance(column, int) else column[row]]

    def key(self, template: str, columns: Sequence[Column], row: int) -> str:
        return _format(template) % tuple([self.at(column, row) for column in columns]) if columns else template

    def spell(self, template: str, columns: Sequence[Column], count: int) -> list[str]:
        """The key of every row."""
        if not columns:
            return [template] * count
        spell = self.spellings.__getitem__
        spelled = [
            repeat(spell(each), count) if isinstance(each, int) else map(spell, each.tolist()) for each in columns
        ]
        return list(map(_format(template).__mod__, zip(*spelled, strict=True)))

    def fold(self, keys: Sequence[str], *apart: Column) -> Iterator[tuple[str, tuple[Column, ...], Rows]]:
        """Each template with its columns and its rows. Rows that differ in a column of `apart` stay apart."""
        joined = "\n".join(keys)
        templates = DIGITS.sub(SLOT, joined).split("\n")
        if len(templates) != len(keys):
            templates = [DIGITS.sub(SLOT, key) for key in keys]
        codes = np.array(list(map(self.__getitem__, DIGITS.findall(joined))), np.int64)
        template_ids, distinct_templates = numbered(templates)
        widths = np.array([template.count(SLOT) for template in distinct_templates], np.int64)[template_ids]
        starts = np.cumsum(widths) - widths
        for rows in partition([template_ids, *apart], len(keys)):
            columns = tuple(collapsed(codes[starts[rows] + slot]) for slot in range(widths[rows[0]]))
            yield templates[rows[0]], columns, rows


def numbered(values: Sequence[object]) -> tuple[np.ndarray, list]:
    """An id for each value, counted in order of appearance, and the distinct values."""
    ids: dict[object, int] = {}
    return np.array([ids.setdefault(value, len(ids)) for value in values], np.int64), list(ids)


def take(column: Column, rows: Rows) -> Column:
    return column if isinstance(column, int) else column[rows]


def collapsed(column: np.ndarray) -> Column:
    return int(column[0]) if len(column) == 1 or (column[0] == column[-1] and (column == column[0]).all()) else column


def end_to_end(columns: Sequence[Column], counts: Sequence[int]) -> np.ndarray:
    joined, start = np.empty(sum(counts), np.int64), 0
    for column, count in zip(columns, counts, strict=True):
        joined[start : start + count] = column
        start += count
    return joined


def identify(columns: Sequence[Column], count: int) -> np.ndarray:
    """An id for each row, equal where all columns (none negative) are, and counted in order of appearance."""
    arrays = [column for column in columns if not isinstance(column, int)]
    if not arrays or not count:
        return np.zeros(count, np.int64)
    if count <= _FEW_ROWS:
        return numbered(list(zip(*(array.tolist() for array in arrays), strict=True)))[0]
    packed = arrays[0].astype(np.int64, copy=False)
    bound = int(packed.max()) + 1
    for array in arrays[1:]:
        radix = int(array.max()) + 1
        if bound * radix >= 2**62:
            packed, bound = pd.factorize(packed)[0], count
        packed, bound = packed * radix + array, bound * radix
    return pd.factorize(packed)[0]


def first_rows(ids: np.ndarray) -> Rows:
    """The first row of each id from `identify`."""
    highest = np.maximum.accumulate(ids)
    return np.searchsorted(highest, np.arange(highest[-1] + 1)) if len(ids) else ids


def rows_by_id(ids: np.ndarray) -> list[Rows]:
    """The rows of each id from 0 to the highest, in order."""
    counts = np.bincount(ids)
    if len(counts) == 1:
        return [np.arange(len(ids))]
    rows = np.argsort(ids.astype(np.uint16) if len(counts) < 2**16 else ids, kind="stable")  # 16 bits sort by radix
    stops = np.cumsum(counts).tolist()
    return [rows[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]


def partition(columns: Sequence[Column], count: int) -> list[Rows]:
    """The rows, parted so that every column is constant within a part."""
    return rows_by_id(identify(columns, count))


def _format(template: str) -> str:
    return template.replace("%", "%%").replace(SLOT, "%s")
