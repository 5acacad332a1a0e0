"""A tree laid out: as the list of the rows that are open, and as an icicle."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.tree.nodes import Branches, Node, Tree

Address = tuple[int, ...]  # a child's index at each level, which no sorting changes

_MAIN_KIND_SHARE = 0.9


class Line(NamedTuple):
    address: Address
    node: Node
    is_open: bool
    parent: int  # the parent's line; -1 at the top


class _Run(NamedTuple):
    """Siblings that follow one another in the list."""

    start: int
    branches: Branches
    children: np.ndarray
    address: Address
    parent: int


class Outline:
    """The open rows of a tree in one order. It costs by the open nodes, however many rows they show."""

    def __init__(self, tree: Tree, by: str = "name", *, descending: bool = False) -> None:
        self._by, self._descending = by, descending
        self._runs: list[_Run] = []
        self.total = 0
        self._add(tree.root, (), -1)

    def lines(self, start: int, stop: int) -> Iterator[Line]:
        for run in self._runs:
            for child in run.children[max(start - run.start, 0) : max(stop - run.start, 0)].tolist():
                yield Line((*run.address, child), run.branches[child], child in run.branches.open, run.parent)

    def line_of(self, address: Address) -> int | None:
        for run in self._runs:
            if run.address == address[:-1] and (found := np.flatnonzero(run.children == address[-1])).size:
                return run.start + int(found[0])
        return None

    def _add(self, branches: Branches, address: Address, parent: int) -> None:
        order = branches.order(self._by, descending=self._descending)
        for children in np.split(order, np.flatnonzero(np.isin(order, list(branches.open))) + 1):
            self._runs.append(_Run(self.total, branches, children, address, parent))
            self.total += len(children)
            last = int(children[-1]) if len(children) else -1
            if last in branches.open and (below := branches[last].children):
                self._add(below, (*address, last), self.total - 1)


def open_largest(tree: Tree, max_lines: int, min_share: float = 0.0) -> None:
    """Open modules, the largest first, while the list stays within `max_lines`. Equal ones open together."""
    closed: dict[int, list[tuple[Branches, int]]] = {}  # by their parameters
    shown, lines, least = [tree.root], len(tree.root), min_share * tree.params.sum()
    while lines < max_lines:
        for branches in shown:
            for child, params in enumerate(branches.params.tolist()):
                closed.setdefault(params, []).append((branches, child))
        if (largest := max(closed, default=-1)) < least:
            return
        due = closed.pop(largest)
        shown = [below for branches, child in due if (below := branches[child].branches)]
        if lines + sum(map(len, shown)) > max_lines:
            shown = []
            continue
        lines += sum(map(len, shown))
        for branches, child in due:
            if branches[child].branches:
                branches.open.add(child)


def open_to(tree: Tree, row: int) -> Address:
    """Open the way to a row of the tree's frame, and give its address."""
    branches = tree.root
    address: Address = (branches.child_holding(row),)
    while below := branches[address[-1]].children:
        branches.open.add(address[-1])
        branches, address = below, (*address, below.child_holding(row))
    return address


def open_like(branches: Branches, model: Branches) -> None:
    """Open what is open in another tree of the same rows, which may fold them differently."""
    for child in model.open:
        match = branches.child_holding(model[child].rows[0])
        below, model_below = branches[match].branches, model[child].branches
        if below and model_below and np.isin(model[child].rows, branches[match].rows).any():
            branches.open.add(match)
            if len(below.steps) == len(model_below.steps):
                open_like(below, model_below)


@dataclass(frozen=True)
class Cell:
    """A box of the icicle. `start` and `width` are shares of all the bytes."""

    address: Address
    label: str
    path: str
    repeats: int
    start: float
    width: float
    nbytes: int
    params: int
    kind: str  # empty where no one kind holds nearly all its bytes


def icicle(tree: Tree, levels: int = 4, min_width: float = 0.004) -> list[Cell]:
    """Where the bytes sit, down to some depth. Children are in natural order, and slivers are left as gaps."""
    kinds, names = pd.factorize(tree.details["kind"])
    whole = max(int(tree.nbytes.sum()), 1)

    def cells(branches: Branches, address: Address, start: float) -> Iterator[Cell]:
        order = branches.order("name")
        widths = branches.nbytes[order] / whole
        starts = start + np.cumsum(widths) - widths
        for at in np.flatnonzero(widths >= min_width):
            child = int(order[at])
            node, nbytes, params = branches[child], int(branches.nbytes[child]), int(branches.params[child])
            by_kind = np.bincount(kinds[node.rows], tree.nbytes[node.rows])
            kind = names[by_kind.argmax()] if by_kind.max() >= _MAIN_KIND_SHARE * nbytes else ""
            own = (*address, child)
            yield Cell(own, node.label, node.path, node.repeats, starts[at], widths[at], nbytes, params, kind)
            if node.branches and len(own) < levels:
                yield from cells(node.branches, own, starts[at])

    return list(cells(tree.root, (), 0.0))
