"""More inputs like the example, so that a proof does not rest on the one batch that a search has seen.

Each value is replaced by a function of itself. So two inputs that hold the same values in different layouts, such as
an image with its channels first and last, still do afterwards.
"""

from typing import Any

import numpy as np

from ckpt_widgets.verify.frameworks.base import map_leaves, named_leaves

_MOST_VALUES_OF_A_MASK = 2
_MOST_CODES = 2**22


def other_batch(source_inputs: Any, target_inputs: Any, seed: int) -> tuple[Any, Any] | None:
    """None if nothing can be varied. Masks stay, and so does an input that only one model gets."""
    theirs, ours = ([leaf for _, leaf in named_leaves(each, _is_array)] for each in (source_inputs, target_inputs))
    changed: dict[int, np.ndarray] = {}
    for array in theirs:
        if array.dtype.kind == "c" or len(values := _distinct(array)) <= _MOST_VALUES_OF_A_MASK:
            continue
        twins = [each for each in ours if each.dtype.kind != "c" and np.array_equal(_distinct(each), values)]
        if twins and np.isfinite(values).all():
            new = _other_values(values, np.random.default_rng(seed))
            for each in (array, *twins):
                changed[id(each)] = new[np.searchsorted(values, each.astype(np.float64))].astype(each.dtype)
    if not changed:
        return None
    source, target = (
        map_leaves(each, lambda leaf: changed.get(id(leaf), leaf)) for each in (source_inputs, target_inputs)
    )
    return source, target


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _distinct(array: np.ndarray) -> np.ndarray:
    return np.unique(array.astype(np.float64))


def _other_values(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers, such as token ids, are drawn from their range. Others change places."""
    low, count = values[0], values[-1] - values[0] + 1
    if (values % 1 == 0).all() and count <= _MOST_CODES:
        return low + random.choice(int(count), len(values), replace=False)
    return random.permutation(values)
