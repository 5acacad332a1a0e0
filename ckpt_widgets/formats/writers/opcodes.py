"""Pickle opcodes that push one value, for writers that spell a pickle out. None of them uses the memo."""

import io
import pickle
import struct
from typing import Any


def push_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def push_text(text: str) -> bytes:
    encoded = text.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def push_plain(value: Any) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, protocol=2)
    pickler.fast = True  # no memo, which would make the bytes depend on which objects are shared
    pickler.dump(value)
    return buffer.getvalue()[2:-1]
