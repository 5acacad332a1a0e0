"""A plain tar archive, such as a .nemo file, as a folder whose files are read in place."""

import posixpath
import tarfile
from collections.abc import Iterator
from itertools import islice

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.formats.files.archive import IndexStream
from ckpt_widgets.formats.files.location import Location, damaged
from ckpt_widgets.formats.files.windows import Window, checked_window

_MAGIC, _MAGIC_AT = b"ustar", 257


def is_tar(file: Blob) -> bool:
    return file.size >= tarfile.BLOCKSIZE and Window(file, _MAGIC_AT, len(_MAGIC)).read() == _MAGIC


def tar_members(file: Blob) -> Iterator[tuple[str, Window]]:
    """The name and the bytes of each regular file."""
    with file.open() as reader:
        try:
            with tarfile.open(fileobj=IndexStream(file, reader), mode="r:") as archive:
                for info in archive:
                    if info.isfile() and not info.issparse():
                        yield info.name, checked_window(file, info.offset_data, info.size)
        except (tarfile.TarError, OSError, ValueError, RecursionError) as error:
            raise damaged(file.name, f"its tar archive is cut short or unreadable ({error})") from error


def tar_folder(archive: Location) -> Location:
    file = archive.blob()
    found = list(islice(tar_members(file), limits.MAX_TAR_MEMBERS + 1))
    limits.check_limit(file.name, "tar members", len(found), limits.MAX_TAR_MEMBERS)
    members = {posixpath.normpath(f"/{name}").lstrip("/"): window for name, window in found}
    for window in members.values():
        window.stamp, window.modified = (file.stamp, window.start), file.modified
    # An archive is often made of one folder.
    return _TarPath(archive, members, posixpath.commonpath([posixpath.dirname(name) for name in members] or [""]))


class _TarPath(Location):
    is_archive = True

    def __init__(self, archive: Location, members: dict[str, Window], path: str) -> None:
        self._archive, self._members, self._path = archive, members, path
        self._prefix = f"{path}/" if path else ""
        self.name, self.is_remote = posixpath.basename(path) or archive.name, archive.is_remote

    def __str__(self) -> str:
        return f"{self._archive}/{self._path}".rstrip("/")

    @property
    def parent(self) -> Location:
        return _TarPath(self._archive, self._members, posixpath.dirname(self._path))

    def child(self, relative: str) -> Location:
        return _TarPath(self._archive, self._members, self._prefix + relative)

    def is_file(self) -> bool:
        return self._path in self._members

    def is_folder(self) -> bool:
        return not self.is_file() and any(name.startswith(self._prefix) for name in self._members)

    def children(self) -> list[Location]:
        inside = (name.removeprefix(self._prefix) for name in self._members if name.startswith(self._prefix))
        return [self.child(name) for name in {name.partition("/")[0] for name in inside}]

    def blob(self) -> Blob:
        if not self.is_file():
            raise damaged(str(self._archive), f"its member {self._path} is absent")
        return self._members[self._path]
