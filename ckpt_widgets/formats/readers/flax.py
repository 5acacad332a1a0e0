"""Flax's msgpack: nested maps whose arrays are extension values, each a shape, a dtype's name and bytes.

The msgpack package reads a value only whole, so containers and arrays are walked here, and it decodes the rest.
"""

import re
from math import prod
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import require
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.formats.files.cursor import Cursor, parsing
from ckpt_widgets.formats.files.derived_blobs import join_flat_parts
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.tree import TreeWalker

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # Flax's extension codes
_CHUNKED = "__msgpack_chunked_array__"
_FIRST_KEY = re.compile(
    rb"(?s)\xa1[ -~]|\xa2[ -~]{2}|\xa3[ -~]{3}|([\xa4-\xbf]|\xd9.)[ -~]{4}"  # a length, then ASCII
    rb"|[\xa2-\xbf][ -~]{0,3}[\xc2-\xef][\x80-\xbf]"  # or other UTF-8
)
_COLLECTIONS = {"params", "target", "state_dict", "opt_state", "optimizer", "step"}

# By a value's first byte: its kind, and its length or the layout of the length that follows.
_HEADS: dict[int, tuple[str, int | str]] = {
    **dict.fromkeys((*range(0x80), 0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)), ("plain", 0)),
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("list", count) for count in range(16)},
    **{0xA0 + count: ("text", count) for count in range(32)},
    **{0xC4 + step: ("bytes", layout) for step, layout in enumerate("BHI")},
    **{0xC7 + step: ("extension", layout) for step, layout in enumerate("BHI")},
    **{0xCA + step: ("plain", size) for step, size in enumerate((4, 8, 1, 2, 4, 8, 1, 2, 4, 8))},
    **{0xD4 + step: ("extension", 2**step) for step in range(5)},
    **{0xD9 + step: ("text", layout) for step, layout in enumerate("BHI")},
    **{0xDC + step: ("list", layout) for step, layout in enumerate("HI")},
    **{0xDE + step: ("map", layout) for step, layout in enumerate("HI")},
}


def sniff(file: Probe) -> bool:
    """msgpack has no magic. Flax writes a map whose first key is text, or one bare array."""
    kind, length = _HEADS.get(file.head[0], ("", 0))
    after = file.head[1 + {"B": 1, "H": 2, "I": 4}.get(str(length), 0) :]
    if kind == "extension":
        return after.startswith(bytes([_ARRAY, 0x93]))
    return kind == "map" and length != 0 and bool(_FIRST_KEY.match(after))


def index(file: Probe) -> Contents:
    with file.blob.open() as reader, parsing(file.name, "Flax msgpack"):
        tree = _Tree(Cursor(file.blob, reader))
        root = tree.value(depth=0)
        if left := file.blob.size - tree.cursor.position:
            raise ValueError(f"{left:,} bytes follow its end")
    if isinstance(root, dict) and _COLLECTIONS.isdisjoint(root):
        # A bare tree of parameters, as transformers saves: its `model` is one part, beside `lm_head`.
        walker = TreeWalker(file.name)
        tensors, rest = walker.flatten(root)
        meta = {walker.label(name): value for name, value in rest.items()} if isinstance(rest, dict) else {}
        contents = Contents({MAIN_GROUP: tensors}, meta, walker.problems)
    else:
        contents = contents_of(root, file.name)
    if tree.skipped:
        contents.problems.append(
            f"{file.name}: arrays of {', '.join(sorted(tree.skipped))} were skipped; torch lacks them."
        )
    return contents


class _Tree:
    def __init__(self, cursor: Cursor) -> None:
        self.cursor = cursor
        self.skipped: set[str] = set()
        self._msgpack = require("msgpack", extra="flax", purpose=f"Opening {cursor.blob.name}, a Flax file,")

    def value(self, depth: int) -> Any:
        cursor, start = self.cursor, self.cursor.position
        limits.check_limit(cursor.blob.name, "nesting", depth, limits.MAX_NESTING)
        kind, length = self._head()
        if kind == "list":
            return [self.value(depth + 1) for _ in range(cursor.count_entries(length))]
        if kind == "map":
            entries = {self.value(depth + 1): self.value(depth + 1) for _ in range(cursor.count_entries(length))}
            return self._join_chunks(entries) if _CHUNKED in entries else entries
        if kind == "extension":
            return self._extension(cursor.take(1)[0], length, depth)
        size, cursor.position = cursor.position + length - start, start
        return self._msgpack.unpackb(cursor.take(size), unicode_errors="replace")

    def _head(self) -> tuple[str, int]:
        if (first := self.cursor.take(1)[0]) not in _HEADS:
            raise ValueError(f"there is no value at byte {self.cursor.position - 1:,}")
        kind, length = _HEADS[first]
        return kind, length if isinstance(length, int) else self.cursor.unpack(f">{length}")

    def _extension(self, code: int, length: int, depth: int) -> Any:
        end = self.cursor.position + length
        value: Any
        if code == _COMPLEX:
            value = complex(*self.value(depth + 1))
        elif code in (_ARRAY, _SCALAR):
            value = self._array(depth)
            if code == _SCALAR and isinstance(value, TensorRecord) and not value.shape:
                value = read_array(value).item()
        else:
            self.cursor.skip(length)
            value = f"<msgpack extension {code}>"
        if self.cursor.position != end:
            raise ValueError(f"the value that ends at byte {end:,} has another length than it states")
        return value

    def _array(self, depth: int) -> TensorRecord | str:
        if self._head() != ("list", 3):
            raise ValueError("an array is not a shape, a dtype and bytes")
        shape, dtype = limits.checked_shape(tuple(self.value(depth + 1))), self.value(depth + 1)
        kind, nbytes = self._head()
        if kind not in ("bytes", "text") or not isinstance(dtype, str):
            raise ValueError("an array is not a shape, a dtype and bytes")
        start = self.cursor.skip(nbytes)
        if dtype not in ITEMSIZE:
            self.skipped.add(dtype[:40])
            return f"<{dtype:.40} array of shape {list(shape)}>"
        if nbytes != prod(shape) * ITEMSIZE[dtype]:
            raise ValueError(f"a {dtype} array of shape {list(shape)} has {nbytes:,} bytes")
        return TensorRecord(dtype, shape, self.cursor.blob, start, backend="flax")

    def _join_chunks(self, entries: dict[Any, Any]) -> Any:
        """An array past 1 GiB is flattened and cut, since a msgpack value holds 2 GiB at most."""
        sizes, chunks = ([part[str(i)] for i in range(len(part))] for part in (entries["shape"], entries["chunks"]))
        if isinstance(chunks[0], str):
            return chunks[0]
        return join_flat_parts(chunks, limits.checked_shape(tuple(sizes)))
