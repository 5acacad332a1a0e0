"""The built front end: one file for the shell, and one for each panel."""

from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from ckpt_widgets.core.errors import CheckpointError

_STATIC = Path(__file__).parents[2] / "static"


class Bundle(NamedTuple):
    code: str
    digest: str  # the browser keeps a bundle under it, for every widget on the page


def bundle(name: str) -> Bundle:
    path = _STATIC / f"{name}.js"
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing, so the widget cannot be drawn. Install ckpt-widgets again, "
            "or in a checkout run: npm ci && npm run build"
        )
    return _read(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=32)
def _read(path: Path, _modified: int) -> Bundle:
    code = path.read_bytes()
    return Bundle(code.decode(), sha256(code).hexdigest()[:16])
