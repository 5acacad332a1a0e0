"""Joining pieces whose files record where they belong: DTensors, and torch's safetensors for each rank."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from ckpt_widgets.core.computed.joins import assembled
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, Piece
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.ranks import check_same_step, replicated
from ckpt_widgets.formats.readers.chunked import tile

_Held = list[tuple[TensorRecord, Piece]]


def note_pieces(contents: Contents) -> None:
    """Say so if a file, taken by itself, has only parts of its tensors."""
    pieces = {key: (record, contents.pieces.get(record)) for key, record in contents.weights.items()}
    if keys := [key for key, (record, piece) in pieces.items() if piece and piece.whole != record.shape]:
        contents.gaps.append(
            f"{contents.name} holds one rank's pieces of {counted(len(keys), 'tensor')} ({listed(keys)}). "
            "Open a folder with the files of all ranks for the whole model."
        )
        contents.problems.append(contents.gaps[-1])


def join_recorded(parts: Sequence[Contents], folder: str) -> Contents:
    names = [part.files[0].file for part in parts]
    if lacking := file_names.missing_piece_file(names):
        raise CheckpointError(f"{folder} lacks {lacking}. Get the files of all ranks, then open it again.")
    check_same_step(parts, folder)
    whole = Contents({}, dict(parts[0].meta), name=folder, modified=max(part.modified for part in parts))
    whole.meta.pop("DCP_SHARDING_INFO", None)
    held: dict[tuple[str, str], list[TensorRecord]] = defaultdict(list)
    places: dict[TensorRecord, Piece] = {}
    for part in parts:
        for group, tensors in part.groups.items():
            for key, record in tensors.items():
                held[group, key].append(record)
        places |= part.pieces
        whole.problems += [problem for problem in part.problems if problem not in part.gaps]
        whole.files += part.files
        whole.stamps += part.stamps
    made: dict[Hashable, TensorRecord] = {}  # so that tied tensors stay tied
    for (group, key), records in held.items():
        if (same := tuple(records)) not in made:
            made[same] = _whole_tensor(key, records, places, folder)
        whole.groups.setdefault(group, {})[key] = made[same]
    return whole


def _whole_tensor(
    key: str, records: list[TensorRecord], places: dict[TensorRecord, Piece], folder: str
) -> TensorRecord:
    first, held = records[0], [(record, places[record]) for record in records if record in places]
    if not held:
        # Each rank keeps its own counters and running statistics, and torch takes the first rank's.
        return replicated(key, records, folder) if len(first.shape) > 1 and len(records) > 1 else first
    shape, filled = held[0][1].whole, [(record, piece) for record, piece in held if record.numel]
    if not filled and (shape is None or 0 in shape):
        return first
    if len({(record.dtype, len(record.shape), piece.whole) for record, piece in filled}) == 1:
        by_corner = dict(reversed(list(zip(_corners(filled), (record for record, _ in filled), strict=True))))
        ends = [map(sum, zip(corner, record.shape, strict=True)) for corner, record in by_corner.items()]
        shape = tuple(map(max, zip(*ends, strict=True))) if shape is None else shape
        if tile(shape, tuple((corner, record.shape) for corner, record in by_corner.items())):
            pieces = list(by_corner.values())
            return pieces[0] if len(pieces) == 1 else assembled(pieces, list(by_corner), shape, file=folder)
    raise CheckpointError(
        f"The pieces of {key} in {folder} ({listed(str(list(record.shape)) for record in records)}) do not make a "
        "whole tensor: a rank's file is absent, or is from another run. Get the files of all ranks."
    )


def _corners(held: _Held) -> list[Shape]:
    """Where each piece starts. A DTensor's piece starts where those before it along the axis end."""
    if held[0][1].whole is None:
        return [tuple(offset for (offset,) in piece.order) for _, piece in held]
    starts: list[dict[Shape, int]] = []
    for axis in range(len(held[0][1].order)):
        sizes, start = {piece.order[axis]: record.shape[axis] for record, piece in held}, 0
        starts.append({})
        for place in sorted(sizes):
            starts[axis][place], start = start, start + sizes[place]
    return [tuple(along[place] for along, place in zip(starts, piece.order, strict=True)) for _, piece in held]
