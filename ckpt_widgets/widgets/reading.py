"""What the Health, Diff and Timeline tabs share: when they may read unasked."""

from collections.abc import Callable

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.widgets.base import Panel

_QUICK_TENSORS, _QUICK_BYTES = 5000, 256 * 2**20
_UNASKED_BYTES = 20 * 10**9


def finish_job(panel: Panel, name: str, start: Callable[[], None]) -> None:
    """Wait for a job, starting it unless it is running or done. The job needs the scope's lock, so do not hold it."""
    if name not in panel.jobs or panel.jobs[name].is_cancelled or panel.jobs[name].error:
        start()
    panel.jobs[name].join()


def bytes_to_read(checkpoint: Checkpoint) -> int:
    frame = checkpoint.frame
    return int(frame["nbytes"][frame["tied_to"].isna()].sum())


def reads_unasked(checkpoint: Checkpoint) -> bool:
    """Whether opening a tab is enough to start. A download, or minutes of reading, waits for a click."""
    folder = checkpoint.contents.folder
    is_remote = "://" in checkpoint.name or bool(folder and folder.is_remote)
    return not is_remote and bytes_to_read(checkpoint) <= _UNASKED_BYTES


def is_quick(checkpoint: Checkpoint) -> bool:
    """Whether it takes a moment, so that it can start with the explorer. A model with no values has none to read."""
    if len(checkpoint) > _QUICK_TENSORS or not any(record.blob for record in checkpoint.records.values()):
        return False
    return reads_unasked(checkpoint) and sum(record.nbytes for record in checkpoint.records.values()) <= _QUICK_BYTES
