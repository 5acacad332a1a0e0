"""What a path asks for, the names of the files that go there, and which existing files they replace."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.files.location import LocalPath
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.sidecars import read_json
from ckpt_widgets.formats.writers.table import WRITERS
from ckpt_widgets.formats.writers.writer import Writer

_INDEX = ".index.json"
# Any other ending may be part of a folder's name, as in "llama-3.1".
_OTHER_FILE_SUFFIXES = (
    *(".gguf", ".ggml", ".onnx", ".h5", ".hdf5", ".keras", ".npy", ".pkl", ".pickle", ".pdopt"),
    *(".pb", ".tflite", ".json", ".txt", ".csv", ".dat", ".zip", ".tar", ".gz", ".zst"),
)


class DestinationExistsError(CheckpointError, FileExistsError):
    """The export would replace files, and `overwrite` is not set."""


@dataclass(frozen=True)
class Destination:
    folder: Path
    stem: str
    suffix: str
    writer: Writer
    is_folder: bool  # the user named the folder, so it also gets the config and the tokenizer
    is_set: bool  # one file, shards and an index under this stem all count as the same checkpoint
    subfolder: str = ""  # with its slash; names of files start with it

    @property
    def path(self) -> Path:
        return self.folder if self.is_folder else self.folder / self.file_name

    @property
    def file_name(self) -> str:
        return self.subfolder + self.stem + self.suffix

    @property
    def index_name(self) -> str:
        return self.file_name + _INDEX

    def shard_names(self, count: int) -> list[str]:
        if count == 1:
            return [self.file_name]
        return [f"{self.subfolder}{self.stem}-{n:05}-of-{count:05}{self.suffix}" for n in range(1, count + 1)]

    def existing_weights(self) -> list[str]:
        """The files of the checkpoint that is there now; those that a loader looks for first come last."""
        # Asked by name, as macOS and Windows also answer for another case.
        entries = [self.file_name, self.index_name] if self.is_set else [self.file_name]
        entries = [name for name in entries if os.path.lexists(self.folder / name)]
        if not self.is_set:
            return entries
        shard = re.compile(rf"{re.escape(self.subfolder + self.stem)}-\d+-of-\d+{re.escape(self.suffix)}")
        indexed = {name for name in files_listed_in(self.folder, self.index_name) if name.endswith(self.suffix)}
        shards = (name for name in self._neighbours() if shard.fullmatch(name) or name in indexed)
        return [name for name in shards if name not in entries] + entries

    def check_replaceable(self, names: Sequence[str], *, overwrite: bool) -> None:
        for name in names:
            if (path := self.folder / name).exists() and not path.is_file():
                raise CheckpointError(f"{path} is not an ordinary file, so it is not replaced. Choose another path.")
        if names and not overwrite:
            what = (
                f"{self.folder} already holds {listed(names[::-1])}" if self.is_set else f"{self.path} already exists"
            )
            raise DestinationExistsError(f"{what}. Pass overwrite=True to replace it, or choose another path.")

    def check_rivals(self) -> list[str]:
        """Refuse a folder whose other weights would load instead of these; give notes on those that would not."""
        if not self.is_folder:
            found = [self.index_name] if not self.is_set and (self.folder / self.index_name).exists() else []
            return [f"{name} was left as it was, and does not hold the new weights." for name in found]
        stems = ("model", "pytorch_model") if self.stem in ("model", "pytorch_model") else (self.stem,)
        own = self.existing_weights()
        names = {name: name.removeprefix(self.subfolder) for name in self._neighbours() if name not in own}
        found = [
            name for name, short in names.items() if short.split(".")[0] in stems and file_names.is_whole_model(short)
        ]
        preferred = [name for name in found if ".safetensors" in name and not file_names.is_variant(name)]
        if preferred and self.suffix == ".bin":
            raise CheckpointError(
                f"{self.folder} holds {preferred[0]}, which from_pretrained would load instead of the new weights. "
                f"Remove it, choose another folder, or export to {self.folder / self.file_name} to keep both."
            )
        return [f"{name} was left as it was, and does not hold the new weights." for name in found]

    def named(self, stem: str, subfolder: str = "") -> "Destination":
        """A folder's weights where their library looks for them."""
        return replace(self, stem=stem or self.stem, subfolder=f"{subfolder}/" if subfolder else "")

    def _neighbours(self) -> list[str]:
        place = self.folder / self.subfolder
        return sorted(self.subfolder + name for name in os.listdir(place)) if place.is_dir() else []


def find_destination(
    path: str | os.PathLike[str], format: str | None, *, sharded: bool, as_file: bool = False
) -> Destination:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise CheckpointError(f"{path!r:.100} is not a path. Name a file, such as 'model.safetensors', or a folder.")
    if re.match(r"[a-zA-Z][\w+]+://", text):
        raise CheckpointError(f"{text} is a URL. Export to a local path, then upload the result.")
    chosen = _writer_named(format) if format is not None else None
    if (
        os.path.expanduser(text).startswith("~")
        and not os.path.lexists(Path(text).parts[0])
        and len(Path(text).parts) > 1
    ):
        raise CheckpointError(f"{text} starts with the home of a user who does not exist. For your own, write ~/.")
    place = Path(os.path.expanduser(text)).absolute()
    name = place.name.removesuffix(_INDEX)
    known = {suffix: writer for writer in WRITERS for suffix in writer.suffixes}
    suffix = next((each for each in (*known, *_OTHER_FILE_SUFFIXES) if name.lower().endswith(each)), "")
    names_folder = text.endswith(("/", os.sep)) or place.is_dir()
    if names_folder and as_file:
        raise CheckpointError(f"{text} is a folder. Name a file.")
    if names_folder or not (suffix or as_file):
        return _folder(place, chosen or WRITERS[0], known)
    if (writer := chosen or known.get(suffix)) is None:
        raise CheckpointError(
            f"{place} asks for a {suffix} file, which cannot be written. Use one of {listed(known, 20)}, "
            "or name a folder."
        )
    if sharded and name.encode(errors="replace").decode() != name:
        raise CheckpointError(
            f"{name!r} is not valid Unicode, so an index cannot list its shards. Choose another name."
        )
    cut = len(name) - len(suffix)
    return Destination(
        Path(os.path.realpath(place.parent)), name[:cut], name[cut:], writer, False, sharded or name != place.name
    )


def _folder(place: Path, writer: Writer, suffixes: Iterable[str]) -> Destination:
    if os.path.lexists(place) and not place.is_dir():
        raise CheckpointError(
            f"{place} exists and is no folder, and its name tells no format. "
            f"End the name in one of {listed(suffixes, 20)}, or choose another path."
        )
    if not place.exists() and get_close_matches(place.suffix.lower(), [".safetensors"], cutoff=0.85):
        raise CheckpointError(f"{place} ends in {place.suffix}. Did you mean .safetensors?")
    stem, dot, suffix = (writer.folder_file or f"model{writer.suffixes[0]}").partition(".")
    return Destination(Path(os.path.realpath(place)), stem, dot + suffix, writer, True, True)


def _writer_named(name: str) -> Writer:
    for writer in WRITERS:
        if name == writer.name or f".{str(name).lstrip('.')}" in writer.suffixes:
            return writer
    raise CheckpointError(f"format={name!r} cannot be written. Pick one of: {listed((w.name for w in WRITERS), 20)}.")


def files_listed_in(folder: Path, index: str) -> set[str]:
    """The shards that an index names, relative to the folder as the index is. Empty if it cannot be read."""
    try:
        shards = set(read_json(LocalPath(folder / index).blob())["weight_map"].values())
        return {Path(os.path.normpath(Path(index).parent / shard)).as_posix() for shard in shards}
    except (CheckpointError, KeyError, TypeError, AttributeError):
        return set()
