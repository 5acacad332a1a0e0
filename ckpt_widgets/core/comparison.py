"""Moved to `core/scanning/`."""
# ruff: noqa: F401

import sys

from ckpt_widgets.core.scanning import comparison
from ckpt_widgets.core.scanning.comparison import (
    COSINE,
    DIFFERING,
    FACTOR_HIGH,
    FACTOR_LOW,
    MAX_ABS,
    NON_FINITE,
    NORM_A,
    NORM_B,
    NORM_GAP,
    OFFSET_HIGH,
    OFFSET_LOW,
    compare_records,
)

sys.modules[__name__] = comparison
