"""A diff rolled up its module tree. A module's children are worked out when it is first opened."""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.diff import UNCHANGED, VERDICTS, verdicts_of
from ckpt_widgets.core.keys import natural_order

_FIRST_ROWS = 15  # the tree opens on its changes, as far as this many rows allow


@dataclass(eq=False)
class Node:
    """A tensor, or a module. A module's path ends in a dot, and spans any modules that are its only child."""

    path: str
    name: str
    level: int
    rows: list[int]  # those that are shown
    keys: list[str]  # of the whole diff
    is_tensor: bool = False

    @cached_property
    def children(self) -> list["Node"]:
        groups: dict[str, list[int]] = {}
        start = len(self.path)
        for row in self.rows:
            key = self.keys[row]
            groups.setdefault(key[start : key.find(".", start) + 1 or None], []).append(row)
        return [self._child(groups[segment]) for segment in sorted(groups, key=natural_order)]

    def _child(self, rows: list[int]) -> "Node":
        path = min(self.keys[row] for row in rows)
        if len(rows) > 1:  # what the least and the greatest key share, all share
            last = max(self.keys[row] for row in rows)
            shared = next((at for at, (a, b) in enumerate(zip(path, last, strict=False)) if a != b), len(path))
            path = path[: path.rfind(".", 0, shared) + 1]
        name = path[len(self.path) : -1 if len(rows) > 1 else None]
        return Node(path, name, self.level + 1, rows, self.keys, len(rows) == 1)


@dataclass(frozen=True)
class ModuleDiff:
    """A module's tensors by verdict, and its figures as if it were one tensor: None if nothing was measured."""

    counts: dict[str, int]
    is_frozen: bool
    max_abs: float | None
    rel_l2: float | None


class DiffTree:
    """`shown` is a mask of the rows to list. It has no bearing on what is said of a module."""

    def __init__(self, frame: pd.DataFrame, shown: np.ndarray | None = None) -> None:
        keys = list(frame.index)
        self._codes = pd.Categorical(verdicts_of(frame), VERDICTS).codes
        self._differs = ~np.isin(self._codes, [VERDICTS.index(verdict) for verdict in UNCHANGED])
        self._figures = frame[["max_abs", "norm_a", "norm_diff"]].to_numpy(float)
        self._order = np.array(sorted(range(len(keys)), key=keys.__getitem__), int)
        self._sorted_keys = sorted(keys)
        self._root = Node("", "", 0, list(range(len(keys))) if shown is None else np.flatnonzero(shown).tolist(), keys)

    @cached_property
    def first_open(self) -> set[str]:
        """The modules that are open to begin with: those that show a difference, a level at a time."""
        opened: set[str] = set()
        level, shown = self._root.children, len(self._root.children)
        while level := [
            node for node in level if not node.is_tensor and (len(level) == 1 or self._differs[node.rows].any())
        ]:
            shown += sum(len(node.children) for node in level)
            if shown > _FIRST_ROWS and (opened or len(level) > 1):
                break
            opened |= {node.path for node in level}
            level = [child for node in level for child in node.children]
        return opened

    def visible(self, opened: Collection[str], under: Node | None = None) -> Iterator[Node]:
        for node in (under or self._root).children:
            yield node
            if not node.is_tensor and node.path in opened:
                yield from self.visible(opened, node)

    def module(self, path: str) -> ModuleDiff:
        """Of every tensor under `path`, shown or not."""
        # "/" follows "." in the character table, so it ends the run of keys that start with the path.
        start, stop = (bisect_left(self._sorted_keys, bound) for bound in (path, f"{path[:-1]}/"))
        rows = self._order[start:stop]
        tally = np.bincount(self._codes[rows], minlength=len(VERDICTS)).tolist()
        counts: dict[str, int] = {verdict: count for verdict, count in zip(VERDICTS, tally, strict=True) if count}
        measured = self._figures[rows][~np.isnan(self._figures[rows]).any(axis=1)]
        if not len(measured):
            return ModuleDiff(counts, False, None, None)
        largest, norms, gaps = measured.T
        with np.errstate(all="ignore"):
            rel_l2 = np.hypot.reduce(gaps) / np.hypot.reduce(norms) if gaps.any() else 0.0
        return ModuleDiff(counts, not self._differs[rows].any(), largest.max(), rel_l2)
