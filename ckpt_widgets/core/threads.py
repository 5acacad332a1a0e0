"""A pool of threads that can be left at once, even while its tasks wait for a network."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_current = threading.local()


class Threads(ThreadPoolExecutor):
    """Leaving its `with` block by an exception, such as Ctrl+C, abandons the tasks. Those that wait then give up."""

    def __init__(self, count: int, name: str = "ckpt-widgets") -> None:
        self._abandoned = threading.Event()
        outer = getattr(_current, "signals", ())
        super().__init__(count, name, setattr, (_current, "signals", (*outer, self._abandoned)))

    def abandon(self) -> None:
        self._abandoned.set()

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        try:
            if kind is None:
                self.shutdown()
        finally:
            self.abandon()
            self.shutdown(cancel_futures=True)


def is_abandoned() -> bool:
    """Whether nobody wants the result of the task that this thread runs."""
    return any(signal.is_set() for signal in getattr(_current, "signals", ()))
