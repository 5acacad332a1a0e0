"""Moved to `core/scanning/`."""

import sys

from ckpt_widgets.core.scanning import histogram
from ckpt_widgets.core.scanning.histogram import *  # noqa: F403

sys.modules[__name__] = histogram
