"""More inputs like the example, so that a proof does not rest on the one batch that a search has seen.

Each value is replaced by a function of itself. So two inputs that hold the same values in different layouts, such as
an image with its channels first and last, still do afterwards.
"""

from functools import partial
from typing import Any

import numpy as np

from ckpt_widgets.verify.frameworks.base import map_leaves, named_leaves

_MOST_VALUES_OF_A_MASK = 2
_FEWEST_TOKENS = 5
_MOST_CODES = 2**22
_MOST_JOINED, _MOST_VALUES_JOINED = 16, 2**14  # tokens, but no real image: all activations are held in memory


def other_batch(source_inputs: Any, target_inputs: Any, seed: int) -> tuple[Any, Any] | None:
    """None if nothing can be varied. Masks stay, and so does an input that only one model gets."""
    theirs, ours, random = _arrays(source_inputs), _arrays(target_inputs), np.random.default_rng(seed)
    changed: dict[int, np.ndarray] = {}
    distinct = {id(array): _distinct(array) for array in (*theirs, *ours)}
    for array in theirs:
        values = distinct[id(array)]
        alike, twins = (
            [each for each in side if np.array_equal(distinct[id(each)], values)] for side in (theirs, ours)
        )
        if id(array) not in changed and twins and len(values) > _MOST_VALUES_OF_A_MASK and np.isfinite(values).all():
            new = _other_values(values, random)
            for each in (*alike, *twins):
                changed[id(each)] = new[np.searchsorted(values, each.astype(np.float64))].astype(each.dtype)
    # With nothing else, the first input is the data, though it looks like a mask: all zeros, or all ones.
    for array in theirs[:1] if not changed else ():
        if twins := [each for each in ours if np.array_equal(each, array)][:1]:
            drawn = random.integers(0, max(int(array.max()), 1) + 1, array.shape) if array.dtype.kind in "iub" else None
            noise = random.standard_normal(array.shape) if drawn is None else drawn
            changed = {id(each): noise.astype(each.dtype) for each in (array, *twins)}
    if not changed:
        return None
    vary = partial(map_leaves, change=lambda leaf: changed.get(id(leaf), leaf))
    return vary(source_inputs), vary(target_inputs)


def larger_batch(source_inputs: Any, target_inputs: Any, seed: int) -> tuple[Any, Any] | None:
    """Several other batches joined along the first axis, so that a router reaches more of its experts."""
    theirs, ours = _arrays(source_inputs), _arrays(target_inputs)
    if not theirs or not ours or not theirs[0].ndim or theirs[0].shape[:1] != ours[0].shape[:1]:
        return None
    count = min(_MOST_JOINED, _MOST_VALUES_JOINED // theirs[0].size)
    drawn = [_arrays(other_batch(source_inputs, target_inputs, seed * _MOST_JOINED + each)) for each in range(count)]
    if count < 2 or not all(drawn):
        return None
    joined = {
        id(array): np.concatenate(others)
        for array, *others in zip(theirs + ours, *drawn, strict=True)
        if array.shape[:1] == theirs[0].shape[:1]
    }
    vary = partial(map_leaves, change=lambda leaf: joined.get(id(leaf), leaf))
    return vary(source_inputs), vary(target_inputs)


def is_uniform(inputs: Any) -> bool:
    """Whether each input is one value throughout. Weights in the wrong order can agree on that."""
    arrays = [array for array in _arrays(inputs) if array.size > 1]
    return bool(arrays) and all(len(_distinct(array)) == 1 for array in arrays)


def _arrays(inputs: Any) -> list[np.ndarray]:
    return [leaf for _, leaf in named_leaves(inputs, _is_array) if leaf.size and leaf.dtype.kind != "c"]


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray)


def _distinct(array: np.ndarray) -> np.ndarray:
    return np.unique(array.astype(np.float64))


def _other_values(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Whole numbers, such as token ids, are drawn from their range. Others change places.

    The largest whole number stays, since it may end the text, and a model may look for it.
    """
    low, count = values[0], values[-1] - values[0] + 1
    if (values % 1 == 0).all() and count <= _MOST_CODES:
        kept = int(len(values) >= _FEWEST_TOKENS)
        drawn = low + random.choice(int(count) - kept, len(values) - kept, replace=False)
        return np.concatenate([drawn, values[len(drawn) :]])
    return random.permutation(values)
