"""A command's outcome as a table, JSON or CSV. Whatever a file calls its keys, they stay text."""

import csv
import json
import math
import re
import sys
import unicodedata
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ckpt_widgets.core.wording import format_bytes

if TYPE_CHECKING:
    import pandas as pd

OK, FOUND, FAILED = 0, 1, 2
_FORMULA_STARTS = ("=", "+", "-", "@")
# A keyword that a message advises, and the flag that stands for it here.
_FLAGS = {
    r"\boverwrite=True": "--overwrite",
    r"\badapter_untie=True": "--adapter-untie",
    r"\badapter_scale=": "--adapter-scale",
    r"\b(missing|unexpected|dtype)=['\"](\w+)['\"]": r"--\1 \2",
    r"\bconfig=\{[^}]*\}": "--config FIELD=VALUE",
    r"\bAdapter\(source, scale=[^)]*\)": "--scale",
    r"\badapter\.through\(Converter\(base\)\)": "--base",
}


@dataclass
class Outcome:
    lines: list[str] = field(default_factory=list)  # for a person
    facts: dict[str, Any] = field(default_factory=dict)  # for --json, beside the rows
    rows: "pd.DataFrame | None" = None  # for --json and --csv
    status: int = OK

    def show(self, options: Namespace) -> None:
        rows = None if self.rows is None else self.rows.reset_index(drop=self.rows.index.name is None)
        if options.json:
            document = self.facts | ({} if rows is None else {"rows": rows.to_dict("records")})
            print(json.dumps(_plain({"ok": self.status == OK, **document}), indent=2, allow_nan=False))
        elif options.csv and rows is not None:
            cells = ([_spreadsheet_cell(value) for value in row] for row in rows.itertuples(index=False))
            csv.writer(sys.stdout, lineterminator="\n").writerows([rows.columns, *cells])
            for problem in self.facts.get("problems", ()):
                print(f"problem: {printable(problem)}", file=sys.stderr)
        else:
            encoding = sys.stdout.encoding or "utf-8"
            for line in self.lines:
                print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def name_flags(message: str) -> str:
    """A message that was written for Python, as it should read in a terminal."""
    for keyword, flag in _FLAGS.items():
        message = re.sub(keyword, flag, message)
    return message


def printable(text: str) -> str:
    """With escape sequences, line breaks and direction marks spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def table(frame: "pd.DataFrame") -> list[str]:
    """Aligned columns, numbers to the right. Columns with nothing in them are left out, and no cell is cut."""
    frame = frame.reset_index(drop=frame.index.name is None)
    columns = []
    for name in frame:
        cells = [_cell(str(name), value) for value in frame[name].tolist()]
        if any(cells):
            cells.insert(0, "size" if name == "nbytes" else str(name))
            widths = list(map(_width, cells))
            most = max(widths)
            gaps = (" " * (most - width) for width in widths)
            is_number = frame[name].dtype.kind in "iuf"
            columns.append([gap + cell if is_number else cell + gap for cell, gap in zip(cells, gaps, strict=True)])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _cell(column: str, value: Any) -> str:
    if _is_absent(value):
        return ""
    if column == "nbytes":
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:.1%}" if column == "share" else f"{value:.4g}"
    if isinstance(value, tuple):
        return printable(f"[{', '.join(map(str, value))}]")
    return f"{value:,}" if type(value) is int else printable(str(value))


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (unicodedata.east_asian_width(each) in "WF") for each in text)


def _is_absent(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or (isinstance(value, float) and math.isnan(value))


def _spreadsheet_cell(value: Any) -> Any:
    if _is_absent(value):
        return ""
    if isinstance(value, int | float):
        return value
    text = _cell("", value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def _plain(value: Any) -> Any:
    """Strict JSON: NaN becomes null, and an infinity the string "inf"."""
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    if _is_absent(value):
        return None
    return value if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)) else str(value)
