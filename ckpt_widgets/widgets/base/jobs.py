"""Long work on a thread of its own. The browser polls it, since not every host lets a thread send."""

import threading
from collections.abc import Callable
from typing import Any

from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.widgets.base.wire import describe_error


class Job(threading.Thread):
    """Runs `work(progress)`, then `finish(job)`. After `cancel()`, the next call of `progress` raises."""

    def __init__(self, work: Callable[[Progress], Any], finish: Callable[["Job"], None]) -> None:
        super().__init__(name="ckpt-widgets-job", daemon=True)
        self.state = "running"  # then "done", "cancelled" or "failed"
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

    def status(self) -> dict[str, Any]:
        return {"state": self.state, "done": self.done, "total": self.total, "error": self.error}

    def _progress(self, done: int, total: int) -> None:
        if self.is_cancelled:
            raise CancelledError("Cancelled.")
        self.done, self.total = done, total
