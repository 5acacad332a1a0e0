"""DoRA's magnitudes for a weight that rules have rearranged."""

from math import prod

import numpy as np

from ckpt_widgets.core.computed.joins import reshaped
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.lora.editing.draft import in_memory

_LARGEST_ERROR = 1e-6  # of an output's length


def magnitudes_for(merged: TensorRecord, direction: TensorRecord, *, is_inputs_first: bool) -> TensorRecord | None:
    """The length to give each output of `direction` to make it `merged`, shaped as in PEFT. None if no length does."""
    matrix = (merged.shape[0], prod(merged.shape[1:]))
    wanted, rows = (read_array(reshaped(each, matrix)).astype(np.float64) for each in (merged, direction))
    if is_inputs_first:
        wanted, rows = wanted.T, rows.T
    with np.errstate(all="ignore"):
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    lengths = np.einsum("ij,ij->i", wanted, rows)
    if not (np.linalg.norm(wanted - lengths[:, None] * rows, axis=1) <= _LARGEST_ERROR * np.abs(lengths)).all():
        return None
    window = len(merged.shape) - 2
    return in_memory(lengths.astype("float32").reshape((1, -1, *[1] * window) if window else -1))
