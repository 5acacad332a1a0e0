"""What a path asks for, the names of the files that go there, and which existing files they replace."""

import json
import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.writers.table import WRITERS
from ckpt_widgets.formats.writers.writer import Writer

ADAPTER_STEM = "adapter_model"
_INDEX = ".index.json"
# Any other ending may be part of a folder's name, as in "llama-3.1".
_OTHER_FILE_SUFFIXES = (
    *(".gguf", ".ggml", ".onnx", ".h5", ".hdf5", ".keras", ".msgpack", ".npy", ".pkl", ".pickle", ".pdopt"),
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

    @property
    def path(self) -> Path:
        return self.folder if self.is_folder else self.folder / self.file_name

    @property
    def file_name(self) -> str:
        return self.stem + self.suffix

    @property
    def index_name(self) -> str:
        return self.file_name + _INDEX

    def shard_names(self, count: int) -> list[str]:
        if count == 1:
            return [self.file_name]
        return [f"{self.stem}-{number:05}-of-{count:05}{self.suffix}" for number in range(1, count + 1)]

    def existing_weights(self) -> list[str]:
        """The files of the checkpoint that is there now; those that a loader looks for first come last."""
        names = _names_in(self.folder)
        if not self.is_set:
            return [self.file_name] if os.path.lexists(self.path) else []
        shard = re.compile(rf"{re.escape(self.stem)}-\d+-of-\d+{re.escape(self.suffix)}")
        entries = [name for name in (self.file_name, self.index_name) if name in names]
        indexed = {name for name in _indexed_files(self.folder / self.index_name) if name.endswith(self.suffix)}
        return sorted(name for name in names - set(entries) if shard.fullmatch(name) or name in indexed) + entries

    def check_replaceable(self, names: Collection[str], *, overwrite: bool) -> None:
        for name in names:
            if (path := self.folder / name).exists() and not path.is_file():
                raise CheckpointError(f"{path} is not an ordinary file, so it is not replaced. Choose another path.")
        if names and not overwrite:
            what = f"{self.folder} already holds {listed(names)}" if self.is_set else f"{self.path} already exists"
            raise DestinationExistsError(f"{what}. Pass overwrite=True to replace it, or choose another path.")

    def check_rivals(self) -> list[str]:
        """Refuse a folder whose other weights would load instead of these; give notes on those that would not."""
        if self.is_folder and self.stem != ADAPTER_STEM and (self.folder / "adapter_config.json").exists():
            raise CheckpointError(
                f"{self.folder} holds an adapter, which from_pretrained would apply on top of the new weights. "
                f"Choose another folder, or export to {self.folder / self.file_name} to keep both."
            )
        rivals = [self.index_name] if not self.is_set else []
        if self.is_folder and self.suffix in (".safetensors", ".bin"):
            stem = {"model": "pytorch_model", "pytorch_model": "model"}.get(self.stem, self.stem)
            other = stem + (".bin" if self.suffix == ".safetensors" else ".safetensors")
            rivals = [other, other + _INDEX]
        found = [name for name in rivals if (self.folder / name).exists()]
        if found and self.is_folder and self.suffix == ".bin":
            raise CheckpointError(
                f"{self.folder} holds {found[0]}, which from_pretrained would load instead of the new weights. "
                f"Remove it, choose another folder, or export to {self.folder / self.file_name} to keep both."
            )
        return [f"{name} was left as it was, and does not hold the new weights." for name in found]

    def named(self, stem: str | None) -> "Destination":
        """A folder's weights under the stem that their library looks for."""
        return replace(self, stem=stem) if stem and self.is_folder else self


def find_destination(
    path: str | os.PathLike[str], format: str | None, *, sharded: bool, as_file: bool = False
) -> Destination:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise CheckpointError(f"{path!r:.100} is not a path. Name a file, such as 'model.safetensors', or a folder.")
    if re.match(r"[a-zA-Z][\w+]+://", text):
        raise CheckpointError(f"{text} is a URL. Export to a local path, then upload the result.")
    chosen = _writer_named(format) if format is not None else None
    place = Path(text).expanduser().absolute()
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
    cut = len(name) - len(suffix)
    return Destination(place.parent.resolve(), name[:cut], name[cut:], writer, False, sharded or name != place.name)


def _folder(place: Path, writer: Writer, suffixes: Iterable[str]) -> Destination:
    if os.path.lexists(place) and not place.is_dir():
        raise CheckpointError(
            f"{place} exists and is no folder, and its name tells no format. "
            f"End the name in one of {listed(suffixes, 20)}, or choose another path."
        )
    if not place.exists() and get_close_matches(place.suffix.lower(), [".safetensors"], cutoff=0.85):
        raise CheckpointError(f"{place} ends in {place.suffix}. Did you mean .safetensors?")
    stem, suffix = os.path.splitext(writer.folder_file or f"model{writer.suffixes[0]}")
    return Destination(place.resolve(), stem, suffix, writer, True, True)


def _writer_named(name: str) -> Writer:
    for writer in WRITERS:
        if name == writer.name or f".{str(name).lstrip('.')}" in writer.suffixes:
            return writer
    raise CheckpointError(f"format={name!r} cannot be written. Pick one of: {listed((w.name for w in WRITERS), 20)}.")


def _names_in(folder: Path) -> set[str]:
    return set(os.listdir(folder)) if folder.is_dir() else set()


def _indexed_files(index: Path) -> set[str]:
    try:
        return {name for name in json.loads(index.read_bytes())["weight_map"].values() if isinstance(name, str)}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return set()
