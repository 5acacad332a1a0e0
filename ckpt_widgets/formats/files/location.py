"""Files and folders behind one interface, local or remote."""

import io
import os
import time
from abc import ABC, abstractmethod
from pathlib import Path

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError

# File times tick coarsely, so a write in the same tick as the last would leave the stamp unchanged.
_CLOCK_TICK_SECONDS = 0.02 if os.name == "nt" else 0.012


class Location(ABC):
    """A place that may hold a file or a folder. `str()` gives it as the user would write it."""

    name: str
    is_remote = False
    is_archive = False  # whether it lies inside a tar file

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def child(self, relative: str) -> "Location": ...

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def children(self) -> list["Location"]:
        """A folder's entries, in no particular order."""

    def shows_all_children(self) -> bool:
        return True

    def size(self) -> int:
        return self.blob().size

    @abstractmethod
    def blob(self) -> Blob:
        """The file's bytes as they are now. Reading them fails once the file has changed."""


class LocalPath(Location):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, to outlive a change of directory; not resolved, as a Hub snapshot is a folder of symlinks.
        self.path = os.path.abspath(os.path.expanduser(path))
        self.name = os.path.basename(self.path)

    def __str__(self) -> str:
        return self.path

    @property
    def parent(self) -> Location:
        return LocalPath(os.path.dirname(self.path))

    def child(self, relative: str) -> Location:
        return LocalPath(os.path.join(self.path, relative))

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def children(self) -> list[Location]:
        try:
            return [LocalPath(path) for path in Path(self.path).iterdir()]
        except OSError as error:
            raise _unreadable(self.path, error) from error

    def blob(self) -> Blob:
        return FileBlob(self.path)


class FileBlob(Blob):
    """A local file, read by position and never mapped: a mapped file that is overwritten kills the process."""

    def __init__(self, path: str) -> None:
        try:
            # Asked of an open file, as each read will: on Windows, `stat` and `fstat` give different times.
            with io.FileIO(path, opener=_open_without_waiting) as file:
                status = os.fstat(file.fileno())
        except OSError as error:
            raise _unreadable(path, error) from error
        if 0 <= (age := time.time() - max(status.st_ctime, status.st_mtime)) < _CLOCK_TICK_SECONDS:
            time.sleep(_CLOCK_TICK_SECONDS - age)
        self.name, self.size, self.stamp = path, status.st_size, _stamp(status)
        self.modified = status.st_mtime

    def open(self) -> "FileReader":
        return FileReader(self)


class FileReader(Reader):
    def __init__(self, blob: FileBlob) -> None:
        self._blob = blob
        try:
            self.file = io.FileIO(blob.name)
        except OSError as error:
            raise _unreadable(blob.name, error) from error

    def read_into(self, position: int, buffer: memoryview) -> None:
        filled = 0
        try:
            self.file.seek(position)
            while filled < len(buffer) and (count := self.file.readinto(buffer[filled:])):
                filled += count
        except OSError as error:
            raise _unreadable(self._blob.name, error) from error
        self.check_unchanged()
        if filled < len(buffer):
            raise cut_short(self._blob, position + len(buffer))

    def check_unchanged(self) -> None:
        """Call after reading `file` directly: bytes read from a changed file must not be used."""
        if _stamp(os.fstat(self.file.fileno())) != self._blob.stamp:
            raise changed(self._blob.name)

    def close(self) -> None:
        self.file.close()


class BlobStream(io.RawIOBase):
    """A seekable file object on a reader, for parsers that want one. Closing it leaves the reader open."""

    def __init__(self, reader: Reader, size: int, start: int = 0) -> None:
        self._reader, self._size, self._start, self._position = reader, size, start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = max(min(len(buffer), self._size - self._position), 0)
        if count:
            self._reader.read_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count


def cut_short(file: Blob, needed: int) -> CheckpointError:
    return CheckpointError(
        f"{file.name} is cut short: it needs {needed:,} bytes, but has {file.size:,}. "
        "If it is still being written, wait; otherwise download it again."
    )


def damaged(name: str, cause: object) -> CheckpointError:
    return CheckpointError(f"{name} is damaged: {cause}. Download or save it again.")


def changed(name: str) -> CheckpointError:
    return CheckpointError(f"{name} has changed since it was opened, so its index no longer holds. Open it again.")


def _unreadable(path: str, error: OSError) -> CheckpointError:
    return CheckpointError(f"{path} cannot be read: {error.strerror}. Check that it exists and that you may read it.")


def _open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for a writer."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino
