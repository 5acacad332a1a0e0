"""Which numbers of the source's keys become which numbers of the resulting keys."""

import numpy as np

from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.plan.engine.columns import Rows
from ckpt_widgets.plan.engine.table import Table

_MOST_RUNS = 4


def numbers_label(table: Table, ids: Rows) -> str:
    """Such as `0–11 → 0–11`, or `0–1 → 10–11, 2–11 → 0–9`, for rows that differ in their numbers alone."""
    results, new = table.filled_from(ids), _key_numbers(table, ids)
    if results[0] >= table.results or table.verdict.place(int(results[0]))[0].is_dropped:
        return _ranges(_varying(new))
    old = table.source.numbers[table.places[results]]
    olds, news = _varying(old), _varying(new)
    if len(olds) == len(news) and all(map(_decides, olds, news)):
        # A number that is the same in every key is told only where a rule changes it.
        if np.array_equal(_varies(old), _varies(new)):
            told = np.flatnonzero(_varies(old) | (old[0, : _slots(old)] != new[0, : _slots(new)]))
            olds, news = list(old.T[told]), list(new.T[told])
        return " · ".join(map(_runs, olds, news))
    return f"{_ranges(olds)} → {_ranges(news)}".removeprefix(" ").removesuffix(" → ")


def key_numbers_label(table: Table, ids: Rows) -> str:
    return _ranges(_varying(_key_numbers(table, ids)))


def _key_numbers(table: Table, ids: Rows) -> np.ndarray:
    if table.target and ids[0] >= table.results:
        return table.target.numbers[ids - table.results]
    return result_numbers(table, ids)


def result_numbers(table: Table, ids: Rows) -> np.ndarray:
    """[row, slot]: the numbers in the keys of resulting rows, and -1 after the last."""
    parts = list(table.by_group(ids))
    numbers = np.full((len(ids), max(len(group.numbers) for group, _, _ in parts)), -1)
    values = table.codes.values_of_codes()
    for group, rows, places in parts:
        for slot, column in enumerate(group.numbers):
            numbers[places, slot] = values[column if isinstance(column, int) else column[rows]]
    return numbers


def _slots(numbers: np.ndarray) -> int:
    return int(np.count_nonzero(numbers[0] >= 0))


def _varies(numbers: np.ndarray) -> np.ndarray:
    return (numbers != numbers[0]).any(axis=0)[: _slots(numbers)]


def _varying(numbers: np.ndarray) -> list[np.ndarray]:
    return [column for column in numbers.T if (column != column[0]).any()]


def _decides(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether each old number has just one new number."""
    _, firsts, inverse = np.unique(old, return_index=True, return_inverse=True)
    return bool((new[firsts][inverse] == new).all())


def _ranges(columns: list[np.ndarray]) -> str:
    return " · ".join(_shortened(format_ranges(np.unique(column).tolist()).split(", ")) for column in columns)


def _runs(old: np.ndarray, new: np.ndarray) -> str:
    """The stretches in which both count up by one."""
    old, firsts = np.unique(old, return_index=True)
    new = new[firsts]
    breaks = np.flatnonzero((np.diff(old) != 1) | (np.diff(new) != 1)) + 1
    runs = zip(np.split(old, breaks), np.split(new, breaks), strict=True)
    return _shortened([" → ".join(format_ranges(side.tolist()) for side in run) for run in runs])


def _shortened(runs: list[str]) -> str:
    return ", ".join(runs if len(runs) <= _MOST_RUNS else [*runs[: _MOST_RUNS - 1], "…", runs[-1]])
