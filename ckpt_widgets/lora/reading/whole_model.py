"""The state_dict of a model with an adapter in it, as its two halves."""

from dataclasses import replace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.lora.reading.config import read_config
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE, CONFIG_FILE
from ckpt_widgets.model.names.adapters import SAVED_COPY, find_pairs, find_variants, unwrap


def holds_base(checkpoint: Checkpoint) -> bool:
    """A saved adapter may hold a base_layer too, but only the model's own keys keep the adapter's name."""
    has_base_layer = any(".base_layer." in key for key in checkpoint.records)
    return has_base_layer and any(each.adapter for each in (*find_pairs(checkpoint), *find_variants(checkpoint)))


def adapter_half(checkpoint: Checkpoint) -> Checkpoint:
    own, trains_biases = _adapter_keys(checkpoint), read_config(checkpoint).values.get("bias") not in (None, "none")
    records = checkpoint.records.items()
    return _with(
        checkpoint, {k: r for k, r in records if k in own or (trains_biases and k.endswith(".bias"))}, CONFIG_FILE
    )


def base_half(checkpoint: Checkpoint) -> Checkpoint:
    """Under the keys that the model had before PEFT wrapped it."""
    own = _adapter_keys(checkpoint)
    records = {
        key.replace(".original_module", ""): record for key, record in checkpoint.records.items() if key not in own
    }
    return _with(checkpoint, {unwrap(key)[0]: record for key, record in records.items()}, ADAPTER_CONFIG_FILE)


def _adapter_keys(checkpoint: Checkpoint) -> set[str]:
    keys = {key for each in (*find_pairs(checkpoint), *find_variants(checkpoint)) for key in each.keys.values()}
    return keys | set(filter(SAVED_COPY.search, checkpoint))


def _with(checkpoint: Checkpoint, records: Tensors, other_config: str) -> Checkpoint:
    contents = checkpoint.contents
    sidecars = {name: values for name, values in contents.sidecars.items() if name != other_config}
    meta = {name: value for name, value in contents.meta.items() if f"{name}.json" != other_config}
    # Its own stamp, or it would compare equal to the whole.
    return Checkpoint(
        replace(contents, groups={checkpoint.group: records}, sidecars=sidecars, meta=meta, stamps=[object()])
    )
