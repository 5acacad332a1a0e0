"""A config that is being changed, with what was set and what could not be."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from ckpt_widgets.model.config_fit.fields import FieldPath, dotted, is_section

_TYPO = 0.88  # how alike two names are; encoder_layers and decoder_layers reach 0.86


@dataclass(frozen=True)
class Stale:
    """Fields that may no longer describe the weights, and whose right values cannot be derived."""

    fields: tuple[str, ...]
    reason: str


class ConfigEdit:
    REMOVED = object()  # in `changed`

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values: dict[str, Any] = deepcopy(dict(values))
        self.changed: dict[str, Any] = {}  # by dotted name
        self.stale: list[Stale] = []
        self.cautions: list[str] = []  # on what a change means for the other files
        self.typos: dict[str, str] = {}  # the user's new fields that are spelled much like an old one

    def section(self, path: FieldPath) -> Any:
        section = self.values
        for step in path:
            section = section[step]
        return section

    def set(self, path: FieldPath, value: Any) -> None:
        section = self.section(path[:-1])
        if (isinstance(section, dict) and path[-1] not in section) or section[path[-1]] != value:
            section[path[-1]] = self.changed[dotted(path)] = value

    def remove(self, path: FieldPath) -> None:
        del self.section(path[:-1])[path[-1]]
        self.changed[dotted(path)] = self.REMOVED

    def doubt(self, fields: Sequence[str], reason: str) -> None:
        self.stale.append(Stale(tuple(fields), reason))

    def settle(self, name: str) -> None:
        self.stale = [each for each in self.stale if name not in each.fields]

    def override(self, fields: Mapping[str, Any], path: FieldPath = ()) -> None:
        """Set the user's fields. A dotted name, or a dict given for an inner model's config, reaches inside it."""
        for name, value in fields.items():
            section, (first, _, rest) = self.section(path), name.partition(".")
            if rest and isinstance(section.get(first), dict):
                self.override({rest: value}, (*path, first))
            elif isinstance(value, Mapping) and is_section(name, section.get(name)):
                self.override(value, (*path, name))
            else:
                if name not in section and (near := get_close_matches(name, section.keys() - fields, 1, _TYPO)):
                    self.typos[dotted((*path, name))] = near[0]
                section[name] = value
                self.changed.pop(dotted((*path, name)), None)
                self.settle(dotted((*path, name)))
                if name == "id2label" and isinstance(value, Mapping) and "label2id" in section.keys() - fields:
                    numbers = {str(label): int(id) for id, label in value.items() if str(id).isdecimal()}
                    self.set((*path, "label2id"), numbers)
