"""File operations that Linux, macOS and Windows each do in their own way."""

import ctypes
import errno
import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_NO_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_WAITS_FOR_SCANNERS = (0.05, 0.2, 1.0)


def reserve(descriptor: int, nbytes: int) -> None:
    """Allocate the file's blocks in one go, which speeds up writing. It is only a hint, so failure is ignored."""
    # Not os.posix_fallocate, which writes to every block where the file system lacks the call.
    if sys.platform == "linux" and sys.maxsize > 2**32:
        ctypes.CDLL(None).fallocate(descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(nbytes))


def sync_file(path: Path) -> None:
    """Wait until the disk has the file."""
    with path.open("r+b") as file:  # Windows flushes only what is open for writing
        try:
            os.fsync(file.fileno())
        except OSError as error:
            if error.errno not in _NO_SYNC:
                raise
        if sys.platform == "darwin":  # there, fsync leaves the data in the drive's cache
            with suppress(OSError):
                fcntl.fcntl(file, fcntl.F_FULLFSYNC)


def sync_folder(path: Path) -> None:
    """Wait until the disk has the folder's names, where the system can: Windows cannot open a folder."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def move(old: Path, new: Path, *, replacing: bool = False) -> None:
    """On Windows, an open file cannot be renamed, and virus scanners open each new file for a moment."""
    rename = os.replace if replacing else os.rename
    new.parent.mkdir(parents=True, exist_ok=True)
    for seconds in _WAITS_FOR_SCANNERS if sys.platform == "win32" else ():
        try:
            rename(old, new)
        except PermissionError:
            time.sleep(seconds)
        else:
            return
    rename(old, new)


def remove_tree(folder: Path) -> None:
    for file in files_below(folder) if sys.platform == "win32" else ():
        if not file.is_symlink():
            with suppress(OSError):  # Windows does not delete a read-only file
                file.chmod(stat.S_IWRITE)
    shutil.rmtree(folder, ignore_errors=True)


def files_below(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in sorted(names)]


def is_mount(folder: Path) -> bool:
    if os.path.ismount(folder):
        return True
    with suppress(OSError):  # a bind mount shares its parent's device
        points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()}
        return os.fsencode(folder).replace(b" ", b"\\040") in points
    return False


@contextmanager
def locked(lock: Path) -> Iterator[bool]:
    """Gives False if another export holds the lock. The system lets go of it when its process dies."""
    with lock.open("a") as file:
        try:
            _set_lock(file.fileno(), is_held=True)
            is_free = True
        except OSError as error:
            is_free = error.errno not in (errno.EAGAIN, errno.EACCES)  # otherwise, this file system has no locks
        try:
            yield is_free
        finally:
            with suppress(OSError):  # closing is not enough where a pool has forked workers meanwhile
                _set_lock(file.fileno(), is_held=False)


def _set_lock(descriptor: int, *, is_held: bool) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if is_held else msvcrt.LK_UNLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if is_held else fcntl.LOCK_UN)
