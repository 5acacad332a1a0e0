"""Moved to `core/scanning/`."""

import sys

from ckpt_widgets.core.scanning import comparison
from ckpt_widgets.core.scanning.comparison import *  # noqa: F403

sys.modules[__name__] = comparison
