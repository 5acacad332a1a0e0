"""A PEFT adapter. PEFT looks for one file, and never for shards."""

import re
from collections.abc import Collection

from ckpt_widgets.model.config import ADAPTER_CONFIG_FILE
from ckpt_widgets.model.folders.kind import FolderKind

_SAVED_KEY = re.compile(r"lora_\w+\.weight$|^base_model\.|^prompt_embeddings$")
_LIVE_KEY = re.compile(r"\.(lora|ia3|hada|lokr)_\w+\.(?!weight$|bias$)\w+(\.weight)?$")


def is_saved_adapter(keys: Collection[str]) -> bool:
    """Not a whole model, nor a live PEFT model, which has the adapter's name inside each factor's key."""
    return any(map(_SAVED_KEY.search, keys)) and not any(map(_LIVE_KEY.search, keys))


ADAPTER = FolderKind(
    "PEFT", lambda folder: ADAPTER_CONFIG_FILE in folder, ADAPTER_CONFIG_FILE, "adapter_model", loads_shards=False
)
