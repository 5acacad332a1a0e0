"""A sentence-transformers model: a transformers model, and the modules that modules.json lists after it."""

import json

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.model.folders.kind import FolderKind, ModelFolder

MODULES_FILE = "modules.json"
OWN_FILES = (MODULES_FILE, "config_sentence_transformers.json", "sentence_bert_config.json")
_LONGEST_LIST = 2**20


def _modules(folder: ModelFolder) -> list[str]:
    try:
        file = folder.entries[MODULES_FILE].blob()
        with file.open() as reader:
            paths = [str(module["path"]) for module in json.loads(reader.read(0, min(file.size, _LONGEST_LIST)))]
    except (CheckpointError, ValueError, TypeError, KeyError, RecursionError):
        paths = []
    # A router lists its own modules in a file of its own.
    routed = folder.json("router_config.json").get("types")
    paths += routed if isinstance(routed, dict) else []
    return [path.removeprefix("./").partition("/")[0] for path in paths if path]


MODEL = FolderKind("sentence-transformers", lambda folder: MODULES_FILE in folder, states_dtype=True, modules=_modules)
