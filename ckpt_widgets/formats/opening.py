"""From whatever the user passes as a source to its contents."""

import os
import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.files.location import LocalPath, Location
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.tar_folder import is_tar
from ckpt_widgets.formats.folders import file_names, keras_shards
from ckpt_widgets.formats.folders.folder import open_folder, open_tar
from ckpt_widgets.formats.folders.pieces import note_pieces
from ckpt_widgets.formats.folders.ranks import Join
from ckpt_widgets.formats.folders.shards import ShardIndex
from ckpt_widgets.formats.folders.sidecars import attach_model_config, attach_sidecars, looks_like_json
from ckpt_widgets.formats.folders.unfinished import unfinished_commit
from ckpt_widgets.formats.grouping import contents_of, part_ema
from ckpt_widgets.formats.in_memory import LiveTensors
from ckpt_widgets.formats.optimizer_keys import part_optimizer
from ckpt_widgets.formats.single_file import NotACheckpointError, TarArchiveError, index_file
from ckpt_widgets.formats.table import FILE_FORMATS, Format
from ckpt_widgets.formats.tree import is_module, is_record_like

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+")


def open_source(source: Any, join: Join | None = None, *, keep_ema: bool = False) -> Contents:
    """`keep_ema` leaves averaged copies and optimizer entries among the weights, as they were stored."""
    if isinstance(source, str | bytes | os.PathLike):
        location: Location | None = locate(source)
    else:
        location = source if isinstance(source, Location) else None
    if location is not None and location.is_folder():
        contents = open_folder(location, join)
    elif join is not None and not (location and location.is_file() and is_tar(location.blob())):
        raise CheckpointError("join= is for a folder of rank files. Pass that folder, or leave join out.")
    elif location is None:
        contents = _open_live(source)
    else:
        contents = _open_file(location, source, join)
    if not keep_ema and not is_module(source):  # a module's keys are all needed to load it
        keys = "\0".join(contents.weights)  # searched as one text, which is much faster than key by key
        if "_avg" in keys or "momentum_" in keys:
            part_optimizer(contents)
        if "ema" in keys:
            part_ema(contents)
    return contents


def locate(source: str | bytes | os.PathLike[str]) -> Location:
    # A URL-like path object, such as universal-pathlib's, tells its protocol by str() alone.
    text = str(source) if _URL.match(str(source)) else os.fsdecode(source)
    if not text.strip() or "\0" in text or len(text) > 4096:
        raise CheckpointError(f"{text!r:.60} is no path. Pass the path of a checkpoint file or folder, or a URL.")
    if not os.path.lexists(text):  # as pasted from a terminal or a file manager
        text = text.strip().strip("\"'")
    if _URL.match(text) and not os.path.lexists(text):
        from ckpt_widgets.formats.remote import locate_url

        return locate_url(text)
    return LocalPath(text)


def _open_file(location: Location, typed: Any, join: Join | None) -> Contents:
    def notice() -> str:
        return "" if location.is_remote else unfinished_commit(str(location.parent))

    try:
        if not location.is_file():
            raise _absent(location, typed)
        contents = _read_index(location, join)
    except CheckpointError as error:
        if unfinished := notice():
            raise CheckpointError(f"{error} {unfinished}") from error
        raise
    # A lone file is whole whatever became of the others; one that goes with a config or an index may not be.
    if contents.folder is not None and (unfinished := notice()):
        contents.note_absent(location.parent.name, unfinished)
    return contents


def _read_index(location: Location, join: Join | None) -> Contents:
    file = Probe(location)
    try:
        contents = index_file(file, [*FILE_FORMATS, Format("keras", keras_shards.sniff, keras_shards.index)])
    except TarArchiveError:
        return open_tar(location, join)
    except NotACheckpointError:
        if not looks_like_json(file.head):
            raise
        contents = ShardIndex(location).open()
        contents.name = str(location)
    else:
        if contents.pieces:
            note_pieces(contents)
        elif (shard := file_names.shard_of(location.name)) and shard[1] > 1:
            contents.problems.append(f"{location} is one of {shard[1]} shards. Open its folder for the whole model.")
        elif file_names.is_certainly_a_rank(location.name):
            contents.problems.append(f"{location} is named as one rank's file, so it may hold pieces of its tensors.")
    if file_names.is_whole_model(location.name) or file_names.is_index(location.name):
        attach_sidecars(contents, location.parent)
    return contents


def _open_live(source: Any) -> Contents:
    live = LiveTensors()
    if not (
        isinstance(source, Mapping | list | tuple) or is_module(source) or is_record_like(source) or live.record(source)
    ):
        raise CheckpointError(
            f"A {type(source).__name__} cannot be opened as a checkpoint. "
            "Pass a path, a folder, a URL, a state_dict or a model."
        )
    contents = contents_of(source, type(source).__name__ if is_module(source) else "state_dict", live.record)
    has_nothing = not any(contents.groups.values()) and not live.has_hidden_weights
    if has_nothing and not is_module(source) and source:
        advice = "Pass a state_dict or a model. For several files, pass their folder or open each."
        raise CheckpointError(" ".join([f"This {type(source).__name__} holds no tensors.", *contents.problems, advice]))
    if live.has_hidden_weights:
        contents.problems.append(
            "Weights that torch has packed into opaque objects, as in a quantized LSTM, are not listed. "
            "Save the state_dict and open the file to see them."
        )
    if is_module(source):
        attach_model_config(contents, source)
    return contents


def _absent(location: Location, typed: Any) -> CheckpointError:
    if location.is_remote:
        return CheckpointError(f"{location} was not found. Check the URL, and that you may read it.")
    if os.path.islink(str(location)) and not os.path.exists(str(location)):
        return CheckpointError(f"{location} is a link to a file that does not exist. Download the file again.")
    if os.path.exists(str(location)):
        return CheckpointError(f"{location} is no regular file, so it cannot be read by position. Copy it to a file.")
    advice = "Check the path."
    if location.parent.is_folder():
        names = [entry.name for entry in location.parent.children()]
        advice = next((f"Did you mean {name}?" for name in get_close_matches(location.name, names, 1)), advice)
    elif isinstance(typed, str) and _HUB_NAME.fullmatch(typed) and not file_names.promises_weights(typed):
        advice = f"For a model on the Hugging Face Hub, write hf://{typed}"
    return CheckpointError(f"{location} does not exist: there is no such file or folder. {advice}")
