"""Sorting the files around a model's weights into those that can go along and those that stay behind."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.formats.contents import blob_names
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.model.folders import kind_of_folder, modules_of
from ckpt_widgets.model.folders.families import family_of
from ckpt_widgets.model.folders.kind import ModelFolder

LARGEST_SMALL_FILE = 32 * 10**6
_MOST_ENTRIES, _DEEPEST = 200, 4  # of a subfolder that no library asks for
_OTHER_RUNTIME = re.compile(
    r"\.(onnx|onnx_data|gguf|ggml|h5|keras|msgpack|ot|tflite|mlmodel|engine|pb)$", re.IGNORECASE
)
_RUN_RECORD = re.compile(r"trainer_state\.json|events\.out\..*")
_SMALL_TABLE = (".npy", ".npz", ".pkl")

_HIDDEN = "they are hidden or are caches"
_OTHER_WEIGHTS = "they hold other weights, or the same ones as they were"
RUN_STATE = "they are the state of a training run (whole=True carries it)"
_LARGE = f"they are over {format_bytes(LARGEST_SMALL_FILE)} or have over {_MOST_ENTRIES} entries"
_LINK = "they are links to somewhere else"
UNREADABLE = "they could not be read"


@dataclass
class Listing:
    """Every entry of a folder is in one of the three. A subfolder that stays behind is named once, with its slash."""

    files: dict[str, Location] = field(default_factory=dict)
    weights: dict[str, Location] = field(default_factory=dict)  # those of the open tensors, and their index
    left: dict[str, str] = field(default_factory=dict)  # with the reason


def list_folder(folder: ModelFolder, model: Checkpoint, destination: Path, *, whole: bool = False) -> Listing:
    return _Lister(folder, model, destination, whole).listing


class _Lister:
    def __init__(self, folder: ModelFolder, model: Checkpoint, destination: Path, whole: bool) -> None:
        self.listing = Listing()
        self._model, self._destination, self._whole = model, str(destination), whole
        self._root = os.path.realpath(str(folder.place))
        self._read = blob_names(model.records).union(*map(blob_names, model.contents.made_of))
        self._modules, self._parts = modules_of(folder), kind_of_folder(folder).parts(folder)
        self._add_entries(list(folder.entries.values()), "")

    def _add_entries(self, entries: list[Location], prefix: str) -> None:
        own = [entry.name for entry in entries if self._was_read(entry, prefix)]
        is_needed = prefix.partition("/")[0] in self._modules and not own
        for entry in entries:
            name = prefix + entry.name
            if entry.name.endswith(".partial") or os.path.realpath(str(entry)) == self._destination:
                continue
            if entry.is_folder():
                self._add_subfolder(entry, name)
            elif entry.name in own or _is_in_same_set(entry.name, own):
                self.listing.weights[name] = entry
            elif reason := self._reason_to_leave(entry, name, is_needed=is_needed):
                self.listing.left[name] = reason
            else:
                self.listing.files[name] = entry

    def _was_read(self, file: Location, prefix: str) -> bool:
        if file.is_archive:  # its tensors are read under the archive's name
            return any(entry.file == prefix + file.name and entry.tensors for entry in self._model.contents.files)
        if str(file) in self._read or not file.is_remote:
            return str(file) in self._read
        # A file of the Hub is read from its copy in the cache, if there is one.
        return any(Path(name).as_posix().endswith(f"/{prefix}{file.name}") for name in self._read)

    def _add_subfolder(self, subfolder: Location, name: str) -> None:
        is_asked_for = name.partition("/")[0] in (*self._modules, *self._parts)
        entries: list[Location] = []
        if _is_hidden(subfolder.name):
            reason = _HIDDEN
        elif not is_asked_for and self._leads_outside(subfolder):
            reason = _LINK
        else:
            try:
                entries = sorted(subfolder.children(), key=lambda entry: entry.name)
                reason = ""
            except CheckpointError:
                reason = UNREADABLE
        if name.count("/") >= _DEEPEST or (len(entries) > _MOST_ENTRIES and not is_asked_for):
            reason = _LARGE
        elif not is_asked_for and any(_holds_a_model(entry.name) for entry in entries):
            reason = _OTHER_WEIGHTS
        if reason:
            self.listing.left[f"{name}/"] = reason
        else:
            self._add_entries(entries, f"{name}/")

    def _reason_to_leave(self, file: Location, name: str, *, is_needed: bool) -> str:
        if not file.is_file():
            return UNREADABLE
        if _is_hidden(file.name):
            return _HIDDEN
        if is_needed or (family_of(file.name) and not file.name.endswith(".py")):
            return ""
        is_tensors = file_names.promises_weights(file.name)
        if _RUN_RECORD.fullmatch(file.name) or (is_tensors and file_names.is_training_state(file.name)):
            return "" if self._whole else RUN_STATE
        if file_names.is_index(file.name) or _OTHER_RUNTIME.search(file.name):
            return _OTHER_WEIGHTS
        if is_tensors and (file_names.is_whole_model(file.name) or file_names.shard_of(file.name)):
            return _OTHER_WEIGHTS
        if not self._model.contents.groups.get(name, {}).keys().isdisjoint(self._model.records):
            return _OTHER_WEIGHTS
        if self._leads_outside(file):
            return _LINK
        return _LARGE if file.size() > LARGEST_SMALL_FILE and not self._whole else ""

    def _leads_outside(self, entry: Location) -> bool:
        """A downloaded repository may hold a link to a private file. The Hub's cache links every file to a blob."""
        if entry.is_remote or not os.path.islink(str(entry)):
            return False
        target = Path(os.path.realpath(str(entry)))
        return entry.is_folder() or not (target.is_relative_to(self._root) or "blobs" in target.parts)


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name != ".gitattributes") or name == "__pycache__" or name.endswith(".replaced")


def _holds_a_model(name: str) -> bool:
    return (file_names.promises_weights(name) and not name.endswith(_SMALL_TABLE)) or bool(_OTHER_RUNTIME.search(name))


def _is_in_same_set(name: str, own: list[str]) -> bool:
    """Whether a file is another shard of the open weights, or their index."""
    sets = {shard[0] for each in own if (shard := file_names.shard_of(each))}
    if file_names.is_index(name):
        stem, _, rest = name.partition(".")
        alike = (each for each in sets if file_names.is_variant(each) == file_names.is_variant(name))
        return any(each.startswith(stem) and each.rpartition(".")[2] in rest.split(".") for each in alike)
    return (file_names.shard_of(name) or ("",))[0] in sets
