"""A progress bar for a terminal or a notebook cell."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckpt_widgets.core.tasks import Progress

_BAR_AFTER_SECONDS = 0.3


@contextmanager
def progress_bar(label: str) -> Iterator[Progress]:
    """Counts bytes. Work that ends at once shows no bar."""
    from tqdm.auto import tqdm

    bars: list[Any] = []

    def advance(done: int, total: int) -> None:
        if not bars:
            bars.append(
                tqdm(desc=label, total=total, initial=done, unit="B", unit_scale=True, delay=_BAR_AFTER_SECONDS)
            )
        bars[0].total = total
        bars[0].update(done - bars[0].n)

    try:
        yield advance
    finally:
        for bar in bars:
            bar.close()
