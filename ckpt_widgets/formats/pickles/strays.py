"""Tensors that a pickle holds where no state dict would: in an object's arguments, or as attributes."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, Tensors
from ckpt_widgets.formats.inert import Inert
from ckpt_widgets.formats.nesting import Recognizer

_GROUP = "attributes"
_LONGEST_KEY = 500


def add_strays(contents: Contents, roots: list[Any], recognize: Recognizer) -> None:
    """List, in a group of their own, the tensors under `roots` that no group has."""
    known = {record for tensors in contents.groups.values() for record in tensors.values()}
    strays: Tensors = {}
    for key, record in _reachable(roots, recognize):
        if record not in known:
            known.add(record)
            strays[f"{key}~{len(strays)}" if key in strays else key] = record
    if not strays:
        return
    name = _GROUP if _GROUP not in contents.groups else f"other {_GROUP}"
    contents.groups[name] = strays
    if matrices := [key for key, record in strays.items() if len(record.shape) > 1 and is_floating(record.dtype)]:
        contents.problems.append(
            f"{contents.name} holds {counted(len(matrices), 'matrix', 'matrices')} outside its state dict "
            f"({listed(matrices)}). They are not counted; open them with group={name!r}."
        )


def _reachable(roots: list[Any], recognize: Recognizer) -> Iterator[tuple[str, TensorRecord]]:
    pending, seen = deque(("", root) for root in roots), set[int]()
    while pending and len(seen) < limits.MAX_ENTRIES:
        key, node = pending.popleft()
        if (record := node if isinstance(node, TensorRecord) else recognize(node)) is not None:
            yield key or "tensor", record
        elif id(node) not in seen:
            seen.add(id(node))
            for name, item in _children(node):
                if item is not None and not isinstance(item, str | int | float):
                    pending.append((".".join(filter(None, (key, name)))[-_LONGEST_KEY:], item))


def _children(node: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Inert):
        yield from (("", part) for part in (node.state, node.args, node.items, node.elements) if part)
    elif isinstance(node, Mapping):
        for name, item in node.items():
            is_table = name in ("_parameters", "_buffers", "_modules")
            yield "" if is_table or not isinstance(name, str | int) else str(name), item
            yield "key", name
    elif isinstance(node, list | tuple | set | frozenset):
        yield from ((str(position), item) for position, item in enumerate(node))
