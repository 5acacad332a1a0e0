"""Which parts are unsound at which steps.

Moves are compared as root mean squares, so that tensors of any size compare. A tensor that starts at zero has no size
of its own to compare a move with, so none counts as smaller than the model's typical matrix.

A model that starts small may sit on a plateau and then learn all at once. Such a move is sudden, but it stays near
the natural size: 1 for a vector, and for a matrix the size at which it neither shrinks nor stretches its input.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ckpt_widgets.model.names import roles
from ckpt_widgets.runs.measuring import GAP, INF, NAN, NORM, Part


class _Limit(NamedTuple):
    own_sizes: float = 0
    natural_sizes: float = 0  # or own sizes, where those are larger
    expected_moves: float = 0  # going by the earlier moves
    usual_moves: float = 0  # of the other tensors, which all move further when the learning rate steps up


FLAGS = ("", "zero", "jump", "huge", "inf", "nan")  # a graver one has a higher code
SOUND, ZERO, JUMP, HUGE, HAS_INF, HAS_NAN = range(len(FLAGS))

# A move is a jump if it passes all figures of a limit. They leave room above the largest seen in sound small
# trainings like those of tests/runs/trainings.py: 35 times the own size, and 44 times the expected move.
_LIMITS = (
    _Limit(own_sizes=100),
    _Limit(natural_sizes=30),
    _Limit(natural_sizes=2, expected_moves=10),
    _Limit(own_sizes=1, natural_sizes=0.5, expected_moves=200),
    _Limit(own_sizes=1, expected_moves=200, usual_moves=20),
)
_DOUBLINGS = 3  # in a row
_HUGE = 1e4  # a root mean square that no learnt tensor has


def flag_parts(
    parts: Sequence[Part], figures: np.ndarray, sizes: np.ndarray, role: np.ndarray, numbers: Sequence[int]
) -> np.ndarray:
    """A code from FLAGS for each step and part. `sizes` has each part's number of elements."""
    is_learnt = ~np.isin(role, [roles.BUFFER, roles.SENTINEL, roles.SCALES]) & (sizes > 1)
    is_matrix = np.isin(role, [roles.MATRIX, roles.UPDATE])
    size, move = (figures[..., column] / np.sqrt(np.maximum(sizes, 1)) for column in (NORM, GAP))
    flags = np.zeros(size.shape, np.uint8)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the median of nothing is NaN, which flags nothing
        typical = _typical(size, role == roles.MATRIX if (role == roles.MATRIX).any() else is_learnt)
        flags[_zeroed(size, typical) & is_matrix] = ZERO
        spans = np.diff(numbers, prepend=numbers[0])
        natural = np.array([_natural_size(part) for part in parts])
        flags[_jumps(size, move, typical, natural, is_learnt, spans) & is_learnt] = JUMP
    flags[(size > _HUGE) & is_learnt & (role != roles.VECTOR) & (flags != JUMP)] = HUGE
    flags[(figures[..., INF] > 0) & (role != roles.SENTINEL)] = HAS_INF
    flags[figures[..., NAN] > 0] = HAS_NAN
    return flags


def _natural_size(part: Part) -> float:
    return max(part.shape) ** -0.5 if sum(size > 1 for size in part.shape) > 1 else 1.0


def _typical(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """At each step, the median of the values above zero."""
    return np.array([np.median(row[row > 0]) for row in values[:, among]])


def _zeroed(size: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """All zero, where it was of an ordinary size. One that has faded away under weight decay is not."""
    zeroed = np.zeros(size.shape, bool)
    for step in range(1, len(size)):
        zeroed[step] = (size[step] == 0) & (zeroed[step - 1] | (size[step - 1] > 0.01 * typical[step - 1]))
    return zeroed


def _jumps(
    size: np.ndarray,
    move: np.ndarray,
    typical: np.ndarray,
    natural: np.ndarray,
    is_learnt: np.ndarray,
    spans: np.ndarray,
) -> np.ndarray:
    jumped = np.zeros(size.shape, bool)
    usual_move = _typical(move, is_learnt)
    # The largest move so far, its span, and the size from before a jump.
    pace, longest, sound_size = np.full(size.shape[1], np.nan), 0, np.full(size.shape[1], np.nan)
    doublings = np.zeros(size.shape[1], int)
    for step in range(1, len(size)):
        before = size[step - 1]
        floor = np.where(before == 0, np.fmax(typical[step - 1], typical[step]), typical[step - 1])
        own = np.fmax(before, floor)
        growth, reach = move[step] / own, move[step] / np.fmax(own, natural)
        # In a warm-up the distance grows with the square of the time, so a longer span allows that much more.
        allowance = max(spans[step] / longest, 1) ** 2 if longest else np.inf
        surprise = np.nan_to_num(move[step] / (allowance * pace))
        doublings = np.where((reach > 1) & (move[step] > 2 * allowance * move[step - 1]), doublings + 1, 0)
        is_new = doublings >= _DOUBLINGS
        for limit in _LIMITS:
            is_far = (growth > limit.own_sizes) & (reach > limit.natural_sizes)
            is_new |= is_far & (surprise >= limit.expected_moves) & ~(move[step] < limit.usual_moves * usual_move[step])
        sound_size = np.where(jumped[step - 1], sound_size, own)
        jumped[step] = is_new | (jumped[step - 1] & (size[step] > 1.5 * sound_size))
        if usual_move[step] > 0:  # a part that has rested so far may start to move like the others
            pace = np.fmax(pace, np.where(jumped[step], np.nan, np.fmax(move[step], usual_move[step])))
            longest = max(longest, spans[step])
    return jumped
