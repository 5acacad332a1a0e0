"""Turns links into few, short lines.

A pass takes the largest group of keys that is not yet where it should be, tries rules for it on all keys, and keeps the
one that brings most of them nearer their goals while it takes none further away.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rapidfuzz.distance import Indel

from ckpt_widgets.assist.links import DROP, MAIN, Grounds, Link
from ckpt_widgets.assist.shapes.solver import Ops
from ckpt_widgets.assist.writing.candidates import Candidates, Ladder
from ckpt_widgets.assist.writing.drafts import Draft
from ckpt_widgets.assist.writing.names import Name, is_bundled, key_of, spelled_out
from ckpt_widgets.assist.writing.specs import specs_made
from ckpt_widgets.assist.writing.tasks import Task, numbered_blocks, tasks_for
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.rules.ops.base import Copy, Spec
from ckpt_widgets.rules.ops.layout import Transpose

# A rule is worth 1 for each segment that it puts right in each layer. Against that:
_FINISHING = 2  # for each layer that it brings all the way
_EACH_PIECE = 0.2  # so that of two rules for one layer, the one for more of its numbers wins
_EACH_SEGMENT, _EACH_CONDITION = 0.02, 0.06  # costs, which only break ties in favour of the shorter rule
_MOST_EXCEPTIONS = 2
_GAINS_FOR_AN_EXCEPTION = 3
_MOST_EFFORT = 120_000  # past this many tries of a rule on a key, any rule that works will do
ASIDE = "aside"


@dataclass
class Line:
    drafts: list[Draft]  # several once merged into brace lists
    ops: Ops
    check: str = ""
    grounds: list[Grounds] = field(default_factory=list)
    results: list[Name] = field(default_factory=list)  # the names that it gave
    needs: set[int] = field(default_factory=set)  # the earlier lines that it builds on


@dataclass(frozen=True)
class Style:
    in_one_step: bool = False  # no rule serves part of a key's way, which can take fewer lines
    thin: bool = True  # try rules on a sample of the keys


class _Move(NamedTuple):
    task: Task
    name: Name
    gain: int = 0  # how much nearer its goal the name is
    does_harm: bool = False


@dataclass(frozen=True)
class _Trial:
    draft: Draft
    moves: list[_Move]
    ops: Ops = ()
    check: str = ""
    worth: float = 0
    exceptions: tuple[Task, ...] = ()  # it would harm these, so they need rules of their own first


def write(
    links: Iterable[Link], source: Mapping[str, TensorRecord], target: Mapping[str, TensorRecord], style: Style
) -> list[Line]:
    """The lines that carry out the links. A link that no rule was found for is left undone."""
    stages: dict[int, list[Link]] = defaultdict(list, {MAIN: []})
    for link in links:
        stages[link.stage].append(link)
    specs = {key: Spec.of(record) for key, record in source.items()}
    lines: list[Line] = []
    for stage, chosen in sorted(stages.items()):
        used = {key for link in chosen for key in link.source_keys}
        others = [key for key in specs if key not in used]
        made = specs_made(chosen, specs)
        tasks = tasks_for(chosen, others, specs, made, are_free=stage == MAIN, thin=style.thin)
        _Pass(tasks, lines, target, style).run()
        if stage == max(stages):
            break
        copied = [key for link in chosen if Copy() in link.ops for key in link.source_keys]
        staying = {key: specs[key] for key in (copied if stage == MAIN else others + copied)}
        specs = staying | {key_of(task.name): task.spec for task in tasks if not task.goal} | made
    return lines


class _Pass:
    def __init__(self, tasks: list[Task], lines: list[Line], wanted: Collection[str], style: Style) -> None:
        self._tasks, self._lines, self._wanted, self._style = tasks, lines, wanted, style
        self._earlier = set(range(len(lines)))
        self._taken = _real_names(task.name for task in tasks)
        self._joins = [task for task in tasks if is_bundled(task.name)]
        self._dropped: list[Task] = []
        self._effort, self._by_blocks = 0, False
        self._excepted: set[str] = set()  # the layers that have had their turn as exceptions
        self._harmed_last: deque[Task] = deque(maxlen=4)  # they ruled out the last drafts, and likely will again
        self._tried: dict[object, _Trial | None] = {}  # since the last line

    def run(self) -> None:
        self._work(lambda task: task.ops == DROP, renames=False)
        # Where one list of blocks needs several formulas, blocks move whole. Then their layers do, the odd ones first.
        is_renumbered = not self._style.in_one_step and any(task.is_renumbered for task in self._tasks)
        blocks = numbered_blocks(self._tasks) if is_renumbered else ()
        formulas = Counter(piece[0].template for piece in blocks if any(block.is_renumbered for block in piece))
        self._by_blocks = max(formulas.values(), default=0) > 1
        if self._by_blocks:
            self._move_blocks()
        self._work(lambda task: task.distance > 0, renames=True)
        self._work(lambda task: task.name == task.goal and bool(task.ops or task.check), renames=False)

    def _work(self, is_open: Callable[[Task], bool], *, renames: bool) -> None:
        """Plain rules while any can be found, and only then a last resort. Every line leaves less to do, so it ends."""
        stuck: set[object] = set()
        has_moved = False
        while groups := _grouped(filter(is_open, self._tasks), self._by_blocks):
            fresh = next((key for key in groups if key not in stuck), None)
            if fresh is not None:
                if not (trial := self._best_for(groups[fresh], renames)):
                    stuck.add(fresh)
                    continue
            elif has_moved and self._effort < _MOST_EFFORT:
                stuck, has_moved = set(), False
                continue
            elif not (trial := self._last_resort(list(groups.values()), renames)):
                return
            if trial.exceptions:
                self._make_way(trial.exceptions)
            else:
                self._keep(trial)
                has_moved = True

    def _move_blocks(self) -> None:
        """A wrapper goes first, so that the other lines need not spell it."""
        open_tasks = [task for task in self._tasks if task.distance and not task.is_parted]
        for draft in reversed(list(Candidates(open_tasks[:1]).prefix_rules())) if open_tasks else ():
            trial = self._try(draft, open_tasks[0], True)
            if trial and not trial.exceptions and len(trial.moves) >= len(open_tasks):
                self._keep(trial)
                break
        for blocks in numbered_blocks(self._tasks):
            trials = (self._try(draft, blocks[0], True) for draft in Candidates(blocks).of_whole_names())
            if trial := next((each for each in trials if each and not each.exceptions), None):
                self._keep(trial)

    def _last_resort(self, groups: list[list[Task]], renames: bool) -> _Trial | None:
        """A rule with a `where`, one with its numbers written out, or one that moves keys aside."""
        for group in groups:
            if trial := self._best_for(group, renames, with_where=True) or self._best_for(group[:1], renames):
                return trial
        return self._aside(groups) if renames else None

    def _make_way(self, exceptions: tuple[Task, ...]) -> None:
        self._excepted.update(task.layer for task in exceptions)
        self._tried.clear()
        for task in exceptions:
            group = [other for other in self._tasks if (other.piece, other.template) == (task.piece, task.template)]
            trial = self._best_for(group, True, in_one_step=True) if task.distance and group else None
            if trial and not trial.exceptions:
                self._keep(trial)

    def _best_for(
        self, group: list[Task], renames: bool, *, with_where: bool = False, in_one_step: bool = False
    ) -> _Trial | None:
        in_one_step |= self._style.in_one_step or self._effort > _MOST_EFFORT
        if renames:
            ladders = Candidates(group).renames(with_where=with_where, in_one_step=in_one_step)
        else:
            ladders = Candidates(group).in_place(with_where=with_where)
        found = (self._first(ladder, group, renames) for ladder in ladders)
        return max(filter(None, found), key=lambda trial: trial.worth, default=None)

    def _first(self, ladder: Ladder, group: list[Task], renames: bool) -> _Trial | None:
        leader, members = group[0], set(group)
        for draft in ladder:
            if (move := self._move(draft, leader)) and move.does_harm:
                continue
            question = draft, leader.is_parted, leader.ops, bool(leader.check), renames
            if question not in self._tried:
                self._tried[question] = self._try(draft, leader, renames)
            trial = self._tried[question]
            own = (move for move in trial.moves if move.task in members) if trial else ()
            if any(move.name != move.task.name or not renames for move in own):
                return trial
        return None

    def _aside(self, groups: Iterable[list[Task]]) -> _Trial | None:
        for group in groups:
            if group[0].is_parted or any(task.was_aside for task in group):
                continue
            for draft in Candidates(group).aside(ASIDE):
                moves = [_Move(task, new.name) for task in self._tasks if (new := draft.apply(task.name, task.spec))]
                if moves and all(move.task.distance and move.name not in self._taken for move in moves):
                    for move in moves:
                        move.task.was_aside = True
                    return _Trial(draft, moves)
        return None

    def _try(self, draft: Draft, leader: Task, renames: bool) -> _Trial | None:
        """What the rule would do, or None if it does harm."""
        if any((move := self._move(draft, task)) and move.does_harm for task in self._harmed_last):
            return None
        needle, moves, gains, harmed = draft.needle, [], dict[str, int](), dict[str, Task]()
        candidates = self._tasks if needle is None else [task for task in self._tasks if needle in task.name]
        # Every seventh first: harm tends to come in runs, and the sooner it shows the less is wasted.
        for task in (task for start in range(7) for task in candidates[start::7]):
            if not (move := self._move(draft, task)):
                continue
            if not move.does_harm:
                moves.append(move)
                gains[task.layer] = max(gains.get(task.layer, 0), move.gain)
            elif not task.distance or task.layer in self._excepted:
                self._harmed_last.append(task)
                return None
            else:
                harmed[task.layer] = task
            if len(harmed) > _MOST_EXCEPTIONS or (task.layer in harmed and task.layer in gains):
                return None
        if not moves or len(gains) < _GAINS_FOR_AN_EXCEPTION * len(harmed):
            return None
        if (renames and self._collides(moves)) or self._cuts_into_join(draft, moves):
            return None
        ops, check = _shared_ops(moves), _shared_check(moves)
        if not ops and any(Copy() in move.task.ops for move in moves):
            return None  # the rename that makes a copy is the only one that can
        if not ops and any(move.task.ops for move in moves):
            check = ""  # the mark goes with the ops
        if ((leader.is_parted or not renames) and ops != leader.ops) or (not renames and leader.check and not check):
            return None
        worth: float = sum(gains.values()) + len(gains) * (bool(ops) + bool(check)) - _FINISHING * len(harmed)
        worth += _EACH_PIECE * len({move.task.piece for move in moves}) - _EACH_CONDITION * len(draft.limits)
        worth -= _EACH_SEGMENT * (len(draft.pattern) + len(draft.template) + draft.at_end)
        return _Trial(draft, moves, ops, check, worth, tuple(harmed.values()))

    def _move(self, draft: Draft, task: Task) -> _Move | None:
        """None where the rule passes the task by."""
        self._effort += 1
        if not (renaming := draft.apply(task.name, task.spec)):
            return None
        name = renaming.name
        if name in ((), ("",)):
            return _Move(task, name, does_harm=True)
        if name == task.name:
            return _Move(task, name)
        if not task.goal:
            return _Move(task, name, does_harm=key_of(name) in self._wanted)
        if name == task.goal:
            return _Move(task, name, task.distance + _FINISHING)
        gain = task.distance - Indel.distance(name, task.goal)
        # Numbers are often equal by chance, so a step among them must write a piece of the goal.
        is_direct = _holds(task.goal, renaming.inserted) or (
            not draft.has_numbers and gain == Indel.distance(task.name, name)
        )
        return _Move(task, name, gain, does_harm=not (gain > 0 and is_direct))

    def _collides(self, moves: list[_Move]) -> bool:
        new = [each for move in moves for each in spelled_out(move.name)]
        if len(set(new)) < len(new):
            return True
        clashing = self._taken.intersection(new)
        return bool(clashing and clashing - _real_names(move.task.name for move in moves))

    def _cuts_into_join(self, draft: Draft, moves: list[_Move]) -> bool:
        """Whether the rule would hit a part of a join that is still to come, or its own parts would hit other keys."""
        moved = {move.task for move in moves}
        others = self._tasks if is_bundled(draft.pattern) else self._joins
        names = _real_names(task.name for task in others if task not in moved)
        patterns = spelled_out(draft.pattern) if names else []
        return any(any(map(replace(draft, pattern=pattern).matches, names)) for pattern in patterns)

    def _keep(self, trial: _Trial) -> None:
        number, draft, moved = len(self._lines), trial.draft, {move.task for move in trial.moves}
        grounds = [move.task.grounds for move in trial.moves if move.task.grounds]
        needs = self._earlier | {
            line
            for task in self._tasks + self._dropped
            for line, name in task.history
            if task in moved or draft.matches(name)
        }
        self._lines.append(Line([draft], trial.ops, trial.check, grounds, [move.name for move in trial.moves], needs))
        self._taken -= _real_names(task.name for task in moved)
        gone, new = set(), []
        for task, name, *_ in trial.moves:
            task.history.append((number, task.name))
            if Copy() in trial.ops:
                new.append(replace(task, goal=task.name, ops=(), check="", history=list(task.history)))
            task.rename(name)
            if trial.ops and task.ops:  # a later `where` sees the tensor as these ops leave it
                task.spec = task.spec_after_ops
            task.ops, task.check = () if trial.ops else task.ops, "" if trial.check else task.check
            if trial.ops == DROP:
                gone.add(task)
                self._dropped.append(task)
            elif is_bundled(name) and is_bundled(task.goal):  # from here on, each part goes its own way
                gone.add(task)
                parts = zip(spelled_out(name), spelled_out(task.goal), strict=True)
                new += [replace(task, name=part, goal=goal, history=list(task.history)) for part, goal in parts]
        self._tasks[:] = [task for task in self._tasks if task not in gone] + new
        self._joins = [task for task in self._joins if is_bundled(task.name)]
        self._taken |= _real_names(task.name for task in [*(moved - gone), *new])
        self._harmed_last.clear()
        self._tried.clear()


def _real_names(names: Iterable[Name]) -> set[Name]:
    return {each for name in names for each in spelled_out(name)}


def _holds(name: Name, run: Name) -> bool:
    return bool(run) and any(name[at : at + len(run)] == run for at in range(len(name)))


def _grouped(tasks: Iterable[Task], odd_ones_first: bool) -> dict[object, list[Task]]:
    """Tasks that one rule could serve, the largest group first."""
    groups: dict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        groups[task.piece, task.template, task.layer].append(task)
    return dict(sorted(groups.items(), key=lambda item: (odd_ones_first and len(item[1]) > 1, -len(item[1]))))


def _shared_ops(moves: list[_Move]) -> Ops:
    """The ops that the rule can carry: those that all its keys wait for. A transpose passes vectors by."""
    ops = next((move.task.ops for move in moves if move.task.ops), ())
    is_transpose = len(ops) == 1 and isinstance(ops[0], Transpose)
    for task, name, *_ in moves if ops else ():
        if task.ops != ops and not (is_transpose and len(task.spec.shape) < 2 and not task.ops):
            return ()
        if task.is_parted and is_bundled(name) != is_bundled(task.goal):  # its join or its cut comes later
            return ()
    return ops


def _shared_check(moves: list[_Move]) -> str:
    """The mark that the rule can carry: it must touch only guesses, and be the step that makes them."""
    linked = [move for move in moves if move.task.goal]
    is_fitting = all(move.task.check and (move.name == move.task.goal or move.task.is_parted) for move in linked)
    return linked[0].task.check if linked and is_fitting else ""
