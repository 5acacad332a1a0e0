"""The walk. Each step takes its likeliest option, and the next matrix's input says whether those were right.

When an input is no activation of the source, other options of the steps before it are tried, the cheapest changes
first. A trial runs only the operators since the earliest change. What settles one block is tried first in its repeats.
If nothing helps, the models' code differs there. That is noted, the target is given the source's activation, and the
walk goes on, so that the rules are whole even then.
"""

import heapq
from collections.abc import Callable, Hashable, Iterator
from itertools import islice

import numpy as np

from ckpt_widgets.assist.port.clock import TimeIsUpError
from ckpt_widgets.assist.port.matching.bias_steps import BiasStep, bias_steps
from ckpt_widgets.assist.port.matching.causes import Cause, cause_of
from ckpt_widgets.assist.port.matching.matrix_steps import MatrixStep, RecurrenceCheck, is_like_first
from ckpt_widgets.assist.port.matching.state import Difference, Mismatch, Option, State, Step
from ckpt_widgets.assist.port.matching.vector_steps import VectorStep
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.verify.closeness import closest_layout
from ckpt_widgets.verify.outputs import compare_outputs

_STEPS_RECONSIDERED = 40
# For one mismatch: with nothing to explain it, with a difference in the code that may, and after one that stayed.
_TRIALS_AT_FIRST, _TRIALS_IF_EXPLAINED, _TRIALS_LATER = 400, 60, 20
_CHANGE, _CONFIRMED, _CONFIRMED_EARLIER = 0.3, 2.0, 0.1  # what a change costs on top of its option
_CLEARLY_BETTER = 0.7
_ROUNDING = 1e-3  # a mismatch below this is more likely noise than a weight out of place
_FAINT = 2e-6

Changes = tuple[tuple[int, int], ...]  # (step, option), in the order of the steps


class _Listed:
    """A step's options, made as they are asked for. Rank 0 is the favourite, and the others follow in order."""

    def __init__(self, options: Iterator[Option], favourite: int) -> None:
        self._rest = options
        self._made: list[Option] = []
        self.favourite = favourite if self._option(favourite) else 0

    def number(self, rank: int) -> int:
        if rank > self.favourite:
            return rank
        return rank - 1 if rank else self.favourite

    def get(self, rank: int) -> Option | None:
        return self._option(self.number(rank))

    def _option(self, number: int) -> Option | None:
        self._made += islice(self._rest, max(number + 1 - len(self._made), 0))
        return self._made[number] if number < len(self._made) else None


class _OutputCheck(Step):
    def __init__(self, target: TracedModel) -> None:
        self.position, self.is_lenient = len(target.tape.nodes), False

    def options(self, state: State) -> Iterator[Option] | Mismatch:
        source, target = state.source.tape, state.target.tape
        theirs = {path: source.array(value) for path, value in source.outputs.items()}
        ours = {path: state.replay.array(value) for path, value in target.outputs.items()}
        error = compare_outputs(theirs, ours).error
        return iter([Option(0.0)]) if error is None or error <= state.tolerance or self.is_lenient else Mismatch(error)


class Search:
    def __init__(self, source: TracedModel, target: TracedModel, tick: Callable[[int, int], None]) -> None:
        self.state, self.steps, self._tick = State(source, target), _steps(target), tick
        self.cause: Cause | None = None  # of the first difference that is more than rounding
        self.is_cut_short = False
        self._cause_error = self._largest_error = 0.0
        self._favourites: dict[Hashable, int] = {}  # by step, and by signature for the step's repeats
        self._hopeless: set[Hashable] = set()
        self._listed: list[_Listed] = []
        self._ranks: list[int] = []
        self._settled = 0  # steps before this are not reconsidered
        self._furthest = 0

    def run(self) -> None:
        try:
            with np.errstate(all="ignore"):
                while (mismatch := self._walk(len(self.steps), {})) is not None:
                    self._resolve(mismatch)
        except TimeIsUpError:
            self.is_cut_short = True

    def faint_cause(self) -> Cause | None:
        """A difference in the code that passed for rounding at each layer, and added up."""
        for step, option in zip(self.steps, self.state.chosen, strict=False):
            if isinstance(step, MatrixStep) and option.shares and option.error > _FAINT:
                difference = Difference(step.matrix, step.use.data, option.shares[0].offer.matrix, option.error)
                if (cause := cause_of(self.state, difference)).is_known:
                    return cause
        return None

    def _walk(self, stop: int, ranks: dict[int, int]) -> Mismatch | None:
        state = self.state
        while (number := len(state.chosen)) < stop:
            self._furthest = max(self._furthest, number)
            self._tick(self._furthest, len(self.steps))
            if number == len(self._listed):
                if isinstance(listed := self._list(number), Mismatch):
                    return listed
                self._listed.append(listed)
            self._ranks.append(rank := ranks.get(number, 0))
            state.push(option := self._listed[number].get(rank) or Option(0.0))
            self.steps[number].apply(state, option)
        return None

    def _list(self, number: int) -> _Listed | Mismatch:
        favourite = self._favourites.get(number, self._favourites.get(self._signature(number), 0))
        try:
            options = self.steps[number].options(self.state)
            return options if isinstance(options, Mismatch) else _Listed(options, favourite)
        except (RuntimeError, IndexError, ValueError):
            if not self.state.target.has_decisions:
                raise
            return _Listed(iter(()), 0)  # with these weights the code would have taken another branch

    def _signature(self, number: int) -> Hashable:
        """Queries and keys can be alike in all but the steps before them."""
        return tuple(step.signature for step in self.steps[max(number - 2, 0) : number + 1])

    def _try(self, changes: Changes, failed: int) -> Mismatch | None:
        ranks, taken = dict(changes), len(self._ranks)
        first = next((each for each in range(taken) if self._ranks[each] != ranks.get(each, 0)), taken)
        self.state.back_to(first)
        del self._ranks[first:], self._listed[first + 1 :]  # the options of that step itself still hold
        return self._walk(failed + 1, ranks)

    def _resolve(self, mismatch: Mismatch) -> None:
        failed = len(self.state.chosen)
        penalties = self._penalties(max(self._settled, failed - _STEPS_RECONSIDERED), failed)
        trials = self._trials_allowed(failed, mismatch)
        best: Changes = ()
        waiting = sorted(self._next_trials(0.0, (), penalties)) if trials else []
        for _ in range(trials):
            if not waiting:
                break
            cost, changes = heapq.heappop(waiting)
            if (outcome := self._try(changes, failed)) is None:
                self._adopt(changes)
                return
            if len(self.state.chosen) == failed and outcome.error < _CLEARLY_BETTER * mismatch.error:
                mismatch, best = outcome, changes
            for trial in self._next_trials(cost, changes, penalties):
                heapq.heappush(waiting, trial)
        self._try(best, failed)
        self._adopt(best)
        self._give_up(failed, mismatch)

    def _next_trials(self, cost: float, changes: Changes, penalties: dict[int, float]) -> list[tuple[float, Changes]]:
        """What follows from the trial just made: its last change taken further, or one more change after it."""
        last, chosen, trials = changes[-1][0] if changes else -1, list(self.state.chosen), []
        for number in [each for each in penalties if last <= each < len(chosen)]:
            self.state.back_to(number)  # options are made for the state before their step
            rank = self._ranks[number] + 1
            if following := self._listed[number].get(rank):
                extra = max(following.cost - chosen[number].cost, 0.01) + (0 if number == last else penalties[number])
                trials.append((cost + extra, (*(changes[:-1] if number == last else changes), (number, rank))))
        for option in chosen[len(self.state.chosen) :]:
            self.state.push(option)
        return trials

    def _adopt(self, changes: Changes) -> None:
        for number, rank in changes:
            listed = self._listed[number]
            listed.favourite, self._ranks[number] = listed.number(rank), 0
            self._favourites[number] = self._favourites[self._signature(number)] = listed.favourite

    def _trials_allowed(self, failed: int, mismatch: Mismatch) -> int:
        step = self.steps[failed]
        has_no_counterpart = isinstance(step, MatrixStep) and not self.state.offers.alike(step.matrix)
        if has_no_counterpart or self._signature(failed) in self._hopeless:
            return 0
        is_serious = self._largest_error <= _ROUNDING < mismatch.error
        if not is_serious:
            return _TRIALS_LATER
        return (
            _TRIALS_IF_EXPLAINED
            if cause_of(self.state, self._difference(step, mismatch)).is_known
            else _TRIALS_AT_FIRST
        )

    def _difference(self, step: Step, mismatch: Mismatch) -> Difference:
        return Difference(getattr(step, "matrix", None), self._values_of(step)[0], mismatch.nearest, mismatch.error)

    def _values_of(self, step: Step) -> list[int]:
        if isinstance(step, MatrixStep | RecurrenceCheck):
            return [step.use.data]
        return list(self.state.target.tape.outputs.values())

    def _penalties(self, start: int, failed: int) -> dict[int, float]:
        """A step whose result a later matrix has read and agreed with is less likely to be wrong. The latest first."""
        target, step = self.state.target, self.steps[failed]
        nodes = {node for value in self._values_of(step) for node in target.segment(value)}
        matrices = {target.matrix_at[node] for node in nodes if node in target.matrix_at}
        penalties, is_open = {}, True
        for number in reversed(range(start, failed)):
            step = self.steps[number]
            if isinstance(step, MatrixStep | BiasStep):
                is_near = step.matrix in matrices and is_open
                is_open = is_open and step.matrix in matrices
            else:
                is_near = is_open
            penalties[number] = _CHANGE if is_near else _CONFIRMED + _CONFIRMED_EARLIER * (failed - number)
        return penalties

    def _give_up(self, failed: int, mismatch: Mismatch) -> None:
        state, step = self.state, self.steps[failed]
        assert isinstance(step, MatrixStep | RecurrenceCheck | _OutputCheck)
        difference = self._difference(step, mismatch)
        self._largest_error = max(self._largest_error, mismatch.error)
        was_rounding = self.cause and not self.cause.is_known and self._cause_error < _ROUNDING < mismatch.error
        if self.cause is None or was_rounding:
            self.cause, self._cause_error = cause_of(state, difference), mismatch.error
            state.norms_are_displaced = self.cause.displaces_norms
        self._hopeless.add(self._signature(failed))
        if mismatch.nearest and isinstance(step, MatrixStep):
            theirs = state.source.tape.array(mismatch.nearest.uses[0].data)
            if (found := closest_layout(theirs, state.replay.array(difference.value))) and found[0] < 1:
                state.replay.set(difference.value, np.array(found[1]))
        step.is_lenient, self._settled = True, failed
        self._walk(failed + 1, {})


def _steps(target: TracedModel) -> list[Step]:
    matrices = [MatrixStep(target, matrix) for matrix in target.matrices]
    steps: list[Step] = [*matrices, *bias_steps(target, {step.matrix: step.position for step in matrices})]
    steps += [VectorStep(target, group) for group in target.groups]
    repeated = [(matrix, matrix.uses[2]) for matrix in target.matrices if len(matrix.uses) > 2]
    steps += [RecurrenceCheck(matrix, use) for matrix, use in repeated if not is_like_first(target, matrix, use)]
    return [*sorted(steps, key=lambda step: step.position), _OutputCheck(target)]
