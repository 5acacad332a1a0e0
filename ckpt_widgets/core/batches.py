"""Moved to `core/scanning/`."""

import sys

from ckpt_widgets.core.scanning import batches
from ckpt_widgets.core.scanning.batches import *  # noqa: F403

sys.modules[__name__] = batches
