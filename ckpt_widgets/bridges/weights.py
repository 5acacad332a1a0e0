"""A checkpoint as the dict that `torch.load` or `paddle.load` would give, reading each tensor on access."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ckpt_widgets.bridges.tensors import to_paddle
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import to_torch
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.in_memory import LiveTensors
from ckpt_widgets.formats.opening import open_source

_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model")  # opening looks through these by itself


class Weights(MutableMapping[str, Any]):
    """Tensors by key. Assigning one changes this mapping alone."""

    def __init__(self, records: Tensors) -> None:
        self.records = dict(records)

    def __getitem__(self, key: str) -> Any:
        array = read_array(self.records[key])
        if self.records[key].backend == "paddle":
            with suppress(CheckpointError):  # without Paddle, a torch tensor has the same .shape and .numpy()
                return to_paddle(array)
        return to_torch(array)

    def __setitem__(self, key: str, value: Any) -> None:
        self.records[key] = record_of(value, key)

    def __delitem__(self, key: str) -> None:
        del self.records[key]

    def __contains__(self, key: object) -> bool:
        return key in self.records

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __repr__(self) -> str:
        return f"<{len(self):,} tensors, read on access>"


class _Enclosing(dict[Any, Any]):
    """A dict on the way to the weights, which answers to their keys too."""

    def __init__(self, entries: Mapping[Any, Any], weights: Weights) -> None:
        super().__init__(entries)
        self._weights = weights

    def __missing__(self, key: str) -> Any:
        return self._weights[key]


def open_at(source: Any, prefix: Sequence[Any]) -> Checkpoint:
    """The tensors under a path into nested dicts, each under the key that it was saved with."""
    whole = source if isinstance(source, Checkpoint) else Checkpoint(open_source(source, keep_ema=True))
    if not prefix:
        return whole
    names = [str(name) for name in prefix]
    try:
        return Checkpoint(whole, ".".join(names))
    except CheckpointError:
        if len(names) == 2 and names[0] == whole.group and names[1] in _WRAPPERS:
            return whole
        raise


def backend_of(checkpoint: Checkpoint) -> str:
    is_paddle = any(record.backend == "paddle" for record in checkpoint.records.values())
    return "paddle" if is_paddle or checkpoint.name.endswith(".pdparams") else "torch"


def as_loaded(checkpoint: Checkpoint, prefix: Sequence[Any]) -> MutableMapping[Any, Any]:
    weights = Weights(checkpoint.records)
    loaded: MutableMapping[Any, Any] = weights
    for depth, name in reversed(list(enumerate(prefix))):
        others = {**checkpoint.meta, **{group: Weights(each) for group, each in checkpoint.contents.groups.items()}}
        loaded = _Enclosing({**({} if depth else others), name: loaded}, weights)
    return loaded


def records_in(loaded: Mapping[Any, Any], prefix: Sequence[Any], keys: Sequence[str]) -> Tensors:
    """The records of `keys`, from what `as_loaded` gave or from whatever the user has put in its place."""
    for name in prefix:
        loaded = loaded.get(name, loaded) if not isinstance(loaded, Weights) else loaded
    if isinstance(loaded, Weights):
        return {key: loaded.records[key] for key in keys if key in loaded}
    return {key: record_of(loaded[key], key) for key in keys if key in loaded}


def record_of(value: Any, what: str) -> TensorRecord:
    record = LiveTensors().record(np.asarray(value) if isinstance(value, np.generic) else value)
    if record is None:
        raise CheckpointError(f"{what} must be an array or a tensor, not {value!r:.60}.")
    return record
