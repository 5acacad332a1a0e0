"""Long work on a thread of its own. The browser polls it, since not every host lets a thread send."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.widgets.base.wire import describe_error

JobState = Literal["idle", "running", "done", "cancelled", "failed"]  # "idle" is the browser's word for no job


@dataclass
class JobStatus:
    state: JobState
    done: int
    total: int
    error: str


class Job(threading.Thread):
    """Runs `work(progress)`, then `finish(job)`. After `cancel()`, the next call of `progress` raises."""

    def __init__(self, work: Callable[[Progress], Any], finish: Callable[["Job"], None]) -> None:
        super().__init__(name="ckpt-widgets-job", daemon=True)
        self.state: JobState = "running"
        self.done = self.total = 0
        self.error = ""
        self.result: Any = None
        self.is_cancelled = False
        self._work, self._finish = work, finish

    def run(self) -> None:
        try:
            self.result = self._work(self._progress)
        except CancelledError:
            self.is_cancelled = True
        except Exception as error:
            self.error = describe_error(error)
        self._finish(self)

    def cancel(self) -> None:
        self.is_cancelled = True

    def status(self) -> JobStatus:
        return JobStatus(self.state, self.done, self.total, self.error)

    def _progress(self, done: int, total: int) -> None:
        if self.is_cancelled:
            raise CancelledError("Cancelled.")
        self.done, self.total = done, total
