"""What the class that a config names says about its model. Asking imports transformers."""

import re
import warnings
from contextlib import suppress
from typing import Any

from ckpt_widgets.model.config import Config


def empty_model(config: Config) -> Any | None:
    """On the meta device. None if transformers is absent, or cannot build it from sizes alone."""
    # Those fields can name code or files to fetch.
    if not config.architectures or any(re.search("auto_map|implementation|backbone", name) for name in config.values):
        return None
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import torch
        import transformers

        kind = getattr(transformers, config.architectures[0])
        if issubclass(kind, transformers.PreTrainedModel):
            with torch.device("meta"):
                return kind(kind.config_class.from_dict(dict(config.values)))
    return None
