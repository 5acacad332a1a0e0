"""`Checkpoint`: a lazy mapping of keys to tensors, and its frame."""

import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import astuple, fields
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from ckpt_widgets.core.dtypes import to_torch
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning, UnknownKeyError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.values import read_array
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, FileEntry, Tensors
from ckpt_widgets.formats.folders.ranks import Join
from ckpt_widgets.formats.opening import open_source
from ckpt_widgets.model.frame import build_frame
from ckpt_widgets.model.problems import tensor_problems
from ckpt_widgets.model.quantization.binding import bind_quantized
from ckpt_widgets.model.quantization.weight import Quantized

if TYPE_CHECKING:
    import torch

_MAX_KEYS_TO_SUGGEST_FROM = 5000


class Checkpoint(Mapping[str, "torch.Tensor"]):
    """A checkpoint's tensors by key. Opening reads the index alone, and each access reads one tensor.

    `source` is a path, folder, index.json, URL, state_dict, module or `Checkpoint`. `group` picks a tensor
    collection other than the model's weights, such as "ema". `join` states the axis along which the pieces
    in a folder of rank files are joined: one axis, or a dict of key patterns to axes.
    """

    contents: Contents  # the whole index, every group included
    records: Tensors  # the open group
    group: str

    def __init__(self, source: Any, group: str | None = None, *, join: Join | None = None):
        if isinstance(source, Checkpoint):
            self.contents, group = source.contents, source.group if group is None else group
        elif isinstance(source, Contents):
            self.contents = source
        else:
            with gc_paused():
                self.contents = open_source(source, join)
        self.group = next(iter(self.contents.groups)) if group is None else group
        self.records = _find_group(self.contents, self.group)

    def __getitem__(self, key: str) -> "torch.Tensor":
        if key not in self.records:
            few_enough = len(self) <= _MAX_KEYS_TO_SUGGEST_FROM
            close = get_close_matches(str(key), self.records, 1) if few_enough else []
            advice = f"Did you mean {close[0]!r}?" if close else "Its keys are the index of .frame."
            raise UnknownKeyError(f"{self.name} has no tensor {key!r}. {advice}")
        return to_torch(read_array(self.records[key]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __contains__(self, key: object) -> bool:
        return key in self.records

    def __eq__(self, other: object) -> bool:
        """Whether both are the same group of the same bytes. It reads no values; `cw.diff` compares those."""
        if not isinstance(other, Checkpoint):
            return NotImplemented
        return self.records == other.records or self._fingerprint() == other._fingerprint() != []

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name} [{self.group}]: {counted(len(self), 'tensor')}>"

    @property
    def name(self) -> str:
        return self.contents.name

    @cached_property
    def frame(self) -> pd.DataFrame:
        """One row per tensor, indexed by key, in file order."""
        return build_frame(self.records, self.quantized, self.contents, self.group)

    @cached_property
    def groups(self) -> dict[str, "Checkpoint"]:
        """The tensor collections by name, the model's weights first."""
        return {name: Checkpoint(self.contents, name) for name in self.contents.groups}

    @property
    def meta(self) -> dict[str, Any]:
        """Everything that is no tensor."""
        return self.contents.meta

    @cached_property
    def files(self) -> pd.DataFrame:
        """One row per file; `error` is None where the file opened."""
        columns = [column.name for column in fields(FileEntry)]
        rows = [astuple(entry) for entry in self.contents.files]
        return pd.DataFrame(rows, columns=columns, dtype=object).astype({"nbytes": "int64", "tensors": "int64"})

    @cached_property
    def problems(self) -> list[str]:
        """What was skipped or looks wrong."""
        return self.contents.problems + tensor_problems(self.records, self.quantized, self.contents)

    @cached_property
    def quantized(self) -> dict[str, Quantized]:
        """The packed and scaled weights, by key."""
        with gc_paused():
            return bind_quantized(self.records, self.contents.sidecars, self.contents.meta)

    def stats(self, executor: Executor | None = None) -> pd.DataFrame:
        """Read every value. By key: counts of nan, inf and zero; min, max, mean, std and norm of the finite values."""
        from ckpt_widgets.core.scanning.scan import scan_records, stats_frame

        if any(record.blob is None for record in self.records.values()):
            return stats_frame(self.records, executor=executor)
        stats, unread = scan_records(self.records, executor=executor)
        for key, reason in list(unread.items())[:1]:
            if stats.empty:
                raise CheckpointError(reason)
            message = f"{listed(unread)} could not be read, and the statistics leave that out. For {key}: {reason}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        return stats

    def _fingerprint(self) -> list[tuple[Any, ...]]:
        """Tells two openings of one unchanged source from anything else; empty for tensors in memory."""
        if not self.contents.files:
            return []
        return [
            (self.name, self.group, self.contents.stamps),
            *((k, r.dtype, r.shape) for k, r in self.records.items()),
        ]


def as_checkpoint(source: Any) -> Checkpoint:
    """`source` itself if it is open already, so that its frame is not built again."""
    return source if isinstance(source, Checkpoint) else Checkpoint(source)


def _find_group(contents: Contents, group: str) -> Tensors:
    """A group by name, or any container inside one by its dotted path."""
    if group in contents.groups:
        return contents.groups[group]
    paths = [(tensors, group.removeprefix(f"{name}.")) for name, tensors in contents.groups.items()]
    for tensors, path in [(contents.weights, group), *(pair for pair in paths if pair[1] != group)]:
        if inside := {key[len(path) + 1 :]: record for key, record in tensors.items() if key.startswith(f"{path}.")}:
            return inside
    raise CheckpointError(f"{contents.name} has no group {group!r}. Pick one of: {listed(contents.groups, 20)}.")
