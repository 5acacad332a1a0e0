"""Writing files as independent, picklable jobs: here, on threads, or on any executor."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, Future, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import CancelledError, Progress, thread_count
from ckpt_widgets.core.threads import Threads
from ckpt_widgets.export.disk import system
from ckpt_widgets.formats.writers.base import Sink, bytes_held
from ckpt_widgets.formats.writers.writer import Payload, Writer

_POLL_SECONDS = 0.1
_MEMORY_FOR_THREADS = 128 * 2**20
_MEMORY_PER_THREAD = 24 * 2**20  # a sink's blocks


class Job:
    """One file. Running it twice, even at once, gives the same result, so a cluster may retry it."""

    def __init__(self, writer: Writer, payload: Payload, path: Path) -> None:
        self.payload, self.path, self._writer = payload, path, writer
        self.nbytes = payload.nbytes

    def run(self, count: Callable[[int], None] | None, poll: Callable[[], None]) -> None:
        """`count` hears of all bytes written. `poll` is called now and then, and stops the job by raising."""
        due = 0.0

        def advance(nbytes: int) -> None:
            nonlocal due
            if count:
                count(nbytes)
            if (now := time.monotonic()) >= due:
                due = now + _POLL_SECONDS
                poll()

        unfinished = self.path.with_name(f"{uuid.uuid4().hex}.unfinished")
        try:
            with unfinished.open("xb") as file:
                system.reserve(file.fileno(), self.nbytes)
                sink = Sink(file, advance)
                try:
                    self._writer.write(self.payload, sink)
                finally:
                    sink.release()
            if self._writer.check:
                self._writer.check(unfinished)
            system.move(unfinished, self.path, replacing=True)
        finally:
            unfinished.unlink(missing_ok=True)


def run_jobs(jobs: Sequence[Job], executor: Executor | None, progress: Progress, *, resumed_bytes: int = 0) -> None:
    """Run every job. If one fails or `progress` raises, the others stop before this returns."""
    total, written = resumed_bytes + sum(job.nbytes for job in jobs), [0] * len(jobs)

    def report() -> None:
        progress(min(resumed_bytes + sum(written), total), total)

    def count(position: int, nbytes: int) -> None:
        written[position] += nbytes

    report()
    if executor is not None:
        _run_on(executor, jobs, report, count, shares_memory=False)
    elif (threads := _affordable_threads(jobs)) > 1:
        with Threads(threads, "ckpt-widgets-export") as pool:
            _run_on(pool, jobs, report, count, shares_memory=True)
    else:
        for position, job in enumerate(jobs):
            job.run(partial(count, position), report)
            report()


def _affordable_threads(jobs: Sequence[Job]) -> int:
    """Tensors that are held whole must not add up: the memory of an export follows its largest tensor alone."""
    if len(jobs) < 2:
        return 1
    records = (record for job in jobs for record in job.payload.tensors.values())
    held = max(map(bytes_held, {(each.blob, each.dtype, each.shape, each.stride): each for each in records}.values()))
    return min(thread_count(), len(jobs), _MEMORY_FOR_THREADS // (held + _MEMORY_PER_THREAD))


def _run_on(
    executor: Executor,
    jobs: Sequence[Job],
    report: Callable[[], None],
    count: Callable[[int, int], None],
    *,
    shares_memory: bool,
) -> None:
    if not jobs:
        return
    pending: dict[Future[None], int] = {}
    with _permit(jobs[0].path.parent, executor, pending) as permit:
        for position, job in enumerate(jobs):
            counter = partial(count, position) if shares_memory else None
            pending[executor.submit(write_file, job, str(permit), counter)] = position
        while pending:
            for future in wait(pending, _POLL_SECONDS, FIRST_EXCEPTION).done:
                position = pending.pop(future)
                future.result()
                count(position, 0 if shares_memory else jobs[position].nbytes)
            report()


@contextmanager
def _permit(folder: Path, executor: Executor, pending: "dict[Future[None], int]") -> Iterator[Path]:
    """A file that jobs write only as long as they see: the one signal that reaches every kind of worker.

    Its name is new each time, which also keeps Dask from taking a job for one that it has run before.
    """
    permit = folder.with_name(f"{uuid.uuid4().hex}.permit")
    permit.touch()
    try:
        yield permit
    finally:
        permit.unlink(missing_ok=True)
        if pending and isinstance(executor, Threads):
            executor.abandon()  # a thread that waits for a network sees no permit
        wait([future for future in pending if not future.cancel()])


def write_file(job: Job, permit: str, count: Callable[[int], None] | None) -> None:
    if not os.path.exists(permit):
        raise CheckpointError(
            f"A worker cannot see {os.path.dirname(permit)}. Export to a file system that every worker shares."
        )

    def check() -> None:
        if not os.path.exists(permit):
            raise CancelledError("The export was stopped.")

    job.run(count, check)
