"""A checkpoint's metadata as short lines of text."""

import reprlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import pandas as pd

_MAX_ROWS = 10_000
_MAX_DEPTH = 8
_MAX_VALUE_CHARACTERS = 500
# Lightning's bookkeeping runs to dozens of rows, which would bury the hyper-parameters.
_TRAINER_STATE = ("loops", "callbacks", "optimizer_states", "lr_schedulers")
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 16
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 80, 200


def metadata_frame(meta: Mapping[str, Any]) -> pd.DataFrame:
    """A name and a value for each entry. Nested dicts, and lists of them, flatten with dots."""
    ordered = dict(sorted(meta.items(), key=lambda entry: entry[0] in _TRAINER_STATE))
    rows = list(islice(_flatten(ordered, "", 0), _MAX_ROWS + 1))
    if len(rows) > _MAX_ROWS:
        rows[-1] = ("…", "The rest is in checkpoint.meta.")
    return pd.DataFrame(rows, columns=["name", "value"], dtype=object)


def _flatten(values: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in values.items():
        path = f"{prefix}{name}"[:_MAX_VALUE_CHARACTERS]
        if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in islice(value, _MAX_ROWS)):
            value = dict(enumerate(islice(value, _MAX_ROWS + 1)))
        if isinstance(value, Mapping) and value and depth < _MAX_DEPTH:
            yield from _flatten(value, f"{path}.", depth + 1)
        else:
            yield path, _shorten(value)


def _shorten(value: Any) -> str:
    try:
        text = value if isinstance(value, str) else _SHORT.repr(value)
    except ValueError:  # an integer of more digits than Python prints
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _MAX_VALUE_CHARACTERS else text[:_MAX_VALUE_CHARACTERS] + "…"
