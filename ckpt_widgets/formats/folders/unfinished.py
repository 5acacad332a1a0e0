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
    name = _staging_name(path.name)
    return path.parent / name, path / name


def _staging_name(name: str) -> str:
    encoded = os.fsencode(name)
    return f".{hashlib.sha256(encoded).hexdigest() if len(encoded) > _MAX_NAME_BYTES else name}.partial"


def unfinished_commit(folder: str | Path) -> str:
    """What to say of a folder whose files an export has only partly replaced; empty if there is nothing to say."""
    # Every opening asks this, and strings cost a fraction of what `Path` does.
    real = os.path.realpath(folder)
    parent, name = os.path.split(real)
    above, parent_name = os.path.split(parent)
    stagings = [(real, os.path.join(parent, _staging_name(name)))]
    # A pipeline's part is moved with its parent.
    stagings += [(parent, os.path.join(place, _staging_name(parent_name))) for place in (above, parent)]
    with suppress(OSError):  # an export to a file name stages inside the folder, under that name
        stagings += [(real, os.path.join(real, each)) for each in os.listdir(real) if each.endswith(".partial")]
    for destination, staging in stagings:
        if os.access(os.path.join(staging, JOURNAL), os.F_OK):
            with suppress(OSError, ValueError, LookupError, TypeError):
                if notice := _notice(Path(destination), Path(staging)):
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
