"""Where an export stages its files, and how to tell that one was killed while it moved them into place."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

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
    with suppress(OSError):
        # An export to a file name stages inside the folder, under that name.
        inside = [folder / name for name in os.listdir(folder) if name.endswith(".partial")]
        for staging in [staging_places(folder)[0], *inside]:
            if (staging / JOURNAL).exists() and any((staging / NEW).iterdir()):
                return (
                    f"An export to {folder} was stopped while it replaced the files, so the folder holds only a part "
                    f"of a model. To finish it, move the files of {staging / NEW} into the folder. The files that "
                    f"it has taken out are in {staging / OLD}."
                )
    return ""
