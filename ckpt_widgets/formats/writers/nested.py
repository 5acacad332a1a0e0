"""Dotted keys as nested dicts, for the formats that store a tree."""

from typing import Any

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import Tensors


def nested(tensors: Tensors, library: str) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, record in tensors.items():
        *path, leaf = key.split(".")
        if not all([*path, leaf]) or "\0" in key or key.encode(errors="replace").decode() != key:
            raise CheckpointError(f"The key {key!r:.200} cannot be a path in a {library} file. Rename it.")
        node = root
        for name in path:
            node = node.setdefault(name, {}) if isinstance(node, dict) else node
        if not isinstance(node, dict) or leaf in node:
            raise CheckpointError(
                f"A {library} file is a tree, and cannot hold both {key} and a key that lies inside or around it. "
                "Rename one of them."
            )
        node[leaf] = record
    return root
