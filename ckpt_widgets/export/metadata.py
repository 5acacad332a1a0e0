"""The metadata that an export carries over, and the notes on what it leaves behind."""

from collections.abc import Mapping
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed

_FRAMEWORKS = ("pt", "tf", "flax", "mlx", "np", "paddle")
_OF_THE_OLD_INDEX = ("total_size", "total_parameters")


def carried_metadata(
    source: Checkpoint | None, target: Checkpoint | None, changes: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The source's metadata as plain data, less what no longer holds, with the user's changes."""
    if not isinstance(changes, Mapping | None):
        raise CheckpointError(f"metadata must be a dict of entries to add, not a {type(changes).__name__}.")
    meta = {} if source is None else {name: value for name, value in source.meta.items() if _holds(source, name, value)}
    # "format" tells loaders how the tensors are laid out, which is the target's matter where there is one.
    own = meta.pop("format", None)
    if own not in (None, *_FRAMEWORKS):
        meta.setdefault("source_format", own)
    if (layout := own if target is None else target.meta.get("format")) in _FRAMEWORKS:
        meta["format"] = layout
    for name, value in (changes or {}).items():
        meta[name] = value
        if value is None:
            del meta[name]
    return _plain(meta)


def notes_on_source(source: Checkpoint | None) -> list[str]:
    """What the source has or lacks that the exported files will no longer show."""
    if source is None:
        return []
    groups = source.contents.groups
    others = [f"{name} ({counted(len(groups[name]), 'tensor')})" for name in groups if _is_left_out(source, name)]
    advice = "Open another with Checkpoint(source, group=...) to export it."
    notes = [f"Only the group {source.group} was exported, not {listed(others, 6)}. {advice}"] if others else []
    if problems := source.problems:
        notes.append(f"The source opened with {counted(len(problems), 'problem')}: {listed(problems)}")
    return notes


def _is_left_out(source: Checkpoint, group: str) -> bool:
    return group != source.group and bool(source.contents.groups.get(group))


def _holds(source: Checkpoint, name: str, value: Any) -> bool:
    is_config_file = f"{name}.json" in source.contents.sidecars and value is source.contents.sidecars[f"{name}.json"]
    is_tie = isinstance(value, str) and value in source.records and ("." in str(name) or name in source.records)
    # Ties are stated afresh under their new keys, and an optimizer's settings mean nothing without its state.
    return not (is_config_file or is_tie or name in _OF_THE_OLD_INDEX or _is_left_out(source, name))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
