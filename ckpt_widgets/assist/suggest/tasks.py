"""What the writer has still to do for each key. Of a long run of like keys it keeps a sample."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from rapidfuzz.distance import Indel

from ckpt_widgets.assist.suggest import formulas
from ckpt_widgets.assist.suggest.links import Grounds, Link
from ckpt_widgets.assist.suggest.names import PLAIN_NUMBER, SEVERAL, Names
from ckpt_widgets.assist.suggest.units import HOLE

_MOST_KEPT_WHOLE = 24
_KEPT_AT_EACH_END = 3

Spec = tuple[int, str]  # ndim and dtype


@dataclass(eq=False)
class Task:
    name: str
    goal: str | None  # None for a key that is left over: it may be renamed, but never onto the target
    spec: Spec
    piece: int  # tasks of one piece have one formula for their numbers
    is_sample: bool = False
    ops: tuple[str, ...] = ()
    check: str = ""
    grounds: Grounds | None = None
    distance: int = 0  # how many segments must still go or come
    was_aside: bool = False
    history: list[tuple[int, str]] = field(default_factory=list)  # the lines that touched it, and its name before each

    def __post_init__(self) -> None:
        self.goal_segments = (self.goal or "").split(".")
        self.layer = PLAIN_NUMBER.sub(HOLE, ".".join(self.goal_segments[:-2]))
        self.rename(self.name)

    def rename(self, name: str) -> None:
        self.name, self.template = name, PLAIN_NUMBER.sub(HOLE, name)
        self.distance = 0 if self.goal in (None, name) else Indel.distance(name.split("."), self.goal_segments)

    @property
    def is_parted(self) -> bool:
        """Whether a join or a split is still to come."""
        return SEVERAL in self.name or SEVERAL in (self.goal or "")


def tasks_for(
    links: Iterable[Link], others: Iterable[str], specs: Mapping[str, Spec], names: Names, *, are_free: bool, thin: bool
) -> list[Task]:
    """A task for each link, and for each of the `others`, which must keep their names unless they `are_free`."""
    groups: dict[object, list[tuple[str, str, Link | None]]] = defaultdict(list)
    rows: list[tuple[str, str, Link | None]] = [(names.of(x.sources), names.of(x.targets), x) for x in links]
    rows += [(name := f".{key}.", name, None) for key in others]
    folded = _fold_all([row[0] for row in rows]), _fold_all([row[1] for row in rows])
    for row, source, target in zip(rows, *folded, strict=True):
        groups[source, target, row[2] and (row[2].ops, row[2].grounds.check)].append(row)
    pieces = []
    for group in groups.values():
        sources, targets = numbers_in([row[0] for row in group]), numbers_in([row[1] for row in group])
        pieces += [([group[at] for at in piece], sources[piece]) for piece in formulas.pieces(sources, targets)]
    places = {key: at for at, key in enumerate(specs)}
    pieces.sort(key=lambda piece: places[link.sources[0][0]] if (link := piece[0][0][2]) else 0)
    kept = _telling_numbers([numbers for _, numbers in pieces])
    tasks = []
    for at, (group, numbers) in enumerate(pieces):
        is_sample = thin and len(group) > _MOST_KEPT_WHOLE
        for name, goal, link in [group[row] for row in _sample(numbers, kept)] if is_sample else group:
            if link:
                spec = specs[link.sources[0][0]]
                tasks.append(Task(name, goal, spec, at, is_sample, link.ops, link.grounds.check, link.grounds))
            else:
                tasks.append(Task(name, None if are_free else goal, specs[name[1:-1]], at, is_sample))
    return tasks


def numbers_in(names: list[str]) -> np.ndarray:
    """A row of numbers for each of some names that have one template."""
    return np.array(PLAIN_NUMBER.findall("".join(names)), np.int64).reshape(len(names), -1)


def _fold_all(names: list[str]) -> list[str]:
    folded = PLAIN_NUMBER.sub(HOLE, "\n".join(names)).split("\n")
    return folded if len(folded) == len(names) else [PLAIN_NUMBER.sub(HOLE, name) for name in names]


def _telling_numbers(pieces: list[np.ndarray]) -> np.ndarray:
    """The numbers at which anything begins or ends: a rule that is right at these is right between them."""
    found = {0}
    for numbers in pieces:
        for column in numbers.T:
            values = np.unique(column).tolist()
            found.update(values[:_KEPT_AT_EACH_END] + values[-1:])
    return np.array(sorted(found))


def _sample(numbers: np.ndarray, kept: np.ndarray) -> list[int]:
    order = np.lexsort(numbers.T[::-1])
    chosen = np.asarray(np.isin(numbers, kept).all(axis=1))
    chosen[order[: 2 * _KEPT_AT_EACH_END]] = chosen[order[-_KEPT_AT_EACH_END:]] = True
    return np.flatnonzero(chosen).tolist()
