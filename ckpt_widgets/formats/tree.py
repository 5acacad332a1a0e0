"""Walking a tree of containers, live or unpickled, and parting its tensors from everything else."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.inert import Global, Inert

Recognizer = Callable[[Any], TensorRecord | None]

NOTHING: Any = object()  # what is left of a node that held only tensors
_SCALARS = (str, int, float, bool, complex, bytes, type(None))
_MAX_NODES = 2 * limits.MAX_KEYS
_MAX_KEY_TEXT = 200 * limits.MAX_KEYS


class TreeWalker:
    """`recognize` gives the record of a node that is a tensor; records themselves need no recognizing."""

    def __init__(self, name: str, recognize: Recognizer | None = None) -> None:
        self.problems: list[str] = []
        self._name, self._recognize = name, recognize
        self._ancestors: set[int] = set()
        self._nodes = self._key_text = 0

    def flatten(self, node: Any, key: str = "") -> tuple[Tensors, Any]:
        """The node's tensors under dotted keys, and the rest of it as plain data (or `NOTHING`)."""
        tensors: Tensors = {}
        return tensors, self._walk(node, key, tensors)

    def record(self, node: Any) -> TensorRecord | None:
        if isinstance(node, TensorRecord):
            return node
        return self._recognize(node) if self._recognize else None

    def label(self, name: Any) -> str:
        """A dict's key as a segment."""
        if isinstance(name, tuple):
            return ".".join(str(part) if isinstance(part, _SCALARS) else "?" for part in name)
        return name.decode(errors="replace") if isinstance(name, bytes) else str(name)

    def _walk(self, node: Any, key: str, tensors: Tensors) -> Any:
        # Shared references let a small file describe a huge tree.
        self._nodes += 1
        self._key_text += len(key)
        limits.check_limit(self._name, "entries", self._nodes, _MAX_NODES)
        limits.check_limit(self._name, "the text of all keys", self._key_text, _MAX_KEY_TEXT)
        if isinstance(node, _SCALARS):
            return node
        if (record := self.record(node)) is not None:
            self._add(key or "tensor", record, tensors)
            return NOTHING
        if id(node) in self._ancestors:
            return "<circular reference>"
        self._ancestors.add(id(node))
        limits.check_limit(self._name, "nesting", len(self._ancestors), limits.MAX_NESTING)
        try:
            return self._walk_container(node, key, tensors)
        finally:
            self._ancestors.discard(id(node))

    def _walk_container(self, node: Any, key: str, tensors: Tensors) -> Any:
        content = unwrap(node)
        if content is not node and not isinstance(content, dict | list):
            return self._walk(content, key, tensors)
        prefix = f"{key}." if key else ""
        if isinstance(content, Mapping):
            pairs = [(name, self._walk(item, prefix + self.label(name), tensors)) for name, item in content.items()]
            rest = {self._plain_name(name): item for name, item in pairs if item is not NOTHING}
            return rest if rest or not pairs else NOTHING
        if isinstance(content, list | tuple | set | frozenset):
            items = [self._walk(item, f"{prefix}{index}", tensors) for index, item in enumerate(content)]
            kept = [item for item in items if item is not NOTHING]
            if items and not kept:
                return NOTHING
            return tuple(kept) if isinstance(content, tuple) else kept
        return content.item() if isinstance(content, np.generic) else content

    def _plain_name(self, name: Any) -> Any:
        return name if isinstance(name, _SCALARS) else self.label(name)

    def _add(self, key: str, record: TensorRecord, tensors: Tensors) -> None:
        if key in tensors:
            first, key = key, f"{key}~{len(tensors)}"
            self.problems.append(f"Two tensors of {self._name} flatten to {first}; the second is listed as {key}.")
        tensors[key] = record


def is_module(node: Any) -> bool:
    """Whether the node is a torch module, a Paddle layer or a `MixModule`, live or pickled."""
    if isinstance(node, Inert):
        return "_parameters" in node.attributes and "_modules" in node.attributes
    return not isinstance(node, type) and callable(node) and callable(getattr(node, "state_dict", None))


def unwrap(node: Any) -> Any:
    """An object's content as a container or a plain value; any other node as it is."""
    if isinstance(node, Global):
        return str(node)
    if isinstance(node, Inert):
        return _pickled_module(node.attributes) if is_module(node) else _pickled_object(node)
    torch = sys.modules.get("torch")
    if is_module(node) or (torch and isinstance(node, torch.optim.Optimizer)):
        return dict(node.state_dict())
    return node


def _pickled_module(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """What `state_dict()` would hold."""
    transient = attributes.get("_non_persistent_buffers_set")
    skipped = transient if isinstance(transient, set | frozenset) else set()
    tables = [unwrap(attributes.get(table)) for table in ("_parameters", "_buffers", "_modules")]
    return {
        name: value
        for table in tables
        if isinstance(table, dict)
        for name, value in table.items()
        if value is not None and name not in skipped
    }


def _pickled_object(node: Inert) -> Any:
    attributes = node.attributes
    if node.class_name.startswith("omegaconf."):
        return attributes.get("_content", attributes.get("_val"))
    if node.items or node.elements or attributes:
        return node.items or node.elements or attributes
    if node.state is not None:
        return node.state
    args = list(node.args) if isinstance(node.args, tuple | list) else []
    if node.class_name.startswith("pathlib.") and all(isinstance(part, str) for part in args):
        return "/".join(args).replace("//", "/")
    if all(isinstance(arg, _SCALARS) for arg in args):
        return f"{node.class_name}({', '.join(f'{arg!r:.200}' for arg in args[:20])})"
    return args[0] if len(args) == 1 else args
