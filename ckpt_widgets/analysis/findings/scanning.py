"""A scan that goes on past the tensors that cannot be read."""

from collections.abc import Mapping
from concurrent.futures import Executor

import pandas as pd

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning.scan import stats_frame
from ckpt_widgets.core.tasks import CancelledError, Progress
from ckpt_widgets.core.values import open_values
from ckpt_widgets.formats.files.derived_blobs import UnreadableBlob


def known_unreadable(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """The tensors that the index alone shows to be unreadable, each with the reason."""
    return {
        key: getattr(record.blob, "reason", "Has no values: it is on the meta device, or was saved from there.")
        for key, record in records.items()
        if (record.blob is None or isinstance(record.blob, UnreadableBlob)) and record.numel
    }


def scan_readable(
    records: Mapping[str, TensorRecord], executor: Executor | None, progress: Progress | None
) -> tuple[pd.DataFrame, dict[str, str]]:
    """The statistics of the tensors that can be read, and the reason for each of the others.

    A read that fails is tried again in halves, until the tensors at fault are found. If all are, the scan fails.
    """
    unread = known_unreadable(records)
    keys = [key for key in records if key not in unread]
    try:
        return stats_frame({key: records[key] for key in keys}, executor=executor, progress=progress), unread
    except CancelledError:
        raise
    except CheckpointError as error:
        failure = error

    unread |= _in_lost_files({key: records[key] for key in keys})
    keys = [key for key in keys if key not in unread]
    done, total = 0, sum(records[key].nbytes for key in keys)
    scanned, waiting = [], [keys] if keys else []

    def report(count: int, _total: int) -> None:
        if progress:
            progress(done + count, total)

    while waiting:
        part = waiting.pop()
        try:
            scanned.append(stats_frame({key: records[key] for key in part}, executor=executor, progress=report))
        except CancelledError:
            raise
        except CheckpointError as error:
            if len(part) > 1:
                waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
                continue
            unread[part[0]] = str(error)
        done += sum(records[key].nbytes for key in part)
    if not scanned:
        raise failure
    return pd.concat(scanned), unread


def _in_lost_files(records: Mapping[str, TensorRecord]) -> dict[str, str]:
    """The tensors of files that no longer open. One try for each file spares a failed read for each tensor."""
    reasons = {}
    for blob, record in {record.blob: record for record in records.values()}.items():
        if blob and blob.is_seekable and record.is_contiguous:
            try:
                open_values(record).close()
            except CheckpointError as error:
                reasons[blob] = str(error)
    return {key: reasons[record.blob] for key, record in records.items() if record.blob and record.blob in reasons}
