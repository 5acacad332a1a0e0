"""numpy's `.npy`, a header and one array's bytes, and `.npz`, a zip of those."""

import ast
import re
import warnings
from math import prod
from typing import Any

import numpy as np

from ckpt_widgets.core import dtypes, limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.cursor import Cursor, parsing
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Window, checked_window
from ckpt_widgets.formats.pickles.arrays import NUMPY_CODES, array_record
from ckpt_widgets.formats.pickles.loader import PickleLoader

_MAGIC, _SUFFIX = b"\x93NUMPY", ".npy"
_LONGEST_HEADER = 10_000  # numpy's own limit
_LARGEST_TEXT_BYTES = 2**16
_CODES = {**NUMPY_CODES, "V2": "bfloat16"}  # as JAX and MLX save it, and read it back
_PYTHON_2_LONG = re.compile(r"(?<=\d)L\b")


def sniff(file: Probe) -> bool:
    return file.head.startswith(_MAGIC)


def index(file: Probe) -> Contents:
    arrays = _Arrays(file.blob)
    return arrays.contents(arrays.read(file.blob, "its array"))


def sniff_archive(file: Probe) -> bool:
    """Folders of arrays are zipped too, but a zip that holds much else is no `.npz`."""
    names = _members(file)
    return file.archive is not None and 2 * len(names) >= len(file.archive.members)


def index_archive(file: Probe) -> Contents:
    assert file.archive is not None
    arrays = _Arrays(file.blob)
    members = {name: file.archive.blob(name, checked=True) for name in _members(file)}
    tree = {name.removesuffix(_SUFFIX): arrays.read(member, name) for name, member in members.items()}
    contents = arrays.contents(tree)
    if others := [name for name in file.archive.members if name not in members and not name.startswith("__MACOSX/")]:
        contents.problems.append(
            f"{file.name} also holds {listed(others)}, which are no arrays. Unpack it to see them."
        )
    return contents


def _members(file: Probe) -> list[str]:
    names = file.archive.members if file.archive else ()
    return [name for name in names if name.endswith(_SUFFIX) and not name.startswith("__MACOSX/")]


class _Arrays:
    def __init__(self, file: Blob) -> None:
        self._name = file.name
        self._loader = PickleLoader(file)
        self._skipped: list[str] = []

    def contents(self, root: Any) -> Contents:
        contents = self._loader.contents(root, self._name)
        if self._skipped:
            contents.problems.append(f"Skipped in {self._name}, for a dtype that torch lacks: {listed(self._skipped)}.")
        return contents

    def read(self, blob: Blob, label: str) -> Any:
        """A record; or for objects, what their pickle describes; or for text, the text."""
        with blob.open() as reader, parsing(self._name, "array header"):
            cursor = Cursor(blob, reader)
            header = _read_header(cursor)
            described, shape = header["descr"], limits.checked_shape(header["shape"])
            order, code = (described[:1], described[1:]) if isinstance(described, str) else ("", "")
            if code in _CODES and order in "<>|=":
                data = checked_window(blob, cursor.position, prod(shape) * dtypes.ITEMSIZE[_CODES[code]])
                return array_record(data, _CODES[code], shape, order == ">", bool(header["fortran_order"]))
            if re.fullmatch(r"[US]\d+", code) and 0 < prod(shape) <= blob.size <= _LARGEST_TEXT_BYTES:
                return _read_text(cursor, np.dtype(described), shape)
        if code.startswith("O"):
            return self._loader.load_part(Window(blob, cursor.position, blob.size - cursor.position))
        self._skipped.append(f"{label} ({described!s:.40})")
        return f"<array of shape {list(shape)}>"


def _read_header(cursor: Cursor) -> Any:
    if cursor.take(len(_MAGIC)) != _MAGIC or (version := cursor.take(2)[0]) not in (1, 2, 3):
        raise ValueError("it does not start as a known version of .npy does")
    size = cursor.unpack("<H" if version == 1 else "<I")
    limits.check_limit(cursor.blob.name, "the bytes of an array's header", size, _LONGEST_HEADER)
    text = _PYTHON_2_LONG.sub("", cursor.take(size).decode("utf-8" if version == 3 else "latin-1"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of odd escapes
            return ast.literal_eval(text)
    except (SyntaxError, MemoryError) as error:  # the parser reports deep nesting as a lack of memory
        raise ValueError("it is no Python literal") from error


def _read_text(cursor: Cursor, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
    encoding = {"<U": "utf-32-le", ">U": "utf-32-be"}.get(dtype.str[:2], "utf-8")
    texts = [cursor.take(dtype.itemsize).decode(encoding, "replace").rstrip("\0") for _ in range(prod(shape))]
    return texts if shape else texts[0]
