"""From the tensors to the content of each file, refusing what the format cannot hold."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.metadata import carried_metadata, notes_on_source
from ckpt_widgets.export.shards import deal, parse_size
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.writer import Payload, Writer
from ckpt_widgets.model.kinds import EMBEDDING, kind_of
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.ties import shared_storage


def plan_payloads(
    tensors: Tensors,
    destination: Destination,
    *,
    source: Checkpoint | None,
    target: Checkpoint | None,
    aliases: Mapping[str, str],
    nest: tuple[str, ...],
    max_shard_size: int | str | None,
    ties: str,
    metadata: Mapping[str, Any] | None,
) -> tuple[list[Payload], list[str]]:
    """The content of each file, and notes for the report."""
    writer = destination.writer
    _check_options(destination, nest, max_shard_size, ties)
    _check_tensors(tensors, destination)
    tensors = _as_the_target_has_them(tensors, target)
    tied = _ties_to_embeddings(tensors)
    implied = {key: tied.get(first, first) for key, first in aliases.items() if key not in tensors and first in tensors}
    meta = carried_metadata(source, target, metadata)
    notes = notes_on_source(source) + _notes_on_format(tensors, writer, meta, tied, ties)
    if ties == "once" and not writer.keeps_ties:
        tensors = {key: record for key, record in tensors.items() if key not in tied}
    shards = [tensors]
    if max_shard_size is not None:
        shared = tied if writer.keeps_ties else {}
        # Loaders rebuild a quantized weight from one shard at a time.
        bound = bind_quantized(tensors, {})
        owners = {helper: shared.get(key, key) for key, weight in bound.items() for helper in weight.helpers.values()}
        goes_with = {key: owners.get(first, first) for key, first in shared.items()}
        shards = deal(tensors, parse_size(max_shard_size), goes_with=goes_with | owners, weightless=shared)
    # Each tie is stated as safetensors' own `save_model` states it, in the file that holds the first key.
    stated = implied if writer.keeps_ties else implied | tied
    home = {key: number for number, shard in enumerate(shards) for key in shard} if stated else {}
    metas = [dict(meta) for _ in shards]
    for key, first in stated.items():
        metas[home[first]].setdefault(key, first)
    return [
        Payload(shard, own if writer.keeps_meta else {}, nest, shared_storage(shard) if writer.keeps_ties else {})
        for shard, own in zip(shards, metas, strict=True)
    ], notes


def _check_options(destination: Destination, nest: tuple[str, ...], max_shard_size: object, ties: str) -> None:
    writer = destination.writer
    if ties not in ("copy", "once"):
        raise CheckpointError(f"ties={ties!r} is neither 'copy' (a tensor under each key) nor 'once'.")
    if max_shard_size is not None and not writer.shards:
        raise CheckpointError(
            f"{destination.path} cannot be sharded, as nothing loads {writer.name} shards. "
            "Leave max_shard_size out, or export to safetensors."
        )
    if nest and (not writer.nests or max_shard_size is not None):
        raise CheckpointError(f"{destination.path} cannot hold nested dicts. Export to a single torch or Paddle file.")


def _check_tensors(tensors: Tensors, destination: Destination) -> None:
    writer = destination.writer
    if not tensors:
        raise CheckpointError(f"There is no tensor to export to {destination.path}. Check the rules and the source.")
    if valueless := [key for key, record in tensors.items() if record.blob is None and record.numel]:
        raise CheckpointError(
            f"{destination.path} cannot be written: {listed(valueless)} came from the meta device and has no values. "
            "Use a model or a file that holds the weights."
        )
    if unfit := [f"{key} ({record.dtype})" for key, record in tensors.items() if record.dtype not in writer.dtypes]:
        raise CheckpointError(
            f"{destination.path} cannot be written: {writer.name} has no dtype for {listed(unfit)}. "
            "Cast or drop those, or export to .pt, which holds every dtype."
        )


def _as_the_target_has_them(tensors: Tensors, target: Checkpoint | None) -> Tensors:
    """Paddle's files name each parameter, and a mixed file sorts them by framework."""
    models = {} if target is None else target.records
    if not any(record.backend == "paddle" for record in models.values()):
        return tensors
    return {
        key: replace(record, backend=model.backend, native_name=model.native_name)
        if (model := models.get(key))
        else record
        for key, record in tensors.items()
    }


def _ties_to_embeddings(tensors: Tensors) -> dict[str, str]:
    """Each tied key and the one that stands for it: an embedding if there is one, as models tie their heads to it."""
    classes: dict[str, list[str]] = {}
    for key, first in shared_storage(tensors).items():
        classes.setdefault(first, [first]).append(key)
    ties: dict[str, str] = {}
    for keys in classes.values():
        kept = next((key for key in keys if kind_of(key, tensors) == EMBEDDING), keys[0])
        ties |= {key: kept for key in keys if key != kept}
    return ties


def _notes_on_format(
    tensors: Tensors, writer: Writer, meta: Mapping[str, Any], tied: Mapping[str, str], ties: str
) -> list[str]:
    notes = []
    if tied and not writer.keeps_ties:
        pairs = listed(f"{key} = {first}" for key, first in tied.items())
        outcome = "each key has its own copy" if ties == "copy" else "only the key on the right was written"
        notes.append(f"{writer.name} cannot share storage, so {outcome}: {pairs}.")
    if not writer.keeps_meta and (lost := [name for name in meta if name != "format"]):
        notes.append(f"{writer.name} holds no metadata, so {listed(lost, 6)} was left out.")
    if encoded := [record.encoding.name for record in tensors.values() if record.encoding]:
        stored_as = listed(dict.fromkeys(encoded))
        notes.append(f"{counted(len(encoded), 'tensor')} stored as {stored_as} became plain, dense values.")
    return notes
