"""Pieces of a pickle, for writers that stream one. None uses the memo, so the bytes never depend on sharing."""

import io
import pickle
from typing import Any


def push_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def push_plain(value: Any) -> bytes:
    """For None, numbers, text, and tuples, lists and dicts of those."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]
