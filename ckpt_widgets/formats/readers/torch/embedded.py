"""A whole torch file that is part of another file."""

from typing import Any

from ckpt_widgets.core.blobs import Blob
from ckpt_widgets.formats.files.archive import Archive
from ckpt_widgets.formats.files.location import damaged
from ckpt_widgets.formats.files.windows import KeptBytes, Latin1Text, Window
from ckpt_widgets.formats.pickles.loader import PickleLoader
from ckpt_widgets.formats.readers.torch import legacy, zipped

_HEAD_BYTES = 32
_MEMBER_STEPS = 50  # so that a pickle cannot have one large archive opened again and again


def as_blob(saved: object, file: Blob) -> Blob:
    """A byte string of the pickle in `file`, however its length and the protocol had it stored."""
    if isinstance(saved, Latin1Text):
        return saved.measured
    if not isinstance(saved, Window | bytes):
        raise damaged(file.name, "a part that torch.save should have written is no bytes")
    return saved if isinstance(saved, Window) else KeptBytes(saved, file)


def load_embedded(blob: Blob, outer: PickleLoader | None = None) -> Any:
    """The saved object. `outer` learns which globals it names."""
    head = Window(blob, 0, min(_HEAD_BYTES, blob.size)).read()
    if head.startswith(b"PK"):
        archive = Archive(blob)
        loader = zipped.archive_loader(archive)
        loader.machine.spend(_MEMBER_STEPS * len(archive.members))
        root = loader.load()
    elif legacy.is_legacy(head):
        loader, root = legacy.load(blob)
    else:
        raise damaged(blob.name, "a part that torch.save should have written is something else")
    if outer:
        outer.absorb(loader)
    return root
