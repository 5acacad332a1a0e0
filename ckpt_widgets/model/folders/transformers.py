"""A transformers model: config.json names its `model_type`."""

from ckpt_widgets.model.config import CONFIG_FILE
from ckpt_widgets.model.folders.kind import FolderKind

MODEL = FolderKind("transformers", lambda folder: "model_type" in folder.json(CONFIG_FILE), states_dtype=True)
