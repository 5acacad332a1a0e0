"""Options that refuse a wrong value in plain words, and messages that name an option by its control."""

import re
from typing import Any

import traitlets

from ckpt_widgets.core.errors import CheckpointError

# A keyword that a message advises, and what a user of the widgets does in its place.
_CONTROLS = {
    r"Checkpoint\(source, group=\.\.\.\)": "the Group menu",
    r"(?:with )?\bgroup=(?:'[^']*'|\"[^\"]*\"|\.\.\.)?": "with the Group menu",
    r"[Pp]ass overwrite=True": "Press Replace",
    r"\bdtype=['\"](\w+)['\"]": r"Dtype set to \1",
    r"\bmissing=\"skip\"": "“leave them out”",
    r"\bmissing=\"target\"": "“use the target's values”",
    r"\bunexpected=\"(drop|keep)\"": r"“\1 them”",
    r"[Pp]ass (?:adapter_)?scale=": "fill in Scale",
    r"pass adapter_untie=True": "press Untie",
    r"Give (?:it|the scale): Adapter\(source, scale=[^)]*\)": "Fill in Scale",
    r"[Pp]ass experts=": "Fill in Experts.",
    r"Take it with conv\.rules = report\.proposal": "Press “Use its rules” to take it",
    r"[Pp]ass adapter_rules=(?:'[^']*'|\"[^\"]*\")": "Press “Apply the rule”",
}


def name_controls(message: str) -> str:
    """A message that was written for Python, as it should read on a screen."""
    for keyword, control in _CONTROLS.items():
        message = re.sub(keyword, control, message)
    return message


class OptionError(CheckpointError, traitlets.TraitError):
    """A `TraitError` too, which is what traitlets and ipywidgets catch to undo a change."""


class Options(traitlets.HasTraits):
    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except traitlets.TraitError as error:
            if isinstance(error, OptionError) or not self.has_trait(name):
                raise
            raise OptionError(f"{name} cannot be {value!r:.80}. Give {_allowed(self.traits()[name])}.") from None


def _allowed(trait: Any) -> str:
    if isinstance(trait, traitlets.Enum):
        return f"one of {', '.join(map(repr, trait.values or ()))}"
    if not isinstance(trait, traitlets.Int | traitlets.Float):
        kinds = {traitlets.Bool: "True or False", traitlets.Unicode: "text"}
        return kinds.get(type(trait)) or str(trait.info())
    words = "a whole number" if isinstance(trait, traitlets.Int) else "a number"
    for word, limit in (("from", trait.min), ("to", trait.max)):
        if limit is not None and abs(limit) != float("inf"):
            words += f" {word} {limit:g}"
    return f"{words}, or None" if trait.allow_none else words
