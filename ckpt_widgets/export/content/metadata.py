"""The metadata that an export carries over."""

from collections.abc import Mapping
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.export.request import Request

_FRAMEWORKS = ("pt", "tf", "flax", "mlx", "np", "paddle")
_OF_THE_OLD_INDEX = ("total_size", "total_parameters")


def stated_elsewhere(source: Checkpoint) -> list[str]:
    """The entries that an export does not copy, as they stand for a file, a group, a tie or the size of the shards."""
    names = []
    for name, value in source.meta.items():
        is_file = source.contents.folder is not None and value is source.contents.sidecars.get(f"{name}.json", ...)
        is_tie = isinstance(value, str) and value in source.records and ("." in str(name) or name in source.records)
        # An optimizer's settings mean nothing without its state.
        is_group = name != source.group and bool(source.contents.groups.get(name))
        if is_file or is_tie or is_group or name in _OF_THE_OLD_INDEX:
            names.append(str(name))
    return names


def carried_metadata(own: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """The source's metadata as plain data, less what no longer holds, with the user's changes."""
    source, meta = request.source, dict(own)
    if source is not None:
        configs = [name for name in meta if meta[name] is source.contents.sidecars.get(f"{name}.json", ...)]
        skipped = {*stated_elsewhere(source), *configs}
        meta = {name: value for name, value in meta.items() if str(name) not in skipped}
    # "format" tells loaders how the tensors are laid out, which is the target's matter where there is one.
    own_format = meta.pop("format", None)
    if own_format not in (None, *_FRAMEWORKS):
        meta.setdefault("source_format", own_format)
    layout = own_format if request.target is None else request.target.meta.get("format")
    if layout in _FRAMEWORKS:
        meta["format"] = layout
    for name, value in (request.metadata or {}).items():
        meta[name] = value
        if value is None:
            del meta[name]
    return _plain(meta)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
