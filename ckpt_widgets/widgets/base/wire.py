"""Replies as JSON with binary buffers. js/shell/wire.ts decodes them, and scripts/messages.py types them."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Generic, Literal, TypeVar, get_type_hints

import numpy as np
import pandas as pd

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.widgets.base.options import name_controls

FIRST_PAGE = {"start": 0, "stop": 80}  # the rows that `useRows` asks for first
_SENT_AS_THEY_ARE = ("uint8", "int32", "uint32", "float32", "float64")

Tone = Literal["error", "warning", "info", "ok", "neutral"]
Row = TypeVar("Row")
_Page = TypeVar("_Page", bound="Page[Any]")


@dataclass
class Table(Generic[Row]):
    """A frame in a reply. Only the columns that `row` declares are sent; the index counts as a column."""

    row: type[Row]
    frame: pd.DataFrame


@dataclass
class Page(Generic[Row]):
    """The reply that `useRows` expects. A subclass adds what else the table needs."""

    total: int
    start: int
    rows: Table[Row] | Sequence[Row]

    @classmethod
    def of(cls: type[_Page], row: type, frame: pd.DataFrame, start: int, stop: int, **more: Any) -> _Page:
        return cls(len(frame), start, Table(row, frame.iloc[start:stop]), **more)


def encode(value: Any, buffers: list[bytes]) -> Any:
    """`value` in JSON's terms. The bytes of its arrays are appended to `buffers`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "replace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$number": str(value).replace("inf", "Infinity")}
    if value is None or value is pd.NA or isinstance(value, int):
        return None if value is pd.NA else value
    if isinstance(value, Mapping):
        return {encode(str(name), buffers): encode(item, buffers) for name, item in value.items()}
    if isinstance(value, Table):
        table = value.frame.reset_index(drop=value.frame.index.name in value.frame.columns)
        names = get_type_hints(value.row) if len(table) else ()
        return {"$rows": len(table), "columns": {name: _encode_column(table[name], buffers) for name in names}}
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        # float64 holds any byte count exactly, and spares the browser BigInt.
        array = value if value.dtype.name in _SENT_AS_THEY_ARE else value.astype(np.float64)
        buffers.append(array.tobytes())
        return {"$array": array.dtype.name, "buffer": len(buffers) - 1}
    if isinstance(value, np.ndarray):
        return [encode(item, buffers) for item in value.ravel()]
    if isinstance(value, list | tuple | range | set | frozenset | pd.Index | pd.Series):
        return [encode(item, buffers) for item in value]
    if is_dataclass(value):
        return {each.name: encode(getattr(value, each.name), buffers) for each in fields(value)}
    return encode(str(value), buffers)


def describe_error(error: BaseException) -> str:
    """The text that the widget shows. An error that we did not raise on purpose is logged with its traceback."""
    if isinstance(error, CheckpointError):
        return encode(name_controls(str(error)), [])
    logging.getLogger("ckpt_widgets").debug("A request failed.", exc_info=error)
    return encode(f"{type(error).__name__}: {error}", [])


def _encode_column(column: pd.Series, buffers: list[bytes]) -> Any:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind != "O":
        return encode(column.to_numpy(), buffers)
    return encode(np.where(column.isna(), np.array(None), column.to_numpy(object)), buffers)
