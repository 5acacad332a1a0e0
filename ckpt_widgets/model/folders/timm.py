"""A timm model, and an OpenCLIP one. Both look for one file, and never for shards."""

from ckpt_widgets.model.config import CONFIG_FILE
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder

_OPEN_CLIP_CONFIG = "open_clip_config.json"


def _is_model(folder: ModelFolder) -> bool:
    config = folder.json(CONFIG_FILE)
    return isinstance(config.get("architecture"), str) and "model_type" not in config


def _is_open_clip(folder: ModelFolder) -> bool:
    return _OPEN_CLIP_CONFIG in folder and CONFIG_FILE not in folder


MODEL = FolderKind("timm", _is_model, loads_shards=False)
OPEN_CLIP = FolderKind("OpenCLIP", _is_open_clip, _OPEN_CLIP_CONFIG, "open_clip_model", loads_shards=False)
