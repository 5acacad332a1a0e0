"""What a format finds in a file."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.nesting import Nesting

Tensors = dict[str, TensorRecord]

MAIN_GROUP = "state_dict"


class Piece(NamedTuple):
    """Where one rank's part of a tensor belongs."""

    order: tuple[tuple[int, ...], ...]  # for each axis, what sorts the pieces along it
    whole: Shape | None  # None where the file does not say; `order` then has the offsets


class Joined(NamedTuple):
    """How `join=` made a tensor. In a fused one, each of the pieces has a share of every part."""

    axis: int
    pieces: int


@dataclass
class FileEntry:
    """A row of `Checkpoint.files`."""

    file: str
    format: str = ""
    nbytes: int = 0
    tensors: int = 0
    error: str | None = None


@dataclass
class Contents:
    """The index of one source. The first group is the one that opens by default."""

    groups: dict[str, Tensors]
    meta: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    files: list[FileEntry] = field(default_factory=list)
    name: str = "state_dict"  # the source, as messages and titles name it
    folder: Location | None = None  # where the config and tokenizer files are, if there are any
    sidecars: dict[str, dict[str, Any]] = field(default_factory=dict)  # config.json, adapter_config.json, ...
    stamps: list[object] = field(default_factory=list)  # the state of each file when it was indexed
    modified: float = 0.0  # when its newest file was written, where a folder must choose
    gaps: list[str] = field(default_factory=list)  # the problems which say that a part of the weights is absent
    nesting: Nesting | None = None  # of the one file or object that holds the weights, if it has containers
    nestings: dict[str, Nesting] = field(default_factory=dict)  # the same for each file of a folder, by name
    made_of: tuple[Tensors, ...] = ()  # of a lazy checkpoint: its sources, which may hold more than it does
    aliases: dict[str, str] = field(default_factory=dict)  # of a new adapter: its base's keys in memory, to the file's
    has_code: bool = False  # of the model, as a TorchScript file has
    pieces: dict[TensorRecord, Piece] = field(default_factory=dict)
    joined: dict[TensorRecord, Joined] = field(default_factory=dict)

    @property
    def weights(self) -> Tensors:
        return next(iter(self.groups.values()), {})

    def note_absent(self, file: str, problem: str) -> None:
        """A part of the model that is not there counts as a file that did not open."""
        self.problems.append(problem)
        self.gaps.append(problem)
        self.files.append(FileEntry(file, error=problem))


def blob_names(tensors: Tensors) -> set[str]:
    """The files or URLs that these tensors are read from."""
    return {blob.name for blob in {record.blob for record in tensors.values()} if blob and blob.name}
