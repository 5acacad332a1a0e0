"""Writing beside the destination, and moving the files into place at the end.

A new folder or a single file arrives by one rename. Several files into an existing folder take a rename each:
the old checkpoint leaves first and the index arrives last, so that no loader ever sees old and new weights
mixed. A journal lets those moves be undone, by this process or, after a kill, by the next export.

An old file is deleted only once every new file is seen in its place. In any doubt, it is kept.
"""

import itertools
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.disk import system
from ckpt_widgets.formats.folders.unfinished import JOURNAL, NEW, OLD, staging_places

_KEPT_SUFFIX = ".replaced"
_MAX_NAME_BYTES = 230  # leaves room for a number and that suffix


class _Journal(msgspec.Struct):
    new: dict[str, list[int]]  # each file, with what tells it from any other
    old: list[str]
    kept: list[str] = []  # the old files that must not be deleted


class Staging:
    def __init__(self, destination: Destination) -> None:
        self._folder = destination.folder
        self.root = _staging_place(destination.path)
        self.shards = self.root / "shards"  # finished files, each named by what it holds
        self.new, self._old, self._journal = self.root / NEW, self.root / OLD, self.root / JOURNAL
        self.kept: dict[str, Path] = {}  # old files by name, with where each is now
        self.has_undone = False

    def keep_shards(self, names: Collection[str]) -> None:
        """Remove every other shard, finished or not."""
        for shard in list(self.shards.iterdir()):
            if shard.name not in names:
                shard.unlink(missing_ok=True)

    def commit(self, names: Sequence[str], replaced: Sequence[str], kept: Collection[str]) -> None:
        """Move `names` from `new` into the folder, in that order. The files `replaced` go, but for those `kept`."""
        for name in names if replaced else ():  # or a power cut could leave neither the old nor the new
            system.sync_file(self.new / name)
        for name in set(names) & set(replaced):
            if not (self._folder / name).is_symlink():
                with suppress(OSError):
                    shutil.copymode(self._folder / name, self.new / name)
        if not self._folder.exists():
            system.move(self.new, self._folder)
        elif len(names) == 1 and set(replaced) <= set(names) and all(map(self._link_aside, kept)):
            system.move(self.new / names[0], self._folder / names[0], replacing=True)
        else:
            self._write_journal(_Journal({name: _mark(self.new / name) for name in names}, list(replaced), list(kept)))
            for name in reversed(replaced):
                system.move(self._folder / name, self._old / name)
            for name in names:
                system.move(self.new / name, self._folder / name)
        for folder in {(self._folder / name).parent for name in replaced}:
            system.sync_folder(folder)
        self._clear([name for name in kept if name not in self.kept])

    def tidy(self) -> None:
        """Undo a commit that stopped halfway, and remove all but the shards."""
        journal = self._read_journal()
        spared = [file.relative_to(self._old).as_posix() for file in system.files_below(self._old)]
        if journal is not None:
            gone = [name for name in journal.new if not (self.new / name).exists()]
            arrived = [name for name in gone if _mark(self._folder / name) == journal.new[name]]
            is_at_hand = (name in spared or (self._is_there(name) and name not in arrived) for name in journal.old)
            if len(arrived) == len(journal.new):
                spared = [name for name in spared if name in journal.kept]
            elif all(is_at_hand):
                spared = self._undo(arrived, [name for name in journal.old if name in spared])
            else:  # some old files were taken away, so the new ones may be the only copy
                for file in system.files_below(self.new):
                    self._set_aside(file, file.relative_to(self.new).as_posix())
        self._clear(spared)

    def _clear(self, spared: list[str]) -> None:
        for name in spared:
            self._set_aside(self._old / name, name)
        system.remove_tree(self._old)
        self._journal.unlink(missing_ok=True)
        system.remove_tree(self.new)

    def _undo(self, arrived: list[str], taken_out: list[str]) -> list[str]:
        """Gives the old files whose place the user has filled since."""
        self.has_undone = bool(arrived or taken_out)
        for name in reversed(arrived):
            (self._folder / name).unlink()
        displaced = list(filter(self._is_there, taken_out))
        for name in taken_out:
            if name not in displaced:
                system.move(self._old / name, self._folder / name)
        return displaced

    def _is_there(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def _write_journal(self, journal: _Journal) -> None:
        self._old.mkdir()
        draft = self.root / "draft"
        draft.write_text(json.dumps(msgspec.structs.asdict(journal)))
        system.move(draft, self._journal, replacing=True)
        if journal.old:
            system.sync_file(self._journal)
            system.sync_folder(self.root)

    def _read_journal(self) -> _Journal | None:
        try:
            return msgspec.convert(json.loads(self._journal.read_bytes()), _Journal)
        except (OSError, ValueError, msgspec.ValidationError):
            return None

    def _set_aside(self, file: Path, name: str) -> None:
        system.move(file, place := _free_place(self._folder / name))
        self.kept[name] = place

    def _link_aside(self, name: str) -> bool:
        """A second name lets the file be kept and replaced without a moment in which it is absent."""
        file, place = self._folder / name, _free_place(self._folder / name)
        if not file.is_symlink():
            with suppress(OSError):
                os.link(file, place)
                self.kept[name] = place
        return name in self.kept


@contextmanager
def staged(destination: Destination) -> Iterator[Staging]:
    """A staging folder that no other export uses. Only finished shards outlive it, for the next export to resume."""
    staging, is_spent = Staging(destination), False
    created = [folder for folder in staging.root.parents if not folder.exists()]
    try:
        staging.shards.mkdir(parents=True, exist_ok=True)
        with system.locked(staging.root / "lock") as is_free:
            if not is_free:
                raise CheckpointError(
                    f"Another export to {destination.path} is running. Wait for it, or choose another path."
                )
            staging.tidy()
            staging.new.mkdir()
            try:
                yield staging
            finally:
                staging.tidy()
                if is_spent := not any(staging.shards.iterdir()):
                    system.remove_tree(staging.root)
    finally:
        if is_spent and sys.platform == "win32":  # where the lock could not be deleted while it was open
            with suppress(OSError):
                (staging.root / "lock").unlink()
                staging.root.rmdir()
        for folder in created:
            with suppress(OSError):  # it holds the export
                folder.rmdir()


def _staging_place(path: Path) -> Path:
    beside, inside = staging_places(path)
    # A rename cannot leave a file system, and the parent of a home or a mounted folder is often read-only.
    if path.is_dir() and (inside.exists() or system.is_mount(path) or not os.access(path.parent, os.W_OK)):
        return inside
    return beside


def _free_place(file: Path) -> Path:
    """A name beside the file that no loader looks for, and that nothing has."""
    name = file.name if len(os.fsencode(file.name)) <= _MAX_NAME_BYTES else file.name[-50:]
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
    places = (file.with_name(f"{name}{number}{_KEPT_SUFFIX}") for number in numbers)
    return next(place for place in places if not os.path.lexists(place))


def _mark(file: Path) -> list[int]:
    """Without the inode number, which a rename changes on FAT and on some network file systems."""
    try:
        status = file.stat()
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]
