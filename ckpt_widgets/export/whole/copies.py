"""Finding the copies of the weights in a checkpoint, such as an EMA, and putting converted tensors in their place."""

import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.whole.changes import Changes
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.nesting import Path
from ckpt_widgets.model.saved_state import ModuleMoves

_BOUNDARY = re.compile(r"^|[._]")


class Spelling(NamedTuple):
    """How a copy writes a weight's key. Libraries leave out a wrapper's name, and drop or replace the dots."""

    wrapper: str = ""  # with its dot
    dot: str = "."

    def of(self, key: str) -> str:
        return key.removeprefix(self.wrapper).replace(".", self.dot)


@dataclass(frozen=True)
class Copy:
    """The weights, or other tensors under their keys."""

    prefix: str  # of each tensor's dotted path
    spelling: Spelling
    paths: dict[str, Path]  # by the source's key


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def leaves_of(node: Any, path: Path = ()) -> Iterator[tuple[Path, TensorRecord]]:
    if isinstance(node, TensorRecord):
        yield path, node
    elif isinstance(node, dict | list | tuple):
        for step, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from leaves_of(item, (*path, step))


def node_at(tree: Any, path: Path) -> Any:
    for step in path:
        tree = tree[step]
    return tree


def find_copies(leaves: Mapping[Path, TensorRecord], weights: Tensors) -> list[Copy]:
    """A prefix holds a copy if every tensor under it, but for counters, has a weight's key and shape."""
    first_segments = {key.partition(".")[0] for key in weights}
    wrappers = ["", f"{first_segments.pop()}."] if len(first_segments) == 1 else [""]
    found: dict[tuple[str, Spelling], dict[str, Path]] = defaultdict(dict)
    texts = {path: dotted(path) for path in leaves}
    for spelling in [Spelling(wrapper, dot) for dot in (".", "", "_") for wrapper in wrappers]:
        keys = {spelling.of(key): key for key in weights}
        for path, text in texts.items():
            for start in (match.end() for match in _BOUNDARY.finditer(text)):
                if (key := keys.get(text[start:])) and weights[key].shape == leaves[path].shape:
                    found[text[:start], spelling][key] = path
    copies, free = [], dict(texts)
    for (prefix, spelling), paths in sorted(found.items(), key=lambda item: -len(item[1])):
        own = set(paths.values())
        if own <= free.keys():
            under = (path for path, text in free.items() if text.startswith(prefix) and leaves[path].numel > 1)
            if own.issuperset(under):
                copies.append(Copy(prefix, spelling, paths))
                free = {path: text for path, text in free.items() if path not in own}
    return copies


def own_copy(paths: dict[str, Path]) -> Copy:
    """The weights themselves."""
    prefixes = Counter(dotted(path).removesuffix(key) for key, path in paths.items())
    return Copy(prefixes.most_common(1)[0][0], Spelling(), paths)


def converted_copy(tree: Any, copy: Copy, changes: Changes) -> Tensors:
    """A copy may lack some weights, as an EMA often lacks the buffers. It then lacks what they become."""
    repeated = changes.repeat_on({key: node_at(tree, path) for key, path in copy.paths.items()})
    is_complete, tensors = len(copy.paths) == len(changes.source.records), Tensors()
    for key, record in changes.tensors.items():
        sources = changes.sources.get(key, ())
        held = [source for source in sources if source in copy.paths]
        if held and (len(held) < len(sources) or key not in repeated):
            raise changes.refusal(f"{key} is made of {listed(sources)}, and {copy.prefix}* does not hold them alike")
        if held or (is_complete and not sources):
            tensors[key] = repeated[key] if held else record
    return tensors


def replace_copy(tree: Any, copy: Copy, tensors: Tensors, changes: Changes) -> None:
    """Put the tensors where their sources were, under their new keys, in containers as deep as those."""
    usual = next(iter(copy.paths.values()))
    origins = {key: next((copy.paths[each] for each in changes.sources.get(key, ())), usual) for key in tensors}
    paths = {key: _new_path(copy.prefix + copy.spelling.of(key), old, changes) for key, old in origins.items()}
    parents = {path[:-1]: node_at(tree, path[:-1]) for path in copy.paths.values()}
    staying = set(paths.values())
    for path in copy.paths.values():
        if isinstance(parents[path[:-1]], dict):
            del parents[path[:-1]][path[-1]]
        elif path not in staying or isinstance(parents[path[:-1]], tuple):
            raise changes.refusal(f"{dotted(path)} lies in a list or a tuple, where it cannot be renamed or replaced")
    for place, parent in parents.items():
        if isinstance(parent, dict):
            before = [str(path[-1]) for path in copy.paths.values() if path[:-1] == place]
            _move_entries(parent, before, _moves_inside(place, origins, paths))
    for key, path in paths.items():
        parent = tree
        for step in path[:-1]:
            if isinstance(parent, dict) and step not in parent:
                parent[step] = _successor(parents.get(origins[key][:-1]), is_last=step is path[-2])
            parent = parent[step]
        if isinstance(parent, dict) and path[-1] in parent:
            raise changes.refusal(f"{key} would take the place of {dotted(path)}, which is no weight")
        parent[path[-1]] = tensors[key]
    for place in parents:
        _prune(tree, place)


def _new_path(text: str, old: Path, changes: Changes) -> Path:
    """Each step keeps its number of segments, but for the one that has the most, which takes up the difference."""
    segments, lengths = text.split("."), [str(step).count(".") + 1 for step in old]
    widest = max(range(len(old)), key=lambda index: (lengths[index], index))
    lengths[widest] += len(segments) - sum(lengths)
    if lengths[widest] < 1:
        raise changes.refusal(f"{dotted(old)} lies in nested containers, and {text} has too few segments for those")
    remaining = iter(segments)
    names = (".".join(next(remaining) for _ in range(length)) for length in lengths)
    return tuple(step if str(step) == name else name for step, name in zip(old, names, strict=True))


def _moves_inside(place: Path, origins: dict[str, Path], paths: dict[str, Path]) -> dict[str, tuple[str, ...]]:
    inside = (key for key, old in origins.items() if old[:-1] == place)
    return {str(paths[key][-1]): (str(origins[key][-1]),) for key in inside}


def _move_entries(state_dict: dict[Any, Any], before: list[str], sources: dict[str, tuple[str, ...]]) -> None:
    """The modules' versions and extra state follow their modules."""
    moves = ModuleMoves(before, sources)
    entries = {name: state_dict.pop(name) for name in list(state_dict) if str(name).endswith("._extra_state")}
    state_dict.update({new: value for name, value in entries.items() if (new := moves.key(name)) is not None})
    if isinstance(versions := getattr(state_dict, "_metadata", None), dict):
        moved = ((moves.path(str(path)), version) for path, version in versions.items())
        vars(state_dict)["_metadata"] = OrderedDict((path, version) for path, version in moved if path is not None)


def _successor(old: Any, *, is_last: bool) -> dict[Any, Any]:
    """The container for a renamed one. It takes over what that holds beside its tensors."""
    if not (is_last and isinstance(old, dict)):
        return {}
    new = old.copy()
    if hasattr(old, "_metadata"):
        vars(new)["_metadata"] = old._metadata
    old.clear()
    return new


def _prune(tree: Any, place: Path) -> None:
    """Remove the containers that renaming has emptied."""
    for length in range(len(place), 0, -1):
        try:
            parent = node_at(tree, place[: length - 1])
            if (
                isinstance(parent, dict)
                and isinstance(parent[place[length - 1]], dict)
                and not parent[place[length - 1]]
            ):
                del parent[place[length - 1]]
        except KeyError:
            continue
