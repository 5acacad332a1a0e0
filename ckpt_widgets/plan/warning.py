"""Raising a warning at the user's own line, however deep the call."""

import sys
import warnings
from types import FrameType

from ckpt_widgets.core.errors import CheckpointWarning


def warn_caller(message: str) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("ckpt_widgets."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CheckpointWarning, stacklevel=level)
