"""What all remote files share: reading by range, and trying again."""

import logging
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial
from typing import Any, TypeVar

from ckpt_widgets.core import limits
from ckpt_widgets.core.blobs import Blob, Reader
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.threads import is_abandoned
from ckpt_widgets.formats.files.location import cut_short

_Result = TypeVar("_Result")

RETRY_DELAYS = (0.1, 0.4, 1.5, 4.0)
_LARGEST_REQUEST_BYTES = 32 * 2**20  # bounds what a dropped connection costs
_POLL_SECONDS = 0.1
_QUIET_WAIT_SECONDS = 5


class PassingFault(Exception):
    """A failure that another try may not meet. `headers` are the server's, which may say how long to wait."""

    def __init__(self, cause: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(cause)
        self.wait_seconds = _stated_wait(headers or {})


def _stated_wait(headers: Mapping[str, str]) -> float:
    stated = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", stated):
        return float(stated)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(stated).timestamp() - time.time()
    used_up = re.search(r"\br=0;\s*t=([0-9]+)", headers.get("RateLimit", ""))
    return float(used_up[1]) if used_up else 0


def with_retries(name: str, attempt: Callable[[], _Result]) -> _Result:
    for delay in RETRY_DELAYS:
        try:
            return _interruptibly(name, attempt)
        except PassingFault as fault:
            if fault.wait_seconds > limits.MAX_RETRY_AFTER_SECONDS:
                raise CheckpointError(
                    f"{name} could not be fetched: {fault}, and asks for a wait of {fault.wait_seconds:,.0f} s. "
                    "Try again then, or sign in for a higher limit."
                ) from fault
            if fault.wait_seconds > _QUIET_WAIT_SECONDS:
                logging.getLogger(__name__).warning(
                    "Waiting %.0f s, as the server of %s asks.", fault.wait_seconds, name
                )
            _wait_for(Future(), name, max(delay, fault.wait_seconds))
    try:
        return _interruptibly(name, attempt)
    except PassingFault as fault:
        raise CheckpointError(
            f"{name} could not be fetched in {len(RETRY_DELAYS) + 1} tries: {fault}. "
            "Check the address and the connection, and try again."
        ) from fault


def _interruptibly(name: str, attempt: Callable[[], _Result]) -> _Result:
    """A blocked socket cannot be woken, so it gets a thread that may be left behind."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(attempt())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="ckpt-widgets-request", daemon=True).start()
    _wait_for(outcome, name, float("inf"))
    return outcome.result()


def _wait_for(outcome: "Future[Any]", name: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not outcome.done() and (left := deadline - time.monotonic()) > 0:
        if is_abandoned():
            raise CheckpointError(f"Reading {name} was stopped. Run it again.")
        wait([outcome], min(left, _POLL_SECONDS))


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
            # A request that was left behind may still write, so never into the caller's memory.
            fetched = memoryview(bytearray(len(part)))
            with_retries(self._blob.name, partial(self._blob.fetch, position + done, fetched))
            part[:] = fetched
