"""A pickle of containers and numpy arrays, bare or as Jittor saves it: followed by its SHA-1 and a marker."""

import hashlib
import re
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.readers.torch.embedded import as_blob, load_embedded

# Protocol 2 and later say so. Older ones start with a container or a global.
_PICKLE_START = re.compile(rb"\x80[\x02-\x05]|\(+[dl]p\d|\(*[}\]]q[\x00\x01]|\(*[ci][\w.]+\n[\w.]+\n[pq(S]")
_MARKER = b"HCAJSLHD"
_TRAILER_BYTES = 20 + len(_MARKER)
_HASH_BYTES = 2**20
_JITTOR_BUILDERS = {f"{module}.Var": lambda array: array for module in ("jittor_core", "jittor.jittor_core", "jittor")}


class Unpickled(NamedTuple):
    loader: PickleLoader
    root: Any


# Several formats are pickles that only their content tells apart, so each file's is read once for all of them.
_UNPICKLED: WeakKeyDictionary[Probe, Unpickled] = WeakKeyDictionary()


def sniff(file: Probe) -> bool:
    return bool(_PICKLE_START.match(file.head))


def unpickled(file: Probe) -> Unpickled:
    if file not in _UNPICKLED:
        # Under pickle.dump, each storage of a torch tensor becomes a small torch file.
        builders = {"torch.storage._load_from_bytes": lambda saved: load_embedded(as_blob(saved, file.blob), loader)}
        loader: PickleLoader = PickleLoader(file.blob, extra=builders)
        _UNPICKLED[file] = Unpickled(loader, loader.load())
    return _UNPICKLED[file]


def index(file: Probe) -> Contents:
    loader, root = unpickled(file)
    contents = loader.contents(root, file.name)
    if left := file.blob.size - loader.machine.source.position:
        contents.problems.append(f"{file.name} has {left:,} bytes after its first pickle, which are not shown.")
    return contents


def sniff_jittor(file: Probe) -> bool:
    if not file.head.startswith(b"\x80") or file.blob.size <= _TRAILER_BYTES:
        return False
    return Window(file.blob, file.blob.size - len(_MARKER), len(_MARKER)).read() == _MARKER


def index_jittor(file: Probe) -> Contents:
    body = _Checksummed(file.blob)
    loader = PickleLoader(body, extra=_JITTOR_BUILDERS)
    contents = loader.contents(loader.load(), file.name)
    for tensors in contents.groups.values():
        tensors |= {key: replace(record, backend="jittor") for key, record in tensors.items()}
    body.is_due = not file.location.is_remote
    return contents


class _Checksummed(Blob):
    """The checksum covers the whole file, so it is checked before the first values are read, not on indexing."""

    _sound: ClassVar[set[tuple[str, object]]] = set()  # kept by the process, since each task brings a new copy

    def __init__(self, file: Blob) -> None:
        self.file, self.name, self.size, self.is_due = file, file.name, file.size - _TRAILER_BYTES, False

    def open(self) -> Reader:
        if self.is_due and (self.name, self.file.stamp) not in self._sound:
            digest = hashlib.sha1(usedforsecurity=False)
            with self.file.open() as reader:
                for start in range(0, self.size, _HASH_BYTES):
                    digest.update(reader.read(start, min(_HASH_BYTES, self.size - start)))
                if digest.digest() != reader.read(self.size, digest.digest_size):
                    raise damaged(self.name, "it fails Jittor's checksum")
            self._sound.add((self.name, self.file.stamp))
        return self.file.open()
