"""The files of a training checkpoint, each rewritten in its own nesting."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Output, Request, WeightFiles
from ckpt_widgets.export.whole import copies
from ckpt_widgets.export.whole.changes import Changes
from ckpt_widgets.export.whole.moments import OptimizerRewrite
from ckpt_widgets.export.whole.order import Orders
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.nesting import Path
from ckpt_widgets.formats.opening import open_source
from ckpt_widgets.formats.writers import safetensors, torch
from ckpt_widgets.formats.writers.writer import Payload
from ckpt_widgets.model.optimizer import find_optimizers
from ckpt_widgets.model.saved_state import replace_tensors
from ckpt_widgets.model.ties import shared_storage

_FOLLOWS_THE_WEIGHTS = re.compile(r"ema|swa|shadow|master|averag|optim|exp_avg|moment|fp32", re.IGNORECASE)
_RANDOM_STATE = re.compile(r"rng|random", re.IGNORECASE)
_TORCH_FORMATS = ("torch", "torch legacy")


class WholeCheckpoint:
    def __init__(self, request: Request, source: Checkpoint, ledger: Ledger) -> None:
        self._request, self._source, self._ledger = request, source, ledger
        self._changes = Changes(request, source)
        self._orders = Orders(self._changes)
        if request.adapter is not None:
            raise self._changes.refusal("an adapter was merged in, and the optimizer's state is that of the base")

    @property
    def own_groups(self) -> list[str]:
        """The groups in the same file, or the same live object, as the weights."""
        contents = self._source.contents
        files = {record.blob.name for record in self._source.records.values() if record.blob}
        return [
            name
            for name, tensors in contents.groups.items()
            if not contents.files or any(record.blob and record.blob.name in files for record in tensors.values())
        ]

    @property
    def is_nested(self) -> bool:
        """Whether the weights' own file is more than a state dict."""
        nesting, weights = self._source.contents.nesting, self._source.records
        if len(self.own_groups) > 1 or self._source.group not in self._source.contents.groups:
            return True
        return nesting is not None and nesting.state_dict(weights, self._source.group) is not nesting.tree

    def as_file(self, destination: Destination) -> WeightFiles:
        source, changes = self._source, self._changes
        nesting = source.contents.nesting
        formats = {entry.format for entry in source.contents.files if entry.tensors}
        if nesting is None or (formats and formats.isdisjoint(_TORCH_FORMATS)):
            raise changes.refusal("only what torch.save wrote has a nesting that can be written back")
        if destination.is_folder or not destination.writer.keeps_trees or self._request.max_shard_size is not None:
            raise changes.refusal("only a single torch file can hold its nesting", "Export to a .pt or a .ckpt file.")
        for group in dict.fromkeys([source.group, *self.own_groups]):
            tensors = source.contents.groups.get(group, source.records)
            inside = tensors.keys() - nesting.paths(tensors, group).keys()
            is_model = group == source.group or any(key.endswith("weight") for key in inside)
            if inside and (is_model or (_FOLLOWS_THE_WEIGHTS.search(group) and not changes.is_nothing)):
                raise changes.refusal(f"{group} is a pickled object, and no state dict", "Save its state_dict().")
        tree = _copied(nesting.tree)
        self._rewrite(tree, source.name, copies.own_copy(nesting.paths(source.records, source.group)))
        for name, value in (self._request.metadata or {}).items() if isinstance(tree, dict) else ():
            tree[name] = value
            if value is None:
                del tree[name]
        self._ledger.groups.carry(self.own_groups)
        self._ledger.entries.carry(str(name) for name in source.meta if not isinstance(tree, dict) or name in tree)
        self._ledger.entries.carry(map(str, self._request.metadata or ()))
        return WeightFiles(destination, [_torch_payload(tree)])

    def rewrite_run_files(self, output: Output, destination: Destination) -> None:
        """The optimizer and the EMA of a folder were gathered as they are. Those that the rules touch are replaced."""
        for name, blob in list(output.files.items()):
            if self._changes.is_nothing or not file_names.promises_weights(name) or not blob.name:
                continue
            try:
                contents = open_source(blob.name, keep_ema=True)
            except CheckpointError as error:
                if file_names.is_training_state(name):
                    raise self._changes.refusal(f"{name} did not open ({error})") from error
                continue
            before = _tree_of(contents)
            tree = _copied(before)
            self._rewrite(tree, name, None)
            if tree != before:
                del output.files[name]
                output.weights.insert(0, self._run_file(name, tree, contents, destination))

    def _run_file(self, name: str, tree: Any, contents: Contents, destination: Destination) -> WeightFiles:
        format = contents.files[0].format
        if format in _TORCH_FORMATS:
            writer, payload = torch.WRITER, _torch_payload(tree)
        elif format == "safetensors":
            writer, payload = safetensors.WRITER, Payload(tree, contents.meta)
        else:
            raise self._changes.refusal(f"{name} must follow the weights, and {format} files cannot be rewritten")
        return WeightFiles(replace(destination, stem=name, suffix="", writer=writer, is_set=False), [payload])

    def _rewrite(self, tree: Any, file: str, own: copies.Copy | None) -> None:
        changes = self._changes
        optimizers = dict(find_optimizers(tree))
        taken = set(own.paths.values()) if own else set()
        leaves = {
            path: record
            for path, record in copies.leaves_of(tree)
            if path not in taken and not any(path[: len(place)] == place for place in optimizers)
        }
        found = [] if changes.is_nothing else copies.find_copies(leaves, self._source.records)
        mirrored = {path for copy in found for path in copy.paths.values()}
        self._check_strays({path: record for path, record in leaves.items() if path not in mirrored}, file)
        for place, saved in optimizers.items() if self._needs_optimizers(optimizers) else ():
            rewrite = OptimizerRewrite(saved, copies.dotted(place) or file, changes, self._orders)
            if trained := {copies.dotted(path) for path in mirrored}.intersection(rewrite.stated.values()):
                raise changes.refusal(f"{listed(sorted(trained))} has the weights' keys, but is trained on its own")
            copies.node_at(tree, place).update(rewrite.result())
            if not any("param_names" in group for group in saved["param_groups"]):
                self._ledger.note(
                    f"The optimizer in {file} records no names, so its parameters were taken to be in the model's "
                    "order, as model.parameters() gives them."
                )
        converted = [copies.converted_copy(tree, copy, changes) for copy in found]
        for copy, tensors in [*([(own, changes.tensors)] if own else []), *zip(found, converted, strict=True)]:
            copies.replace_copy(tree, copy, self._orders.in_new_order(tensors), changes)
        if found:
            self._ledger.note(
                f"The rules were also applied to {listed(f'{each.prefix}*' for each in found)} of {file}."
            )
        if optimizers and changes.altered and self._orders.of_target is None:
            self._ledger.note(
                "With no target model, each new parameter took the optimizer's place of the first that it is made of."
            )

    def _needs_optimizers(self, optimizers: Mapping[Path, Any]) -> bool:
        if not optimizers:
            return False
        return not self._changes.is_nothing or (self._request.target is not None and self._orders.may_have_changed)

    def _check_strays(self, strays: Mapping[Path, TensorRecord], file: str) -> None:
        """A tensor that follows some weight by position or by another name would no longer fit it."""
        changes = self._changes
        shapes = {changes.source.records[key].shape for key in changes.altered}
        is_affected = bool(changes.altered) or (
            bool(strays) and not changes.is_nothing and self._orders.may_have_changed
        )
        named = {copies.dotted(path): record for path, record in strays.items() if record.numel > 1 and is_affected}
        prefix = file if "/" not in file else ""
        if followers := [
            name for name in named if _FOLLOWS_THE_WEIGHTS.search(f"{prefix} {name}") and not _RANDOM_STATE.search(name)
        ]:
            raise changes.refusal(f"{listed(followers)} of {file} follows the weights, but which of them is unknown")
        if alike := [name for name, record in named.items() if record.shape in shapes]:
            self._ledger.warn(
                f"{listed(alike)} of {file} has the shape of a weight that changed, and was kept as it is."
            )


def _tree_of(contents: Contents) -> Any:
    if contents.nesting is not None:
        return contents.nesting.tree
    return {key: record for tensors in contents.groups.values() for key, record in tensors.items()}


def _copied(tree: Any) -> Any:
    return replace_tensors(tree, "", lambda _, record: record)


def _torch_payload(tree: Any) -> Payload:
    """Arrays of numpy, such as its random state, stay arrays."""
    tree = replace_tensors(tree, "", lambda _, record: read_array(record) if record.backend == "numpy" else record)
    tensors = {copies.dotted(path): record for path, record in copies.leaves_of(tree)}
    return Payload(tensors, shared=shared_storage(tensors), tree=tree)
