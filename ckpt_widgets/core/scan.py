"""Moved to `core/scanning/`."""
# ruff: noqa: F401

import sys

from ckpt_widgets.core.scanning import scan
from ckpt_widgets.core.scanning.scan import (
    fastest_row_stats,
    record_stats,
    stats_frame,
)

sys.modules[__name__] = scan
