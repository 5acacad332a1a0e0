"""TorchScript archives: a torch zip whose pickle is a module, with the module's source and constants beside it.

Only the source tells parameters and buffers from other attributes. It is searched as text, never compiled.
"""

import re
from typing import Any

from ckpt_widgets.core import limits
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.formats.files.archive import Archive
from ckpt_widgets.formats.files.probe import Probe
from ckpt_widgets.formats.files.windows import Window
from ckpt_widgets.formats.inert import Inert
from ckpt_widgets.formats.readers.torch import zipped
from ckpt_widgets.formats.tree import TreeWalker

_CONSTANTS = "constants"
_DECLARATION = re.compile(r"^class (\w+)\(Module\):\n  __parameters__ = (.*)(?:\n  __buffers__ = (.*))?", re.MULTILINE)
_QUOTED = re.compile(r'"([^"]*)"')
_TYPED = ("restore_type_tag", "build_intlist", "build_doublelist", "build_boollist", "build_tensorlist")
_BUILDERS = {f"torch.jit._pickle.{name}": lambda content, *_: content for name in _TYPED}


def sniff(file: Probe) -> bool:
    root = zipped.archive_root(file.archive) if file.archive else None
    return file.archive is not None and f"{root}{_CONSTANTS}.pkl" in file.archive.members


def index(file: Probe) -> Contents:
    assert file.archive is not None
    loader = zipped.archive_loader(file.archive, _BUILDERS)
    weights, attributes = _split(loader.load(), _declared_weights(file.archive))
    constants_loader = zipped.archive_loader(file.archive, _BUILDERS, part=_CONSTANTS)
    constants = constants_loader.load()  # a frozen module keeps its weights here
    loader.absorb(constants_loader)
    named = {f"c{number}": value for number, value in enumerate(constants)} if isinstance(constants, tuple) else {}

    walker = TreeWalker(file.name, loader.recognize)
    trees = {MAIN_GROUP: weights, _CONSTANTS: named, "attributes": attributes}
    groups = {name: walker.flatten(tree)[0] for name, tree in trees.items()}
    # An LSTM, for one, holds its parameters a second time in a list.
    listed = {record.identity for record in groups[MAIN_GROUP].values()} - {None}
    groups["attributes"] = {key: each for key, each in groups["attributes"].items() if each.identity not in listed}
    filled = {name: tensors for name, tensors in groups.items() if tensors}
    return Contents(filled or {MAIN_GROUP: {}}, problems=walker.problems + loader.problems(file.name), has_code=True)


def _declared_weights(archive: Archive) -> dict[str, list[str]]:
    """The names of the parameters and buffers of each module class."""
    folder = f"{zipped.archive_root(archive)}code/"
    sources = {name: archive.blob(name) for name in archive.members if name.startswith(folder) and name.endswith(".py")}
    size = sum(source.size for source in sources.values())
    limits.check_limit(archive.file.name, "header bytes", size, limits.MAX_HEADER_BYTES)
    declared = {}
    for path, source in sources.items():
        module = path.removeprefix(folder).removesuffix(".py").replace("/", ".")
        for name, *lists in _DECLARATION.findall(Window(source, 0, source.size).read().decode(errors="replace")):
            declared[f"{module}.{name}"] = _QUOTED.findall("".join(lists))
    return declared


def _split(root: Any, declared: dict[str, list[str]]) -> tuple[Any, Any]:
    """Two trees in the shape of the module: what `state_dict()` gives, and every other attribute."""

    def is_module(node: Any) -> bool:
        return isinstance(node, Inert) and node.class_name in declared and isinstance(node.state, dict)

    if not is_module(root):
        return root, {}
    trees: dict[Inert, tuple[dict[Any, Any], dict[Any, Any]]] = {root: ({}, {})}
    pending = [root]
    while pending:
        module = pending.pop()
        weights, others = trees[module]
        weights |= {name: module.state[name] for name in declared[module.class_name] if name in module.state}
        for name, value in module.state.items():
            if is_module(value):
                if value not in trees:
                    pending.append(value)
                weights[name], others[name] = trees.setdefault(value, ({}, {}))
            elif name not in weights:
                others[name] = value
    return trees[root]
