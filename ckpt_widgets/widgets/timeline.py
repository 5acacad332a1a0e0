"""The Timeline tab: a run's verdict, and its modules by step."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ckpt_widgets.analysis.combining import combine
from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.wording import listed
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.runs.flags import FLAGS
from ckpt_widgets.runs.history import History, read_history
from ckpt_widgets.runs.names import find_series
from ckpt_widgets.runs.pictures import Metric, Picture, Rows, picture_of
from ckpt_widgets.runs.steps import Run, Step
from ckpt_widgets.runs.verdict import Verdict, judge, worst_first
from ckpt_widgets.widgets.base import Panel, Scope, Tone, answers
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.reading import bytes_to_read, finish_job

_UNASKED_BYTES = 20 * 10**9
_METRICS: tuple[Metric, ...] = ("change", "norm", "nonfinite")


@dataclass
class Summary:
    verdict: Verdict
    unit: str
    steps: list[int]
    loss_name: str
    losses: list[float | None]
    has_experts: bool


@dataclass
class Cost:
    """Of the first reading, as far as the open step lets one guess."""

    nbytes: int
    starts_itself: bool


@dataclass
class Cells:
    """Row by row, with a column for each step."""

    labels: list[str]
    steps: list[int]
    values: np.ndarray
    flags: np.ndarray  # positions in `flag_names`
    flag_names: tuple[str, ...]
    domain: tuple[float, float]


class TimelinePanel(Panel):
    """`show(checkpoint, other)` opens a step in the other tabs, and compares it with `other` if that is given."""

    name, title = "timeline", "Timeline"
    follows_checkpoint = False

    def __init__(self, scope: Scope, run: Run | None, show: Callable[[Checkpoint, Checkpoint | None], None]) -> None:
        super().__init__(scope)
        self._run, self._show = run, show
        self.is_lazy = run is None
        self._result: tuple[History, Verdict] | None = None
        self._contents = scope.checkpoint.contents

    def finish(self) -> tuple[History, Verdict]:
        """Wait for the reading, or do it now. Call it without the lock."""
        if self._result is None or self.jobs["read"].is_alive():
            finish_job(self, "read", self.read)
        if self._result is None or self.jobs["read"].error:
            raise CheckpointError(self.jobs["read"].error or "The reading of the steps was cancelled.")
        return self._result

    def scope_opened(self) -> None:
        """It outlasts a change of step, but follows the Group menu."""
        before, self._contents = self._contents, self.scope.checkpoint.contents
        run = self._run.in_group(self.scope.checkpoint.group) if self._run and before is self._contents else self._run
        if run is not self._run:
            self._run, self._result = run, None
            if "read" in self.jobs:
                self.read()
        super().scope_opened()

    def is_relevant(self) -> bool:
        return self._run is not None

    def tab_badge(self) -> tuple[str, Tone] | None:
        if self._result is None or self._result[1].first_bad is None:
            return None
        return f"{self._result[0].unit} {self._result[1].first_bad}", "error"

    def first_screen(self) -> Iterable[Request]:
        return [("summary", {}), ("cells", {"metric": "change", "rows": "modules"})] if self._result else []

    def saved_requests(self) -> Iterable[Request]:
        pictures = [("cells", {"metric": each, "rows": rows}) for each in _METRICS for rows in ("modules", "experts")]
        return [("summary", {}), *pictures] if self._result else []

    def summary_html(self) -> str:
        return table_html(["Timeline"], [[line] for line in self._result[1].lines]) if self._result else ""

    @answers
    def read(self) -> None:
        """Read the steps that are new."""
        run, last = self._run, self._result[0] if self._result else None
        if run is None:
            raise CheckpointError("This checkpoint is no folder of steps.")
        self.start_job("read", lambda progress: _judged(read_history(run, last, progress=progress)), self._keep)

    @answers
    def cost(self) -> Cost:
        nbytes = bytes_to_read(self.scope.checkpoint) * (self._run.count() if self._run else 0)
        return Cost(nbytes, nbytes <= _UNASKED_BYTES and "://" not in self.scope.checkpoint.name)

    @answers
    def summary(self) -> Summary | None:
        if self._result is None:
            return None
        history, verdict = self._result
        numbers, losses = [step.number for step in history.steps], history.losses
        values = [losses.values.get(number) for number in numbers] if losses else []
        has_experts = any(expert is not None for expert in history.experts)
        verdict = replace(verdict, lines=list(map(name_controls, verdict.lines)))
        return Summary(verdict, history.unit, numbers, losses.name if losses else "", values, has_experts)

    @answers
    def cells(self, metric: Metric, rows: Rows) -> Cells | None:
        """None where the search leaves no row."""
        if not (picture := self._picture(rows)):
            return None
        numbers = [step.number for step in self._history.steps]
        return Cells(
            picture.labels, numbers, picture.values(metric), picture.sums.flag.T, FLAGS, picture.domain(metric)
        )

    @answers
    def open_tensor(self, step: int, rows: Rows, label: str) -> str:
        """Open a step, and give the key of the row's tensor that most deserves a look."""
        history, position, picture = self._history, self._position(step), self._picture(rows)
        if picture is None or label not in picture.labels:
            raise CheckpointError(f"The timeline has no row {label} any more. Pick another.")
        parts = worst_first(history, position, np.flatnonzero(picture.groups == picture.labels.index(label)))
        if not len(parts):
            raise CheckpointError(f"{history.steps[position].name} has no tensor of {label}.")
        self._show(_checkpoint_of(history.steps[position]), None)
        return history.parts[parts[0]].key

    @answers
    def open_diff(self, step: int) -> None:
        steps, position = self._history.steps, self._position(step)
        if position == 0:
            raise CheckpointError(f"{steps[0].name} is the first, so there is nothing before it to compare with.")
        self._show(_checkpoint_of(steps[position - 1]), _checkpoint_of(steps[position]))

    @answers
    def average(self, first: int, last: int) -> int:
        """Open the mean of a range of steps, and give their number."""
        history = self._history
        start, end = sorted((self._position(first), self._position(last)))
        if bad := [history.steps[at].number for at in range(start, end + 1) if history.is_bad[at]]:
            raise CheckpointError(
                f"The range holds a bad {history.unit} ({listed(bad)}), which would spoil the mean. Leave it out."
            )
        sources = [_checkpoint_of(step) for step in history.steps[start : end + 1]]
        with warnings.catch_warnings():  # the mean lists its own problems
            warnings.simplefilter("ignore", CheckpointWarning)
            mean = combine(sources)
        self._show(mean, None)
        return end + 1 - start

    @property
    def _history(self) -> History:
        if self._result is None:
            raise CheckpointError("The steps have not been read yet.")
        return self._result[0]

    def _keep(self, result: tuple[History, Verdict]) -> None:
        self._result = result

    def _position(self, number: int) -> int:
        numbers = [step.number for step in self._history.steps]
        if number not in numbers:
            raise CheckpointError(f"The run has no {self._history.unit} {number} any more. Pick another.")
        return numbers.index(number)

    def _picture(self, rows: Rows) -> Picture | None:
        """The search applies to any step's keys; the other filters know only the open step's."""
        search, keys = self.scope.filters.get("search"), [part.key for part in self._history.parts]
        shown = match_keys(keys, search.value["text"], search.value["mode"]) if search else None
        return picture_of(self._history, rows, shown)


def run_in(folder: Location) -> Run | None:
    """The run, if the names in a folder leave no doubt that it is one."""
    with suppress(CheckpointError):
        series = find_series(folder) if folder.is_folder() else None
        if series and series.is_evident and len(series.entries) > 1:
            return Run(folder)
    return None


def _judged(history: History) -> tuple[History, Verdict]:
    return history, judge(history)


def _checkpoint_of(step: Step) -> Checkpoint:
    if not step.exists:
        raise CheckpointError(f"{step.name} has been deleted since it was read. Pick another.")
    return step.checkpoint
