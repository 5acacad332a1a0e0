"""Joining the pieces that the ranks of a model-parallel run saved under the same keys."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from ckpt_widgets.core.computed.blocks import Block, block_record
from ckpt_widgets.core.computed.joins import concatenated
from ckpt_widgets.core.dtypes import as_bytes
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, Joined
from ckpt_widgets.formats.folders import file_names

Join = int | Mapping[str, int | None]

_STEP_ENTRIES = ("step", "global_step", "global_steps", "iteration", "iter_num", "epoch")


def shared_keys(parts: Sequence[Contents]) -> list[str]:
    seen: set[str] = set()
    shared: dict[str, None] = {}
    for part in parts:
        shared |= dict.fromkeys(key for key in part.weights if key in seen)
        seen.update(part.weights)
    return list(shared)


def refusal(parts: Sequence[Contents], folder: str) -> CheckpointError:
    keys = shared_keys(parts)
    return CheckpointError(
        f"{folder} holds rank pieces, not copies: {listed(part.files[0].file for part in parts)} share "
        f"{counted(len(keys), 'key')} ({listed(keys)}), so each holds a part of those tensors, and the files do not "
        "say along which axis. State it, as in Checkpoint(folder, join=0) or "
        "join={'*.wo.weight': 1, '*norm*': None, '*': 0}, where None marks what every rank holds whole. "
        "To see one piece, open its file."
    )


def check_same_step(parts: Sequence[Contents], folder: str) -> None:
    """A run that is killed while it saves leaves some ranks' files from the step before."""
    for name in _STEP_ENTRIES:
        stated = {str(part.meta[name]): part.files[0].file for part in parts if type(part.meta.get(name)) in (int, str)}
        if len(stated) > 1:
            files = listed(f"{file} has {name} {value}" for value, file in stated.items())
            raise CheckpointError(f"The rank files of {folder} are not from one save: {files}. Use a whole step.")


def join_pieces(parts: Sequence[Contents], join: Join, folder: str) -> Contents:
    if (gap := file_names.missing_rank([part.files[0].file for part in parts])) is not None:
        raise CheckpointError(f"{folder} lacks the piece of rank {gap}. Get it, then join the pieces.")
    check_same_step(parts, folder)
    pieces: dict[str, dict[str, TensorRecord]] = {}
    for part in parts:
        for key, record in part.weights.items():
            pieces.setdefault(key, {})[part.files[0].file] = record
    axes = join if isinstance(join, Mapping) else {"*": join}
    tensors = {key: _join(key, list(records.values()), axes, folder) for key, records in pieces.items()}
    joined = {tuple(held): key for key, held in pieces.items() if tensors[key].shape != next(iter(held.values())).shape}
    for names, key in joined.items():
        if not file_names.are_one_series(names):
            raise CheckpointError(
                f"{listed(names)} of {folder} all hold {key}, but are not one series of ranks: pipeline stages, "
                "replicas and steps repeat a key without being its pieces. Put each series in a folder of its own."
            )
    whole = Contents({next(iter(parts[0].groups)): tensors}, parts[0].meta, name=folder)
    for key, held in pieces.items():
        sizes = zip(tensors[key].shape, next(iter(held.values())).shape, strict=True)
        for axis in (axis for axis, (new, old) in enumerate(sizes) if new != old):
            whole.joined[tensors[key]] = Joined(axis, len(held))
    for part in parts:
        whole.problems += part.problems
        whole.gaps += part.gaps
        whole.files += part.files
        whole.stamps += [*part.stamps, dict(axes)]
        whole.groups |= {f"{part.files[0].file}/{name}": group for name, group in list(part.groups.items())[1:]}
    return whole


def note_gap(contents: Contents, names: list[str]) -> bool:
    """Whether the names show that a piece is absent. If so, `contents` says it."""
    if (gap := file_names.missing_rank(names)) is not None:
        contents.note_absent(f"piece {gap}", f"The model is incomplete: {listed(names)} came without piece {gap}.")
    return gap is not None


def _join(key: str, pieces: list[TensorRecord], axes: Mapping[str, int | None], folder: str) -> TensorRecord:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    pattern = key if key in axes else next((pattern for pattern in axes if fnmatchcase(key, pattern)), None)
    if pattern is None:
        raise CheckpointError(f"join states no axis for {key} of {folder}. Add a pattern for it, or '*' for the rest.")
    axis, ndim = axes[pattern], len(first.shape)
    if axis is None or not ndim:
        return replicated(key, pieces, folder)
    fits = isinstance(axis, int) and -ndim <= axis < ndim and {len(piece.shape) for piece in pieces} == {ndim}
    axis = axis % ndim if fits else 0
    if not fits or len({(each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in pieces}) > 1:
        raise CheckpointError(
            f"The pieces of {key} in {folder} ({listed(f'{each.dtype} {list(each.shape)}' for each in pieces)}) do not "
            f"join along axis {axes[pattern]!r}. Give it another axis in join, or None if every rank holds it whole."
        )
    return concatenated(pieces, axis, file=folder)


def replicated(key: str, copies: Sequence[TensorRecord], folder: str) -> TensorRecord:
    """The tensor that every rank holds whole. Reading it checks that the copies agree."""
    refusal = f"{key} differs between the ranks of {folder}, so it is no replica. Give it an axis."
    return block_record(partial(_agreed, refusal), copies[0].dtype, copies[0].shape, copies, whole_axes=0, file=folder)


def _agreed(refusal: str, block: Block, first: TensorRecord, *others: TensorRecord) -> None:
    values, spare = block.read(first, block.index, block.out), block.scratch(block.out.shape, first.dtype)
    for other in others:
        is_alike = (other.dtype, other.shape) == (first.dtype, first.shape)
        if not is_alike or not np.array_equal(as_bytes(block.read(other, block.index, spare)), as_bytes(values)):
            raise CheckpointError(refusal)
