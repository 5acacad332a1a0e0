"""A run's steps, opened in order. Only their indexes are read."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.opening import locate
from ckpt_widgets.runs.names import Series, find_series

TRAINER_STATE = "trainer_state.json"
_STATED_NUMBERS = {"step": ("global_step", "step", "iteration", "iter_num"), "epoch": ("epoch",)}


@dataclass(frozen=True, eq=False)
class Step:
    number: int
    name: str
    checkpoint: Checkpoint
    location: Location | None = None
    stamp: object = None  # changes when its files do

    @property
    def exists(self) -> bool:
        return self.location is None or self.location.is_file() or self.location.is_folder()


@dataclass
class Opened:
    steps: list[Step] = field(default_factory=list)
    unit: str = "step"
    folder: Location | None = None
    skipped: list[str] = field(default_factory=list)  # a sentence for each step that is not whole
    notes: list[str] = field(default_factory=list)


class Run:
    """A folder of steps, or a list of sources. `group` names the tensors to follow, if not the weights."""

    def __init__(self, source: Any, group: str | None = None) -> None:
        self._group, self._sources = group, list[Any]()
        self._folder: Location | None = None
        self._steps: list[Step] = []
        if isinstance(source, str | bytes | os.PathLike | Location):
            self._folder = source if isinstance(source, Location) else locate(source)
            if not self._folder.is_folder():
                raise CheckpointError(
                    f"{self._folder} is no folder. Pass the folder of a run's steps, or a list of them."
                )
        elif isinstance(source, Iterable) and not isinstance(source, Mapping | set | frozenset):
            self._sources = list(source)
        else:
            raise CheckpointError(
                f"A {type(source).__name__} is no run. Pass a folder of steps, or a list of them in order."
            )
        self.name = str(self._folder or "The list of steps")

    def count(self) -> int:
        """How many steps there seem to be. It opens none."""
        return len(self._sources if self._folder is None else self._series(self._folder).entries)

    def in_group(self, group: str) -> "Run":
        """The same steps, following that group. Itself if it does so already, or if its steps have no such group."""
        last = (self._steps or self.open().steps)[-1].checkpoint
        if group == last.group or group not in last.contents.groups:
            return self
        return Run(self._sources if self._folder is None else self._folder, group)

    def open(self) -> Opened:
        """The steps as they are now. One that has not changed since the last call is the same object."""
        opened, by_number = Opened(), {step.number: step for step in self._steps}
        sources: dict[int, Any] = dict(enumerate(self._sources))
        if self._folder is not None:
            series = self._series(self._folder)
            opened = Opened(unit=series.unit, folder=series.folder)
            opened.skipped = [f"{entry.name} is skipped, as it is half written." for entry in series.unfinished]
            sources = dict(series.entries) | self._after_the_last(series, opened)
        for number, source in sources.items():
            try:
                opened.steps.append(self._step(number, source, by_number.get(number), opened.steps))
            except CheckpointError as error:
                opened.skipped.append(skipping(_name_of(source, number), error))
        if not opened.steps:
            cause = opened.skipped[0] if opened.skipped else "Pass at least one."
            raise CheckpointError(f"{self.name} has no step that can be read. {cause}")
        self._steps = opened.steps
        return opened

    def _series(self, folder: Location) -> Series:
        if series := find_series(folder):
            return series
        raise CheckpointError(
            f"{folder} holds no steps: nothing in it is numbered like checkpoint-100, epoch_12.pth or "
            "epoch=3-step=400.ckpt. Pass the folder that holds them, or a list of them in order."
        )

    def _after_the_last(self, series: Series, opened: Opened) -> dict[int, Location]:
        """A `last.ckpt` that says it is later than every numbered step. Any other weights get a note."""
        later, left_out = {}, []
        for entry in series.others:
            is_last = entry.name.lower().startswith(("last", "latest", "final")) and entry.is_file()
            number = _stated_number(entry, series.unit) if is_last else None
            if number is None:
                left_out.append(entry.name)
            elif number > max(series.entries):
                later[number] = entry
        if left_out:
            opened.notes.append(f"Not read, as they have no place among the {series.unit}s: {listed(left_out)}.")
        return dict(sorted(later.items()))

    def _step(self, number: int, source: Any, known: Step | None, earlier: list[Step]) -> Step:
        location = locate(source) if isinstance(source, str | os.PathLike) else source
        location = location if isinstance(location, Location) else None
        stamp = location and _stamp(location)
        if known and known.stamp == stamp:
            return known
        checkpoint = as_checkpoint(source) if self._group is None else Checkpoint(source, self._group)
        if faults := [*checkpoint.contents.gaps, *filter(None, (file.error for file in checkpoint.contents.files))]:
            raise CheckpointError(faults[0])
        if not len(checkpoint):
            raise CheckpointError("It has no tensors.")
        if any(record.blob is None and record.numel for record in checkpoint.records.values()):
            raise CheckpointError("Some of its tensors have no values.")
        if self._folder is not None and earlier and location is not None:
            _check_is_whole(location, checkpoint, earlier[-1])
        return Step(number, _name_of(source, number), checkpoint, location, stamp)


def skipping(name: str, cause: object) -> str:
    return f"{name} is skipped, as it is half written or cannot be read. {cause}"


def _check_is_whole(location: Location, checkpoint: Checkpoint, before: Step) -> None:
    """A trainer writes a step's files one by one, so the step before shows what is still to come."""
    if not (location.is_folder() and before.location and before.location.is_folder()):
        return
    if not any(key in before.checkpoint for key in checkpoint):
        raise CheckpointError(f"It has none of the tensors of {before.name}.")
    if before.location.child(TRAINER_STATE).is_file() and not location.child(TRAINER_STATE).is_file():
        raise CheckpointError(f"It has no {TRAINER_STATE} yet.")


def _stamp(location: Location) -> object:
    if location.is_remote:
        return str(location)
    files = location.children() if location.is_folder() else [location]
    stamps = set()
    for file in files:
        with suppress(OSError):
            status = os.stat(str(file))
            stamps.add((str(file), status.st_size, status.st_mtime_ns))
    return stamps


def _stated_number(entry: Location, unit: str) -> int | None:
    try:
        meta = Checkpoint(entry).meta
    except CheckpointError:
        return None
    return next((meta[name] for name in _STATED_NUMBERS[unit] if type(meta.get(name)) is int), None)


def _name_of(source: Any, number: int) -> str:
    if isinstance(source, Location):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"item {number} of the list"
