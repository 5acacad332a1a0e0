"""Moved to `core/scanning/`."""
# ruff: noqa: F401

import sys

from ckpt_widgets.core.scanning import statistics
from ckpt_widgets.core.scanning.statistics import (
    CHUNK,
    FINITE,
    INF,
    MAX,
    MEAN,
    MIN,
    NAN,
    NO_VALUES,
    NORM,
    STD,
    ZERO,
    Stats,
    as_reals,
    merge_stats,
    pattern_values,
    row_dot,
    row_stats,
    safe_units,
)

sys.modules[__name__] = statistics
