"""Moved to `core/scanning/`."""
# ruff: noqa: F401

import sys

from ckpt_widgets.core.scanning import histogram
from ckpt_widgets.core.scanning.histogram import (
    Histogram,
    value_histogram,
)

sys.modules[__name__] = histogram
