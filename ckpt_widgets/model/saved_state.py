"""What a torch state dict holds beside its tensors: each module's version, and entries such as extra state.

Layers read both as they load. Without its version, a sparse convolution permutes its weight.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from typing import Any

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.inert import Global
from ckpt_widgets.model.config import Model

Sources = Mapping[str, tuple[str, ...]]  # each key, to the source's keys that it was made of

_PLAIN = (type(None), bool, int, float, complex, str, bytes)


@dataclass
class SavedState:
    versions: dict[str, Any] = field(default_factory=dict)  # `_metadata`, by the module's new path
    entries: dict[Any, Any] = field(default_factory=dict)  # by new name; records in them stand for tensors
    origins: dict[Any, Any] = field(default_factory=dict)  # each of those names, to the source's
    objects: list[Any] = field(default_factory=list)  # the source's entries that only their own code could rebuild

    def state_dict(self, tensors: Mapping[str, Any]) -> "OrderedDict[str, Any]":
        """The tensors with the entries. A tensor that the source keeps inside an entry goes back into it."""
        state = OrderedDict(tensors)
        for name, value in self.entries.items():
            state[name] = replace_tensors(value, str(name), lambda key, _: state.pop(key))
        if self.versions:
            vars(state)["_metadata"] = OrderedDict(self.versions)
        return state


def saved_state(source: Model, target: Model | None, sources: Sources, *, takes_any_entry: bool) -> SavedState:
    """The source's state under the new keys. Only entries that a target has go along, unless `takes_any_entry`."""
    own, wanted = _state_dict_of(source), _state_dict_of(target)
    versions = _versions(own)
    others = [name for name, value in own.items() if not isinstance(value, TensorRecord)]
    state = SavedState(_versions(wanted))
    if not versions and not others:
        return state
    moved = ModuleMoves(source.records, sources)
    for path, version in versions.items():
        new = moved.path(path)
        # In another model's class, the source's version means nothing. A wrapper's prefix makes no other model.
        if new is not None and (not state.versions or target is None or _is_same_module(path, new, state.versions)):
            state.versions[new] = version
    for name in others:
        new_name = moved.key(name) if isinstance(name, str) else name
        inside = tensor_keys(own[name], str(new_name))
        is_part_of_model = bool(inside) and "." not in str(name) and name != "_extra_state"
        if is_part_of_model or new_name is None or new_name in sources or not all(key in sources for key in inside):
            continue
        if not _is_plain(own[name]):
            state.objects.append(name)
        elif new_name in wanted or (takes_any_entry and (not wanted or str(name).endswith("_extra_state"))):
            state.entries[new_name], state.origins[new_name] = own[name], name
    return state


class ModuleMoves:
    """Where the rules have put each module, going by its tensors."""

    def __init__(self, before: Iterable[str], sources: Sources) -> None:
        self._paths: dict[str, str] = {}
        for key, origins in sources.items():
            if origins:
                self._pair(_parent(origins[0]), _parent(key))
        self._had_tensors = {_parent(key) for key in before}
        self._taken = set(self._paths.values())

    def path(self, old: str) -> str | None:
        """None for a module that is gone. One without tensors moves with its parent."""
        if old in self._paths:
            return self._paths[old]
        if old in self._had_tensors:
            return None
        new = self.key(old) if old else old
        return None if new in self._taken else new

    def key(self, old: str) -> str | None:
        module, _, leaf = old.rpartition(".")
        new = self.path(module) if module or module in self._paths else ""
        return None if new is None else f"{new}.{leaf}".removeprefix(".")

    def _pair(self, old: str, new: str) -> None:
        while old not in self._paths:
            self._paths[old] = new
            is_alike = old.rpartition(".")[2] == new.rpartition(".")[2] or old.count(".") == new.count(".")
            if not (old and new and is_alike):
                break
            old, new = _parent(old), _parent(new)


def replace_tensors(node: Any, key: str, value_for: Callable[[str, TensorRecord], Any]) -> Any:
    """A copy of nested containers with another value for each record, which is asked for by its dotted key."""
    if isinstance(node, TensorRecord):
        return value_for(key, node)
    if isinstance(node, dict):
        copy = shallow_copy(node)  # with its `_metadata`
        for name, item in node.items():
            copy[name] = replace_tensors(item, f"{key}.{name}", value_for)
        return copy
    if type(node) in (list, tuple):
        return type(node)(replace_tensors(item, f"{key}.{index}", value_for) for index, item in enumerate(node))
    return node


def tensor_keys(node: Any, key: str) -> Tensors:
    found = Tensors()
    replace_tensors(node, key, found.setdefault)
    return found


def _parent(key: str) -> str:
    return key.rpartition(".")[0]


def _state_dict_of(model: Model | None) -> Mapping[Any, Any]:
    if model is None or model.contents.nesting is None:
        return {}
    group = next((name for name, tensors in model.contents.groups.items() if tensors is model.records), "")
    return model.contents.nesting.state_dict(model.records, group) or {}


def _versions(state_dict: Mapping[Any, Any]) -> dict[str, Any]:
    stated = getattr(state_dict, "_metadata", None)
    if not isinstance(stated, Mapping):
        return {}
    return {path: version for path, version in stated.items() if isinstance(path, str) and _is_plain(version)}


def _is_same_module(old: str, new: str, known: Mapping[str, Any]) -> bool:
    return new in known and (f".{old}".endswith(f".{new}") or f".{new}".endswith(f".{old}"))


def _is_plain(node: Any) -> bool:
    """Whether `torch.load` rebuilds it by default, without running any code that the file names."""
    if isinstance(node, dict):
        return all(map(_is_plain, node)) and all(map(_is_plain, node.values()))
    if type(node) in (list, tuple, set):
        return all(map(_is_plain, node))
    if isinstance(node, TensorRecord):
        return node.encoding is None
    if isinstance(node, Global):
        return node.module == "torch" and node.name in ITEMSIZE
    return type(node) in _PLAIN or (type(node).__module__ == "torch" and type(node).__name__ in ("dtype", "device"))
