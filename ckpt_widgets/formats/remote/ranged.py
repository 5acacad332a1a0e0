"""What all remote files share: reading by range, and trying again."""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.files.location import cut_short

_Result = TypeVar("_Result")

RETRY_DELAYS = (0.1, 0.4, 1.5, 4.0)
_LARGEST_REQUEST_BYTES = 32 * 2**20  # bounds what a dropped connection costs


class PassingFault(Exception):
    """A failure that another try may not meet."""


def with_retries(name: str, attempt: Callable[[], _Result]) -> _Result:
    for delay in RETRY_DELAYS:
        try:
            return attempt()
        except PassingFault:
            time.sleep(delay)
    try:
        return attempt()
    except PassingFault as fault:
        raise CheckpointError(
            f"{name} could not be fetched in {len(RETRY_DELAYS) + 1} tries: {fault}. "
            "Check the address and the connection, and try again."
        ) from fault


class RemoteBlob(Blob):
    is_versioned: bool  # whether the stamp holds an ETag or a time, and not the size alone

    @abstractmethod
    def fetch(self, position: int, buffer: memoryview) -> None:
        """One try at filling the buffer from the file as it was when opened."""

    def open(self) -> Reader:
        return _RemoteReader(self)


class _RemoteReader(Reader):
    def __init__(self, blob: RemoteBlob) -> None:
        self._blob = blob

    def read_into(self, position: int, buffer: memoryview) -> None:
        if position + len(buffer) > self._blob.size:
            raise cut_short(self._blob, position + len(buffer))
        for done in range(0, len(buffer), _LARGEST_REQUEST_BYTES):
            part = buffer[done : done + _LARGEST_REQUEST_BYTES]
            with_retries(self._blob.name, partial(self._blob.fetch, position + done, part))
