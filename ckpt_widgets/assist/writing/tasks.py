"""What the writer has still to do for each key. Of a long run of like keys it keeps a sample."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Indel

from ckpt_widgets.assist import formulas
from ckpt_widgets.assist.links import Grounds, Link
from ckpt_widgets.assist.shapes.solver import Ops
from ckpt_widgets.assist.writing.names import Name, is_bundled, name_of, numbers_of, template_of
from ckpt_widgets.assist.writing.specs import NO_SPEC
from ckpt_widgets.rules.ops.base import Spec

_MOST_KEPT_WHOLE = 24
_KEPT_AT_EACH_END = 3


@dataclass(eq=False)
class Task:
    name: Name
    goal: Name  # empty for a key that is left over: it may be renamed, but never onto the target
    spec: Spec
    piece: int  # tasks of one piece have one formula for their numbers
    is_sample: bool = False
    ops: Ops = ()
    spec_after_ops: Spec = NO_SPEC
    check: str = ""
    grounds: Grounds | None = None
    was_aside: bool = False
    history: list[tuple[int, Name]] = field(default_factory=list)  # the lines that touched it, and its name before each

    def __post_init__(self) -> None:
        self.layer = template_of(self.goal[:-1])
        self.rename(self.name)

    def rename(self, name: Name) -> None:
        self.name, self.template = name, template_of(name)
        self.distance = Indel.distance(name, self.goal) if self.goal else 0  # how many segments must still go or come
        self.is_parted = is_bundled(name) or is_bundled(self.goal)  # whether a join or a cut is still to come

    @property
    def is_renumbered(self) -> bool:
        return self.distance > 0 and not np.array_equal(numbers_of([self.name]), numbers_of([self.goal]))


class _Wish(NamedTuple):
    name: Name
    goal: Name
    key: str
    link: Link | None = None


def tasks_for(
    links: Iterable[Link],
    others: Iterable[str],
    specs: Mapping[str, Spec],
    made: Mapping[str, Spec],
    *,
    are_free: bool,
    thin: bool,
) -> list[Task]:
    """A task for each link, and for each of the `others`, which must keep their names unless they `are_free`."""
    wishes = [_Wish(name_of(link.sources), name_of(link.targets), link.sources[0][0], link) for link in links]
    wishes += [_Wish(name := name_of(((key,),)), () if are_free else name, key) for key in others]
    groups: dict[object, list[_Wish]] = defaultdict(list)
    for wish in wishes:
        work = wish.link and (wish.link.ops, wish.link.grounds.check)
        groups[template_of(wish.name), template_of(wish.goal), work].append(wish)
    pieces = []
    for group in groups.values():
        sources, targets = numbers_of([wish.name for wish in group]), numbers_of([wish.goal for wish in group])
        pieces += [([group[at] for at in rows], sources[rows]) for rows in formulas.pieces(sources, targets)]
    places = {key: at for at, key in enumerate(specs)}
    pieces.sort(key=lambda piece: _place(piece[0], places))
    kept = _telling_numbers([numbers for _, numbers in pieces])
    tasks = []
    for piece, (group, numbers) in enumerate(pieces):
        is_sample = thin and len(group) > _MOST_KEPT_WHOLE
        for wish in [group[row] for row in _sample(numbers, kept)] if is_sample else group:
            task = Task(wish.name, wish.goal, specs[wish.key], piece, is_sample)
            if wish.link:
                task.ops, task.check, task.grounds = wish.link.ops, wish.link.grounds.check, wish.link.grounds
                task.spec_after_ops = made.get(wish.link.targets[0][0], task.spec)
            tasks.append(task)
    return tasks


def numbered_blocks(tasks: list[Task]) -> Iterator[list[Task]]:
    """The outermost blocks of several layers that move whole, as tasks, in pieces that have one formula."""
    tasks = [task for task in tasks if task.goal]
    ours, theirs = _blocks({task: task.name for task in tasks}), _blocks({task: task.goal for task in tasks})
    groups: dict[object, list[Task]] = defaultdict(list)
    moved: set[Task] = set()
    for members in sorted(ours, key=len, reverse=True):
        if members in theirs and moved.isdisjoint(members) and len({task.goal[:-1] for task in members}) > 1:
            moved |= members
            block = Task(ours[members], theirs[members], NO_SPEC, 0)
            groups[block.template, template_of(block.goal)].append(block)
    for group in groups.values():
        sources, targets = numbers_of([block.name for block in group]), numbers_of([block.goal for block in group])
        for rows in sorted(formulas.pieces(sources, targets), key=lambda rows: min(sources[rows].tolist())):
            if any(group[row].distance for row in rows):
                yield [group[row] for row in rows]


def _blocks(names: Mapping[Task, Name]) -> dict[frozenset[Task], Name]:
    """For the tasks under each path that ends in a number, the longest such path."""
    members: dict[Name, set[Task]] = defaultdict(set)
    for task, name in names.items():
        for length, segment in enumerate(name[:-1], 1):
            if isinstance(segment, str) and segment[-1:].isdigit() and not is_bundled(name[:length]):
                members[name[:length]].add(task)
    return {frozenset(members[path]): path for path in sorted(members, key=len)}


def _place(group: list[_Wish], places: Mapping[str, int]) -> int:
    return places[group[0].key] if group[0].link else 0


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
