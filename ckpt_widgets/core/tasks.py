"""Running independent, picklable tasks on any executor."""

import os
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import ExitStack
from typing import TypeVar

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.threads import Threads

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")

Progress = Callable[[int, int], None]  # (done, total), called on the caller's thread; it stops the work by raising
_MAX_THREADS = 8


class CancelledError(CheckpointError):
    """The user stopped the work."""


def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, _MAX_THREADS)


def run_tasks(
    work: Callable[[_Task], _Result], tasks: Sequence[_Task], executor: Executor | None = None
) -> Generator[tuple[int, _Result], None, None]:
    """Yield each task's position and result as it finishes. Closing the iterator cancels those not yet started."""
    with ExitStack() as stack:
        executor = executor or stack.enter_context(Threads(thread_count(), "ckpt-widgets"))
        positions = {executor.submit(work, task): position for position, task in enumerate(tasks)}
        try:
            for future in as_completed(positions):
                yield positions.pop(future), future.result()
        finally:
            for future in positions:
                future.cancel()
