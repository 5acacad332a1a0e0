"""Walking a tree of containers, live or unpickled, and parting its tensors from everything else."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ckpt_widgets.core import limits
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.files.windows import Latin1Text, Window
from ckpt_widgets.formats.inert import Global, Inert
from ckpt_widgets.formats.live_models import has_variables, variables_of
from ckpt_widgets.formats.nesting import Recognizer

NOTHING: Any = object()  # what is left of a node that held only tensors
_SCALARS = (str, int, float, bool, complex, bytes, type(None))
_MOST_PROBLEMS = 100
_ZIP_MAGIC = b"PK\x03\x04"
_PACKED_ATTRIBUTES = ("_packed_params", "_packed_weight", "param")
_MOST_ARGUMENTS_SHOWN, _LONGEST_ARGUMENT = 40, 4096


class _Walked(NamedTuple):
    """What a container came to. Shared references let a small file describe a huge tree, or a very deep one."""

    node: Any  # held, so that no other gets its id
    rest: Any
    has_tensors: bool
    entries: int
    text: int
    height: int


class TreeWalker:
    """`recognize` gives the record of a node that is a tensor; records themselves need no recognizing."""

    def __init__(self, name: str, recognize: Recognizer | None = None) -> None:
        self.problems: list[str] = []
        self.entry = ""  # the name of what is being flattened, for messages
        self._name, self._recognize = name, recognize
        self._ancestors: set[int] = set()
        self._walked: dict[int, _Walked] = {}
        self._entries = self._repeated = self._text = self._deepest = 0

    def flatten(self, node: Any, key: str = "", into: Tensors | None = None) -> tuple[Tensors, Any]:
        """The node's tensors under dotted keys, and the rest of it as plain data (or `NOTHING`)."""
        tensors: Tensors = {} if into is None else into
        self._walked.clear()
        return tensors, self._walk(node, key, tensors)

    def record(self, node: Any) -> TensorRecord | None:
        if isinstance(node, TensorRecord):
            return node
        return self._recognize(node) if self._recognize else None

    def label(self, name: Any) -> str:
        """A dict's key as a segment."""
        if type(name) is str:
            return name
        if isinstance(name, tuple):
            text = ".".join(str(part) if isinstance(part, _SCALARS) else "?" for part in name)
        else:
            text = name.decode(errors="replace") if isinstance(name, bytes) else str(name)
        self._spend(0, len(text))
        return text

    def _spend(self, entries: int, text: int) -> None:
        self._entries += entries
        self._text += text
        if self._entries > limits.MAX_ENTRIES or self._text > limits.MAX_TEXT:
            limits.check_limit(self._name, "entries", self._entries, limits.MAX_ENTRIES)
            limits.check_limit(self._name, "the text of all keys and values", self._text, limits.MAX_TEXT)

    def _reach(self, depth: int) -> None:
        self._deepest = max(self._deepest, depth)
        limits.check_limit(self._name, "nesting", depth, limits.MAX_NESTING)

    def _walk(self, node: Any, key: str, tensors: Tensors) -> Any:
        self._spend(1, len(key) + (len(node) if type(node) is str else 0))
        if isinstance(node, _SCALARS):
            return node
        if (record := self.record(node)) is not None:
            self._add(key or "tensor", record, tensors)
            return NOTHING
        if id(node) in self._ancestors:
            return "<circular reference>"
        if (known := self._walked.pop(id(node), None)) is None:
            return self._walk_once(node, key, tensors)
        if known.has_tensors:  # they are listed again, under this key
            repeated = self._repeated + known.entries
            limits.check_limit(self._name, "entries repeated by reference", repeated, limits.MAX_REPEATED_ENTRIES)
            rest = self._walk_once(node, key, tensors)
            self._repeated = repeated  # what the containers inside it added is part of that
            return rest
        self._walked[id(node)] = known
        self._spend(known.entries, known.text)
        self._reach(len(self._ancestors) + known.height)
        return known.rest

    def _walk_once(self, node: Any, key: str, tensors: Tensors) -> Any:
        count, entries, text, deepest, depth = (
            len(tensors),
            self._entries,
            self._text,
            self._deepest,
            len(self._ancestors),
        )
        self._ancestors.add(id(node))
        self._deepest = 0
        self._reach(depth + 1)
        rest = self._walk_container(node, key, tensors)
        self._ancestors.discard(id(node))
        cost = self._entries - entries, self._text - text, self._deepest - depth
        self._walked[id(node)] = _Walked(node, rest, len(tensors) > count, *cost)
        self._deepest = max(self._deepest, deepest)
        return rest

    def _walk_container(self, node: Any, key: str, tensors: Tensors) -> Any:
        content = unwrap(node)
        if is_record_like(node) and not is_module(node):
            count = len(tensors)
            rest = self._walk(content, key, tensors)
            return rest if len(tensors) > count else node  # settings stay the object that they were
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
        if isinstance(content, np.generic):
            return content.item()
        if len(self.problems) < _MOST_PROBLEMS and (what := _hidden_weights(content)):
            place = ".".join(filter(None, (self.entry, key))) or "The content"
            if (problem := f"{place} of {self._name} is {what}, and is not listed.") not in self.problems:
                self.problems.append(problem)
        return content

    def _plain_name(self, name: Any) -> Any:
        return name if isinstance(name, _SCALARS) else self.label(name)

    def _add(self, key: str, record: TensorRecord, tensors: Tensors) -> None:
        if key in tensors:
            first = key
            while key in tensors:
                key = f"{key}~{len(tensors)}"
            if len(self.problems) < _MOST_PROBLEMS:
                self.problems.append(f"Two tensors of {self._name} flatten to {first}; the second is listed as {key}.")
        tensors[key] = record


def _hidden_weights(node: Any) -> str:
    """What a leaf is, if it may hold weights that we do not read."""
    if isinstance(node, Window | Latin1Text):
        head = Window(node, 0, len(_ZIP_MAGIC)).read()
        return "a whole archive kept as bytes, perhaps a saved model" if head == _ZIP_MAGIC else ""
    is_array = not isinstance(node, type) and hasattr(node, "shape") and hasattr(node, "dtype")
    is_text = isinstance(node, np.ndarray) and node.dtype.kind in "SU"
    return f"an array that cannot be read ({type(node).__name__}, {node.dtype})" if is_array and not is_text else ""


def is_record_like(node: Any) -> bool:
    """Whether a live object is only a set of named fields, as Flax's `TrainState` is."""
    is_dataclass = hasattr(type(node), "__dataclass_fields__") and not isinstance(node, Inert | Global | Mapping)
    return is_dataclass or isinstance(node, SimpleNamespace)


def is_module(node: Any) -> bool:
    """Whether the node is a model of torch, Paddle, Keras or Flax NNX, or a `MixModule`, live or pickled."""
    if isinstance(node, Inert):
        return "_parameters" in node.attributes and "_modules" in node.attributes
    has_state_dict = not isinstance(node, type) and callable(node) and callable(getattr(node, "state_dict", None))
    return has_state_dict or has_variables(node)


def unwrap(node: Any) -> Any:
    """An object's content as a container or a plain value; any other node as it is."""
    if isinstance(node, Global):
        return str(node)
    if isinstance(node, Inert):
        return _pickled_module(node.attributes) if is_module(node) else _pickled_object(node)
    if has_variables(node):
        return variables_of(node)
    torch = sys.modules.get("torch")
    if is_module(node) or (torch and isinstance(node, torch.optim.Optimizer)):
        return dict(node.state_dict())
    if is_record_like(node):
        return node.unbox() if hasattr(node, "unbox") else dict(getattr(node, "__dict__", {}))  # Flax boxes an array
    return node


def _pickled_module(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """What `state_dict()` would hold."""
    transient = attributes.get("_non_persistent_buffers_set")
    skipped = transient if isinstance(transient, set | frozenset) else set()
    stored = [attributes.get(table) for table in ("_parameters", "_buffers", "_modules")]
    tables = [table.items if isinstance(table, Inert) else table for table in stored]
    # A quantized layer keeps its weight and bias in a native object, which pickles as (its state, its class's name).
    natives = {name: attributes.get(name) for name in _PACKED_ATTRIBUTES}
    tables.append({name: _native_state(node) for name, node in natives.items() if isinstance(node, Inert)})
    return {
        name: value
        for table in tables
        if isinstance(table, dict)
        for name, value in table.items()
        if value is not None and name not in skipped
    }


def _native_state(node: Inert) -> Any:
    return node.state[0] if isinstance(node.state, tuple) and len(node.state) == 2 else node


def _pickled_object(node: Inert) -> Any:
    attributes = node.attributes
    if node.class_name.startswith("omegaconf."):
        return attributes.get("_content", attributes.get("_val"))
    if node.items or node.elements or attributes:
        return node.items or node.elements or attributes
    if node.state is not None:
        return node.state
    args = list(node.args) if isinstance(node.args, tuple | list) else []
    if len(args) > _MOST_ARGUMENTS_SHOWN or any(isinstance(arg, str) and len(arg) > _LONGEST_ARGUMENT for arg in args):
        return args
    if node.class_name.startswith("pathlib.") and all(isinstance(part, str) for part in args):
        return "/".join(args).replace("//", "/")
    if all(isinstance(arg, _SCALARS) for arg in args):
        return f"{node.class_name}({', '.join(f'{arg!r:.200}' for arg in args)})"
    return args[0] if len(args) == 1 else args
