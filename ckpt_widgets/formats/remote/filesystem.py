"""Files in any fsspec file system: s3://, gs://, memory:// and the rest."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import fsspec

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError, require
from ckpt_widgets.formats.files.location import Location, changed
from ckpt_widgets.formats.remote.ranged import PassingFault, RemoteBlob, with_retries

_Result = TypeVar("_Result")
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "created")


def locate_in_filesystem(url: str) -> Location:
    name = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", url).rstrip("/")  # no password in messages
    if url.startswith("s3://"):
        require("s3fs", extra="s3", purpose=f"Opening {name}")
    try:
        filesystem, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    except (ValueError, ImportError, OSError) as error:
        raise CheckpointError(
            f"{name} cannot be opened: {error}. Check the URL, or install its fsspec driver."
        ) from error
    location = FilesystemPath(filesystem, path.rstrip("/"), name)
    try:
        location.is_file()
    except _NoCredentialsError:  # a public bucket needs none
        return FilesystemPath(fsspec.url_to_fs(url, skip_instance_cache=True, anon=True)[0], path.rstrip("/"), name)
    return location


class _NoCredentialsError(CheckpointError):
    pass


def _call(name: str, request: Callable[[], _Result]) -> _Result:
    """One try. Drivers raise their own libraries' exceptions, so any other than a refusal may pass."""
    try:
        return request()
    except FileNotFoundError:
        raise
    except PermissionError as error:
        raise CheckpointError(f"Access to {name} is denied ({error}). Check your credentials for it.") from error
    except Exception as error:
        if type(error).__name__ == "NoCredentialsError":
            raise _NoCredentialsError(f"{name} needs credentials, and none were found. Set them up.") from error
        raise PassingFault(f"{type(error).__name__}: {error}") from error


def _info(filesystem: Any, path: str, name: str) -> dict[str, Any]:
    """What the file system says of the path now; empty if there is nothing."""
    filesystem.invalidate_cache()
    try:
        return with_retries(name, partial(_call, name, partial(filesystem.info, path)))
    except FileNotFoundError:
        return {}


def _version(info: dict[str, Any]) -> list[str]:
    return [str(info.get(field)) for field in _VERSION_FIELDS]


class FilesystemBlob(RemoteBlob):
    def __init__(self, filesystem: Any, path: str, name: str) -> None:
        info = _info(filesystem, path, name)
        if not info:
            raise CheckpointError(f"{name} was not found. Check the URL.")
        self._filesystem, self._path = filesystem, path
        self.name, self.size, self.stamp = name, info["size"], _version(info)
        self.is_versioned = any(info.get(field) for field in _VERSION_FIELDS[1:])

    def fetch(self, position: int, buffer: memoryview) -> None:
        read = partial(self._filesystem.cat_file, self._path, start=position, end=position + len(buffer))
        try:
            data = _call(self.name, read)
        except (FileNotFoundError, PassingFault):
            self._check_unchanged()
            raise
        self._check_unchanged()
        if len(data) != len(buffer):
            raise PassingFault(f"{len(data):,} bytes came where {len(buffer):,} were asked for")
        buffer[:] = data

    def _check_unchanged(self) -> None:
        if _version(_info(self._filesystem, self._path, self.name)) != self.stamp:
            raise changed(self.name)


class FilesystemPath(Location):
    is_remote = True

    def __init__(self, filesystem: Any, path: str, url: str, info: dict[str, Any] | None = None) -> None:
        self._filesystem, self._path, self._url, self._known = filesystem, path, url, info
        self.name = posixpath.basename(path)

    def __str__(self) -> str:
        return self._url

    @property
    def _info(self) -> dict[str, Any]:
        if self._known is None:
            self._known = _info(self._filesystem, self._path, self._url)
        return self._known

    @property
    def parent(self) -> Location:
        return FilesystemPath(self._filesystem, posixpath.dirname(self._path), posixpath.dirname(self._url))

    def child(self, relative: str, info: dict[str, Any] | None = None) -> Location:
        return FilesystemPath(self._filesystem, posixpath.join(self._path, relative), f"{self._url}/{relative}", info)

    def is_file(self) -> bool:
        return self._info.get("type") == "file"

    def is_folder(self) -> bool:
        return self._info.get("type") == "directory"

    def children(self) -> list[Location]:
        entries = with_retries(self._url, partial(_call, self._url, partial(self._filesystem.ls, self._path, True)))
        inside = {entry["name"].rstrip("/"): entry for entry in entries}
        return [self.child(posixpath.basename(path), entry) for path, entry in inside.items() if path != self._path]

    def size(self) -> int:
        return int(self._info.get("size") or 0)

    def blob(self) -> Blob:
        return FilesystemBlob(self._filesystem, self._path, self._url)
