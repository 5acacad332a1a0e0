"""A file that is being told apart by its content."""

from functools import cached_property

from ckpt_widgets.formats.files.archive import Archive
from ckpt_widgets.formats.files.location import Location

HEAD_BYTES = 256


class Probe:
    def __init__(self, location: Location) -> None:
        self.location, self.name, self.blob = location, str(location), location.blob()
        with self.blob.open() as reader:
            self.head = reader.read(0, min(HEAD_BYTES, self.blob.size))

    @cached_property
    def archive(self) -> Archive | None:
        """The members, if the file is a zip. A zip that is cut short raises."""
        return Archive(self.blob) if self.head.startswith((b"PK\x03\x04", b"PK\x05\x06")) else None
