"""Several files that together are one checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.threads import Threads
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, FileEntry
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.files.neighbours import neighbour
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.formats.single_file import index_file

_CONCURRENT_REQUESTS = 16


def index_files(folder: Location, names: Sequence[str]) -> dict[str, Contents | CheckpointError]:
    """Each file's contents, or why it did not open."""

    def attempt(name: str) -> Contents | CheckpointError:
        try:
            file = Probe(folder.child(name))
            contents = index_file(file)
        except CheckpointError as error:
            return error
        contents.files[0].file, contents.modified = name, file.blob.modified
        return contents

    if not folder.is_remote:
        return {name: attempt(name) for name in names}
    with Threads(_CONCURRENT_REQUESTS) as pool:
        return dict(zip(names, pool.map(attempt, names), strict=True))


def failed_entry(folder: Location, name: str, error: CheckpointError | None) -> FileEntry:
    try:
        size = folder.child(name).size()
    except CheckpointError:
        size = 0
    return FileEntry(name, nbytes=size, error=str(error) if error else None)


def combine(parts: Sequence[Contents], name: str) -> Contents:
    """One checkpoint from files with different keys. Where two hold one key, the first is kept and that is said."""
    main = next(iter(parts[0].groups)) if parts else MAIN_GROUP
    whole = Contents({main: {}}, name=name, modified=max((part.modified for part in parts), default=0.0))
    for part in parts:
        for position, (group, tensors) in enumerate(part.groups.items()):
            merged = whole.groups.setdefault(group if position else main, {})
            if not merged.keys().isdisjoint(tensors):
                repeated = [key for key in tensors if key in merged]
                first = merged[repeated[0]].blob
                whole.problems.append(
                    f"{part.name} repeats {counted(len(repeated), 'key')} of {first.name if first else 'another file'} "
                    f"({listed(repeated)}); the latter's are shown. One of them may be stale, or both may be pieces."
                )
                tensors = {key: record for key, record in tensors.items() if key not in merged}
            merged.update(tensors)
        whole.meta = part.meta | whole.meta
        whole.problems += part.problems
        whole.files += part.files
        whole.stamps += part.stamps
        whole.gaps += part.gaps
        whole.pieces |= part.pieces
        whole.joined |= part.joined
        whole.nestings |= part.nestings
    whole.nesting = parts[0].nesting if len(parts) == 1 else None
    limits.check_limit(name, "keys", len(whole.weights), limits.MAX_KEYS)
    return whole


class ShardIndex:
    """An index.json: which file holds each key."""

    def __init__(self, location: Location) -> None:
        self.location, self.folder = location, location.parent
        document = read_json(location.blob())
        weight_map = document.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map or set(map(type, weight_map.values())) != {str}:
            raise CheckpointError(
                f"{location} is JSON, but no shard index: it has no weight_map of keys to files. "
                "Open the folder, or the file that holds the weights."
            )
        self.weight_map: dict[str, str] = weight_map
        self.metadata: dict[str, Any] = document["metadata"] if isinstance(document.get("metadata"), dict) else {}
        self._names = {stated: self._name_of(stated) for stated in set(weight_map.values())}
        self.shards = sorted(set(self._names.values()), key=natural_order)

    def _name_of(self, stated: str) -> str:
        neighbour(self.location, stated)
        return PureWindowsPath(stated).as_posix()

    def open(self, *, skip_unreadable: bool = False) -> Contents:
        opened = index_files(self.folder, self.shards)
        errors = {name: error for name, error in opened.items() if isinstance(error, CheckpointError)}
        if missing := [name for name in errors if not self.folder.child(name).is_file()]:
            raise CheckpointError(
                f"{self.location} names {counted(len(self.shards), 'shard')}, but {listed(missing)} "
                f"{'is' if len(missing) == 1 else 'are'} missing from its folder. Download the whole set again. "
                "To open the other shards as an incomplete model, move the index out of the folder."
            )
        parts = {name: part for name, part in opened.items() if isinstance(part, Contents)}
        if errors and not (skip_unreadable and parts):
            raise next(iter(errors.values()))
        self._drop_misplaced(parts)
        whole = combine(list(parts.values()), str(self.folder))
        whole.meta = self.metadata | whole.meta
        whole.files += [failed_entry(self.folder, name, error) for name, error in errors.items()]
        whole.problems += [str(error) for error in errors.values()]
        whole.gaps += [str(error) for error in errors.values()]
        if whole.weights.keys() != self.weight_map.keys():
            self._note_disagreements(whole)
            if not errors and self.weight_map.keys() - whole.weights.keys():
                whole.files.append(FileEntry(self.location.name, error="It names keys that no shard holds."))
        return whole

    def _drop_misplaced(self, parts: Mapping[str, Contents]) -> None:
        """Where two shards hold one key, the index says which counts."""
        if sum(len(part.weights) for part in parts.values()) <= len(self.weight_map):
            return
        for name, part in parts.items():
            homes = {key: self._names[self.weight_map[key]] for key in part.weights if key in self.weight_map}
            strays = [
                key for key, home in homes.items() if home != name and home in parts and key in parts[home].weights
            ]
            for key in strays:
                del part.weights[key]
            if strays:
                part.problems.append(
                    f"{part.name} also holds {listed(strays)}, which the index places in {homes[strays[0]]}. "
                    "The index's choice is shown; the other may be stale, or another rank's piece."
                )

    def _note_disagreements(self, whole: Contents) -> None:
        if absent := [key for key in self.weight_map if key not in whole.weights]:
            whole.gaps.append(
                f"The model is incomplete: {counted(len(absent), 'key')} of {self.location} could not be found "
                f"in the shards ({listed(absent)})."
            )
            whole.problems.append(whole.gaps[-1])
        if extra := [key for key in whole.weights if key not in self.weight_map]:
            whole.problems.append(
                f"The shards hold {counted(len(extra), 'key')} that {self.location} omits ({listed(extra)})."
            )
