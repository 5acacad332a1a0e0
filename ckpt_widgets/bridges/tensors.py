"""Values on their way into a framework."""

from types import ModuleType
from typing import Any

import numpy as np

from ckpt_widgets.core.dtypes import NUMPY
from ckpt_widgets.core.errors import require


def import_paddle() -> ModuleType:
    return require("paddle", extra="paddle", purpose="A Paddle tensor")


def to_paddle(array: np.ndarray) -> Any:
    # Paddle takes uint16 for the bits of bfloat16.
    return import_paddle().to_tensor(array.view(np.uint16) if array.dtype == NUMPY["bfloat16"] else array)
