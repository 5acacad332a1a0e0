"""A link says which tensors become which, and how. Evidence finds links; `writing` turns them into rules."""

from collections.abc import Sequence

import msgspec

from ckpt_widgets.assist.shapes.solver import Ops
from ckpt_widgets.rules.ops.base import Drop, Op

VALUES, EXECUTION, STRUCTURE = "values", "execution", "structure"
SOURCE, TARGET = 0, 1  # positions in whatever comes as a pair
# The passes of the rule text. Most links need the main one alone. A key that is copied again takes COPY + 1, and so on.
PREPARE, MAIN, FINISH, CAST, COPY = range(5)
DROP: Ops = (Drop(),)

Keys = tuple[tuple[str, ...], ...]  # the parts of a fusion, and for each part the members of a stack


class Grounds(msgspec.Struct, frozen=True, gc=False):
    evidence: str
    reason: str
    confidence: float
    check: str = ""  # what is in doubt


class Link(msgspec.Struct, frozen=True, gc=False):
    sources: Keys
    targets: Keys
    ops: Ops
    grounds: Grounds
    stage: int = MAIN

    @property
    def source_keys(self) -> list[str]:
        return flat(self.sources)

    @property
    def target_keys(self) -> list[str]:
        return flat(self.targets)


def link(
    sources: str | Sequence[str],
    targets: str | Sequence[str],
    ops: Sequence[Op] = (),
    *,
    stage: int = MAIN,
    check: str = "",
    grounds: Grounds | None = None,
) -> Link:
    """A link with no stack. Several keys on a side are the parts of a join or a cut, in order."""
    return Link(_as_parts(sources), _as_parts(targets), tuple(ops), grounds or Grounds(EXECUTION, "", 1, check), stage)


def flat(keys: Keys) -> list[str]:
    return [key for part in keys for key in part]


def reordered(source: str, target: str, cut: Ops, order: list[int], join: Ops, grounds: Grounds) -> list[Link]:
    """Links that cut a tensor into blocks and join them in another order."""
    path, dot, leaf = source.rpartition(".")
    blocks = [f"{path}{dot}part_{letter}.{leaf}" for letter in "abcdefghi"[: len(order)]]
    return [
        link(source, blocks, cut, stage=PREPARE, grounds=msgspec.structs.replace(grounds, check="")),
        link([blocks[at] for at in order], target, join, grounds=grounds),
    ]


def _as_parts(keys: str | Sequence[str]) -> Keys:
    return ((keys,),) if isinstance(keys, str) else tuple((key,) for key in keys)
