"""Keys gathered into units (a layer's weight, bias and statistics), and units into families that differ in numbers."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

import msgspec

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape

HOLE = "\x01"  # where a template had a number
NUMBER = re.compile(r"[0-9]{1,9}")

WEIGHT, BIAS = "weight", "bias"
_LEAVES = {
    WEIGHT: "weight kernel gamma scale embedding embeddings w g",
    BIAS: "bias beta b offset",
    "mean": "running_mean _mean mean moving_mean",
    "variance": "running_var _variance var moving_variance",
    "count": "num_batches_tracked",
}
_ROLES = {leaf: role for role, leaves in _LEAVES.items() for leaf in leaves.split()}
_LEAF = re.compile(r"(.+)[./]([a-z_]+)(?::\x01)?", re.DOTALL)


class Unit(msgspec.Struct, gc=False, eq=False):
    """A layer's tensors by role, or one tensor that belongs to no layer."""

    path: str
    numbers: tuple[int, ...]
    keys: dict[str, str]
    shape: Shape  # of the weight, or of the first tensor where there is none
    leaf: str  # the weight's last name, such as "weight" or "kernel"; empty for a bare parameter
    position: int  # in the file


Families = dict[str, list[Unit]]  # by template, each in numeric order


def families_of(keys: Iterable[str], records: Mapping[str, TensorRecord]) -> Families:
    units: dict[str, Unit] = {}
    families: Families = {}
    for position, key in enumerate(keys):
        template, cut, leaf, role = _parse(NUMBER.sub(HOLE, key))
        path = key[: len(key) - cut]
        unit = units.get(path)
        if unit is not None and role in unit.keys:
            unit, path, template, leaf, role = None, key, NUMBER.sub(HOLE, key), "", WEIGHT
        if unit is None:
            numbers = tuple(map(int, NUMBER.findall(path)))
            unit = units[path] = Unit(path, numbers, {}, records[key].shape, leaf, position)
            families.setdefault(template, []).append(unit)
        elif role == WEIGHT:
            unit.shape, unit.leaf = records[key].shape, leaf
        unit.keys[role] = key
    for members in families.values():
        members.sort(key=lambda unit: unit.numbers)
    return families


def filled(template: str, texts: Iterable[object]) -> str:
    """The template with its holes filled in order."""
    first, *rest = template.split(HOLE)
    return first + "".join(f"{text}{after}" for text, after in zip(texts, rest, strict=True))


@lru_cache(maxsize=65536)
def _parse(folded: str) -> tuple[str, int, str, str]:
    """The unit's template, how many characters of the key follow it, the leaf and its role."""
    match = _LEAF.fullmatch(folded)
    if match and (leaf := match[2]) in _ROLES:
        return match[1], len(folded) - len(match[1]), leaf, _ROLES[leaf]
    if folded.endswith(("_weight", "_bias")):
        template, _, leaf = folded.rpartition("_")
        return template, len(leaf) + 1, leaf, leaf
    return folded, 0, "", WEIGHT
