"""A folder of files as one checkpoint."""

import re
from collections import defaultdict
from contextlib import suppress

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents, FileEntry
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.files.tar_folder import tar_folder
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.folders import file_names, keras_shards, pieces, ranks, zero
from ckpt_widgets.formats.folders.choice import Candidate, choose
from ckpt_widgets.formats.folders.shards import ShardIndex, combine, failed_entry, index_files
from ckpt_widgets.formats.folders.sidecars import attach_sidecars, read_json
from ckpt_widgets.formats.folders.unfinished import unfinished_commit
from ckpt_widgets.formats.readers.torch import distributed, zipped
from ckpt_widgets.formats.single_file import NotACheckpointError, TarArchiveError

# The modules for folders that are one checkpoint, and not a collection of files.
_FOLDER_FORMATS = (zipped, distributed, keras_shards)
_DEEPEST_SUBFOLDER = 2
_MOST_SUBFOLDERS = 256
_WEIGHTLESS_PART = re.compile(r"scheduler|tokenizer|processor|extractor|guid", re.IGNORECASE)


class NoWeightsError(CheckpointError):
    """Nothing in the folder even looks like weights."""


def open_folder(folder: Location, join: ranks.Join | None = None, depth: int = 0) -> Contents:
    notice = "" if folder.is_remote else unfinished_commit(str(folder))
    try:
        contents = _open_files_of(folder, join, depth)
    except CheckpointError as error:
        if notice:
            raise CheckpointError(notice) from error
        raise
    if notice:
        contents.note_absent(folder.name, notice)
    return contents


def open_tar(archive: Location, join: ranks.Join | None = None) -> Contents:
    try:
        contents = _open_files_of(tar_folder(archive), join, depth=0)
    except NoWeightsError as error:
        raise NotACheckpointError(
            f"{archive} is a tar archive in which no file has tensors that open. Unpack it, and look at what is inside."
        ) from error
    contents.name = str(archive)
    return contents


def _open_files_of(folder: Location, join: ranks.Join | None, depth: int) -> Contents:
    for known in _FOLDER_FORMATS:
        if known.sniff_folder(folder):
            contents = known.index_folder(folder)
            contents.name = str(folder)
            return contents
    entries = sorted(folder.children(), key=lambda entry: natural_order(entry.name))
    entries = [entry for entry in entries if not entry.name.startswith((".", "__"))]
    subfolders = [entry for entry in entries if entry.is_folder()]
    names = [entry.name for entry in entries if entry not in subfolders]
    zero_problems = []
    if zero.is_step(names):
        try:
            contents = zero.open_step(folder, names)
        except CheckpointError as error:
            if zero.WHOLE_MODEL_FILE not in names:
                raise
            zero_problems.append(f"{error} Shown are the weights of its model file, in the dtype of the training.")
        else:
            attach_sidecars(contents, folder)
            return contents
    survey = _Survey(folder, names, join)
    survey.problems += zero_problems
    if not any(not file_names.is_training_state(candidate.name) for candidate in survey.candidates):
        if survey.errors and not (survey.candidates and survey.only_state_failed):
            raise survey.errors[0]
        if not survey.candidates:
            return _open_subfolders(folder, subfolders, join, depth)
    has_no_weights = all(file_names.is_run_state(candidate.name) for candidate in survey.candidates)
    if has_no_weights:  # DeepSpeed and FSDP save the weights one level down
        with suppress(NoWeightsError):
            return _open_subfolders(folder, subfolders, join, depth)
    contents = choose(survey.candidates, str(folder), may_sample=not folder.is_remote)
    if has_no_weights:
        states = listed(candidate.name for candidate in survey.candidates)
        contents.problems.append(f"{folder} has no weights, going by its file names: only a run's state ({states}).")
    contents.files = sorted(contents.files + survey.other_files, key=lambda entry: natural_order(entry.file))
    contents.problems += [*map(str, survey.errors), *survey.problems]
    if not max(survey.candidates, key=Candidate.rank).is_whole:
        # Nothing says which files make the model, so any that did not open may hold a part of it.
        failed = [entry for entry in survey.other_files if not file_names.is_training_state(entry.file)]
        contents.gaps += [entry.error for entry in failed if entry.error]
    if unopened := [entry.name for entry in subfolders[:_MOST_SUBFOLDERS] if _shows_weights(entry)]:
        contents.problems.append(f"{folder} has more weights in {listed(unopened)}. Open a subfolder to see them.")
    attach_sidecars(contents, folder)
    return contents


class _Survey:
    """A folder's own files, sorted into sets of weights and everything else."""

    def __init__(self, folder: Location, names: list[str], join: ranks.Join | None) -> None:
        self.candidates: list[Candidate] = []
        self.other_files: list[FileEntry] = []
        self.errors: list[CheckpointError] = []
        self.problems: list[str] = []
        self._folder, self._join = folder, join
        self._claimed: set[str] = set()
        names = self._skip_costly_copies(names) if folder.is_remote else names
        for name in filter(file_names.is_index, names):
            self._add_index(name)
        rest = [name for name in names if name not in self._claimed and file_names.may_hold_weights(name)]
        self._add_sets(self._open_files(rest))

    @property
    def only_state_failed(self) -> bool:
        failed = [entry.file for entry in self.other_files if entry.error]
        return len(failed) == len(self.errors) and all(map(file_names.is_training_state, failed))

    def _skip_costly_copies(self, names: list[str]) -> list[str]:
        """Over a network, the other formats of a model that has safetensors are listed without being read."""
        if not any(file_names.is_whole_model(name) and ".safetensors" in name for name in names):
            return names
        unread = [name for name in names if ".safetensors" not in name and file_names.promises_weights(name)]
        self.other_files += [failed_entry(self._folder, name, None) for name in unread]
        if unread:
            self.problems.append(f"Only safetensors files were read, not {listed(unread)}. Open those by their URLs.")
        return [name for name in names if ".safetensors" in name]

    def _add_index(self, name: str) -> None:
        try:
            index = ShardIndex(self._folder.child(name))
            self._claimed.update(index.shards)
            contents = index.open(skip_unreadable=True)
        except CheckpointError as error:
            self.errors.append(error)
            self.other_files.append(failed_entry(self._folder, name, error))
        else:
            is_incomplete = any(entry.error for entry in contents.files)
            self.candidates.append(Candidate(name, contents, is_indexed=True, is_incomplete=is_incomplete))

    def _open_files(self, names: list[str]) -> dict[str, Contents]:
        opened = {}
        for name, result in index_files(self._folder, names).items():
            if isinstance(result, TarArchiveError) and file_names.promises_weights(name):
                result = self._open_archive(name)
            if isinstance(result, Contents) and any(result.groups.values()):
                opened[name] = result
            elif isinstance(result, Contents):
                self.other_files += result.files
                # Every Trainer saves its arguments as an object; any other pickle that names code is worth a word.
                self.problems += result.problems if name != "training_args.bin" else []
            elif file_names.promises_weights(name) or not isinstance(result, NotACheckpointError):
                self.errors.append(result)
                self.other_files.append(failed_entry(self._folder, name, result))
        return opened

    def _open_archive(self, name: str) -> Contents | CheckpointError:
        if self._folder.is_archive:
            return CheckpointError(f"{self._folder.child(name)} is an archive inside an archive. Unpack the outer one.")
        try:
            contents = open_tar(archive := self._folder.child(name))
        except CheckpointError as error:
            return error
        contents.files = [FileEntry(name, contents.files[0].format or "torch", archive.size(), len(contents.weights))]
        return contents

    def _add_sets(self, opened: dict[str, Contents]) -> None:
        sets: dict[str, list[Contents]] = defaultdict(list)
        for name, contents in opened.items():
            shard = file_names.shard_of(name)
            if contents.pieces:
                sets[file_names.piece_set(name)].append(contents)
            elif file_names.is_training_state(name):
                sets[name].append(contents)
            elif self._join is not None and not file_names.is_whole_model(name) and not file_names.rank_set(name):
                sets[f"*{name[name.rfind('.') :]}"].append(contents)
            else:
                sets[shard[0] if shard else file_names.rank_set(name) or name].append(contents)
        for name, parts in sets.items():
            try:
                self.candidates.append(self._candidate(name, parts))
            except CheckpointError as error:
                self.errors.append(error)
                self.other_files += [entry for part in parts for entry in part.files]

    def _candidate(self, name: str, parts: list[Contents]) -> Candidate:
        folder, first = str(self._folder), parts[0].files[0].file
        shard = file_names.shard_of(first)
        broken = [entry.file for entry in self.other_files if entry.error]
        if parts[0].pieces:
            if failed := [file for file in broken if file_names.piece_set(file) == name]:
                raise CheckpointError(
                    f"{listed(failed)} of {folder} did not open, so its pieces cannot be joined. Get it again."
                )
            if len(parts) > 1:
                return Candidate(name, pieces.join_recorded(parts, folder))
            pieces.note_pieces(parts[0])
            return Candidate(first, parts[0], is_incomplete=bool(parts[0].gaps))
        failed = [file for file in broken if file_names.rank_set(file) == name]
        if len(parts) == 1 and not shard and not (failed and self._join is not None):
            has_gap = not file_names.is_training_state(first) and ranks.note_gap(parts[0], [first])
            return Candidate(first, parts[0], is_incomplete=has_gap)
        shared = ranks.shared_keys(parts)
        are_pieces = file_names.is_certainly_a_rank(first) or 2 * len(shared) > min(len(part.weights) for part in parts)
        if self._join is not None and (shared or failed):
            if failed or (shard and len(parts) < shard[1]):
                raise CheckpointError(f"A piece of {name} in {folder} is absent or unreadable. Get it, then join them.")
            return Candidate(name, ranks.join_pieces(parts, self._join, folder))
        if shared and are_pieces:
            raise ranks.refusal(parts, folder)
        candidate = Candidate(name, combine(parts, folder), is_incomplete=bool(shard and len(parts) < shard[1]))
        if shard and candidate.is_incomplete:
            candidate.contents.note_absent(
                name,
                f"{name} is incomplete: only {len(parts)} of its {shard[1]} shards opened "
                f"({listed(part.files[0].file for part in parts)}). The rest are missing, or these are stale.",
            )
        elif not shard:
            candidate.is_incomplete = ranks.note_gap(candidate.contents, [part.files[0].file for part in parts])
        return candidate


def _shows_weights(folder: Location) -> bool:
    try:
        return any(file_names.promises_weights(entry.name) for entry in folder.children())
    except CheckpointError:
        return False


def _open_subfolders(folder: Location, subfolders: list[Location], join: ranks.Join | None, depth: int) -> Contents:
    """A diffusers pipeline is one model in parts; other subfolders are a run's steps, of which the last is shown."""
    opened: dict[str, Contents] = {}
    errors: list[CheckpointError] = []
    for subfolder in subfolders[-_MOST_SUBFOLDERS:] if depth < _DEEPEST_SUBFOLDER else []:
        try:
            opened[subfolder.name] = open_folder(subfolder, join, depth + 1)
        except NoWeightsError:
            continue
        except CheckpointError as error:
            errors.append(error)
    if not opened:
        raise (
            errors[0]
            if errors
            else NoWeightsError(
                f"{folder} holds no checkpoint: no file in it or in the {_DEEPEST_SUBFOLDER} levels below has tensors. "
                "Open the folder with the weights."
            )
        )
    for name, contents in opened.items():
        for entry in contents.files:
            entry.file = f"{name}/{entry.file}"
    parts = list(opened.values())
    if all(map(file_names.is_certainly_a_rank if join is None else file_names.rank_set, opened)):
        if not errors and all(part.pieces for part in parts):
            return pieces.join_recorded(parts, str(folder))
        if errors or (join is None and ranks.shared_keys(parts)):
            raise errors[0] if errors else ranks.refusal(parts, str(folder))
        if join is not None:
            return ranks.join_pieces(parts, join, str(folder))
        whole = combine(parts, str(folder))
        ranks.note_gap(whole, list(opened))
        return whole
    is_pipeline = folder.child("model_index.json").is_file()
    whole = _pipeline(opened) if is_pipeline else _last_step(opened, folder)
    whole.name = str(folder)
    whole.files = [entry for part in parts for entry in part.files]
    whole.stamps = [stamp for part in parts for stamp in part.stamps]
    whole.problems += map(str, errors)
    for name in _weighted_parts(folder) if is_pipeline else []:
        if name not in opened:
            whole.note_absent(name, f"The pipeline is incomplete: {folder} has no readable weights for its {name}.")
    return whole


def _weighted_parts(folder: Location) -> list[str]:
    """The models that a pipeline's index names, each as `[library, class]`."""
    try:
        stated = read_json(folder.child("model_index.json").blob())
    except CheckpointError:
        return []
    classes = {name: part[1] for name, part in stated.items() if isinstance(part, list) and len(part) == 2}
    return [name for name, cls in classes.items() if isinstance(cls, str) and not _WEIGHTLESS_PART.search(name + cls)]


def _pipeline(parts: dict[str, Contents]) -> Contents:
    tensors = {f"{name}.{key}": record for name, part in parts.items() for key, record in part.weights.items()}
    groups = {MAIN_GROUP: tensors}
    for name, part in parts.items():
        groups |= {f"{name}/{group}": others for group, others in list(part.groups.items())[1:]}
    problems = [
        problem.replace("group='", f"group='{name}/") for name, part in parts.items() for problem in part.problems
    ]
    gaps = [gap for part in parts.values() for gap in part.gaps]
    return Contents(groups, {name: part.meta for name, part in parts.items()}, problems, gaps=gaps)


def _last_step(steps: dict[str, Contents], folder: Location) -> Contents:
    tag = ""
    if folder.child("modules.json").is_file():  # sentence-transformers: the model, and then its heads
        tag = next(iter(steps))
    elif folder.child("latest").is_file():  # DeepSpeed names its newest step there
        blob = folder.child("latest").blob()
        tag = Window(blob, 0, min(blob.size, 255)).read().decode(errors="replace").strip()
    *earlier, last = sorted(steps, key=lambda name: name == tag)
    whole = steps[last]
    whole.groups |= {name: steps[name].weights for name in earlier}
    if earlier:
        whole.problems.append(
            f"{folder} has weights in several subfolders, and {last} is shown. "
            f"Open another ({listed(earlier)}) by its path, or with group=."
        )
    return whole
