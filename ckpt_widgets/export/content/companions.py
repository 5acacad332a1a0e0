"""The files that go into a folder with the weights, each from the adapter, the target or the source."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.blobs import ArrayBlob, Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.content.listing import UNREADABLE, Listing, list_folder
from ckpt_widgets.export.ledger import MOST_NAMED, Ledger
from ckpt_widgets.export.request import Output
from ckpt_widgets.formats.files.location import LocalPath, Location
from ckpt_widgets.formats.folders.file_names import promises_weights
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.model.folders import PLAIN, families, folder_of, kind_of_folder, modules_of, sentence_transformers
from ckpt_widgets.model.folders.kind import ModelFolder
from ckpt_widgets.model.ties import differ

_MOST_FILES_HELD, _LARGEST_FILE_HELD = 100, 2 * 10**6
_FROM_ADAPTERS = (families.TOKENIZER, families.PROCESSOR, families.GENERATION)


@dataclass
class Side:
    """A model that may give files."""

    role: str  # "source", "target" or "adapter"
    model: Checkpoint
    folder: ModelFolder
    home: str  # the subfolder that holds the open weights, if any
    listing: Listing

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.listing.files, *self.folder.settings]))

    @property
    def parts(self) -> list[str]:
        """Empty unless it was opened as a pipeline."""
        return kind_of_folder(self.folder).parts(self.folder) if self.model.contents.folder is None else []

    @property
    def has_config(self) -> bool:
        return bool(self.home) or any(families.family_of(name) == families.CONFIG for name in self.names)


def open_side(role: str, model: Checkpoint, destination: Path, *, whole: bool = False, part: str = "") -> Side:
    """With `part`, only that subfolder of a pipeline."""
    folder, home = folder_of(model)
    folder = folder.subfolder(part) if part else folder
    listing = list_folder(folder, model, destination, whole=whole)
    side = Side(role, model, folder, home, listing)
    if is_one_file(model) and kind_of_folder(folder) is PLAIN:
        # The folder may be anyone's downloads, so only the files that we know belong to the model.
        known = {
            name: file for name, file in listing.files.items() if families.family_of(name) not in ("", families.CODE)
        }
        side.listing = Listing(known, listing.weights)
    elif not side.parts and "model_index.json" in listing.files:  # one file that sits beside a pipeline
        parts = ("model_index.json", *kind_of_folder(folder).parts(folder))
        for name in [name for name in listing.files if name.partition("/")[0] in parts]:
            del listing.files[name]
            listing.left[name] = "they belong to a pipeline that these weights are no part of"
    return side


def is_one_file(model: Checkpoint) -> bool:
    """Whether it was opened by the name of a file, and not as a folder."""
    folder = model.contents.folder
    return folder is not None and len(model.name) > len(str(folder)) + 1 and model.name.startswith(str(folder))


def enter_files(source: Side, ledger: Ledger) -> None:
    """Open the account of the source's files. Its weights are accounted for by their tensors."""
    ledger.files.leave(source.listing.files, "they have no place in the output")
    ledger.files.left |= source.listing.left


def gather(sides: Sequence[Side], output: Output, ledger: Ledger, *, is_pipeline: bool) -> None:
    """Each family of files comes whole from the first side that has it: half of two tokenizers would be neither."""
    winners: dict[str, Side] = {}
    # sentence-transformers trains the modules after the transformer along with its adapter.
    trained = {module for side in sides if side.role == "adapter" for module in modules_of(side.folder) - {side.home}}
    trained |= set(sentence_transformers.OWN_FILES if trained else ())
    for side in sides:
        for name in side.names:
            family = families.family_of(name) or (name.partition("/")[0] if is_pipeline else name)
            if (module := name.partition("/")[0]) in trained:
                family = module
            elif side.role == "adapter" and family not in _FROM_ADAPTERS:
                continue
            winner = winners.setdefault(name if family == families.CODE else family, side)
            if name not in output.files and (winner is side or _completes(name, winner)):
                _carry(name, side, output, ledger)
            elif side.role == "source" and name in side.listing.files:
                if _is_same(output.files.get(name), side.listing.files[name]):
                    ledger.files.carry([name])
                else:
                    ledger.files.leave([name], f"the {winner.role} has its own")
                    output.obsolete.add(name)
    if taken := [family for family, side in winners.items() if side.role == "adapter"]:
        ledger.note(f"The {listed(taken)} came from the adapter's folder.")


def _completes(name: str, winner: Side) -> bool:
    """A trainer may save only a tokenizer's settings or its chat template, which need the rest from the base."""
    if families.family_of(name) != families.TOKENIZER:
        return False
    if families.is_chat_template(name):
        has_own = any(map(families.is_chat_template, winner.names))
        return (
            winner.role == "adapter"
            and not has_own
            and "chat_template" not in winner.folder.json("tokenizer_config.json")
        )
    return not any(map(families.is_vocabulary, winner.names))


def _carry(name: str, side: Side, output: Output, ledger: Ledger) -> None:
    try:
        output.files[name] = _content(name, side, may_hold=len(output.files) < _MOST_FILES_HELD)
    except CheckpointError as error:
        if families.family_of(name):
            raise
        if side.role == "source":
            ledger.files.leave([name], UNREADABLE)
        else:
            ledger.note(f"The {side.role}'s {name} was not carried: {error}")
        return
    if side.role == "source":
        ledger.files.carry([name])
        ledger.entries.carry([name.removesuffix(".json")] if name in side.folder.settings else [])
        ledger.groups.carry([group for group in ledger.groups.left if group.partition("/")[0] == name])


def _content(name: str, side: Side, *, may_hold: bool) -> Blob:
    """Small files are read now, so that one that cannot be read, or that changes, does not spoil a long export."""
    file = side.listing.files.get(name)
    blob, settings = file.blob() if file else None, side.folder.settings.get(name)
    # Merging an adapter changes a config in memory, and that one is right.
    if settings is not None and (blob is None or json.dumps(settings) != json.dumps(read_json(blob))):
        return json_blob(settings, blob.name if blob else "")
    assert blob is not None
    if blob.size > _LARGEST_FILE_HELD or not may_hold:
        return blob
    with blob.open() as reader:
        return ArrayBlob(np.frombuffer(reader.read(0, blob.size), np.uint8), blob.name)


def _is_same(carried: Blob | None, file: Location) -> bool:
    try:
        return carried is not None and same_bytes(carried, file.blob())
    except CheckpointError:
        return False


def same_bytes(first: Blob, second: Blob) -> bool:
    return not differ(TensorRecord("uint8", (first.size,), first), TensorRecord("uint8", (second.size,), second))


def yield_to_own_files(folder: Path, output: Output, ledger: Ledger) -> None:
    """A folder's own README or licence is no reason to refuse an export."""
    for name in list(output.files):
        is_needed = "/" in name or name.endswith(".json") or families.family_of(name) or promises_weights(name)
        if not is_needed and (folder / name).is_file() and not _is_same(output.files[name], LocalPath(folder / name)):
            del output.files[name]
            ledger.files.leave([name], "the folder has its own")


def json_blob(values: Mapping[str, Any], origin: str = "") -> Blob:
    """`origin` is the file that the values were read from."""
    return ArrayBlob(np.frombuffer(json.dumps(values, indent=2).encode() + b"\n", np.uint8), origin)


def note_leftovers(folder: Path, output: Output, ledger: Ledger) -> None:
    present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    known = [name for name in present if families.family_of(name) not in ("", families.CODE) or name == "modules.json"]
    if stayed := [name for name in known if name not in output.files and name not in output.obsolete]:
        ledger.note(f"The folder's own {listed(stayed, MOST_NAMED)} stayed; check that it fits the new weights.")
