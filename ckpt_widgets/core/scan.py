"""Moved to `core/scanning/`."""

import sys

from ckpt_widgets.core.scanning import scan
from ckpt_widgets.core.scanning.scan import *  # noqa: F403

sys.modules[__name__] = scan
