"""torch.distributed.checkpoint folders: a pickled index, and files that hold a small torch file for every chunk."""

import re
from collections import defaultdict
from functools import partial
from typing import Any

from ckpt_widgets.core import dtypes, limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.contents import Contents, FileEntry
from ckpt_widgets.formats.files.cursor import parsing
from ckpt_widgets.formats.files.location import Location, damaged
from ckpt_widgets.formats.files.neighbours import neighbour
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Window, checked_window
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.readers.chunked import Chunk, chunked_record
from ckpt_widgets.formats.readers.torch.embedded import load_embedded

NAME = "torch distributed"
_INDEX_NAME = re.compile(r"(__\d+)?\.metadata")  # each rank writes its own where the ranks do not coordinate
_DATA_SUFFIX = ".distcp"
_MOST_OBJECTS, _MOST_REMOTE_OBJECTS = 2000, 20  # each costs several reads
_METADATA_CLASSES = (
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    *("TensorStorageMetadata", "ChunkStorageMetadata", "BytesStorageMetadata"),
)
_USUAL_GLOBALS = [
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _METADATA_CLASSES),
]


def sniff_folder(folder: Location) -> bool:
    names = [entry.name for entry in folder.children()]
    return any(name.endswith(_DATA_SUFFIX) for name in names)


def sniff(file: Probe) -> bool:
    """One file of such a folder. A data file alone would pass for a torch file that holds its last chunk."""
    name = file.location.name
    return name.endswith(_DATA_SUFFIX) or bool(_INDEX_NAME.fullmatch(name) and b"torch.distributed" in file.head)


def index(file: Probe) -> Contents:
    return index_folder(file.location.parent)


def index_folder(folder: Location) -> Contents:
    indexes = sorted((entry for entry in folder.children() if _INDEX_NAME.fullmatch(entry.name)), key=str)
    if not indexes:
        raise CheckpointError(
            f"{folder} is a distributed checkpoint whose index, the hidden file .metadata, is missing. "
            "If it is still being saved, wait; otherwise copy the folder again, hidden files included."
        )
    saved = _Saved(indexes[0])
    with parsing(str(folder), "index of chunks"):
        for place in indexes[:1] if indexes[0].name == ".metadata" else indexes:
            saved.read_index(place)
        tree = saved.tree()
    contents = saved.loader.contents(tree, str(folder), usual=_USUAL_GLOBALS)
    keys = saved.keys_in_file
    contents.files = [FileEntry(name, NAME, blob.size, len(keys[name])) for name, blob in saved.files.items()]
    contents.stamps = [blob.stamp for blob in saved.files.values()]
    if saved.unread:
        contents.problems.append(
            f"{folder} holds {saved.unread:,} more objects besides its tensors, which were not read."
        )
    return contents


class _Saved:
    def __init__(self, index: Location) -> None:
        self._index = index
        self.loader = PickleLoader(index.blob())
        self.files: dict[str, Blob] = {}
        self.keys_in_file: dict[str, set[str]] = defaultdict(set)
        self.unread = 0
        self._objects_left = _MOST_REMOTE_OBJECTS if index.is_remote else _MOST_OBJECTS
        self._described: dict[str, dict[str, Any]] = {}
        self._paths: dict[Any, Any] = {}
        self._sizes: dict[str, dict[Shape, Shape]] = defaultdict(dict)  # of each chunk, by its offsets
        self._places: dict[tuple[str, Shape | None], Window] = {}

    def read_index(self, index: Location) -> None:
        self.files[index.name] = index.blob()
        metadata = _attributes(self.loader.load_part(self.files[index.name]))
        if isinstance(paths := metadata.get("planner_data"), dict):
            self._paths |= paths
        chunk_count = 0
        for key, node in _as_dict(metadata["state_dict_metadata"]).items():
            described = self._described[_as_text(key)] = _attributes(node)
            chunk_count += len(described.get("chunks", ()))
            limits.check_limit(str(index), "chunks", chunk_count, limits.MAX_ENTRIES)
            for chunk in map(_attributes, described.get("chunks", ())):
                self._sizes[key][limits.checked_shape(chunk["offsets"])] = limits.checked_shape(chunk["sizes"])
        for item, stored in _as_dict(metadata["storage_data"]).items():
            key, offsets = _as_text(_attributes(item)["fqn"]), _attributes(item).get("offset")
            place = self._window(key, _attributes(stored))
            self._places[key, None if offsets is None else limits.checked_shape(offsets)] = place

    def _window(self, key: str, stored: dict[str, Any]) -> Window:
        name = _as_text(stored["relative_path"])
        if stored.get("transform_descriptors"):
            raise CheckpointError(
                f"{self._index.parent} was saved through a stream extension, such as compression, which cannot be "
                "read. Load it with torch.distributed.checkpoint, and save it without one."
            )
        if name not in self.files:
            if not (file := neighbour(self._index, name)).is_file():
                raise CheckpointError(f"{self._index} lists {name}, which is missing. Copy the whole folder again.")
            self.files[name] = file.blob()
        self.keys_in_file[name].add(key)
        return checked_window(self.files[name], stored["offset"], stored["length"])

    def tree(self) -> dict[Any, Any]:
        """The saved state, nested as it was before its keys were flattened."""
        root: dict[Any, Any] = {}
        branches = {id(root)}
        for key, described in self._described.items():
            *parents, leaf = path = self._paths.get(key) or (key,)
            limits.check_limit(str(self._index), "nesting", len(path), limits.MAX_NESTING)
            if not all(isinstance(part, str | int) for part in path):
                raise TypeError(f"the path of {key} is not made of names")
            node = root
            for part in parents:
                if part not in node:
                    branches.add(id(node.setdefault(part, {})))
                node = node[part]
                if id(node) not in branches:
                    raise ValueError(f"{key} lies inside another entry")
            if leaf in node:
                raise ValueError(f"{key} has the path of another entry")
            node[leaf] = self._tensor(key, described) if "chunks" in described else self._object(key)
        # torch's recipe wraps the model and its optimizer in one object.
        inner = next(iter(root.values())) if len(root) == 1 else None
        is_wrapper = (
            isinstance(inner, dict) and "model" in inner and ("app" in root or inner.keys() & {"optim", "optimizer"})
        )
        return inner if is_wrapper else root  # type: ignore[return-value]

    def _tensor(self, key: str, described: dict[str, Any]) -> TensorRecord:
        properties = described["properties"]
        is_packed = isinstance(properties, Inert) and isinstance(properties.state, tuple)
        dtype = properties.state[0] if is_packed else _attributes(properties)["dtype"]
        if not isinstance(dtype, Global) or dtype.name not in dtypes.ITEMSIZE:
            raise ValueError(f"{key} has a dtype that cannot be read")
        chunks = []
        for offsets, sizes in self._sizes[key].items():
            if 0 not in sizes:
                if (place := self._places.get((key, offsets))) is None:
                    raise ValueError(f"it does not say where the chunk of {key} at {list(offsets)} is")
                chunks.append(Chunk(offsets, sizes, place, partial(_load_chunk, place)))
        return chunked_record(key, dtype.name, limits.checked_shape(described["size"]), chunks, str(self._index.parent))

    def _object(self, key: str) -> Any:
        place = self._places[key, None]
        self._objects_left -= 1
        if self._objects_left < 0:
            self.unread += 1
            return repr(place)
        return load_embedded(place, self.loader)


def _load_chunk(place: Window) -> TensorRecord:
    if not isinstance(record := load_embedded(place), TensorRecord):
        raise damaged(place.name, f"the chunk at byte {place.start:,} is no plain tensor")
    return record


def _attributes(node: Any) -> dict[str, Any]:
    if not isinstance(node, Inert):
        raise TypeError(f"a {type(node).__name__} stands where an object belongs")
    return node.attributes


def _as_dict(node: Any) -> dict[Any, Any]:
    if not isinstance(node, dict):
        raise TypeError(f"a {type(node).__name__} stands where a dict belongs")
    return node


def _as_text(node: Any) -> str:
    if not isinstance(node, str):
        raise TypeError(f"a {type(node).__name__} stands where a name belongs")
    return node
