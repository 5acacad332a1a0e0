"""The files that an index names."""

from pathlib import PureWindowsPath

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import Location


def neighbour(index: Location, relative: object) -> Location:
    """The place that `index` names, which must be in or below its folder.

    The name is judged as written, and links are followed: a Hub snapshot is a folder of links that lead out of it.
    """
    # Read as on Windows, which knows both separators and has drives.
    path = PureWindowsPath(relative) if isinstance(relative, str) and relative.isprintable() else None
    if path is None or not path.parts or path.anchor or ".." in path.parts or ":" in str(path):
        raise CheckpointError(
            f"{index} names {relative!r:.200}, which is outside its folder or is no file name. "
            "Move the file into the folder, and name it by its path from there."
        )
    return index.parent.child("/".join(path.parts))
