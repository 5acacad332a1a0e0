"""Keys gathered into units (a layer's weight, bias and statistics), and units into families that differ in numbers."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.names.words import LEAVES, WEIGHT, split_leaf
from ckpt_widgets.model.templates import fold_digits, numbers_in

HOLE = "\0"  # where a template had a number; a key may hold a "#" of its own


class Unit(msgspec.Struct, gc=False, eq=False):
    """A layer's tensors by role, or one tensor that belongs to no layer."""

    path: str
    numbers: tuple[int, ...]
    keys: dict[str, str]
    shape: Shape  # of the weight, or of the first tensor where there is none
    leaf: str  # the weight's last name, such as "weight" or "kernel"; empty for a bare parameter
    position: int  # in the file

    @property
    def key(self) -> str:
        return self.keys.get(WEIGHT) or next(iter(self.keys.values()))

    @property
    def has_alias(self) -> bool:
        return not self.key.replace("/", ".").startswith(self.path.replace("/", "."))


Families = dict[str, list[Unit]]  # by template, each in numeric order


class _Ending(NamedTuple):
    """What follows a unit's path in a key."""

    length: int = 0
    leaf: str = ""
    role: str = WEIGHT


def families_of(keys: Iterable[str], records: Mapping[str, TensorRecord], aliases: Mapping[str, str]) -> Families:
    """A key that has an alias is gathered by that."""
    units: dict[str, Unit] = {}
    families: Families = {}
    for position, key in enumerate(keys):
        name = aliases.get(key, key)
        ending = _ending(fold_digits(name, "0"))
        path = name[: len(name) - ending.length]
        if path in units and ending.role in units[path].keys:
            path, ending = name, _Ending()
            units.pop(path, None)  # `a` beside `a.weight` is a unit of its own
        if (unit := units.get(path)) is None:
            unit = units[path] = Unit(path, numbers_in(path), {}, records[key].shape, ending.leaf, position)
            families.setdefault(fold_digits(path.replace(HOLE, " "), HOLE), []).append(unit)
        elif ending.role == WEIGHT:
            unit.shape, unit.leaf = records[key].shape, ending.leaf
        unit.keys[ending.role] = key
    for members in families.values():
        members.sort(key=lambda unit: unit.numbers)
    return families


@lru_cache(maxsize=65536)
def _ending(key: str) -> _Ending:
    module, leaf = split_leaf(key)
    if module and leaf in LEAVES:
        return _Ending(len(key) - len(module), leaf, LEAVES[leaf])
    if key.endswith(("_weight", "_bias")):  # as in `in_proj_weight`
        leaf = key.rpartition("_")[2]
        return _Ending(len(leaf) + 1, leaf, leaf)
    return _Ending()
