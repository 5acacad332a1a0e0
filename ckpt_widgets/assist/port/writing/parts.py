"""Pieces cut at the edges of tensors. Numbered tensors that the other model holds as one are seen as one too."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.formulas import Applied, Stored
from ckpt_widgets.assist.port.matching.state import Piece
from ckpt_widgets.assist.port.reading.addresses import Grid, Space, Tensor
from ckpt_widgets.assist.shapes.solver import STACKED
from ckpt_widgets.assist.writing.names import PLAIN_NUMBER
from ckpt_widgets.rules.ops.parts import Stack


@dataclass(frozen=True, eq=False)
class Part:
    """A piece within one tensor of each model. Its grids count from each tensor's first element."""

    tensor: Tensor
    target: Grid
    origin: Tensor | None
    source: Grid | None
    factor: float
    offset: float


class _Member(NamedTuple):
    stack: Tensor
    start: int


def parts_of(pieces: Iterable[Piece], source: Space, target: Space) -> dict[Tensor, list[Part]]:
    """By the target's tensor. One whose formula is a stack stands for its members."""
    parts = [part for piece in pieces for part in _cut(piece, source, target)]
    members = _members([(part.tensor, part.target, part.origin) for part in parts])
    members |= _members([(part.origin, part.source, part.tensor) for part in parts])
    by_tensor = defaultdict(list)
    for part in parts:
        if part.source and part.origin and (member := members.get(part.origin)):
            part = replace(part, origin=member.stack, source=part.source._replace(rows=part.source.rows + member.start))
        if member := members.get(part.tensor):
            part = replace(part, tensor=member.stack, target=part.target._replace(rows=part.target.rows + member.start))
        by_tensor[part.tensor].append(part)
    return by_tensor


def _cut(piece: Piece, source: Space, target: Space) -> Iterator[Part]:
    for tensor, mask in target.by_tensor(piece.target.rows):
        places = Grid(piece.target.rows[mask] - tensor.start, piece.target.columns)
        if piece.source is None:
            yield Part(tensor, places, None, None, 1.0, piece.offset)
            continue
        rows = piece.source.rows[mask]
        for origin, within in source.by_tensor(rows):
            theirs = Grid(rows[within] - origin.start, piece.source.columns)
            yield Part(tensor, Grid(places.rows[within], places.columns), origin, theirs, piece.factor, piece.offset)


def _members(meetings: list[tuple[Tensor | None, Grid | None, Tensor | None]]) -> dict[Tensor, _Member]:
    """Each meeting is a tensor of one model, a place in it, and the other model's tensor that answers to that place."""
    places: dict[Tensor | None, set[tuple[Tensor | None, int | None]]] = defaultdict(set)
    for whole, grid, other in meetings:
        places[whole].add((other, _index(whole, grid) if whole and grid else None))
    counts = Counter(other for found in places.values() for other, _ in found)
    members: dict[Tensor, _Member] = {}
    for whole, found in places.items():
        own = {
            (other.key, index): other
            for other, index in found
            if other and index is not None and counts[other] == 1 and isinstance(other.formula, Stored)
        }
        if not whole or len(own) < len(found):
            continue
        families = list(_families(own, whole.shape[0]))
        for family in families if sum(map(len, families)) == len(own) else ():
            formula = Applied(Stack(STACKED), tuple(each.formula for each in family))
            stack = Tensor(formula, (len(family), *family[0].shape), 0)
            members |= {each: _Member(stack, index * each.size) for index, each in enumerate(family)}
    return members


def _index(tensor: Tensor, grid: Grid) -> int | None:
    """Along the first axis, if all of the grid has the same."""
    if len(tensor.shape) < 2 or tensor.shape[0] < 2:
        return None
    step = tensor.size // tensor.shape[0]
    first, last = (int(end(grid.rows) + end(grid.columns)) // step for end in (np.min, np.max))
    return first if first == last else None


def _families(tensors: dict[tuple[str, int], Tensor], count: int) -> Iterator[list[Tensor]]:
    """Those of one shape whose keys differ only in a number, which is their index."""
    for key in (key for key, index in tensors if not index):
        for number in PLAIN_NUMBER.finditer(key):
            names = [(f"{key[: number.start()]}{index}{key[number.end() :]}", index) for index in range(count)]
            if all(name in tensors and tensors[name].shape == tensors[key, 0].shape for name in names):
                yield [tensors[name] for name in names]
                break
