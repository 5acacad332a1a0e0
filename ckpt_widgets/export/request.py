"""What an export is asked to write, and what it then plans to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.export.destination import Destination
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.writer import Payload
from ckpt_widgets.plan.conversion import Conversion


@dataclass(frozen=True)
class Request:
    """docs/export.md describes the fields that are users' options."""

    tensors: Tensors
    source: Checkpoint | None = None
    target: Checkpoint | None = None
    adapter: Checkpoint | None = None  # the one that was merged into the source
    conversion: Conversion | None = None  # without one, each tensor stands for the source's of the same key
    aliases: Mapping[str, str] = field(default_factory=dict)  # keys that are not written, to those they are tied to
    nest: tuple[str, ...] = ()  # the dicts that enclose the tensors
    may_be_incomplete: bool = False
    overwrite: bool = False
    max_shard_size: int | str | None = None
    ties: str = "copy"
    metadata: Mapping[str, Any] | None = None
    config: Mapping[str, Any] | None = None
    whole: bool = False

    @property
    def has_ops(self) -> bool:
        """False where the rules only rename."""
        return self.conversion is None or bool(self.conversion.transformed)

    @property
    def sources(self) -> Mapping[str, tuple[str, ...]]:
        """Each key, to the source's keys that it was made of."""
        return {key: (key,) for key in self.tensors} if self.conversion is None else self.conversion.sources


@dataclass(frozen=True)
class WeightFiles:
    """One file of tensors, or one set of shards."""

    destination: Destination
    payloads: list[Payload]


@dataclass
class Output:
    """Names are relative to the destination's folder, with forward slashes."""

    weights: list[WeightFiles] = field(default_factory=list)  # the model's own come last
    files: dict[str, Blob] = field(default_factory=dict)  # all other files
    obsolete: set[str] = field(default_factory=set)  # files that would contradict these if the folder had them
    derived: dict[str, set[str]] = field(default_factory=dict)  # by config file, the fields that follow the weights
    rewritten: dict[str, str] = field(default_factory=dict)  # by config file, the file that it was made from
