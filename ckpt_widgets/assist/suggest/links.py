"""A link says which tensors become which, and how. The evidence finds links; the writer turns them into rules."""

import msgspec

VALUES, EXECUTION, STRUCTURE = "values", "execution", "structure"
# The passes of the rule text. Most links need the main one alone. Copies follow FINISH, a pass for each copy of a key.
PREPARE, MAIN, FINISH, CAST, COPY = range(5)

Keys = tuple[tuple[str, ...], ...]  # the parts of a fusion, and for each part the members of a stack


class Grounds(msgspec.Struct, frozen=True, gc=False):
    evidence: str
    reason: str
    confidence: float
    check: str = ""


class Link(msgspec.Struct, frozen=True, gc=False):
    sources: Keys
    targets: Keys
    ops: tuple[str, ...]
    grounds: Grounds
    stage: int = MAIN


def single(source: str, target: str, ops: tuple[str, ...], grounds: Grounds, stage: int = MAIN) -> Link:
    return Link(((source,),), ((target,),), ops, grounds, stage)


def flat(keys: Keys) -> list[str]:
    return [key for part in keys for key in part]


def reordered(
    source: str, target: str, cut: tuple[str, ...], order: list[int], join: tuple[str, ...], grounds: Grounds
) -> list[Link]:
    """Links that cut a tensor into blocks and join them in another order."""
    path, dot, leaf = source.rpartition(".")
    blocks = [(f"{path}{dot}part_{letter}.{leaf}",) for letter in "abcdefghi"[: len(order)]]
    sure = Grounds(grounds.evidence, grounds.reason, grounds.confidence)
    return [
        Link(((source,),), tuple(blocks), cut, sure, PREPARE),
        Link(tuple(blocks[at] for at in order), ((target,),), join, grounds),
    ]
