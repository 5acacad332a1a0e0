"""Turns links into few, short rules.

It takes the largest group of keys that is not yet where it should be, tries rules for it on all keys, and keeps the
one that brings most of them nearer their goals while it takes none further away.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from rapidfuzz.distance import Indel

from ckpt_widgets.assist.suggest.drafts import Draft
from ckpt_widgets.assist.suggest.fitting import TRANSPOSE
from ckpt_widgets.assist.suggest.links import MAIN, Grounds, Link, flat
from ckpt_widgets.assist.suggest.names import SEVERAL, Names
from ckpt_widgets.assist.suggest.proposals import Ladder, Proposals
from ckpt_widgets.assist.suggest.tasks import Task, tasks_for
from ckpt_widgets.core.record import TensorRecord

_FINISHING_BONUS = 2
_MOST_EXCEPTIONS = 2
_MOST_EFFORT = 120_000  # past this, any rule that works will do
_HARM = -1
_ASIDE = "aside"


@dataclass
class Line:
    drafts: list[Draft]  # several once merged into brace lists
    ops: tuple[str, ...]
    check: str
    grounds: list[Grounds]
    results: list[str]  # the names that it gave
    needs: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class _Trial:
    draft: Draft
    moves: list[tuple[Task, str]]
    ops: tuple[str, ...]
    check: str
    worth: float
    exceptions: tuple[Task, ...] = ()  # it would harm these, so they need rules of their own first


@dataclass(frozen=True)
class Style:
    in_one_step: bool = False  # no rule serves part of a key's way, which can take fewer lines
    thin: bool = True  # try rules on a sample of the keys


def write(
    links: Iterable[Link], source: Mapping[str, TensorRecord], target: Mapping[str, TensorRecord], style: Style
) -> list[Line]:
    """The lines that carry out the links. A link that no rule was found for is left undone."""
    stages: dict[int, list[Link]] = defaultdict(list, {MAIN: []})
    for link in links:
        stages[link.stage].append(link)
    specs = {key: (len(record.shape), record.dtype) for key, record in source.items()}
    lines: list[Line] = []
    names = Names()
    for stage, chosen in sorted(stages.items()):
        used = {key for link in chosen for part in link.sources for key in part}
        others = [key for key in specs if key not in used]
        tasks = tasks_for(chosen, others, specs, names, are_free=stage == MAIN, thin=style.thin)
        _Pass(tasks, lines, names, target, style).run()
        if stage == max(stages):
            break
        before = specs
        specs = {key: before[key] for key in others} if stage != MAIN else {}
        specs |= {task.name[1:-1]: task.spec for task in tasks if task.goal is None}
        for link in chosen:
            ndim, dtype = before[link.sources[0][0]]
            kept = [] if "drop" in link.ops else flat(link.targets) + flat(link.sources) * ("copy" in link.ops)
            specs |= {key: (len(target[key].shape) if key in target else ndim, dtype) for key in kept}
    return lines


class _Pass:
    def __init__(self, tasks: list[Task], lines: list[Line], names: Names, wanted: Collection[str], style: Style):
        self._tasks, self._lines, self._names, self._wanted, self._style = tasks, lines, names, wanted, style
        self._earlier = set(range(len(lines)))
        self._taken = {name for task in tasks for name in names.spelled_out(task.name)}
        self._joins = [task for task in tasks if SEVERAL in task.name]
        self._dropped: list[Task] = []
        self._effort = 0  # how often a rule has been tried on a key
        self._excepted: set[str] = set()  # the layers that have had their turn as exceptions
        self._objectors: deque[Task] = deque(maxlen=4)  # who spoke against the last rules, and likely will again
        self._tried: dict[object, _Trial | None] = {}  # since the last line

    def run(self) -> None:
        self._work(lambda task: "drop" in task.ops, renames=False)
        self._work(lambda task: task.distance > 0, renames=True)
        self._work(lambda task: task.name == task.goal and bool(task.ops or task.check), renames=False)

    def _work(self, is_open: Callable[[Task], bool], *, renames: bool) -> None:
        """Plain rules while any can be found, and only then a last resort. Every line leaves less to do, so it ends."""
        stuck: set[object] = set()
        has_moved = False
        while groups := _grouped(filter(is_open, self._tasks)):
            fresh = next((key for key in groups if key not in stuck), None)
            if fresh is None and has_moved and self._effort < _MOST_EFFORT:
                stuck, has_moved = set(), False
                continue
            if fresh is not None:
                trial = self._best_for(groups[fresh], renames, gated=False)
                stuck |= set() if trial else {fresh}
            elif not (trial := self._last_resort(list(groups.values()), renames)):
                return
            if trial and trial.exceptions:
                self._make_way(trial.exceptions)
            elif trial:
                self._keep(trial)
                has_moved = True

    def _last_resort(self, groups: list[list[Task]], renames: bool) -> _Trial | None:
        """A rule with a `where`, one with its numbers written out, or one that moves keys aside."""
        for group in groups:
            if trial := self._best_for(group, renames, gated=True) or self._best_for(group[:1], renames, gated=False):
                return trial
        return self._aside(groups) if renames else None

    def _make_way(self, exceptions: tuple[Task, ...]) -> None:
        self._excepted.update(task.layer for task in exceptions)
        self._tried.clear()
        for task in exceptions:
            group = [other for other in self._tasks if (other.piece, other.template) == (task.piece, task.template)]
            trial = task.distance and group and self._best_for(group, True, gated=False, in_one_step=True)
            if trial and not trial.exceptions:
                self._keep(trial)

    def _best_for(self, group: list[Task], renames: bool, *, gated: bool, in_one_step: bool = False) -> _Trial | None:
        proposals = Proposals(group)
        in_one_step |= self._style.in_one_step or self._effort > _MOST_EFFORT
        ladders = (
            proposals.renames(gated=gated, in_one_step=in_one_step) if renames else proposals.in_place(gated=gated)
        )
        found = (self._first(ladder, group, renames) for ladder in ladders)
        return max(filter(None, found), key=lambda trial: trial.worth, default=None)

    def _first(self, ladder: Ladder, group: list[Task], renames: bool) -> _Trial | None:
        leader, members = group[0], set(group)
        for draft in ladder:
            question = draft, leader.is_parted, leader.ops, bool(leader.check), renames
            if question not in self._tried:
                self._tried[question] = self._try(draft, leader, renames)
            trial = self._tried[question]
            if trial and any(task in members and (name != task.name or not renames) for task, name in trial.moves):
                return trial
        return None

    def _aside(self, groups: Iterable[list[Task]]) -> _Trial | None:
        for group in groups:
            if group[0].is_parted or any(task.was_aside for task in group):
                continue
            for draft in Proposals(group).aside(_ASIDE):
                moves = [(task, found[0]) for task in self._tasks if (found := draft.apply(task.name))]
                if moves and all(task.distance and name not in self._taken for task, name in moves):
                    for task, _ in moves:
                        task.was_aside = True
                    return _Trial(draft, moves, (), "", 0)
        return None

    def _try(self, draft: Draft, leader: Task, renames: bool) -> _Trial | None:
        """What the rule would do, or None if it does harm."""
        if any(self._gain(draft, task) == _HARM for task in self._objectors):
            return None
        needle, moves, gains, harmed = draft.needle, [], dict[str, float](), dict[str, Task]()
        candidates = [task for task in self._tasks if needle in task.name]
        # Every seventh first: harm tends to come in runs, and the sooner it shows the less is wasted.
        for task in (task for start in range(7) for task in candidates[start::7]):
            if isinstance(gain := self._gain(draft, task), tuple):
                moves.append((task, gain[0]))
                gains[task.layer] = max(gains.get(task.layer, 0), gain[1])
            elif gain == _HARM:
                harmed[task.layer] = task
                if not task.distance or task.layer in self._excepted:
                    self._objectors.append(task)
                    return None
            if harmed and (len(harmed) > _MOST_EXCEPTIONS or (task.layer in harmed and task.layer in gains)):
                return None
        if harmed and len(gains) < 3 * len(harmed):
            return None
        if not moves or (renames and self._collides(moves)) or self._cuts_into_join(draft, moves):
            return None
        ops, check = _shared_ops(moves, leader), _shared_check(moves)
        if (leader.is_parted or not renames) and ops != leader.ops:
            return None
        if check and not ops and any(task.ops for task, _ in moves):
            check = ""
        if not renames and leader.check and not check:
            return None
        reach = len(gains) * (bool(ops) + bool(check)) + 0.2 * len({task.piece for task, _ in moves})
        length = len(draft.pattern) + len(draft.template) + 3 * len(draft.gates) + draft.at_end
        worth = sum(gains.values()) + reach - 0.02 * length - _FINISHING_BONUS * len(harmed)
        return _Trial(draft, moves, ops, check, worth, tuple(harmed.values()))

    def _gain(self, draft: Draft, task: Task) -> tuple[str, int] | int | None:
        """The task's new name and how much nearer that is, or `_HARM`; None where the rule passes it by."""
        self._effort += 1
        if not (applied := draft.apply(task.name, *task.spec)):
            return None
        name, text = applied
        if len(name) < 3:
            return _HARM
        if task.goal is None:
            return _HARM if name[1:-1] in self._wanted and name != task.name else (name, 0)
        if name == task.goal:
            return name, task.distance + _FINISHING_BONUS * bool(task.distance)
        if name == task.name:
            return name, 0
        segments = name.split(".")
        gain = task.distance - Indel.distance(segments, task.goal_segments)
        is_on_course = gain > 0 and (
            (text in task.goal and text != ".") or gain == Indel.distance(task.name.split("."), segments)
        )
        return (name, gain) if is_on_course else _HARM

    def _collides(self, moves: list[tuple[Task, str]]) -> bool:
        spelled_out = self._names.spelled_out
        new = [each for _, name in moves for each in spelled_out(name)]
        if len(set(new)) < len(new):
            return True
        clashing = self._taken.intersection(new)
        return bool(clashing and clashing.difference(each for task, _ in moves for each in spelled_out(task.name)))

    def _cuts_into_join(self, draft: Draft, moves: list[tuple[Task, str]]) -> bool:
        """Whether the rule would hit a part of a join that is still to come, or its own parts would hit other keys."""
        moved = {task for task, _ in moves}
        pattern = ".".join(draft.pattern)
        if SEVERAL in pattern:
            searches = [replace(draft, pattern=tuple(each.split("."))) for each in self._names.spelled_out(pattern)]
            others = [task for task in self._tasks if task not in moved]
        else:
            searches, others = [draft], [task for task in self._joins if task not in moved]
        names = [name for task in others for name in self._names.spelled_out(task.name)]
        return any(one.needle in name and one.apply(name) for one in searches for name in names)

    def _keep(self, trial: _Trial) -> None:
        number, draft = len(self._lines), trial.draft
        grounds = [task.grounds for task, _ in trial.moves if task.grounds]
        line = Line([draft], trial.ops, trial.check, grounds, [name for _, name in trial.moves], set(self._earlier))
        moved = {task for task, _ in trial.moves}
        for task in self._tasks + self._dropped:
            line.needs.update(
                at for at, name in task.history if task in moved or (draft.needle in name and draft.apply(name))
            )
        self._lines.append(line)
        self._taken.difference_update(each for task in moved for each in self._names.spelled_out(task.name))
        gone, new = set(), []
        for task, name in trial.moves:
            task.history.append((number, task.name))
            if "copy" in trial.ops:
                new.append(replace(task, goal=task.name, ops=(), check="", history=list(task.history)))
            task.rename(name)
            task.ops, task.check = () if trial.ops else task.ops, "" if trial.check else task.check
            if "drop" in trial.ops:
                gone.add(task)
                self._dropped.append(task)
            elif SEVERAL in name and SEVERAL in (task.goal or ""):
                gone.add(task)
                parts = zip(self._names.spelled_out(name), self._names.spelled_out(task.goal or ""), strict=True)
                new += [replace(task, name=part, goal=goal, history=list(task.history)) for part, goal in parts]
        self._tasks[:] = [task for task in self._tasks if task not in gone] + new
        self._joins = [task for task in self._joins if SEVERAL in task.name]
        self._taken.update(each for task in [*(moved - gone), *new] for each in self._names.spelled_out(task.name))
        self._objectors.clear()
        self._tried.clear()


def _grouped(tasks: Iterable[Task]) -> dict[object, list[Task]]:
    """Tasks that one rule could serve, the largest group first."""
    groups: dict[object, list[Task]] = defaultdict(list)
    for task in tasks:
        groups[task.piece, task.template, task.layer].append(task)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def _shared_ops(moves: list[tuple[Task, str]], leader: Task) -> tuple[str, ...]:
    """The ops that the rule can carry: those that all its keys wait for. A transpose passes vectors by."""
    ops = next((task.ops for task, _ in moves if task.ops), ())
    for task, name in moves:
        if task.ops != ops and not (ops == (TRANSPOSE,) and task.spec[0] < 2 and not task.ops):
            return ()
        if (task.is_parted and SEVERAL in task.name and SEVERAL in name) or (
            SEVERAL in (task.goal or "") and SEVERAL not in name
        ):
            return ()
    return ops


def _shared_check(moves: list[tuple[Task, str]]) -> str:
    """The mark that the rule can carry: it must touch only guesses, and be the step that makes them."""
    linked = [(task, name) for task, name in moves if task.goal is not None]
    is_fitting = all(task.check and (name == task.goal or task.is_parted) for task, name in linked)
    return linked[0][0].check if linked and is_fitting else ""
