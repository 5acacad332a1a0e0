"""The kernel's half of one view. Its other half is the folder of the same name in js/."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.widgets.base.jobs import Job, JobStatus
from ckpt_widgets.widgets.base.options import Options
from ckpt_widgets.widgets.base.scope import Scope
from ckpt_widgets.widgets.base.watching import Watch, stamper_of
from ckpt_widgets.widgets.base.wire import Tone, describe_error

_Method = TypeVar("_Method", bound=Callable[..., Any])

Request = tuple[str, dict[str, Any]]  # a method's name and its arguments


def answers(method: _Method) -> _Method:
    """Let the browser call this method, as "<panel>.<method>". Its annotations are the message's types."""
    method.answers_requests = True  # type: ignore[attr-defined]
    return method


@dataclass
class PanelState:
    name: str
    title: str
    revision: int
    generation: int
    badge: tuple[str, Tone] | None
    settings: dict[str, object]
    jobs: dict[str, JobStatus]


class Panel(Options):
    """Answers requests, under the scope's lock. Traits tagged `sync=True` are settings that the browser shares."""

    name: ClassVar[str]
    title: ClassVar[str] = ""  # of its tab; a panel without one has no code of its own in the browser
    is_lazy: bool = False  # whether its code is sent only when it is first shown
    follows_filter: ClassVar[bool] = True
    follows_checkpoint: ClassVar[bool] = True  # if not, its jobs and results outlast the open checkpoint

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self.scope = scope
        self.revision = 0
        self.generation = 0  # rises when its subject is another, so that the browser draws it from scratch
        self.jobs: dict[str, Job] = {}
        self._threads: list[Job] = []
        self._is_closed = False
        self._watch: Watch | None = None
        scope.panels.append(self)
        self.observe(lambda _: self.changed(), list(self.traits(sync=True)))

    def first_screen(self) -> Iterable[Request]:
        """The requests whose replies travel with the widget, so that it paints while the kernel is busy."""
        return ()

    def saved_requests(self) -> Iterable[Request]:
        """The requests whose replies a saved page holds. With none, the page has no such tab."""
        return ()

    def is_relevant(self) -> bool:
        """Whether the explorer shows the tab."""
        return True

    def tab_badge(self) -> tuple[str, Tone] | None:
        """A short text and a tone to show on the tab."""
        return None

    def summary_html(self) -> str:
        """Escaped HTML for where widgets do not run."""
        return ""

    def checkpoint_changed(self) -> None:
        """The scope has opened other tensors, and the jobs are cancelled: forget what belonged to the last ones."""

    def scope_filtered(self) -> None:
        if self.follows_filter:
            self.revision += 1

    def scope_opened(self) -> None:
        if self.follows_checkpoint:
            for job in self.jobs.values():
                job.cancel()
            self.jobs = {}
            self.watch_models()
            self.checkpoint_changed()
            self.generation += 1
        self.revision += 1

    def changed(self) -> None:
        """Make the browser ask this panel's questions again. Safe on any thread."""
        self.revision += 1
        self.scope.publish()

    def watch_models(self, *models: Any) -> None:
        """From now on, notice when a cell changes one of these live models or state_dicts, or a checkpoint's files."""
        if self._watch:
            self._watch.stop()
        stampers = list(map(stamper_of, models))
        self._watch = Watch(lambda: [stamp() for stamp in stampers], self.changed) if stampers else None

    @property
    def is_outdated(self) -> bool:
        """Whether a watched model has changed."""
        return bool(self._watch and self._watch.has_changed)

    def start_job(self, name: str, work: Callable[[Progress], Any], then: Callable[[Any], None] | None = None) -> Job:
        """Run `work` in the background, in place of any job of that name. `then` gets its result, under the lock."""

        def finish(job: Job) -> None:
            with self.scope.lock:
                if then and not job.is_cancelled and not job.error:
                    try:
                        then(job.result)
                    except Exception as error:
                        job.error = describe_error(error)
                job.state = "cancelled" if job.is_cancelled else "failed" if job.error else "done"
                self.changed()

        with self.scope.lock:
            self.cancel_job(name)
            job = self.jobs[name] = Job(work, finish)
            self._threads = [*filter(Job.is_alive, self._threads), job]
            job.is_cancelled = self._is_closed
            job.start()
            self.scope.publish()
        return job

    @answers
    def cancel_job(self, name: str) -> None:
        if name in self.jobs:
            self.jobs[name].cancel()

    @answers
    def set_setting(self, name: str, value: object) -> None:
        if name not in self.traits(sync=True):
            raise CheckpointError(f"The {self.name} view has no setting {name!r}.")
        setattr(self, name, value)

    def answer(self, method: str, params: dict[str, Any]) -> Any:
        if not getattr(getattr(type(self), method, None), "answers_requests", False):
            raise CheckpointError(f"The {self.name} view cannot answer {method!r}. Restart the kernel and reload.")
        return getattr(self, method)(**params)

    def state(self) -> PanelState:
        title = self.title if self.is_relevant() else ""
        jobs = {name: job.status() for name, job in self.jobs.items()}
        return PanelState(
            self.name, title, self.revision, self.generation, self.tab_badge(), self.trait_values(sync=True), jobs
        )

    def is_busy(self) -> bool:
        return any(map(Job.is_alive, self._threads))

    def detach(self) -> None:
        """Leave the scope, and tell the jobs to stop."""
        with self.scope.lock:
            self._is_closed = True
            self.watch_models()
            if self in self.scope.panels:
                self.scope.panels.remove(self)
        for job in self._threads:
            job.cancel()

    def close(self) -> None:
        """Stop the jobs and wait for their threads. Call it without the lock, which they need to finish."""
        self.detach()
        for job in self._threads:
            job.join()
