"""The folder around a model's weights, and what a kind of folder asks of an export."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.model.config import CONFIG_FILE


class ModelFolder:
    """`settings` are configs held in memory, by file name. A live model has only those, and they outrank the files."""

    def __init__(self, place: Location | None, settings: Mapping[str, dict[str, Any]] | None = None) -> None:
        self.place, self.settings = place, dict(settings or {})

    @cached_property
    def entries(self) -> dict[str, Location]:
        children = [] if self.place is None else self.place.children()
        return {child.name: child for child in sorted(children, key=lambda child: child.name)}

    def __contains__(self, name: str) -> bool:
        return name in self.settings or name in self.entries

    def subfolder(self, name: str) -> "ModelFolder":
        entry = self.entries.get(name)
        return ModelFolder(entry if entry is not None and entry.is_folder() else None)

    def without(self, name: str) -> "ModelFolder":
        rest = ModelFolder(self.place, {other: values for other, values in self.settings.items() if other != name})
        rest.entries = {other: entry for other, entry in self.entries.items() if other != name}
        return rest

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the file is absent or is no JSON object."""
        if name in self.settings:
            return self.settings[name]
        try:
            return read_json(self.entries[name].blob()) if name in self.entries else {}
        except CheckpointError:
            return {}


def _none(folder: ModelFolder) -> list[str]:
    return []


@dataclass(frozen=True)
class FolderKind:
    library: str
    recognizes: Callable[[ModelFolder], bool]
    config_file: str = CONFIG_FILE
    stem: str = ""  # what the library calls its weights, if not the format's default
    loads_shards: bool = True
    states_dtype: bool = False  # its loader takes the dtype from the config
    parts: Callable[[ModelFolder], list[str]] = _none  # subfolders that each hold the keys with their name as prefix
    modules: Callable[[ModelFolder], list[str]] = _none  # subfolders that it needs whole, their weights included
