"""An export from start to end: plan the files, write them beside the destination, move them into place."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, TypedDict

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.computed.casts import wiped_out
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import listed
from ckpt_widgets.export.content.planning import plan_output
from ckpt_widgets.export.destination import Destination, find_destination
from ckpt_widgets.export.disk.keeping import Replacement, files_read
from ckpt_widgets.export.disk.staging import Staging, staged
from ckpt_widgets.export.disk.writing import DISK_FULL, lay_out, write_weights
from ckpt_widgets.export.ledger import MOST_NAMED, Ledger
from ckpt_widgets.export.report import ExportReport, MergeReport
from ckpt_widgets.export.request import Output, Request
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.folders.unfinished import unfinished_commit
from ckpt_widgets.plan.conversion import Conversion
from ckpt_widgets.plan.warning import warn_caller


class ExportOptions(TypedDict, total=False):
    """The options that users give; docs/export.md describes them."""

    overwrite: bool
    max_shard_size: int | str | None
    executor: Executor | None
    format: str | None
    ties: Literal["copy", "once"]
    metadata: Mapping[str, Any] | None
    config: Mapping[str, Any] | None
    whole: bool
    progress: bool | Progress | None


def export_conversion(conversion: Conversion, path: str | os.PathLike[str], **options: Any) -> ExportReport:
    """Write what the rules give. `options` are those of `export_tensors`."""
    transformed = {*conversion.transformed, *conversion.cast}.difference(conversion.filled, conversion.tied)
    return export_tensors(
        conversion.records,
        path,
        conversion=conversion,
        source=conversion.source,
        target=conversion.target,
        aliases=conversion.aliases,
        renamed=len(conversion.renamed),
        transformed=len(transformed),
        dropped=len(conversion.dropped),
        filled=len(conversion.filled),
        notes=conversion.warnings,
        **options,
    )


def export_tensors(
    tensors: Tensors,
    path: str | os.PathLike[str],
    *,
    renamed: int = 0,
    transformed: int = 0,
    dropped: int = 0,
    filled: int = 0,
    notes: Sequence[str] = (),
    merge: MergeReport | None = None,
    nest: Sequence[str] = (),
    as_file: bool = False,
    executor: Executor | None = None,
    format: str | None = None,
    progress: bool | Progress | None = True,
    **options: Any,
) -> ExportReport:
    """Write the tensors. Counts and notes go to the report, and `options` are the other fields of a `Request`.

    With `as_file`, the path is a file of that `format`, whatever its name.
    """
    if executor is not None and not isinstance(executor, Executor):
        raise CheckpointError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "With Dask, pass client.get_executor()."
        )
    request = Request(tensors, nest=tuple(nest), **options)
    ledger = Ledger(request.source)
    with _explained(path):
        destination = find_destination(path, format, sharded=request.max_shard_size is not None, as_file=as_file)
        with staged(destination) as staging:
            _check_source(request, destination, staging, ledger)
            with gc_paused():
                output = plan_output(request, destination, ledger)
            destination.check_replaceable(Replacement(destination.folder, output).names, overwrite=request.overwrite)
            with _progress_of(progress, destination) as report:
                is_remote = request.source is not None and "://" in request.source.name
                written = write_weights(output, staging, executor, report, is_remote=is_remote)
            if transformed or request.has_ops:
                _note_wiped_out(output, ledger)
            # Asked again, since much may have happened in the folder meanwhile.
            replacement = Replacement(destination.folder, output)
            destination.check_replaceable(replacement.names, overwrite=request.overwrite)
            kept = replacement.worth_keeping(request, ledger)
            _note_replaced_source(request, [destination.folder / name for name in replacement.names], ledger)
            names = lay_out(output, written.jobs, staging, unchanged=replacement.unchanged)
            staging.commit(names, replacement.names, kept)
        _note_kept(staging, kept, ledger)
        files = tuple(destination.folder / name for name in dict.fromkeys([*output.files, *names]))
        nbytes = sum(file.stat().st_size for file in files)
    for message in ledger.warnings:
        warn_caller(message)
    return ExportReport(
        path=destination.folder if destination.is_folder else files[-1],
        format=output.weights[-1].destination.writer.name,
        files=files,
        tensors=sum(len(job.payload.tensors) for job in written.jobs),
        nbytes=nbytes,
        renamed=renamed,
        transformed=transformed,
        dropped=dropped,
        filled=filled,
        resumed=written.resumed,
        notes=tuple(dict.fromkeys([*notes, *(merge.notes if merge else ()), *ledger.notes()])),
        merge=merge,
        alarms=(*notes, *ledger.warnings),
    )


def restore_source(source: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Call before planning: a source that a killed export to `path` left in part would be refused, and stay so."""
    if not source.contents.gaps:
        return
    with _explained(path):
        destination = find_destination(path, None, sharded=False)
        if unfinished_commit(destination.folder):
            with staged(destination) as staging:
                _refuse_if_restored(source, destination, staging)


def _refuse_if_restored(source: Checkpoint, destination: Destination, staging: Staging) -> None:
    if staging.has_undone and any(Path(file).is_relative_to(destination.folder) for file in files_read(source.records)):
        raise CheckpointError(
            f"An earlier export to {destination.path} was stopped while it replaced the files, so {source.name} "
            "was opened with only a part of them. They are all back in place now. Open it again, then export."
        )


def _check_source(request: Request, destination: Destination, staging: Staging, ledger: Ledger) -> None:
    if staging.has_undone:
        ledger.note(f"An earlier export to {destination.path} had been stopped halfway, and was undone first.")
    if (source := request.source) is None:
        return
    _refuse_if_restored(source, destination, staging)
    if not (gaps := source.contents.gaps):
        return
    if not request.may_be_incomplete:
        raise CheckpointError(
            f"{source.name} is incomplete, so its export would be a smaller model that looks whole. "
            f'{listed(gaps)} To export the tensors that did open, pass missing="skip".'
        )
    ledger.warn(f"The source is incomplete, and so is {destination.path}. {listed(gaps)}")


def _note_wiped_out(output: Output, ledger: Ledger) -> None:
    shards = (payload.tensors for each in output.weights for payload in each.payloads)
    if keys := [key for tensors in shards for key in wiped_out(tensors)]:
        ledger.wiped_out |= set(keys)
        ledger.warn(
            f"The cast left only one value in {listed(keys, MOST_NAMED)}. "
            "Keep those in a wider dtype: cast the others with rules, in place of dtype=."
        )


def _note_replaced_source(request: Request, replaced: list[Path], ledger: Ledger) -> None:
    if request.source is None or not replaced:
        return
    if not files_read(request.source.records).isdisjoint(map(os.path.realpath, replaced)):
        ledger.note("The export replaced its own source. Open it again to go on working with it.")


def _note_kept(staging: Staging, reasons: Mapping[str, str], ledger: Ledger) -> None:
    for name, place in staging.kept.items():
        reason = reasons.get(name, "was left by an export that stopped halfway")
        ledger.note(f"The old {name} {reason}, so it was kept as {place}.")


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
        advice = "Choose a path that you may write to, and close any program that has its files open"
        if error.errno in DISK_FULL:
            advice = "Free some space, or export to another disk"
        raise CheckpointError(
            f"{path} could not be written: {error.strerror or error}. {advice}. The destination is as it was."
        ) from error
