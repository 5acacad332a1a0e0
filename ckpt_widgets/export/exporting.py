"""An export from start to end: plan the files, write them beside the destination, move them into place."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, TypedDict

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.export.companions import Companions, gather_companions
from ckpt_widgets.export.destination import Destination, find_destination
from ckpt_widgets.export.fingerprint import Fingerprints
from ckpt_widgets.export.jobs import Job, run_jobs
from ckpt_widgets.export.payloads import plan_payloads
from ckpt_widgets.export.report import ExportReport, MergeReport
from ckpt_widgets.export.shards import index_of
from ckpt_widgets.export.staging import Staging, staged
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.writer import Payload
from ckpt_widgets.plan.conversion import Conversion

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ExportOptions(TypedDict, total=False):
    """The options that users give; docs/export.md describes them."""

    overwrite: bool
    max_shard_size: int | str | None
    executor: Executor | None
    format: str | None
    ties: Literal["copy", "once"]
    metadata: Mapping[str, Any] | None
    progress: bool | Progress | None


def export_conversion(
    conversion: Conversion,
    path: str | os.PathLike[str],
    *,
    adapter: Checkpoint | None = None,
    may_be_incomplete: bool = False,
    **options: Any,
) -> ExportReport:
    """Write what the rules give. `adapter` is the one that was merged into the source."""
    transformed = {*conversion.transformed, *conversion.cast}.difference(conversion.filled, conversion.tied)
    return export_tensors(
        conversion.records,
        path,
        source=conversion.source,
        target=conversion.target,
        renamed=len(conversion.renamed),
        transformed=len(transformed),
        dropped=len(conversion.dropped),
        filled=len(conversion.filled),
        notes=conversion.warnings,
        aliases=conversion.aliases,
        **options,
    )


def export_tensors(
    tensors: Tensors,
    path: str | os.PathLike[str],
    *,
    source: Checkpoint | None = None,
    target: Checkpoint | None = None,
    renamed: int = 0,
    transformed: int = 0,
    dropped: int = 0,
    filled: int = 0,
    notes: Sequence[str] = (),
    merge: MergeReport | None = None,
    aliases: Mapping[str, str] | None = None,
    nest: Sequence[str] = (),
    as_file: bool = False,
    overwrite: bool = False,
    max_shard_size: int | str | None = None,
    executor: Executor | None = None,
    format: str | None = None,
    ties: Literal["copy", "once"] = "copy",
    metadata: Mapping[str, Any] | None = None,
    progress: bool | Progress | None = True,
) -> ExportReport:
    """Write the tensors. `source` and `target` give metadata and config files; counts and notes go to the report.

    `aliases` maps keys that are not written to the written keys that they are tied to. `nest` names the dicts
    that enclose the tensors. With `as_file`, the path is a file of that `format`, whatever its name.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise CheckpointError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "With Dask, pass client.get_executor()."
        )
    with _explained(path):
        destination = find_destination(path, format, sharded=max_shard_size is not None, as_file=as_file)
        with gc_paused():
            payloads, own_notes = plan_payloads(
                tensors,
                destination,
                source=source,
                target=target,
                aliases=aliases or {},
                nest=tuple(nest),
                max_shard_size=max_shard_size,
                ties=ties,
                metadata=metadata,
            )
        companions = gather_companions(tensors, source, target) if destination.is_folder else Companions()
        destination = destination.named(companions.stem)
        own_notes += companions.notes + destination.check_rivals()
        own_notes += companions.note_leftovers(destination.folder) if destination.is_folder else []
        with staged(destination) as staging:
            _replaced(destination, companions, overwrite=overwrite)
            with _progress_of(progress, destination) as report:
                jobs, resumed = _write_shards(payloads, destination, staging, executor, report, source)
            # Asked again, since much may have happened in the folder meanwhile.
            replaced = _replaced(destination, companions, overwrite=overwrite)
            own_notes += _note_replaced_source(source, [destination.folder / name for name in replaced])
            names = _lay_out(jobs, destination, staging, companions)
            staging.commit(names, replaced)
        files = tuple(destination.folder / name for name in dict.fromkeys([*companions.files, *names]))
        nbytes = sum(file.stat().st_size for file in files)
    return ExportReport(
        path=destination.folder if destination.is_folder else files[-1],
        format=destination.writer.name,
        files=files,
        tensors=sum(len(payload.tensors) for payload in payloads),
        nbytes=nbytes,
        renamed=renamed,
        transformed=transformed,
        dropped=dropped,
        filled=filled,
        resumed=resumed,
        notes=tuple(dict.fromkeys([*notes, *(merge.notes if merge else ()), *own_notes])),
        merge=merge,
    )


def _replaced(destination: Destination, companions: Companions, *, overwrite: bool) -> list[str]:
    """The existing files that have to go."""
    differing = [
        name
        for name, content in companions.files.items()
        if os.path.lexists(destination.folder / name) and not _holds(destination.folder / name, content)
    ]
    replaced = differing + destination.existing_weights()
    destination.check_replaceable(replaced[::-1], overwrite=overwrite)
    return replaced


def _holds(file: Path, content: bytes) -> bool:
    return file.is_file() and file.stat().st_size == len(content) and file.read_bytes() == content


def _write_shards(
    payloads: list[Payload],
    destination: Destination,
    staging: Staging,
    executor: Executor | None,
    progress: Progress,
    source: Checkpoint | None,
) -> tuple[list[Job], int]:
    """Every job, finished, and how many of them an earlier export had finished."""
    fingerprints, writer = Fingerprints(), destination.writer
    with gc_paused():
        marks = [fingerprints.of(writer, payload) if len(payloads) > 1 else None for payload in payloads]
        names = [mark or uuid.uuid4().hex for mark in marks]
        jobs = [Job(writer, payload, staging.shards / name) for payload, name in zip(payloads, names, strict=True)]
    resumable = {mark for mark in marks if mark}
    staging.keep_shards(resumable)
    waiting = [job for job in jobs if not (job.path.exists() and job.path.stat().st_size >= job.nbytes)]
    needed = sum(job.nbytes for job in waiting)
    _check_room(staging.root, needed, destination)
    try:
        run_jobs(waiting, executor, progress, resumed_bytes=sum(job.nbytes for job in jobs) - needed)
    except BaseException as error:
        staging.keep_shards(resumable if _may_pass(error, source) else ())
        raise
    return jobs, len(jobs) - len(waiting)


def _may_pass(error: BaseException, source: Checkpoint | None) -> bool:
    """Whether the same export may succeed next time, so that its finished shards are worth their room."""
    if isinstance(error, OSError):
        return error.errno not in _DISK_FULL
    is_remote = source is not None and "://" in source.name
    return is_remote or isinstance(error, CancelledError) or not isinstance(error, CheckpointError)


def _check_room(folder: Path, needed: int, destination: Destination) -> None:
    room = shutil.disk_usage(folder)
    if room.used and room.free < needed:  # some network file systems report nothing
        raise CheckpointError(
            f"{destination.path} needs {format_bytes(needed)}, but its disk has {format_bytes(room.free)} free. "
            "Free some space, or export to another disk. Nothing was changed."
        )


def _lay_out(jobs: list[Job], destination: Destination, staging: Staging, companions: Companions) -> list[str]:
    """Give the staged files their names. The one that loaders look for comes last."""
    small = {name: text for name, text in companions.files.items() if not _holds(destination.folder / name, text)}
    shard_names = destination.shard_names(len(jobs))
    names = [*small, *shard_names]
    if len(jobs) > 1:
        names.append(destination.index_name)
        shards = [job.payload.tensors for job in jobs]
        small[destination.index_name] = index_of(shard_names, shards, sum(job.nbytes for job in jobs))
    for job, name in zip(jobs, shard_names, strict=True):
        os.rename(job.path, staging.new / name)
    staging.keep_shards(())
    for name, content in small.items():
        (staging.new / name).write_bytes(content)
    return names


def _note_replaced_source(source: Checkpoint | None, replaced: list[Path]) -> list[str]:
    if source is None or not replaced:
        return []
    read = {os.path.realpath(blob.name) for blob in {r.blob for r in source.records.values()} if blob and blob.name}
    if read.isdisjoint(map(os.path.realpath, replaced)):
        return []
    return ["The export replaced its own source. Open it again to go on working with it."]


def _progress_of(progress: bool | Progress | None, destination: Destination) -> AbstractContextManager[Progress]:
    if callable(progress):
        return nullcontext(progress)
    return progress_bar(destination.path.name) if progress else nullcontext(lambda done, total: None)


@contextmanager
def _explained(path: object) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        is_full = error.errno in _DISK_FULL
        advice = "Free some space, or export to another disk" if is_full else "Choose a path that you may write to"
        raise CheckpointError(
            f"{path} could not be written: {error.strerror or error}. {advice}. The destination is as it was."
        ) from error
