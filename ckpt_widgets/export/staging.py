"""Writing beside the destination, and moving the files into place at the end.

A new folder or a single file arrives by one rename. Several files into an existing folder take a rename each:
the old checkpoint leaves first and the index arrives last, so that no loader ever sees old and new weights
mixed. A journal lets those moves be undone, by this process or, after a kill, by the next export.
"""

import errno
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.export.destination import Destination

_MAX_NAME_BYTES = 240


class Staging:
    def __init__(self, destination: Destination) -> None:
        self._folder = destination.folder
        self.root = _staging_place(destination)
        self.shards = self.root / "shards"  # finished files, each named by what it holds
        self.new, self._old, self._journal = self.root / "new", self.root / "old", self.root / "journal"

    def keep_shards(self, names: Collection[str]) -> None:
        """Remove every other shard, finished or not."""
        for shard in list(self.shards.iterdir()):
            if shard.name not in names:
                shard.unlink(missing_ok=True)

    def commit(self, names: Sequence[str], replaced: Sequence[str]) -> None:
        """Move `names` from `new` into the folder, in that order, and remove the files `replaced`."""
        for name in set(names) & set(replaced):
            if not (self._folder / name).is_symlink():
                with suppress(OSError):
                    shutil.copymode(self._folder / name, self.new / name)
        if not self._folder.exists():
            os.rename(self.new, self._folder)
        elif len(names) == 1 and set(replaced) <= set(names):
            os.replace(self.new / names[0], self._folder / names[0])
        else:
            self._old.mkdir()
            moves = {"new": {name: _mark(self.new / name) for name in names}, "old": list(replaced)}
            (self.root / "draft").write_text(json.dumps(moves))
            os.replace(self.root / "draft", self._journal)
            for name in reversed(replaced):
                os.rename(self._folder / name, self._old / name)
            for name in names:
                os.rename(self.new / name, self._folder / name)

    def tidy(self) -> None:
        """Undo a commit that stopped halfway, and remove all but the shards."""
        if self._journal.exists():
            if any(self.new.iterdir()):
                self._undo(**json.loads(self._journal.read_text()))
            self._journal.unlink()
        for folder in (self.new, self._old):
            shutil.rmtree(folder, ignore_errors=True)

    def _undo(self, new: dict[str, list[int]], old: list[str]) -> None:
        # Whatever the user has put in the folder since then stays.
        for name, mark in reversed(new.items()):
            if (arrived := self._folder / name).exists() and _mark(arrived) == mark:
                arrived.unlink()
        for name in old:
            if os.path.lexists(self._old / name) and not os.path.lexists(self._folder / name):
                os.rename(self._old / name, self._folder / name)


@contextmanager
def staged(destination: Destination) -> Iterator[Staging]:
    """A staging folder that no other export uses. Only finished shards outlive it, for the next export to resume."""
    staging = Staging(destination)
    created = [folder for folder in staging.root.parents if not folder.exists()]
    try:
        staging.shards.mkdir(parents=True, exist_ok=True)
        with _locked(staging.root / "lock", destination.path):
            staging.tidy()
            staging.new.mkdir()
            try:
                yield staging
            finally:
                staging.tidy()
                if not any(staging.shards.iterdir()):
                    shutil.rmtree(staging.root, ignore_errors=True)
    finally:
        for folder in created:
            with suppress(OSError):  # it holds the export
                folder.rmdir()


def _staging_place(destination: Destination) -> Path:
    path = destination.path
    is_long = len(os.fsencode(path.name)) > _MAX_NAME_BYTES
    name = f".{hashlib.sha256(os.fsencode(path.name)).hexdigest() if is_long else path.name}.partial"
    # A rename cannot leave a file system, and the parent of a home or a mounted folder is often read-only.
    if path.is_dir() and (_is_mount(path) or not os.access(path.parent, os.W_OK)):
        return path / name
    return path.parent / name


def _is_mount(folder: Path) -> bool:
    if os.path.ismount(folder):
        return True
    with suppress(OSError):  # a bind mount shares its parent's device
        points = {line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines()}
        return os.fsencode(folder).replace(b" ", b"\\040") in points
    return False


def _mark(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@contextmanager
def _locked(lock: Path, destination: Path) -> Iterator[None]:
    """The system lets go of this lock when its process dies, so a kill leaves nothing to clear."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with lock.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # anything else: this file system has no locks
                raise CheckpointError(
                    f"Another export to {destination} is running. Wait for it, or choose another path."
                ) from None
        try:
            yield
        finally:
            with suppress(OSError):  # closing is not enough where a pool has forked workers meanwhile
                fcntl.flock(file, fcntl.LOCK_UN)
