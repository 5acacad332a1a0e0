"""NaN and infinity: how many there are, and where."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from ckpt_widgets.analysis.findings.finding import ERROR, NOTE, Finding
from ckpt_widgets.analysis.nonfinite import Kind, locate_nonfinite
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.model.names import roles

_WORDS: dict[Kind, str] = {"nan": "NaN", "inf": "infinite"}
_MOST_TENSORS, _MOST_VALUES = 100, 2**29  # that are read again to say where
_FEW = 3


class Place(NamedTuple):
    """Where a tensor's bad values are, in words."""

    short: str  # the elements if they are few, and else the experts or rows if that says anything
    full: str


def find_places(
    records: Mapping[str, TensorRecord], table: pd.DataFrame, progress: Progress | None
) -> dict[tuple[str, str], Place]:
    """By key and finding, for as many of the tensors that are partly bad as is cheap."""
    wanted: list[tuple[str, Kind]] = []
    done = total = 0
    for finding in _WORDS:
        is_partly = (table[finding] > 0) & (table[finding] < table["numel"])
        if finding == "inf":
            is_partly &= table["role"] != roles.SENTINEL
        for key in table.index[is_partly]:
            if len(wanted) < _MOST_TENSORS and total < _MOST_VALUES:
                wanted.append((key, finding))
                total += records[key].numel

    def report(count: int, _total: int) -> None:
        if progress:
            progress(done + count, total)

    places: dict[tuple[str, str], Place] = {}
    for key, finding in wanted:
        found = locate_nonfinite(records[key], finding, report)
        done += records[key].numel
        if found.count > _FEW and (rows := found.ranges(0)) and len(found.shape) > 1:
            short = f"at {'index' if rows.isdigit() else 'indices'} {rows} of the first axis"
            places[key, finding] = Place(short, found.place)
        elif found.count:  # none, where a live tensor has changed since the scan
            places[key, finding] = Place(found.place, found.place)
    return places


def non_finite(table: pd.DataFrame, places: Mapping[tuple[str, str], Place]) -> Iterator[Finding]:
    for finding, word in _WORDS.items():
        for key, count, numel, role in table.loc[table[finding] > 0, [finding, "numel", "role"]].itertuples():
            verb = "is" if count == 1 else "are"
            fact = f"Every value is {word}" if count == numel else f"{count:,} of {numel:,} values {verb} {word}"
            if finding == "inf" and role == roles.SENTINEL:
                yield Finding(key, finding, NOTE, f"{fact}, as is usual in a mask or an observer.")
            elif place := places.get((key, finding)):
                yield Finding(key, finding, ERROR, f"{fact}, {place.short}.")
            else:
                yield Finding(key, finding, ERROR, f"{fact}.")
