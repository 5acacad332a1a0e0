"""Writing an output's files into the staging folder, under their final names."""

import errno
import shutil
import uuid
from collections.abc import Collection
from concurrent.futures import Executor
from typing import NamedTuple

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.core.values import iter_blocks
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.export.content.shards import index_of
from ckpt_widgets.export.disk import system
from ckpt_widgets.export.disk.fingerprint import Fingerprints
from ckpt_widgets.export.disk.jobs import Job, run_jobs
from ckpt_widgets.export.disk.staging import Staging
from ckpt_widgets.export.request import Output

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Written(NamedTuple):
    jobs: list[Job]  # all finished, in the order of the output's payloads
    resumed: int  # how many of them an earlier export had finished


def write_weights(
    output: Output, staging: Staging, executor: Executor | None, progress: Progress, *, is_remote: bool
) -> Written:
    work = [(each.destination.writer, payload) for each in output.weights for payload in each.payloads]
    fingerprints, jobs, resumable = Fingerprints(), [], set[str]()
    with gc_paused():
        for writer, payload in work:
            mark = fingerprints.of(writer, payload) if len(work) > 1 else None
            if mark is None or mark in resumable:  # two parts of a pipeline may be the same
                mark = uuid.uuid4().hex
            else:
                resumable.add(mark)
            jobs.append(Job(writer, payload, staging.shards / mark))
    staging.keep_shards(resumable)
    waiting = [job for job in jobs if not (job.path.exists() and job.path.stat().st_size >= job.nbytes)]
    needed = sum(job.nbytes for job in waiting)
    room = shutil.disk_usage(staging.root)
    if room.used and room.free < needed:  # some network file systems report nothing
        raise CheckpointError(
            f"{output.weights[-1].destination.path} needs {format_bytes(needed)}, but its disk has "
            f"{format_bytes(room.free)} free. Free some space, or export to another disk. Nothing was changed."
        )
    try:
        run_jobs(waiting, executor, progress, resumed_bytes=sum(job.nbytes for job in jobs) - needed)
    except BaseException as error:
        staging.keep_shards(resumable if _may_pass(error, is_remote=is_remote) else ())
        raise
    return Written(jobs, len(jobs) - len(waiting))


def lay_out(output: Output, jobs: list[Job], staging: Staging, *, unchanged: Collection[str]) -> list[str]:
    """Give the staged files their names, in the order in which to move them: an index comes after its shards."""
    names = [name for name in output.files if name not in unchanged]
    for name in names:
        _copy(output.files[name], staging, name)
    finished = iter(jobs)
    for each in output.weights:
        shard_names = each.destination.shard_names(len(each.payloads))
        for name in shard_names:
            system.move(next(finished).path, staging.new / name)
        names += shard_names
        if len(shard_names) > 1:
            names.append(each.destination.index_name)
            (staging.new / names[-1]).write_bytes(index_of(shard_names, each.payloads))
    staging.keep_shards(())
    return names


def _copy(blob: Blob, staging: Staging, name: str) -> None:
    (staging.new / name).parent.mkdir(parents=True, exist_ok=True)
    with (staging.new / name).open("xb") as file:  # fails where a disk takes two names for one
        for block in iter_blocks(TensorRecord("uint8", (blob.size,), blob)):
            file.write(block.data)


def _may_pass(error: BaseException, *, is_remote: bool) -> bool:
    """Whether the same export may succeed next time, so that its finished shards are worth their room."""
    if isinstance(error, OSError):
        return error.errno not in DISK_FULL
    return is_remote or isinstance(error, CancelledError) or not isinstance(error, CheckpointError)
