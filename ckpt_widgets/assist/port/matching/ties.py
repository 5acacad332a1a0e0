"""The search fills each use of a tied weight on its own. Here they are made one again."""

from collections.abc import Mapping

import numpy as np

from ckpt_widgets.assist.port.matching.causes import Cause, layer_of
from ckpt_widgets.assist.port.matching.search import Search
from ckpt_widgets.assist.port.matching.state import Piece, rounded
from ckpt_widgets.assist.port.matching.vector_steps import VectorStep
from ckpt_widgets.assist.port.reading.addresses import Grid
from ckpt_widgets.assist.port.reading.vectors import GAIN, SHIFT

_ROWS_COMPARED = 4


def with_ties_kept(search: Search, ties: Mapping[str, str]) -> tuple[list[Piece], Cause | None]:
    """All the pieces, and why the ties cannot be kept if so. `ties` gives the first key of each tied one.

    An embedding that takes in a scale takes it into its tied head too, so the norm before the head gives it back.
    """
    state, cause = search.state, None
    pieces = [list(option.pieces) for option in state.chosen]
    firsts: dict[str, tuple[str, Piece]] = {}
    for number, own in enumerate(pieces):
        if len(own) != 1 or (source := own[0].source) is None:
            continue
        piece, tensor = own[0], state.target.space.tensor_at(own[0].target.rows[0])
        if len(source.rows) * len(source.columns) != tensor.size:
            continue
        key, first = firsts.setdefault(ties.get(tensor.key, tensor.key), (tensor.key, piece))
        if first is piece or first.source is None or len(first.source.rows) != len(source.rows):
            continue
        earlier, later = (Grid(each.rows[:_ROWS_COMPARED], each.columns) for each in (first.source, source))
        before = search.steps[number - 1]
        if not np.array_equal(state.source.space.read(earlier), state.source.space.read(later)):
            cause = Cause(layer_of(tensor.key), f"the target ties it to {key}, and the source has two weights", False)
        elif piece.factor != first.factor and isinstance(before, VectorStep) and GAIN in before.group.vectors:
            ratio = piece.factor / first.factor
            own[0] = piece._replace(factor=first.factor)
            for place, (role, vector) in enumerate(before.group.vectors.items()):
                if role in (GAIN, SHIFT) and pieces[number - 1]:
                    old = pieces[number - 1][place]
                    offset = float(f"{(old.offset + vector.constant) * ratio - vector.constant:.7g}")
                    pieces[number - 1][place] = old._replace(factor=rounded(old.factor * ratio), offset=offset)
    return [piece for own in pieces for piece in own], cause
