"""From one model's tensors to the content of each of its files, refusing what the format cannot hold."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.export.content.entries import carried_state
from ckpt_widgets.export.content.metadata import carried_metadata
from ckpt_widgets.export.content.shards import deal, parse_size
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.export.ledger import MOST_NAMED, Ledger
from ckpt_widgets.export.request import Request, WeightFiles
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.writer import Payload, Writer
from ckpt_widgets.model.names.kinds import EMBEDDING, kind_of
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.ties import shared_storage


def plan_weights(
    tensors: Tensors, own_meta: Mapping[str, Any], request: Request, destination: Destination, ledger: Ledger
) -> WeightFiles:
    """`own_meta` is the source's metadata for these tensors."""
    writer = destination.writer
    check_tensors(tensors, destination)
    for note in destination.check_rivals():
        ledger.note(note)
    tensors = _as_the_target_has_them(tensors, request.target)
    tied = _ties_to_embeddings(tensors)
    _note_format(tensors, writer, tied, request.ties, ledger)
    aliases = request.aliases.items()
    stated = {key: tied.get(first, first) for key, first in aliases if key not in tensors and first in tensors}
    if not writer.keeps_ties:
        stated |= tied
        if request.ties == "once":
            tensors = {key: record for key, record in tensors.items() if key not in tied}
    shards = _shards(tensors, tied if writer.keeps_ties else {}, request.max_shard_size)
    state = carried_state(request, writer, ledger, is_sharded=len(shards) > 1)
    apart = {*state.origins.values(), *state.objects}
    meta = carried_metadata({name: value for name, value in own_meta.items() if name not in apart}, request)
    _enter_metadata(meta, request, writer, ledger)
    nest, payloads = request.nest or _flax_collection(request, writer), []
    for shard in shards:
        # Each tie is stated as safetensors' own `save_model` states it, in the file that holds the first key.
        ties = {key: first for key, first in stated.items() if first in shard and key not in meta}
        shared = shared_storage(shard) if writer.keeps_ties else {}
        tree = state.state_dict(shard) if state.versions or state.entries else None
        payloads.append(Payload(shard, meta | ties if writer.keeps_meta else {}, nest, shared, tree))
    return WeightFiles(destination, payloads)


def _flax_collection(request: Request, writer: Writer) -> tuple[str, ...]:
    """Linen's variables open on their `params`, and must go back into it."""
    model = request.source if request.target is None else request.target
    if writer.name != "flax" or model is None or model.group != "params":
        return ()
    return () if all(key.startswith("params.") for key in request.tensors) else ("params",)


def _shards(tensors: Tensors, shared: Mapping[str, str], max_shard_size: int | str | None) -> list[Tensors]:
    if max_shard_size is None:
        return [tensors]
    # Loaders rebuild a quantized weight from one shard at a time.
    bound = bind_quantized(tensors, {})
    owners = {helper: shared.get(key, key) for key, weight in bound.items() for helper in weight.helpers.values()}
    goes_with = {key: owners.get(first, first) for key, first in shared.items()}
    return deal(tensors, parse_size(max_shard_size), goes_with=goes_with | owners, weightless=shared)


def _enter_metadata(meta: Mapping[str, Any], request: Request, writer: Writer, ledger: Ledger) -> None:
    changes = request.metadata or {}
    ledger.entries.carry(["format", *map(str, changes)])
    names = [name for name in meta if name != "format"]
    if not writer.keeps_meta:
        if names:
            ledger.entries.leave(names, f"{writer.name} holds no metadata")
        return
    ledger.entries.carry(names)
    if carried := [name for name in names if name not in changes]:
        ledger.note(
            f"The source's metadata went along: {listed(carried, MOST_NAMED)}. "
            f'If an entry is private, remove it with metadata={{"{carried[0]}": None}}.'
        )


def check_tensors(tensors: Tensors, destination: Destination) -> None:
    writer = destination.writer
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


def _note_format(tensors: Tensors, writer: Writer, tied: Mapping[str, str], ties: str, ledger: Ledger) -> None:
    if tied and not writer.keeps_ties:
        pairs = listed(f"{key} = {first}" for key, first in tied.items())
        outcome = "each key has its own copy" if ties == "copy" else "only the key on the right was written"
        ledger.note(f"{writer.name} cannot share storage, so {outcome}: {pairs}.")
    if encoded := [record.encoding.name for record in tensors.values() if record.encoding]:
        stored_as = listed(dict.fromkeys(encoded))
        ledger.note(f"{counted(len(encoded), 'tensor')} stored as {stored_as} became plain, dense values.")
