"""The places that a picker may list and open."""

import os
import re
import sys
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.formats.files.location import LocalPath, Location
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.tree import is_module

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")
_SAMPLED_VALUES = 20


class ConfinedPath(LocalPath):
    """A path from which no link and no `..` leads out of `root`. What lies outside seems not to exist."""

    def __init__(self, path: str | os.PathLike[str], root: Path) -> None:
        super().__init__(path)
        self.root = root

    @property
    def is_inside(self) -> bool:
        return Path(os.path.realpath(self.path)).is_relative_to(self.root)

    @property
    def parent(self) -> Location:
        return ConfinedPath(str(super().parent), self.root)

    def child(self, relative: str) -> Location:
        return ConfinedPath(str(super().child(relative)), self.root)

    def children(self) -> list[Location]:
        self.check()
        entries = (ConfinedPath(str(entry), self.root) for entry in super().children())
        return [entry for entry in entries if entry.is_inside]

    def is_file(self) -> bool:
        return self.is_inside and super().is_file()

    def is_folder(self) -> bool:
        return self.is_inside and super().is_folder()

    def blob(self) -> Blob:
        self.check()
        return super().blob()

    def check(self) -> None:
        if not self.is_inside:
            raise _outside(self.path, self.root)


class Places:
    """With a `root`, only the files in that folder. Without one, whatever the kernel can reach."""

    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = None if root is None else Path(os.path.realpath(root))

    def local(self, typed: str, folder: str) -> LocalPath:
        """A path as it was typed or pasted, which may be relative to `folder`."""
        if "\0" in typed:
            raise CheckpointError(f"{typed!r:.60} is no path.")
        if not os.path.lexists(os.path.join(folder, typed)):
            typed = os.path.expanduser(typed.strip().strip("\"'"))
        path = os.path.abspath(os.path.join(folder, typed))
        if self.root is None:
            return LocalPath(path)
        confined = ConfinedPath(path, self.root)
        confined.check()
        return confined

    def source(self, typed: str, folder: str) -> Location | str:
        """What to open for a path, a URL or a name on the Hub. A file of that name comes before the Hub."""
        text = typed.strip().strip("\"'")
        if not text:
            raise CheckpointError("Type a path first, or pick a file from the list.")
        if "://" in text:
            if self.root:
                raise _outside(text, self.root)
            return text
        is_local = os.path.lexists(os.path.join(folder, text.partition("/")[0])) or file_names.promises_weights(text)
        if not self.root and not is_local and _HUB_NAME.fullmatch(text):
            return f"hf://{text}"
        return self.local(typed, folder)

    def models(self) -> dict[str, Any]:
        """The notebook's variables that hold a model, a checkpoint or a state_dict."""
        variables = {} if self.root else dict(vars(sys.modules["__main__"]))
        return {name: value for name, value in variables.items() if not name.startswith("_") and _holds_tensors(value)}


def list_folder(folder: Location) -> list[Location]:
    """Its folders, then the files that may be checkpoints, each in natural order."""
    if not folder.is_folder():
        raise CheckpointError(f"{folder} is no folder. Check the path.")
    entries = [entry for entry in folder.children() if not entry.name.startswith((".", "__"))]
    entries.sort(key=lambda entry: natural_order(entry.name.lower()))
    named = [entry for entry in entries if file_names.may_hold_weights(entry.name) or file_names.is_index(entry.name)]
    return [entry for entry in entries if entry.is_folder()] + [entry for entry in named if entry.is_file()]


def _holds_tensors(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Checkpoint):
        return True
    if isinstance(value, dict) and depth < 2:
        return any(
            _is_tensor(item) or _holds_tensors(item, depth + 1) for item in islice(value.values(), _SAMPLED_VALUES)
        )
    # The class is asked first, since a lazy object may do work for any attribute that it is asked for.
    return hasattr(type(value), "state_dict") and is_module(value)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(type(value), "dtype") and hasattr(type(value), "numel"))


def _outside(place: str, root: Path) -> CheckpointError:
    return CheckpointError(
        f"{place} is outside {root}, the folder that this page was started on. Start it on a folder that holds both."
    )
