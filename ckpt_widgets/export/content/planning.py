"""From a request to the content of every file, with the ledger told of all that goes along."""

import json
from collections.abc import Mapping
from dataclasses import replace

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.content import dequantized
from ckpt_widgets.export.content.companions import enter_files, is_one_file, open_side
from ckpt_widgets.export.content.folder import FolderPlanner
from ckpt_widgets.export.content.metadata import stated_elsewhere
from ckpt_widgets.export.content.payloads import check_tensors, plan_weights
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.ledger import Ledger
from ckpt_widgets.export.request import Output, Request
from ckpt_widgets.export.whole.files import WholeCheckpoint
from ckpt_widgets.model.quantization.plain import plain_metadata
from ckpt_widgets.model.quantization.writing.config import quantization_config


def plan_output(request: Request, destination: Destination, ledger: Ledger) -> Output:
    _check_options(request, destination)
    _enter_tensors(request, ledger)
    source, tensors = request.source, request.tensors
    if is_dequantized := dequantized.is_dequantized(request):
        tensors = dequantized.without_markers(tensors, request, ledger)
        request = _without_quantization_metadata(request, ledger)
    whole = WholeCheckpoint(request, source, ledger) if request.whole and source is not None else None
    if destination.is_folder and not (whole and whole.is_nested):
        output = FolderPlanner(request, destination, ledger, is_dequantized=is_dequantized).plan(tensors)
        if whole:
            whole.rewrite_run_files(output, destination)
        return output
    if request.has_ops and quantization_config(tensors):
        ledger.note("A file does not say how its weights were quantized. For transformers, export a model's folder.")
    if source is not None and not is_one_file(source):
        side = open_side("source", source, destination.path)
        enter_files(side, ledger)
        ledger.files.leave(side.listing.files, "only a folder takes them")
    if whole and whole.is_nested:
        check_tensors(tensors, destination)
        return Output([whole.as_file(destination)])
    if whole and (others := list(ledger.groups.left)):
        raise CheckpointError(
            f"{destination.path} is one file, and cannot hold the run's {listed(others)} too. Export to a folder."
        )
    return Output([plan_weights(tensors, source.meta if source else {}, request, destination, ledger)])


def _check_options(request: Request, destination: Destination) -> None:
    writer = destination.writer
    if not request.tensors:
        raise CheckpointError(f"There is no tensor to export to {destination.path}. Check the rules and the source.")
    if request.ties not in ("copy", "once"):
        raise CheckpointError(f"ties={request.ties!r} is neither 'copy' (a tensor under each key) nor 'once'.")
    if request.max_shard_size is not None and not writer.shards:
        raise CheckpointError(
            f"{destination.path} cannot be sharded, as nothing loads {writer.name} shards. "
            "Leave max_shard_size out, or export to safetensors."
        )
    if request.nest and (not writer.nests or request.max_shard_size is not None):
        raise CheckpointError(f"{destination.path} cannot hold nested dicts. Export to a single torch or Paddle file.")
    if not isinstance(request.metadata, Mapping | None):
        raise CheckpointError(f"metadata must be a dict of entries to add, not a {type(request.metadata).__name__}.")
    if request.config is not None:
        _check_config(request.config, destination)


def _check_config(config: object, destination: Destination) -> None:
    if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
        raise CheckpointError(
            f'config must be a dict of fields to set, as in {{"vocab_size": 70}}, not {config!r:.80}.'
        )
    if config and not destination.is_folder:
        raise CheckpointError(f"{destination.path} is a file, and has no config to set. Export to a folder.")
    try:
        json.dumps(dict(config))
    except (TypeError, ValueError) as error:
        raise CheckpointError(
            f"config holds a value that JSON cannot ({error}). Use numbers, text and lists."
        ) from error


def _enter_tensors(request: Request, ledger: Ledger) -> None:
    if (source := request.source) is None:
        return
    ledger.entries.carry(stated_elsewhere(source))
    if request.conversion is None:
        ledger.tensors.carry(source.records)
        return
    ledger.tensors.carry(key for keys in request.conversion.sources.values() for key in keys)
    if skipped := request.conversion.skipped:
        ledger.note(f'The target\'s {listed(skipped, 20)} is not in the output, as missing="skip" allows.')


def _without_quantization_metadata(request: Request, ledger: Ledger) -> Request:
    meta = request.source.meta if request.source else {}
    plain = plain_metadata(meta)
    if not (markers := [name for name in meta if name not in plain]):
        return request
    ledger.note(f"No weight is quantized any more, so the metadata lost {listed(markers)}.")
    return replace(request, metadata={**dict.fromkeys(markers), **(request.metadata or {})})
