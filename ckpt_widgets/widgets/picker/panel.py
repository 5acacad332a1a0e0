"""The picker's requests. The shell draws it."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.widgets.base import FIRST_PAGE, Page, Panel, Scope, answers
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.view import Role
from ckpt_widgets.widgets.picker.places import Places, list_folder


@dataclass
class Entry:
    name: str
    path: str
    is_folder: bool
    nbytes: int | None


@dataclass
class Listing(Page[Entry]):
    folder: str
    parent: str | None
    is_confined: bool
    models: list[tuple[str, str]]  # the name and class of each of the notebook's models


class PickerPanel(Panel):
    """`take(role, source)` gets what was picked, under the lock: a `Checkpoint`, or a notebook's variable."""

    name = "picker"
    follows_filter = follows_checkpoint = False

    def __init__(self, scope: Scope, places: Places, take: Callable[[Role, Any], None], *, is_shown: bool) -> None:
        super().__init__(scope)
        self._places, self._take, self._is_shown = places, take, is_shown
        self._folder = str(places.root or os.getcwd())

    def first_screen(self) -> Iterable[Request]:
        return [("listing", FIRST_PAGE)] if self._is_shown else []

    @answers
    def listing(self, start: int, stop: int) -> Listing:
        folder = self._places.local(".", self._folder)
        if not folder.is_folder():  # it has been removed since
            folder = self._places.local(".", str(self._places.root or os.getcwd()))
        entries, parent = list_folder(folder), folder.parent
        return Listing(
            total=len(entries),
            start=start,
            rows=[_describe(entry) for entry in entries[start:stop]],
            folder=str(folder),
            parent=str(parent) if parent.is_folder() and str(parent) != str(folder) else None,
            is_confined=self._places.root is not None,
            models=[(name, type(model).__name__) for name, model in self._places.models().items()],
        )

    @answers
    def browse(self, path: str) -> None:
        """Go to a folder. "." lists the present one again."""
        folder = self._places.local(path, self._folder)
        if path != ".":
            list_folder(folder)  # a folder that cannot be listed is refused here, and the last list stays
        self._folder = str(folder)
        self.changed()

    @answers
    def open(self, role: Role, path: str) -> None:
        source = self._places.source(path, self._folder)
        self.start_job("open", lambda _: Checkpoint(source), lambda opened: self._take(role, opened))

    @answers
    def open_model(self, role: Role, name: str) -> None:
        if (model := self._places.models().get(name)) is None:
            raise CheckpointError(f"The notebook has no model named {name!r}. Pick another.")
        self.start_job("open", lambda _: None, lambda _: self._take(role, model))


def _describe(entry: Location) -> Entry:
    nbytes = None
    with suppress(CheckpointError, OSError):
        nbytes = entry.size() if entry.is_file() else None
    return Entry(entry.name, str(entry), entry.is_folder(), nbytes)
