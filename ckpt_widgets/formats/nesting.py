"""The containers that a source keeps its tensors in, so that an export can write them back."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.files.windows import Latin1Text, Window
from ckpt_widgets.formats.inert import FACTORIES, Inert
from ckpt_widgets.formats.live_models import has_variables, variables_of

Path = tuple[Any, ...]  # dict keys and list positions, outermost first
Recognizer = Callable[[Any], TensorRecord | None]


class Nesting:
    """`recognize` gives the record of a node that is a tensor. Nothing is walked until it is asked for."""

    def __init__(self, root: Any, recognize: Recognizer | None = None) -> None:
        self.root, self.recognize = root, recognize

    def __reduce__(self) -> tuple[Any, ...]:
        return Nesting, (self.tree,)

    @cached_property
    def tree(self) -> Any:
        """The saved object, in plain containers with a record for each tensor.

        A live module is its state dict. What would take code to rebuild stays an `Inert`, a `Global` or the object.
        """
        return self._plain(self.root, {})

    def paths(self, tensors: Mapping[str, TensorRecord], group: str = "") -> dict[str, Path]:
        """Where in the tree each of a group's tensors is. One that lies inside an object is left out."""
        places: dict[TensorRecord, list[Path]] = defaultdict(list)
        for path, record in _leaves(self.tree, (), set()):
            places[record].append(path)
        # A tensor that is tied, or saved in two groups, has several places. Its own spells its group and key.
        spelling = {
            key: [path for path in places[record] if f".{_dotted(path)}".endswith(f".{key}")] or places[record]
            for key, record in tensors.items()
            if record in places
        }
        prefixes = Counter(_dotted(path).removesuffix(key) for key, paths in spelling.items() for path in paths)
        prefixes[f"{group}."] += len(tensors)
        return {
            key: max(paths, key=lambda path: prefixes[_dotted(path).removesuffix(key)])
            for key, paths in spelling.items()
        }

    def state_dict(self, tensors: Mapping[str, TensorRecord], group: str = "") -> Mapping[Any, Any] | None:
        """The mapping of the tree that holds a group under its keys, with its `_metadata` and its other entries."""
        homes = Counter(path[:-1] for key, path in self.paths(tensors, group).items() if path[-1:] == (key,))
        if not homes:
            return None
        node = self.tree
        for step in homes.most_common(1)[0][0]:
            node = node[step]
        return node

    def _plain(self, node: Any, done: dict[int, tuple[Any, Any]]) -> Any:
        if node is None or isinstance(node, str | int | float | TensorRecord):
            return node
        if id(node) not in done:
            done[id(node)] = node, Inert("circular reference")  # the node is held, so that no other gets its id
            done[id(node)] = node, self._converted(node, done)
        return done[id(node)][1]

    def _converted(self, node: Any, done: dict[int, tuple[Any, Any]]) -> Any:
        if self.recognize and (record := self.recognize(node)) is not None:
            return record
        if isinstance(node, Window | Latin1Text):  # bytes that opening has skipped
            blob = node.measured if isinstance(node, Latin1Text) else node
            return Window(blob, 0, blob.size).read()
        if has_variables(node):
            node = variables_of(node)
        elif not isinstance(node, type) and callable(getattr(node, "state_dict", None)):
            node = node.state_dict()
        if isinstance(node, Mapping):
            kind = next((kind for kind in (OrderedDict, Counter) if isinstance(node, kind)), dict)
            mapping = kind({name: self._plain(item, done) for name, item in node.items()})
            if isinstance(node, defaultdict) and node.default_factory in FACTORIES.values():
                return defaultdict(node.default_factory, mapping)
            if kind is OrderedDict and hasattr(node, "_metadata"):
                vars(mapping)["_metadata"] = self._plain(node._metadata, done)
            return mapping
        if isinstance(node, list | tuple):
            items = [self._plain(item, done) for item in node]
            return items if isinstance(node, list) else tuple(items)
        return node


def _leaves(node: Any, path: Path, barren: set[int]) -> Iterator[tuple[Path, TensorRecord]]:
    """`barren` remembers the containers without tensors: shared references can make a small file a huge tree."""
    if isinstance(node, TensorRecord):
        yield path, node
    elif isinstance(node, dict | list | tuple) and id(node) not in barren:
        barren.add(id(node))
        for step, item in node.items() if isinstance(node, dict) else enumerate(node):
            for leaf in _leaves(item, (*path, step), barren):
                barren.discard(id(node))
                yield leaf


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))
