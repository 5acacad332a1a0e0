"""What a writer is, and what it is given."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.base import Sink


@dataclass(frozen=True)
class Payload:
    """The content of one file."""

    tensors: Tensors
    meta: dict[str, Any] = field(default_factory=dict)  # None, bool, int, float, str, list and dict only
    nest: tuple[str, ...] = ()  # the keys of the dicts that enclose the tensors, outermost first
    shared: Mapping[str, str] = field(default_factory=dict)  # keys that take no room, to the key that stores them
    tree: Any = None  # for torch, the object to save, with records for its tensors, where that is more than they are

    @cached_property
    def nbytes(self) -> int:
        return sum(record.nbytes for key, record in self.tensors.items() if key not in self.shared)


@dataclass(frozen=True)
class Writer:
    name: str
    suffixes: tuple[str, ...]
    write: Callable[[Payload, Sink], None]  # the same payload always gives the same bytes
    dtypes: Collection[str]
    keeps_ties: bool = False  # stores tied tensors once
    keeps_meta: bool = False
    nests: bool = False
    shards: bool = False
    folder_file: str = ""  # the file's name in a folder, where that is not "model" and the first suffix
    keeps_trees: bool = False
    check: Callable[[Path], None] | None = None  # raises if a finished file would not load
