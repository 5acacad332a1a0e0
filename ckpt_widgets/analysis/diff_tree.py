"""A diff rolled up its module tree. A module's children are worked out when it is first opened."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.diff import STATUSES
from ckpt_widgets.core.keys import natural_order

_FIRST_ROWS = 15  # the tree opens on its changes, as far as this many rows allow


@dataclass(eq=False)
class Node:
    """A tensor, or a module. A module's path ends in a dot, and spans any modules that are its only child."""

    path: str
    name: str
    level: int
    rows: list[int]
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


class DiffTree:
    def __init__(self, frame: pd.DataFrame) -> None:
        self._frame = frame
        self._codes = pd.Categorical(frame["status"], STATUSES).codes
        self._figures = frame[["max_abs", "norm_a", "norm_diff"]].fillna(0).to_numpy()
        self._root = Node("", "", 0, list(range(len(frame))), list(frame.index))

    @cached_property
    def first_open(self) -> set[str]:
        """The modules that are open to begin with: those that hold a difference, a level at a time."""
        opened: set[str] = set()
        level, shown = self._root.children, len(self._root.children)
        while level := [node for node in level if not node.is_tensor and (len(level) == 1 or self._differs(node))]:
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

    def describe(self, node: Node) -> dict[str, Any]:
        """A tensor's row of the diff; or a module's counts by status, and its figures as if it were one tensor."""
        place = {"path": node.path, "name": node.name, "level": node.level}
        if node.is_tensor:
            return place | dict(self._frame.iloc[node.rows[0]])
        counts = dict(zip(STATUSES, np.bincount(self._codes[node.rows], minlength=len(STATUSES)), strict=True))
        if not counts["same"] + counts["changed"]:
            return place | {"counts": counts}
        largest, norms, gaps = self._figures[node.rows].T
        with np.errstate(all="ignore"):
            rel_l2 = np.hypot.reduce(gaps) / np.hypot.reduce(norms) if gaps.any() else 0.0
        return place | {"counts": counts, "max_abs": largest.max(), "rel_l2": rel_l2}

    def _differs(self, node: Node) -> bool:
        return bool((self._codes[node.rows] != STATUSES.index("same")).any())
