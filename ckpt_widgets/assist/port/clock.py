"""The progress and the time limit of a search."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ckpt_widgets.core.tasks import Progress

TRACED, SEARCHED, TOTAL = 15, 70, 100  # about the shares of the time that the parts take
_BAR_SECONDS = 1.0  # before it shows, and between repaints: each is a line in a log


class TimeIsUpError(Exception):
    """Ends a search with what it has."""


class _CancelledError(BaseException):
    """Carries what a progress function raised past the handlers for the models' own errors."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


class Clock:
    def __init__(self, seconds: float | None, progress: Progress) -> None:
        self.seconds, self._progress, self._done = seconds, progress, 0
        self._end = float("inf") if seconds is None else time.monotonic() + seconds

    @property
    def is_up(self) -> bool:
        return time.monotonic() >= self._end

    def show(self, done: int) -> None:
        self._done = max(self._done, done)
        try:
            self._progress(self._done, TOTAL)
        except Exception as error:
            raise _CancelledError(error) from None

    def tick(self, step: int, steps: int) -> None:
        self.show(TRACED + (SEARCHED - TRACED) * step // steps)
        if self.is_up:
            raise TimeIsUpError


@contextmanager
def running_clock(label: str, seconds: float | None, progress: Progress | None) -> Iterator[Clock]:
    """`progress` may raise to cancel the work. Without it, work that takes a while shows a bar."""
    with ExitStack() as stack:
        clock = Clock(seconds, progress or stack.enter_context(_bar(label)))
        try:
            clock.show(0)
            yield clock
            clock.show(TOTAL)
        except _CancelledError as cancelled:
            raise cancelled.reason from None


@contextmanager
def _bar(label: str) -> Iterator[Progress]:
    from tqdm.auto import tqdm

    layout = "{l_bar}{bar}| {elapsed}"
    pace = {"delay": _BAR_SECONDS, "mininterval": _BAR_SECONDS, "miniters": 0}
    with tqdm(desc=label, total=TOTAL, bar_format=layout, leave=False, **pace) as bar:
        yield lambda done, _: bar.update(done - bar.n)
