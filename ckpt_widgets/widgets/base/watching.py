"""Noticing that a cell has changed a live model or a file, so that no verdict outlives what it was about."""

import os
import re
import sys
import weakref
import zlib
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from inspect import isroutine
from typing import Any, NamedTuple

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.formats.contents import blob_names
from ckpt_widgets.verify.frameworks import is_live_model, runner_for
from ckpt_widgets.verify.frameworks.base import named_leaves

# This much is read after each cell, so it must not be felt.
_MOST_TENSORS, _BYTES_OF_EACH = 2000, 2**14
_CONFIGS = ("config", "cfg", "args", "hparams")
_SET_BY_A_PASS = re.compile("_|problem_type")


class Watch:
    """Takes a stamp now and after each cell, until one differs. IPython's hook does not keep it alive."""

    def __init__(self, stamp: Callable[[], object], on_change: Callable[[], None]) -> None:
        self.has_changed = False
        self._stamp, self._on_change = stamp, on_change
        self._first = stamp()
        self._unhook = _after_each_cell(weakref.WeakMethod(self.check))
        self._is_on = True

    def check(self) -> None:
        if not self._is_on:
            return
        with suppress(Exception):  # a model that no longer opens has changed too
            if self._stamp() == self._first:
                return
        self.has_changed = True
        self.stop()
        self._on_change()

    def stop(self) -> None:
        self._is_on = False
        self._unhook()


class WeightStamp(NamedTuple):
    forms: dict[str, tuple[tuple[int, ...], str]]  # shape and dtype
    first_values: list[int]
    write_counts: dict[str, int]  # which only torch keeps


def stamp_of_weights(live: Any, only: Container[str] | None = None) -> WeightStamp:
    """`only` names the keys whose values count."""
    records = Checkpoint(live).records
    forms = {key: (record.shape, record.dtype) for key, record in records.items()}
    keys = [key for key in records if only is None or key in only]
    values = [_first_values(records[key]) for key in keys[:: len(keys) // _MOST_TENSORS + 1]]
    counts = {key: count for key, count in _write_counts(live).items() if only is None or key in only}
    return WeightStamp(forms, values, counts)


def stamper_of(source: Any) -> Callable[[], object]:
    """For a live model or state_dict, or for the files of a `Checkpoint`."""
    if not isinstance(source, Checkpoint):
        return partial(stamp_of_weights, source)
    files = list(filter(os.path.isfile, blob_names(source.records)))
    return lambda: [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]


def has_new_tensors(live: Any, opened: Checkpoint) -> bool:
    """`.half()`, `.to()` or a new layer gives a model new tensors, while `opened` still reads the old ones."""
    now, then = stamp_of_weights(live), stamp_of_weights(opened)
    return now.forms != then.forms or now.first_values != then.first_values


def stamp_of_code(model: Any) -> object:
    """Each layer's code and hooks, and settings such as an epsilon, an activation or a buffer that is not saved."""
    layers = {"": model} | runner_for(model, "The model").layers()
    return {
        name: (type(layer), getattr(type(layer), "forward", None), _settings(layer)) for name, layer in layers.items()
    }


def _first_values(record: TensorRecord) -> int:
    if record.blob is None or not record.numel:
        return 0
    return zlib.crc32(as_bytes(next(iter_blocks(record, _BYTES_OF_EACH))).data)


def _write_counts(live: Any) -> dict[str, int]:
    if (torch := sys.modules.get("torch")) is None or isinstance(live, Checkpoint):  # whose items are read anew
        return {}
    # Not a model's buffers, to which a pass may write and then put back what was there.
    is_module = is_live_model(live) and isinstance(live, torch.nn.Module)
    tensors = live.named_parameters() if is_module else named_leaves(live, torch.is_tensor)
    return {key: tensor._version for key, tensor in tensors if not tensor.is_inference()}


def _settings(layer: Any) -> dict[str, object]:
    public = {name: value for name, value in vars(layer).items() if not name.startswith("_") and name != "training"}
    settings = {name: value for name, value in public.items() if _is_plain(value) or isroutine(value)}
    settings |= {name: _fields(public[name]) for name in _CONFIGS if name in public}
    if (torch := sys.modules.get("torch")) and isinstance(layer, torch.nn.Module):
        unsaved = public | {name: layer._buffers.get(name) for name in layer._non_persistent_buffers_set}
        tensors = {name: each for name, each in unsaved.items() if torch.is_tensor(each) and not each.grad_fn}
        settings |= {name: _first_values(each) for name, each in Checkpoint(tensors).records.items()} if tensors else {}
        # transformers adds hooks of its own at the first pass that asks for hidden states.
        hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
        settings["hooks"] = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers")]
    return settings


def _fields(config: Any) -> dict[Any, object]:
    """transformers sets `problem_type` at the first pass that has labels."""
    fields = config if isinstance(config, dict) else getattr(config, "__dict__", {})
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
    return {name: value for name, value in values.items() if _is_plain(value) and not _SET_BY_A_PASS.match(str(name))}


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _after_each_cell(method: "weakref.WeakMethod[Callable[[], None]]") -> Callable[[], None]:
    """Gives the function that ends it. A host without IPython, such as marimo, tells of no cell."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shell is None:
        return lambda: None

    def unhook() -> None:
        with suppress(ValueError):
            shell.events.unregister("post_run_cell", hook)

    def hook(_result: object) -> None:
        (method() or unhook)()

    shell.events.register("post_run_cell", hook)
    return unhook
