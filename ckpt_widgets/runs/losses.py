"""The loss at each step, where the run recorded one."""

import csv
import io
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.limits import MAX_HEADER_BYTES
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.runs.steps import TRAINER_STATE, Opened, Step

_NAMES = ("loss", "train_loss", "training_loss", "train/loss", "train_loss_step", "train_loss_epoch")
_NAMES_OF_EVALUATION = ("val_loss", "valid_loss", "validation_loss", "val/loss", "eval_loss")
_IN_FILE_NAME = re.compile(r"(?i)((?:train_|val_)?loss)[=_-]?(-?[0-9]+\.[0-9]+|nan|inf)")


@dataclass(frozen=True)
class Losses:
    name: str
    values: dict[int, float]  # by step


def read_losses(opened: Opened) -> Losses | None:
    """From a trainer's log, or else from each step's own entries or name."""
    log = _trainer_log(opened.steps[-1]) or _lightning_log(opened.folder)
    stated = [_stated(step) | {"step": step.number, "epoch": step.number} for step in opened.steps]
    # The steps of a list are numbered by their places in it, which no log knows.
    for rows in (log if opened.folder else [], stated):
        for name in (*_NAMES, *_NAMES_OF_EVALUATION):
            if values := _at_steps(rows, name, opened):
                return Losses(name, values)
    return None


def _at_steps(rows: list[dict[str, Any]], name: str, opened: Opened) -> dict[int, float]:
    """For each step, the last value that was logged up to it and since the step before."""
    numbers, values = [step.number for step in opened.steps], {}
    for row in rows:
        with suppress(KeyError, TypeError, ValueError, IndexError, OverflowError):
            values[numbers[bisect_right(numbers, float(row[opened.unit]) - 0.5)]] = float(row[name])
    return values


def _trainer_log(step: Step) -> list[dict[str, Any]]:
    """The newest step's state holds the whole history."""
    if step.location is None or not step.location.child(TRAINER_STATE).is_file():
        return []
    try:
        log = read_json(step.location.child(TRAINER_STATE).blob()).get("log_history")
    except CheckpointError:
        return []
    return log if isinstance(log, list) else []


def _lightning_log(folder: Location | None) -> list[dict[str, Any]]:
    for place in (folder, folder.parent) if folder else ():
        with suppress(CheckpointError, csv.Error, ValueError):
            if (file := place.child("metrics.csv")).is_file() and file.size() <= MAX_HEADER_BYTES:
                with file.blob().open() as reader:
                    text = bytes(reader.read(0, file.size())).decode("utf-8-sig")
                rows = list(csv.DictReader(io.StringIO(text, newline="")))
                # Lightning logs a step under the number of steps before it.
                return [row | {"step": int(row["step"]) + 1} for row in rows if (row.get("step") or "").isdigit()]
    return []


def _stated(step: Step) -> dict[str, Any]:
    checkpoint = step.checkpoint
    stated: dict[str, Any] = {name.lower(): value for name, value in _IN_FILE_NAME.findall(step.name)}
    for section in (checkpoint.meta, checkpoint.meta.get("metrics"), checkpoint.meta.get("metadata")):
        if isinstance(section, Mapping):
            stated |= {name: section[name] for name in (*_NAMES, *_NAMES_OF_EVALUATION) if name in section}
    # `"loss": loss` saves a tensor.
    for tensors in checkpoint.contents.groups.values():
        for name in (*_NAMES, *_NAMES_OF_EVALUATION):
            if name in tensors and tensors[name].numel == 1:
                with suppress(CheckpointError):
                    stated[name] = read_array(tensors[name]).item()
    return stated
