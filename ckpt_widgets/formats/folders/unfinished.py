"""Where an export stages its files, and how to tell that one was killed while it moved them into place."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ckpt_widgets.core.wording import listed

JOURNAL, NEW, OLD = "journal", "new", "old"
_MAX_NAME_BYTES = 240


def staging_places(path: Path) -> tuple[Path, Path]:
    """The staging folder for a destination: beside it, or inside it where a rename cannot come from beside."""
    encoded = os.fsencode(path.name)
    name = f".{hashlib.sha256(encoded).hexdigest() if len(encoded) > _MAX_NAME_BYTES else path.name}.partial"
    return path.parent / name, path / name


def unfinished_commit(folder: Path) -> str:
    """What to say of a folder whose files an export has only partly replaced; empty if there is nothing to say."""
    folder = Path(os.path.realpath(folder))
    # An export to a file name stages inside the folder, under that name. A pipeline's part is moved with its parent.
    stagings = [(folder, staging_places(folder)[0]), *((folder.parent, each) for each in staging_places(folder.parent))]
    with suppress(OSError):
        stagings += [(folder, folder / name) for name in os.listdir(folder) if name.endswith(".partial")]
    for destination, staging in stagings:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if os.path.exists(staging / JOURNAL) and (notice := _notice(destination, staging)):
                return notice
    return ""


def _notice(folder: Path, staging: Path) -> str:
    moves = json.loads((staging / JOURNAL).read_text())
    if not _has_files(staging / NEW):
        return ""
    arrived = [name for name in moves[NEW] if not (staging / NEW / name).exists() and (folder / name).exists()]
    if not _has_files(staging / OLD) and set(arrived) <= set(moves[OLD]):
        return ""
    removal = f"remove {listed(arrived, 20)}, then " if arrived else ""
    return (
        f"An export to {folder} was stopped while it replaced the files, so the folder holds only a part of a model. "
        f"Nothing is lost: the files that it took out are in {staging / OLD}, and the next export to that path puts "
        f"them back. To do so by hand, {removal}move them into the folder."
    )


def _has_files(folder: Path) -> bool:
    return any(not path.is_dir() for path in folder.rglob("*"))
