"""What linked views share: the open checkpoint, the filters on it, and the badges on its tensors."""

import os
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.formats.contents import Contents
from ckpt_widgets.widgets.base.watching import has_new_tensors
from ckpt_widgets.widgets.base.wire import Tone

_Result = TypeVar("_Result")
_MAX_DERIVED = 32


@dataclass(frozen=True)
class Badge:
    """A mark on some tensors, which the tree counts at every depth."""

    label: str
    tone: Tone
    keys: Collection[str]


@dataclass(frozen=True, eq=False)
class Filter:
    label: str
    value: Any  # what the view that set it needs to highlight its choice
    mask: np.ndarray  # over the checkpoint's frame


class Follower(Protocol):
    """What a scope needs of a panel."""

    def scope_filtered(self) -> None: ...
    def scope_opened(self) -> None: ...


class Scope:
    """The selection is the tensors that pass every filter. Each filter has a facet's name, such as "dtype"."""

    def __init__(self, checkpoint: Checkpoint, source: Any = None) -> None:
        self.checkpoint = checkpoint
        self.live = live_of(source)  # the model or state_dict that `checkpoint` was read from, if it was
        self.lock = threading.RLock()
        self.panels: list[Follower] = []
        self.publishers: list[Callable[[], None]] = []
        self.filters: dict[str, Filter] = {}
        self.badges: dict[str, list[tuple[Badge, np.ndarray]]] = {}
        self._derived: dict[Hashable, Any] = {}
        self._holds = 0

    @property
    def selection(self) -> pd.DataFrame:
        return self.frame()

    @property
    def origin(self) -> Any:
        """What a verdict on the open tensors must watch."""
        return self.checkpoint if self.live is None else self.live

    def mask(self, *ignoring: str) -> np.ndarray:
        """Which rows of the checkpoint's frame pass the filters, but for the facets named."""
        masks = [each.mask for each in self.active(*ignoring)]
        return np.logical_and.reduce(masks) if masks else np.ones(len(self.checkpoint), bool)

    def frame(self, *ignoring: str) -> pd.DataFrame:
        """Those rows. A view ignores its own facet, so that a click in it does not empty it."""
        with self.lock:
            whole, active = self.checkpoint.frame, self.active(*ignoring)
            return self._cached(active, lambda: whole[self.mask(*ignoring)]) if active else whole

    def active(self, *ignoring: str) -> tuple[Filter, ...]:
        return tuple(each for facet, each in self.filters.items() if facet not in ignoring)

    def derive(self, compute: Callable[..., _Result], *ignoring: str, **options: Hashable) -> _Result:
        """`compute(self.frame(*ignoring), **options)`, kept while those filters last."""
        with self.lock:
            key = (self.active(*ignoring), compute, *options.items())
            return self._cached(key, lambda: compute(self.frame(*ignoring), **options))

    def select(self, facet: str, label: str, chosen: Collection[str] | np.ndarray, value: Any = None) -> None:
        """Set a facet's filter to some keys, or to a boolean mask. It shows as a chip that reads `label`."""
        with self.lock:
            self.filters[facet] = Filter(label, value, self._as_mask(chosen))
            # The tree lists matches outside the picked module. Where those are all there are, the user has moved on.
            if facet != "module" and not self.mask().any() and self.mask("module").any():
                del self.filters["module"]
            self._filters_changed()

    def clear(self, *facets: str) -> None:
        """Remove the filters named, or all of them."""
        with self.lock:
            self.filters = {facet: each for facet, each in self.filters.items() if facets and facet not in facets}
            self._filters_changed()

    def set_badges(self, owner: str, badges: Collection[Badge]) -> None:
        """Replace `owner`'s badges."""
        with self.lock:
            self.badges[owner] = [(badge, self._as_mask(badge.keys)) for badge in badges if len(badge.keys)]
            self._filters_changed()

    def open_group(self, group: str) -> None:
        with self.lock:
            if group != self.checkpoint.group:
                self.open(self.checkpoint.groups.get(group) or Checkpoint(self.checkpoint, group), self.live)

    def reopen(self) -> None:
        """A live model gets new tensors from `.half()` or `.to()`, while the records still point at the old ones."""
        if self.live is not None:
            self.open(Checkpoint(self.live, self.checkpoint.group), self.live)

    def refresh(self) -> None:
        """Like `reopen`, but only if the model has new tensors, so that other views keep their results."""
        if self.live is not None and has_new_tensors(self.live, Checkpoint(self.checkpoint.contents)):
            self.reopen()

    def open(self, checkpoint: Checkpoint, source: Any = None) -> None:
        with self.batch():
            self.checkpoint, self.live = checkpoint, live_of(source)
            self.filters, self.badges, self._derived = {}, {}, {}
            for panel in self.panels:
                panel.scope_opened()

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Hold the lock, and tell the browser once, at the end."""
        with self.lock:
            self._holds += 1
            try:
                yield
            finally:
                self._holds -= 1
                self.publish()

    def publish(self) -> None:
        """Send each view's state. What changes on a job's thread goes with the reply to the browser's next poll."""
        if threading.current_thread().name.startswith("ckpt-widgets"):
            return
        with self.lock:
            if not self._holds:
                for publish in self.publishers:
                    publish()

    def _filters_changed(self) -> None:
        for panel in self.panels:
            panel.scope_filtered()
        self.publish()

    def _as_mask(self, chosen: Collection[str] | np.ndarray) -> np.ndarray:
        if isinstance(chosen, np.ndarray | pd.Series) and chosen.dtype == bool:
            return np.asarray(chosen)
        return self.checkpoint.frame.index.isin(list(chosen))

    def _cached(self, key: Hashable, compute: Callable[[], _Result]) -> _Result:
        result = self._derived.pop(key) if key in self._derived else compute()
        self._derived[key] = result
        if len(self._derived) > _MAX_DERIVED:
            del self._derived[next(iter(self._derived))]
        return result


def live_of(source: Any) -> Any:
    """The source if it is in memory, where a cell can change it; else None."""
    return None if isinstance(source, str | bytes | os.PathLike | Checkpoint | Contents) else source
