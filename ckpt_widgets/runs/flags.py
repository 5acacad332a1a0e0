"""Which parts are unsound at which steps.

Moves are compared as root mean squares, so that tensors of any size compare. A tensor that starts at zero has no size
of its own to compare a move with, so none counts as smaller than the model's typical matrix.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from ckpt_widgets.model import roles
from ckpt_widgets.runs.measuring import GAP, INF, NAN, NORM

FLAGS = ("", "zero", "jump", "huge", "inf", "nan")  # a graver one has a higher code
SOUND, ZERO, JUMP, HUGE, HAS_INF, HAS_NAN = range(len(FLAGS))

# The limits leave room above the largest figures of the sound trainings in tests/runs/trainings.py.
_ALWAYS_A_JUMP = 50  # times its own size, in one move
_LEAST_JUMP = 1  # times its own size
_SURPRISE = 10  # times what its earlier moves let one expect
_DOUBLINGS = 3  # in a row
_HUGE = 1e4  # a root mean square that no learnt tensor has


def flag_parts(figures: np.ndarray, sizes: np.ndarray, role: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """A code from FLAGS for each step and part. `sizes` has each part's number of elements."""
    is_learnt = ~np.isin(role, [roles.BUFFER, roles.SENTINEL, roles.SCALES]) & (sizes > 1)
    is_matrix = np.isin(role, [roles.MATRIX, roles.UPDATE])
    size, move = (figures[..., column] / np.sqrt(np.maximum(sizes, 1)) for column in (NORM, GAP))
    flags = np.zeros(size.shape, np.uint8)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # the median of nothing is NaN, which flags nothing
        typical = _typical(size, role == roles.MATRIX if (role == roles.MATRIX).any() else is_learnt)
        flags[_zeroed(size, typical) & is_matrix] = ZERO
        flags[_jumps(size, move, typical, is_learnt, np.diff(numbers, prepend=numbers[0])) & is_learnt] = JUMP
    flags[(size > _HUGE) & is_learnt & (role != roles.VECTOR) & (flags != JUMP)] = HUGE
    flags[(figures[..., INF] > 0) & (role != roles.SENTINEL)] = HAS_INF
    flags[figures[..., NAN] > 0] = HAS_NAN
    return flags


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
    size: np.ndarray, move: np.ndarray, typical: np.ndarray, is_learnt: np.ndarray, spans: np.ndarray
) -> np.ndarray:
    jumped = np.zeros(size.shape, bool)
    usual_move = _typical(move, is_learnt)
    # The largest move so far, its span, and the size from before a jump.
    pace, longest, sound_size = np.full(size.shape[1], np.nan), 0, np.full(size.shape[1], np.nan)
    doublings = np.zeros(size.shape[1], int)
    for step in range(1, len(size)):
        before = size[step - 1]
        floor = np.where(before == 0, np.fmax(typical[step - 1], typical[step]), typical[step - 1])
        growth = move[step] / np.fmax(before, floor)
        # In a warm-up the distance grows with the square of the time, so a longer span allows that much more.
        allowance = max(spans[step] / longest, 1) ** 2 if longest else np.inf
        is_large = growth > _LEAST_JUMP
        doublings = np.where(is_large & (move[step] > 2 * allowance * move[step - 1]), doublings + 1, 0)
        is_new = (growth > _ALWAYS_A_JUMP) | (is_large & (move[step] > _SURPRISE * allowance * pace))
        is_new |= doublings >= _DOUBLINGS
        sound_size = np.where(jumped[step - 1], sound_size, np.fmax(before, floor))
        jumped[step] = is_new | (jumped[step - 1] & (size[step] > 1.5 * sound_size))
        if usual_move[step] > 0:  # a part that has rested so far may start to move like the others
            pace = np.fmax(pace, np.where(jumped[step], np.nan, np.fmax(move[step], usual_move[step])))
            longest = max(longest, spans[step])
    return jumped
