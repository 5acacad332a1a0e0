"""What `torch.save` writes: a pickle and one member per storage, in a zip or unpacked into a folder."""

from collections.abc import Callable, Mapping
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.formats.contents import Contents, FileEntry
from ckpt_widgets.formats.files.archive import Archive
from ckpt_widgets.formats.files.derived_blobs import from_big_endian
from ckpt_widgets.formats.files.location import Location, cut_short, damaged
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.pickles.machine import Builder
from ckpt_widgets.formats.pickles.tensors import Storage, storage_dtype

PICKLE = "data.pkl"


def sniff(file: Probe) -> bool:
    return file.archive is not None and archive_root(file.archive) is not None


def index(file: Probe) -> Contents:
    assert file.archive is not None
    loader = archive_loader(file.archive)
    return loader.contents(loader.load(), file.name)


def archive_root(archive: Archive) -> str | None:
    """The folder inside the zip that holds the pickle, with its slash."""
    names = archive.members
    roots = [name.removesuffix(PICKLE) for name in names if name == PICKLE or name.endswith(f"/{PICKLE}")]
    # A zip of several unpacked files is none of them.
    return roots[0] if len(roots) == 1 else None


def archive_loader(archive: Archive, extra: Mapping[str, Builder] = {}, *, part: str = "data") -> PickleLoader:
    """For the pickle `part`.pkl, whose storages are in the folder `part`."""
    root = archive_root(archive)
    if root is None:
        raise damaged(archive.file.name, f"it has no {PICKLE}")
    has_order = f"{root}byteorder" in archive.members
    storages = _Storages(lambda name: archive.blob(root + name), part, has_order=has_order)
    return PickleLoader(archive.blob(f"{root}{part}.pkl"), storages.load, extra)


def sniff_folder(folder: Location) -> bool:
    return _unpacked_root(folder) is not None


def index_folder(folder: Location) -> Contents:
    root = _unpacked_root(folder) or folder
    blobs: list[Blob] = []

    def member(name: str) -> Blob:
        if not root.child(name).is_file():
            raise damaged(str(folder), f"it is an unpacked torch file, and its part {name} is absent")
        blobs.append(root.child(name).blob())
        return blobs[-1]

    loader = PickleLoader(member(PICKLE), _Storages(member, "data", has_order=root.child("byteorder").is_file()).load)
    contents = loader.contents(loader.load(), str(folder))
    contents.files = [FileEntry(folder.name, "torch", sum(blob.size for blob in blobs), len(contents.weights))]
    contents.stamps = [blob.stamp for blob in blobs]
    return contents


def _unpacked_root(folder: Location) -> Location | None:
    """The folder itself, or its only entry: the zip has a top folder, which some tools keep."""
    entries = [entry for entry in folder.children() if not entry.name.startswith((".", "__MACOSX"))]
    for root in [folder, *entries] if len(entries) == 1 and entries[0].is_folder() else [folder]:
        names = {entry.name for entry in (entries if root is folder else root.children())}
        if PICKLE in names and names & {"data", "version"}:
            return root
    return None


class _Storages:
    def __init__(self, member: Callable[[str], Blob], folder: str, *, has_order: bool) -> None:
        self._member, self._folder = member, folder
        self._blobs: dict[str, Blob] = {}
        self._is_big_endian = False
        if has_order:
            order = member("byteorder")
            with order.open() as reader:
                self._is_big_endian = reader.read(0, min(order.size, 6)).startswith(b"big")

    def load(self, identifier: Any) -> Storage:
        _, kind, key, _device, numel = identifier
        if not isinstance(key, str) or not key.replace("_", "").isalnum() or type(numel) is not int or numel < 0:
            raise ValueError("a storage's name or size is not valid")
        dtype = storage_dtype(kind)
        nbytes = numel * ITEMSIZE[dtype]
        if (blob := self._blobs.get(key)) is None:
            blob = self._member(f"{self._folder}/{key}")
            if self._is_big_endian and kind.name == "UntypedStorage":
                raise ValueError("it is big-endian, and a storage does not say how wide its elements are")
            if self._is_big_endian:
                blob = from_big_endian(blob, dtype)
            self._blobs[key] = blob
        if nbytes > blob.size:
            raise cut_short(blob, nbytes) if blob.stamp else damaged(blob.name, f"its storage {key} is incomplete")
        return Storage(dtype, blob, 0, nbytes, kind.name)
