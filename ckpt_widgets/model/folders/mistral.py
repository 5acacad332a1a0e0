"""Mistral's own layout: params.json and one consolidated file."""

from ckpt_widgets.model.config import CONFIG_FILE
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder

PARAMS_FILE = "params.json"


def _is_model(folder: ModelFolder) -> bool:
    return PARAMS_FILE in folder and "consolidated.safetensors" in folder and CONFIG_FILE not in folder


MODEL = FolderKind("mistral-inference", _is_model, PARAMS_FILE, "consolidated", loads_shards=False)
