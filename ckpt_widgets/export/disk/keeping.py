"""Which existing files an export replaces, and which of those hold something that its output does not."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.content.companions import same_bytes
from ckpt_widgets.export.destination import files_listed_in
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Output, Request
from ckpt_widgets.formats.contents import Contents, Tensors, blob_names
from ckpt_widgets.formats.files.location import LocalPath
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.formats.grouping import part_ema
from ckpt_widgets.formats.single_file import index_file
from ckpt_widgets.formats.tree import is_module

_SHORTEST_CHECKPOINT = 8  # bytes: no format fits even its header in fewer
_ROUTINE_FIELDS = {"dtype", "torch_dtype", "transformers_version", "_diffusers_version", "_name_or_path"}


class Replacement:
    """The files of a folder that stand in an output's way, as they are now."""

    def __init__(self, folder: Path, output: Output) -> None:
        self._folder, self._output = folder, output
        self.unchanged = {name for name, blob in output.files.items() if _holds(folder / name, blob)}
        others = sorted({*output.files, *output.obsolete} - self.unchanged)
        self._others = [name for name in others if os.path.lexists(folder / name)]
        self._weights = [name for each in output.weights for name in each.destination.existing_weights()]
        self._dependents = self._other_indexes()
        # Those that a loader looks for first come last.
        self.names = list(dict.fromkeys([*self._others, *self._weights, *self._dependents]))

    def worth_keeping(self, request: Request, ledger: Ledger) -> dict[str, str]:
        """The files that must not be destroyed, each with the reason."""
        reasons = {name: "differed from the new one" for name in self._others if not self._is_superseded(name)}
        reasons |= {name: "does not fit the new weights" for name in reasons if name not in self._output.files}
        own = files_read(request.source.records) if request.source is not None and self._weights else set()
        reduced = files_read(_reduced(request, ledger)) if own else set()
        if request.source is not None and self._weights:
            reduced = reduced.union(*map(files_read, request.source.contents.made_of))
        for name in self._weights:
            is_source = os.path.realpath(self._folder / name) in own
            if not file_names.is_index(name) and (reason := self._loss(name, request, ledger, is_source=is_source)):
                reasons[name] = reason
            elif os.path.realpath(self._folder / name) in reduced:
                reasons[name] = "holds values that the output cannot give back"
        for index, shards in self._dependents.items():
            reasons |= dict.fromkeys(shards, f"is listed in {index}") | {index: "would have mixed old and new weights"}
        for index in filter(file_names.is_index, self._weights):
            if not files_listed_in(self._folder, index).isdisjoint(reasons):
                reasons[index] = "lists the old shards"
        return reasons

    def _other_indexes(self) -> dict[str, list[str]]:
        found = {}
        for subfolder in {os.path.dirname(name) for name in self._weights}:
            for name in filter(file_names.is_index, sorted(os.listdir(self._folder / subfolder))):
                index = f"{subfolder}/{name}".lstrip("/")
                if index not in self._weights and (
                    shards := files_listed_in(self._folder, index).intersection(self._weights)
                ):
                    found[index] = sorted(shards)
        return found

    def _is_superseded(self, name: str) -> bool:
        """Whether a config is the one that the new one was made from, or differs only as the weights do."""
        file, new = self._folder / name, self._output.files.get(name)
        if new is None or name not in self._output.derived:
            return False
        if self._output.rewritten.get(name) and os.path.realpath(self._output.rewritten[name]) == os.path.realpath(
            file
        ):
            return True
        try:
            differing = _differing_fields(read_json(LocalPath(file).blob()), read_json(new))
        except CheckpointError:
            return False
        derived = self._output.derived[name]
        return all(path[-1] in _ROUTINE_FIELDS or _starts_with_any(path, derived) for path in differing)

    def _loss(self, name: str, request: Request, ledger: Ledger, *, is_source: bool) -> str:
        """What a file of weights holds beyond weights that the user has asked to replace."""
        file = self._folder / name
        if not file.exists() or file.stat().st_size < _SHORTEST_CHECKPOINT:
            return ""
        try:
            old = index_file(Probe(LocalPath(file)))
        except CheckpointError:
            return "could not be read"
        if (old.problems and not request.whole) or _holds_code(old):
            return "holds more than plain tensors"
        if groups := self._lost_groups(old, request):
            return f"also holds {listed(groups)}"
        if is_source and request.source is not None:
            lost = {key: request.source.records[key] for key in ledger.tensors.left}
            if os.path.realpath(file) in files_read(lost) or request.source.group not in request.source.contents.groups:
                return "holds tensors that were left behind"
        if entries := self._lost_entries(old, ledger, is_source=is_source) or _beside_weights(old, request):
            return f"also holds {listed(entries)}"
        return ""

    def _lost_groups(self, old: Contents, request: Request) -> list[str]:
        if len(old.groups) == 1 and old.weights.keys() <= request.tensors.keys():
            return []
        part_ema(old)
        groups = [name for name, tensors in old.groups.items() if tensors]
        if request.source is None:
            return groups[1:]
        if request.whole:
            held = {name.rpartition("/")[2] for name in request.source.contents.groups}
            return [name for name in groups[1:] if name not in held]
        return [name for name in groups if name != request.source.group] if len(groups) > 1 else []

    def _lost_entries(self, old: Contents, ledger: Ledger, *, is_source: bool) -> list[str]:
        if is_source:
            return [str(name) for name in old.meta if str(name) in ledger.entries.left]
        tree = old.nesting.tree if old.nesting else None
        held = {str(name) for name in ledger.source.meta} - ledger.entries.left.keys() if ledger.source else set()
        held |= {name for each in self._output.weights for name in each.payloads[0].meta}
        return [str(name) for name in old.meta if isinstance(tree, dict) and name in tree and str(name) not in held]


def _reduced(request: Request, ledger: Ledger) -> Tensors:
    """The source's tensors that reach the output only in part: cut, folded, quantized, or cast down to little."""
    source, conversion = request.source, request.conversion
    if source is None or conversion is None:
        return {}
    keys = {key for key in conversion.transformed if any(op.discards for op in conversion.ops_of(key))}
    keys |= {key for key in conversion.cast if ITEMSIZE[conversion.records[key].dtype] < 2} | ledger.wiped_out
    whole = {each for key, origins in conversion.sources.items() if key not in keys for each in origins}
    parts = {each for key in keys for each in conversion.sources.get(key, (key,))} - whole
    return {key: source.records[key] for key in parts if key in source.records}


def _holds_code(old: Contents) -> bool:
    """A pickled or scripted module comes out as its weights alone."""
    return old.has_code or (old.nesting is not None and is_module(old.nesting.root))


def _beside_weights(old: Contents, request: Request) -> list[str]:
    """The entries around a nested state dict. Only `whole=True` writes them where their readers look."""
    tree = old.nesting.tree if old.nesting and not request.whole and not request.nest else None
    if not isinstance(tree, dict) or old.nesting is None or old.nesting.state_dict(old.weights) in (None, tree):
        return []
    return [str(name) for name in old.meta if name in tree]


def files_read(tensors: Tensors) -> set[str]:
    return set(map(os.path.realpath, blob_names(tensors)))


def _holds(file: Path, blob: Blob) -> bool:
    if not file.is_file() or file.stat().st_size != blob.size:
        return False
    if blob.stamp is not None and os.path.realpath(blob.name) == os.path.realpath(file):
        return True
    return same_bytes(LocalPath(file).blob(), blob)


def _differing_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for name in old.keys() | new.keys():
        ours, theirs = old.get(name), new.get(name)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from ((name, *path) for path in _differing_fields(ours, theirs))
        elif name in old and json.dumps(ours) != json.dumps(theirs):
            yield (name,)


def _starts_with_any(path: tuple[str, ...], fields: set[str]) -> bool:
    return any(".".join(path[:length]) in fields for length in range(1, len(path) + 1))
