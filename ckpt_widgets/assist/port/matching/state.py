"""What the search has chosen so far, and the target's pass under those choices."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ckpt_widgets.assist.port.matching.offers import Offer, Offers
from ckpt_widgets.assist.port.reading.addresses import Grid, Tensor
from ckpt_widgets.assist.port.reading.matrices import Matrix
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.verify.tracing.tape import Replay

# Two right passes drift apart by rounding, so what counts as agreeing grows with the drift seen so far.
_SINGLE_PRECISION = (3e-5, 2e-3)
_HALF_PRECISION = (4e-2, 1e-1)
_DRIFT_ALLOWED = 8


class Piece(NamedTuple):
    """Elements of the target's weights: `factor` times elements of the source's, plus `offset`."""

    target: Grid
    source: Grid | None  # None for zeros
    factor: float = 1.0
    offset: float = 0.0


class Share(NamedTuple):
    """Output channels of a target matrix, and those of a source matrix that they are."""

    channels: np.ndarray
    offer: Offer
    origins: np.ndarray
    factor: float = 1.0
    turn: tuple[int, bool] | None = None  # the rotary order, where that was tried and not read off the tape


@dataclass
class Option:
    """One way to take a step. The lower its cost, the sooner it is tried."""

    cost: float
    pieces: list[Piece] = field(default_factory=list)
    matrix: Matrix | None = None  # of the target
    shares: list[Share] = field(default_factory=list)
    taken: list[Hashable] = field(default_factory=list)  # of the source: groups, merged matrices, biases
    error: float = 0.0  # of the input that it rests on


class Mismatch(NamedTuple):
    """The input of a step is no activation of the source."""

    error: float
    nearest: Matrix | None = None


class Difference(NamedTuple):
    """A place where no choice of weights makes the target compute what the source does."""

    matrix: Matrix | None  # the target's, whose input differs; None for the models' outputs
    value: int
    counterpart: Matrix | None
    error: float


class Step(ABC):
    """One decision, or one check. Steps are taken in the order of the target's pass."""

    position: float
    signature: Hashable = None  # equal for the same step in each repeat of a block

    @abstractmethod
    def options(self, state: "State") -> Iterator[Option] | Mismatch:
        """The cheapest first."""

    def apply(self, state: "State", option: Option) -> None:
        for piece in option.pieces:
            state.write(piece)


class State:
    def __init__(self, source: TracedModel, target: TracedModel) -> None:
        self.source, self.target, self.offers = source, target, Offers(source)
        self.replay = Replay(target.tape)
        self.chosen: list[Option] = []  # for each step taken
        self.shares: dict[Matrix, list[Share]] = {}
        self.taken: set[Hashable] = set()
        self.used = {matrix: np.zeros(matrix.outputs, np.int32) for matrix in source.matrices}
        self.free = {matrix: matrix.outputs for matrix in source.matrices}
        results = [model.tape.values[node.outputs[0]] for model in (source, target) for node in model.matrix_at]
        is_half = any("float16" in str(result.dtype).lower() for result in results)
        self._least, self._most = _HALF_PRECISION if is_half else _SINGLE_PRECISION
        self.norms_are_displaced = False  # then their inputs mislead, and they are paired in their order
        self._drifts = [0.0]
        self._fresh: list[set[Hashable]] = []
        self._written: dict[Tensor, np.ndarray] = {}

    @property
    def tolerance(self) -> float:
        return min(max(self._least, _DRIFT_ALLOWED * self._drifts[-1]), self._most)

    def push(self, option: Option) -> None:
        self.chosen.append(option)
        self._drifts.append(max(self._drifts[-1], option.error))
        self._fresh.append(set(option.taken) - self.taken)
        self.taken |= self._fresh[-1]
        self._count(option.shares, 1)
        if option.matrix:
            self.shares[option.matrix] = option.shares

    def back_to(self, steps: int) -> None:
        """The target's values stay as they are, since taking a step again writes them again."""
        while len(self.chosen) > steps:
            option = self.chosen.pop()
            self._count(option.shares, -1)
            if option.matrix:
                del self.shares[option.matrix]
            self._drifts.pop()
            self.taken -= self._fresh.pop()

    def _count(self, shares: Sequence[Share], change: int) -> None:
        for share in shares:
            matrix = share.offer.matrix
            self.used[matrix][share.origins] += change
            self.free[matrix] = matrix.outputs - int(np.count_nonzero(self.used[matrix]))

    def is_ready(self, value: int) -> bool:
        """Whether every matrix just before a source value has found its counterpart."""
        before = self.source.matrices_before(value)
        return all(self.free[matrix] < matrix.outputs or matrix in self.taken for matrix in before)

    def values_of(self, piece: Piece) -> np.ndarray:
        if piece.source is None:
            return np.full((len(piece.target.rows), len(piece.target.columns)), piece.offset, np.float32)
        values = self.source.space.read(piece.source)
        return values if (piece.factor, piece.offset) == (1, 0) else values * piece.factor + piece.offset

    def write(self, piece: Piece) -> None:
        space, values, (rows, columns) = self.target.space, self.values_of(piece), piece.target
        for tensor, mask in space.by_tensor(rows):
            assert tensor.value is not None
            if values.size == tensor.size and mask.all() and _is_in_order(piece.target):
                self.replay.set(tensor.value, values.reshape(tensor.shape))
                continue
            if tensor not in self._written:
                self._written[tensor] = np.zeros(tensor.size, values.dtype)
            self._written[tensor][rows[mask, None] - tensor.start + columns] = values[mask]
            self.replay.set(tensor.value, self._written[tensor].reshape(tensor.shape).copy())


def _is_in_order(grid: Grid) -> bool:
    return bool((np.diff(grid.columns) == 1).all() and (np.diff(grid.rows) == len(grid.columns)).all())


def rounded(factor: float) -> float:
    """A factor without the noise of float32."""
    return 1.0 if abs(factor - 1) < 2e-6 else float(f"{factor:.7g}")
