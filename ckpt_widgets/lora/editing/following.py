"""An adapter's config, after rules have changed its keys."""

import os
from dataclasses import replace

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.destination import find_destination
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.lora.editing.draft import config_for, header_entry
from ckpt_widgets.lora.reading.adapter import read_adapter
from ckpt_widgets.lora.reading.config import HEADER_ENTRY
from ckpt_widgets.lora.reading.modules import Module
from ckpt_widgets.lora.reading.whole_model import holds_base
from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE
from ckpt_widgets.model.names.adapters import find_pairs, key_in_base
from ckpt_widgets.plan.conversion import Conversion

_ADVICE = (
    "Rules on an adapter treat its factors as loose tensors. Use Adapter(adapter).through(Converter(base, rules=...))."
)


def with_adapter_config(conversion: Conversion, destination: str | os.PathLike[str] | None = None) -> Conversion:
    """The conversion, from a source whose config and metadata speak of the new keys.

    Refuses rules that leave a pair with no meaning.
    """
    source = conversion.source
    before = read_adapter(source)
    if before.variants or before.config.changes_formula or holds_base(source):
        return conversion
    by_key = {key: module for module in before.modules for role, key in module.keys.items() if role in ("A", "B")}
    modules = [_followed(conversion, pair.path, pair.keys, by_key) for pair in find_pairs(conversion.records)]
    if not before.config.is_peft or not modules or None in modules:
        return conversion
    kept, settings = list(filter(None, modules)), dict(before.config.values)
    contents = source.contents
    meta, sidecars = dict(contents.meta), dict(contents.sidecars)
    is_changed = [(each.path, each.rank) for each in kept] != [(each.path, each.rank) for each in before.modules]
    if settings.get("modules_to_save") and (
        moved := _saved_modules(conversion, before.config.names("modules_to_save"))
    ):
        settings["modules_to_save"], is_changed = moved, True
    if ADAPTER_CONFIG_FILE in sidecars and (is_changed or before.is_scale_given):
        sidecars[ADAPTER_CONFIG_FILE] = config_for(kept, settings)
        meta.pop("adapter_config", None)
    as_one_file = destination is not None and not find_destination(destination, None, sharded=False).is_folder
    if (is_changed and HEADER_ENTRY in meta) or (as_one_file and HEADER_ENTRY not in meta):
        meta |= header_entry(kept, settings)
    return replace(conversion, source=Checkpoint(replace(contents, meta=meta, sidecars=sidecars), source.group))


def _followed(conversion: Conversion, path: str, keys: dict[str, str], by_key: dict[str, Module]) -> Module | None:
    """The pair under its new path, with the scale that it had. None where it is not made of the source's pairs."""
    name = conversion.source.name
    sources = [key for role in "AB" if role in keys for key in conversion.sources.get(keys[role], ())]
    formers = [by_key[key] for key in sources if key in by_key]
    if not formers or any(module.problem for module in formers):
        return None
    module = replace(formers[0], path=path, keys=keys)
    is_one_pair = keys.keys() >= {"A", "B"} and len(sources) == 2 and formers[0] is formers[-1]
    if is_one_pair and all(_keeps_size(conversion, keys[role]) for role in "AB"):
        return module
    records = {key: conversion.records[key] for key in keys.values()}
    (read,) = read_adapter(Checkpoint(Contents({MAIN_GROUP: records}))).modules
    if read.problem and len(sources) > 1:
        raise CheckpointError(f"The rules break a pair of {name}: {read.problem}. {_ADVICE}")
    if len({each.scale for each in formers}) > 1:
        raise CheckpointError(f"The rules join pairs of {name} whose scales differ: {listed(sources)}. {_ADVICE}")
    return replace(module, rank=read.rank if module.count == 1 else module.rank)


def _keeps_size(conversion: Conversion, key: str) -> bool:
    return conversion.records[key].numel == conversion.source.records[conversion.sources[key][0]].numel


def _saved_modules(conversion: Conversion, names: list[str]) -> list[str]:
    """The modules that hold the saved tensors now, if any of those was renamed."""
    moves = {
        key_in_base(key): key_in_base(sources[0])
        for key, sources in conversion.sources.items()
        if sources and any(f"{name}." in sources[0] for name in names)
    }
    is_renamed = any(new != old for new, old in moves.items())
    return list(dict.fromkeys(key.rpartition(".")[0] for key in moves)) if is_renamed else []
