"""Moved to `core/scanning/`."""
# ruff: noqa: F401

import sys

from ckpt_widgets.core.scanning import batches
from ckpt_widgets.core.scanning.batches import (
    SMALL_BYTES,
    TASK_BYTES,
    Batch,
    Piece,
    group_small,
    map_pieces,
    require_values,
)

sys.modules[__name__] = batches
