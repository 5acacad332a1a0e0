"""Moved to `core/scanning/`."""

import sys

from ckpt_widgets.core.scanning import statistics
from ckpt_widgets.core.scanning.statistics import *  # noqa: F403

sys.modules[__name__] = statistics
