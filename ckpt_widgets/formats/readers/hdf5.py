"""HDF5, and Keras' three uses of it: `.weights.h5`, the `.keras` archive, and the older whole-model `.h5`."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import msgspec
import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE, NUMPY, as_bytes, name_of
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.record import TensorRecord, computed_record
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.formats.files.cursor import parsing
from ckpt_widgets.formats.files.isolation import run_isolated
from ckpt_widgets.formats.files.location import BlobStream, damaged
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import checked_window
from ckpt_widgets.formats.grouping import contents_of
from ckpt_widgets.formats.tree import TreeWalker

_MAGIC = b"\x89HDF\r\n\x1a\n"
_ARCHIVED_WEIGHTS = "model.weights.h5"
_KERAS_SIDE_GROUPS = ("optimizer", "optimizer_weights", "metrics")
_KERAS_JSON_ATTRIBUTES = ("model_config", "training_config")
_BUFFER_BYTES = 16 * 2**10


def sniff(file: Probe) -> bool:
    return file.head.startswith(_MAGIC)


def index(file: Probe) -> Contents:
    return _index(file.blob)


def sniff_archive(file: Probe) -> bool:
    return file.archive is not None and _ARCHIVED_WEIGHTS in file.archive.members


def index_archive(file: Probe) -> Contents:
    assert file.archive is not None
    contents = _index(file.archive.blob(_ARCHIVED_WEIGHTS))
    for name in ("metadata", "config"):
        if f"{name}.json" in file.archive.members:
            member = file.archive.blob(f"{name}.json")
            limits.check_limit(file.name, "header bytes", member.size, limits.MAX_HEADER_BYTES)
            with member.open() as reader:
                contents.meta[name] = _json_or_text(reader.read(0, member.size).decode(errors="replace"))
    return contents


def _index(blob: Blob) -> Contents:
    _require_h5py(blob)
    # One wrong byte in a file's structure can send the library into a segmentation fault or an endless loop.
    return run_isolated(_parse, blob, "the HDF5 library")


def _require_h5py(blob: Blob) -> Any:
    return require("h5py", extra="keras", purpose=f"Opening {blob.name}, a Keras or HDF5 file,")


def _parse(blob: Blob) -> Contents:
    with _opened(blob) as (h5py, root):
        walk = _Walk(h5py, blob)
        tree = walk.group(root, (), [])
        meta = {str(name): _plain(value) for name, value in root.attrs.items()}
    is_keras = walk.has_variables or "keras_version" in meta or "layer_names" in meta
    contents = _keras_contents(tree, blob.name) if is_keras else contents_of(tree, blob.name)
    contents.meta |= meta | {name: _json_or_text(meta[name]) for name in _KERAS_JSON_ATTRIBUTES if name in meta}
    if walk.skipped:
        contents.problems.append(f"Skipped in {blob.name}, as they hold no plain numbers: {listed(walk.skipped)}.")
    return contents


def _keras_contents(tree: dict[str, Any], name: str) -> Contents:
    """The model's keys are the same whether or not an optimizer was saved with it."""
    walker = TreeWalker(name)
    side = {group: walker.flatten(tree.pop(group))[0] for group in _KERAS_SIDE_GROUPS if group in tree}
    weights = walker.flatten(tree["model_weights"] if tree.keys() == {"model_weights"} else tree)[0]
    groups = {MAIN_GROUP: weights, **{group: tensors for group, tensors in side.items() if tensors}}
    return Contents(groups, problems=walker.problems)


@contextmanager
def _opened(blob: Blob) -> Iterator[tuple[Any, Any]]:
    h5py = _require_h5py(blob)
    with blob.open() as reader, parsing(blob.name, "HDF5 structure"):
        try:
            with h5py.File(io.BufferedReader(BlobStream(reader, blob.size), _BUFFER_BYTES), "r") as root:
                yield h5py, root
        except (OSError, RuntimeError) as error:
            if "truncated" in str(error):
                raise damaged(blob.name, "it is cut short") from error
            raise damaged(blob.name, f"the HDF5 library cannot read it ({error})") from error


class _Walk:
    def __init__(self, h5py: Any, blob: Blob) -> None:
        self._h5py, self._blob = h5py, blob
        self._datasets: dict[Any, TensorRecord | None] = {}  # hard links to one dataset are tied
        self._entries = 0
        self.skipped: list[str] = []
        self.has_variables = False

    def group(self, group: Any, ancestors: tuple[Any, ...], paths: list[str]) -> dict[str, Any]:
        """HDF5 sorts names. `paths` are those below the group in the model's own order, where the file states it."""
        ancestors = (*ancestors, group.id)
        limits.check_limit(self._blob.name, "nesting", len(ancestors), limits.MAX_NESTING)
        self._entries += len(group)
        limits.check_limit(self._blob.name, "HDF5 links", self._entries, limits.MAX_HDF5_LINKS)
        members: dict[str, Any] = {}
        below: dict[str, list[str]] = {}
        stated = _plain(group.attrs.get("layer_names", group.attrs.get("weight_names", paths)))
        for path in stated if isinstance(stated, list) else ():
            name, _, rest = str(path).partition("/")
            below.setdefault(name, []).append(rest)
        present = dict.fromkeys(sorted(group, key=lambda name: natural_order(str(name))))
        for name in dict.fromkeys(name for name in below if name in present) | present:
            link = group.get(name, getlink=True)
            if isinstance(link, self._h5py.ExternalLink):
                raise self._leads_outside(name)
            if not isinstance(link, self._h5py.HardLink):
                continue  # a second name for something that is listed under its first
            member = group[name]
            if isinstance(member, self._h5py.Group) and member.id not in ancestors:
                self.has_variables |= name == "vars"
                members[name] = self.group(member, ancestors, below.get(name, []))
            elif isinstance(member, self._h5py.Dataset):
                if member.id not in self._datasets:
                    self._datasets[member.id] = self._record(member)
                members[name] = self._datasets[member.id]
        return {name: member for name, member in members.items() if member}

    def _record(self, dataset: Any) -> TensorRecord | None:
        if dataset.is_virtual or dataset.external:
            raise self._leads_outside(dataset.name)
        # HDF5 has no bfloat16, so Keras stores opaque pairs of bytes.
        is_bfloat16 = dataset.dtype.str[1:] == "V2" and not dataset.dtype.names
        dtype = "bfloat16" if is_bfloat16 else name_of(dataset.dtype)
        if dtype is None or dataset.shape is None:
            self.skipped.append(str(dataset.name))
            return None
        shape, start = limits.checked_shape(dataset.shape), dataset.id.get_offset()
        nbytes, stored = prod(shape) * ITEMSIZE[dtype], dataset.id.get_storage_size()
        # h5py also maps narrower and oddly laid out numbers to numpy's; those need its conversion.
        is_plain = is_bfloat16 or dataset.id.get_type() == self._h5py.h5t.py_create(NUMPY[dtype], logical=True)
        if start is not None and is_plain and stored == nbytes:
            return TensorRecord(
                dtype, shape, self._blob, checked_window(self._blob, start, nbytes).start, backend="keras"
            )
        limits.check_expansion(self._blob.name, min(stored, self._blob.size), max(nbytes, _chunk_bytes(dataset)))
        read = partial(_read_dataset, self._blob, dataset.name, dtype, shape)
        return computed_record(read, dtype, shape, file=self._blob.name, backend="keras")

    def _leads_outside(self, name: object) -> CheckpointError:
        return CheckpointError(
            f"{self._blob.name} takes {name} from another file, which may be outside its folder. "
            "Open that file itself, or copy the data into this one with h5repack --merge."
        )


def _chunk_bytes(dataset: Any) -> int:
    return int(prod(dataset.chunks or (0,)) * dataset.dtype.itemsize)


def _read_dataset(blob: Blob, path: str, dtype: str, shape: Shape) -> np.ndarray:
    with _opened(blob) as (_, root):
        values = np.asarray(root[path][...])
        native = values if dtype == "bfloat16" else values.astype(NUMPY[dtype], copy=False)
        return as_bytes(native).view(NUMPY[dtype]).reshape(shape)


def _plain(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float | complex) else str(value)


def _json_or_text(text: Any) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError):
        return text
