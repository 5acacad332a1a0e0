"""Where samples are written."""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

Folder = str | os.PathLike[str] | None


@cache
def _scratch() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="ckpt-widgets-")


def sample_path(name: str, folder: Folder = None) -> Path:
    """A path in `folder`, or in one that is removed when Python exits.

    A sample that exists is not written again: a widget may have it open, or the file may be the user's.
    """
    parent = Path(_scratch().name if folder is None else folder).expanduser()
    parent.mkdir(parents=True, exist_ok=True)
    return parent / name
