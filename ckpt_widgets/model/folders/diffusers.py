"""A diffusers model, and a pipeline, which has a subfolder for each of its parts."""

import os

from ckpt_widgets.model.config import CONFIG_FILE, Config
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder

INDEX_FILE = "model_index.json"


def _is_model(folder: ModelFolder) -> bool:
    config = Config(folder.json(CONFIG_FILE))
    return config.is_diffusers or ("_class_name" in config.values and not config.model_type)


def _parts(folder: ModelFolder) -> list[str]:
    """The index gives each part as `[library, class]`, and one that is absent as `[null, null]`.

    A spare model that it does not name, such as another VAE, is a part too.
    """
    stated = folder.json(INDEX_FILE)
    spare = [name for name in folder.entries if name not in stated and _is_spare_model(folder, name)]
    return [name for name, part in stated.items() if isinstance(part, list) and any(part) and name in folder] + spare


def _is_spare_model(pipeline: ModelFolder, name: str) -> bool:
    """A link is none, since it may lead to anyone's files."""
    inner = pipeline.subfolder(name)
    has_weights = any(file.endswith((".safetensors", ".bin")) for file in inner.entries)
    return CONFIG_FILE in inner and has_weights and not os.path.islink(str(inner.place))


def is_own_part(pipeline: ModelFolder, name: str) -> bool:
    """Whether diffusers itself loads the part, and not transformers."""
    return bool(pipeline.json(INDEX_FILE).get(name, [None])[0] == "diffusers")


MODEL = FolderKind("diffusers", _is_model, stem="diffusion_pytorch_model")
PIPELINE = FolderKind("diffusers", lambda folder: INDEX_FILE in folder, INDEX_FILE, parts=_parts)
