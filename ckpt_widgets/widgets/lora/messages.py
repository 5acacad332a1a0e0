"""The replies of the Experts tab."""

from typing import Literal, TypedDict

import numpy as np

from ckpt_widgets.lora.reading.modules import Level
from ckpt_widgets.lora.scanning.assumptions import Assumptions
from ckpt_widgets.lora.scanning.grid import Picture
from ckpt_widgets.widgets.base import Tone


class Sentence(TypedDict):
    level: Level
    text: str


class FitSummary(TypedDict):
    base: str
    notes: list[Sentence]
    ok: bool
    rule: str
    is_tied: bool  # an update would change a tied layer too


class Written(TypedDict):
    text: str
    exists: str  # the path, if something is there already and nothing was written
    tone: Tone


class Waiting(TypedDict):
    ready: Literal[False]
    error: str
    size: str


class Scanned(TypedDict):
    ready: Literal[True]
    notes: list[Sentence]
    layout: Assumptions
    grids: list[str]
    metrics: dict[str, str]
    is_plain: bool
    asks_scale: bool
    fit: FitSummary | None
    written: dict[str, Written]  # by job
    is_outdated: bool  # a cell has changed the live model since


class GridRow(TypedDict):
    id: int  # a filter does not change it
    name: str
    label: str


class Pictures(TypedDict):
    across: str
    rows: list[GridRow]
    columns: list[int | None]
    flags: np.ndarray  # 0, or 1 + a place in flag_names
    flag_names: tuple[str, ...]
    metrics: dict[str, Picture]


class BadValues(TypedDict):
    """Where the values of two experts are not finite."""

    sentences: list[str]  # one for each, empty if it has none
    rows: list[int]  # places to jump to, in the table of raw values
    shape: list[int]


class RawRow(TypedDict):
    index: str
    indexed: list[float | None]
    stored: list[float | None]
