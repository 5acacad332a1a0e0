"""The adapter that comes nearest to the difference between a tuned model and its base."""

import re
from dataclasses import replace
from math import isfinite
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, Tensors
from ckpt_widgets.lora.editing.draft import Draft
from ckpt_widgets.lora.editing.from_updates import Update, draft_for, is_stack, spectra_of, update_of, warn_of_reworked
from ckpt_widgets.lora.editing.low_rank import relative_error
from ckpt_widgets.lora.merging.base import Base
from ckpt_widgets.model.names.adapters import is_numbered_expert
from ckpt_widgets.model.names.kinds import NORMALIZATION, kind_of
from ckpt_widgets.model.names.roles import is_recomputed
from ckpt_widgets.model.names.words import weight_path
from ckpt_widgets.model.templates import split_expert
from ckpt_widgets.model.ties import differ, is_word_embedding


def extracted(base: Checkpoint, tuned: Checkpoint, rank: int) -> tuple[Draft, dict[str, float]]:
    """The draft, and by each module's path the error as a share of its update's norm.

    What changed and can have no factors is held whole: vectors, resized tables, layers that PEFT cannot wrap, and tied
    weights, whose update would reach only one of their layers. Keys are those that the model has in memory.
    """
    before, after = Base(base), Base(tuned)
    _check_comparable(before, after)
    renamed = before.loaded.renamed if before.loaded else {}
    updates: dict[str, Update] = {}
    errors: dict[str, float] = {}
    whole: Tensors = {}
    changed: set[str] = set()
    for stored, new in after.records.items():
        if stored not in before.records or stored in after.implied:
            continue
        old, key = before.records[stored], renamed.get(stored, stored)
        if not _has_factors(stored, before, after):
            whole |= {key: new} if differ(new, old) else {}
            continue
        spectra = spectra_of(new, old, rank, is_stack=is_stack(key, new.shape))
        if not isfinite(squares := sum(spectrum.squares for spectrum in spectra)):
            raise CheckpointError(f"{key} holds NaN or infinity in {base.name} or {tuned.name}. Use a sound step.")
        if squares or is_numbered_expert(key):
            updates[key] = update_of(spectra, new, rank, 1.0, is_stack=is_stack(key, new.shape))
            errors[key] = relative_error(spectra, rank)
        if squares:
            changed.add(split_expert(key)[0])
    # An expert that was never picked keeps a zero update, since PEFT needs a pair for each.
    updates = {key: update for key, update in updates.items() if split_expert(key)[0] in changed}
    if not updates:
        raise CheckpointError(
            f"No matrix of {tuned.name} differs from {base.name}'s, so there is no adapter to extract."
        )
    warn_of_reworked(before.loaded, updates)
    records = {renamed.get(key, key): record for key, record in before.records.items()}
    model = Checkpoint(Contents({MAIN_GROUP: records}, name=base.name, sidecars=base.contents.sidecars))
    draft, keys = draft_for(model, updates, whole, {})
    draft = replace(draft, origin=Contents({}, aliases={new: old for old, new in renamed.items()}))
    return draft, {path: errors[key] for path, key in keys.items()}


def _has_factors(key: str, before: Base, after: Base) -> bool:
    old, new = before.records[key], after.records[key]
    is_matrix = len(new.shape) >= 2 and new.shape == old.shape and new.numel > 0 and is_floating(new.dtype)
    if not is_matrix or len(before.tied(key)) > 1 or kind_of(key, after.records) == NORMALIZATION:
        return False
    if is_stack(key, new.shape) and min(new.shape) > 1:
        return True
    layer = before.loaded.layer_of(key) if before.loaded else None
    # Any other bare parameter, such as a class token or a position table, is not adapted.
    return weight_path(key) != key and (layer is None or _can_be_wrapped(layer, key))


def _can_be_wrapped(layer: Any, key: str) -> bool:
    """Routers and position tables have code of their own, and a model reads the settings of its 1-D convolutions."""
    kinds = [kind.__name__ for kind in type(layer).__mro__]
    if "Linear" in kinds or "Conv1D" in kinds:
        return not re.search("Router|Gat", kinds[0])
    return (kinds[0] == "Conv2d" and layer.groups == 1) or (kinds[0] == "Embedding" and is_word_embedding(key))


def _check_comparable(before: Base, after: Base) -> None:
    for side, other in ((before, after), (after, before)):
        name = side.checkpoint.name
        if refusal := next((each.refusal for each in side.checkpoint.quantized.values() if each.refusal), ""):
            raise CheckpointError(refusal)
        if own := [k for k, r in side.records.items() if k not in other.records and not is_recomputed(k, r.shape)]:
            raise CheckpointError(
                f"No adapter can be extracted: only {name} has {listed(own)}. Give both the same keys first, with "
                "Converter(tuned, base, rules).checkpoint()."
            )
