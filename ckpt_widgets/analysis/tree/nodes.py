"""The keys as a tree in which equal blocks fold into one. A level is worked out only when it is asked for."""

from collections.abc import Callable
from functools import cached_property
from os.path import commonprefix

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.summary import counted_once
from ckpt_widgets.core.columns import number_values
from ckpt_widgets.core.keys import format_ranges, natural_order
from ckpt_widgets.core.wording import listed

# The spellings of one segment, with the separator that follows: ("layers.",), or ("0.", "1.") where blocks fold.
Step = tuple[str, ...]

_DETAILS = ("shape", "dtype", "kind", "tied_to", "quantization", "helper_of")
_DIGITS = "0123456789"
_MAX_DIGITS = 18
_MAX_RANGE_CHARACTERS = 24


class Tree:
    """`odd` marks the rows that must keep their block out of a fold with blocks that lack the mark."""

    def __init__(self, frame: pd.DataFrame, separator: str, *, fold: bool = True, odd: np.ndarray | None = None):
        self.separator, self.fold = separator, fold
        self.keys: list[str] = frame.index.tolist()
        self.params, self.nbytes = counted_once(frame)
        self.details = {name: frame[name].to_numpy() for name in _DETAILS}
        self.parameters = frame["parameter"].to_numpy() if "parameter" in frame else None  # of an optimizer's entries
        self.specs = np.zeros(len(frame), np.uint64)
        shapes, dtypes = (pd.factorize(self.details[name])[0] for name in ("shape", "dtype"))
        for column in (shapes, dtypes, self.params, *([] if odd is None else [odd])):
            self.specs = _mix(self.specs, column)
        rows = np.arange(len(frame))
        self.root = Branches(self, (), rows, rows, self.keys)


class Node:
    """A module, a tensor, or several equal ones. A chain of only children is one node: `model.layers.0–31`."""

    def __init__(self, parent: "Branches", index: int) -> None:
        self.tree = tree = parent.tree
        self.rows, self.steps, codes, rests = parent.parts(index)
        self.branches: Branches | None = None
        while self.steps[-1][0].endswith(tree.separator) and not parent.lists_keys:
            used, codes = _compact(codes)
            rests = [rests[code] for code in used]
            if shared := commonprefix(rests).rpartition(tree.separator)[0]:  # noqa: RUF071 - keys, not paths
                self.steps += tuple((segment + tree.separator,) for segment in shared.split(tree.separator))
                rests = [rest[len(shared) + 1 :] for rest in rests]
            below = Branches(tree, self.steps, self.rows, codes, rests)
            if len(below) > 1:
                self.branches = below
                break
            self.rows, self.steps, codes, rests = below.parts(0)
        self.is_tensor = self.branches is None
        self._own_steps = self.steps[len(parent.steps) :]

    @cached_property
    def children(self) -> "Branches | None":
        """What it opens onto. A folded tensor opens onto its real keys."""
        if self.is_tensor and len(self.rows) > 1:
            keys = [self.tree.keys[row] for row in self.rows]
            return Branches(self.tree, (), self.rows, np.arange(len(keys)), keys, lists_keys=True)
        return self.branches

    @property
    def key(self) -> str | None:
        return self.tree.keys[self.rows[0]] if self.is_tensor and len(self.rows) == 1 else None

    @property
    def label(self) -> str:
        return self._spell(self._own_steps)

    @property
    def path(self) -> str:
        return self._spell(self.steps)

    @property
    def example(self) -> str:
        """The real key or module path of the first block that it folds."""
        return self._spell(tuple((min(step, key=natural_order),) for step in self.steps))

    @property
    def parameter(self) -> str:
        """The parameter that an optimizer's entries belong to; for several, the first and how many more."""
        if self.tree.parameters is None:
            return ""
        names: list[str] = sorted(filter(None, set(self.tree.parameters[self.rows])), key=natural_order)
        return listed(names, 1)

    @property
    def repeats(self) -> int:
        """How many blocks its own label folds."""
        return int(np.prod([len(step) for step in self._own_steps]))

    def holds(self, keys: list[str]) -> np.ndarray:
        """Which of any keys its path covers, including those that a filter keeps out of this tree."""
        if self.key is not None:
            return np.array([key == self.key for key in keys], bool)
        separator, depth = self.tree.separator, len(self.steps)
        allowed = [{name.removesuffix(separator) for name in step} for step in self.steps]
        length = depth if self.is_tensor else depth + 1
        split = (key.split(separator, depth) for key in keys)
        return np.array([len(parts) == length and all(map(set.__contains__, allowed, parts)) for parts in split], bool)

    def _spell(self, steps: tuple[Step, ...]) -> str:
        text = "".join(_spell_step(step, self.tree.separator) for step in steps)
        return text if self.is_tensor else text[:-1]


class Branches:
    """The children of one node, as columns: only those that are looked at become a `Node`.

    Row `rows[i]` has `rests[codes[i]]` left of its key. Folded blocks share their rests, so deep levels are cheap.
    """

    def __init__(
        self,
        tree: Tree,
        steps: tuple[Step, ...],
        rows: np.ndarray,
        codes: np.ndarray,
        rests: list[str],
        *,
        lists_keys: bool = False,
    ) -> None:
        self.tree, self.steps, self.lists_keys = tree, steps, lists_keys
        self.open: set[int] = set()
        self._rows, self._nodes = rows, dict[int, Node]()
        cuts = [len(rest) if lists_keys else rest.find(tree.separator) + 1 or len(rest) for rest in rests]
        head_codes, self._heads = number_values([rest[:cut] for rest, cut in zip(rests, cuts, strict=True)])
        self._tails, self._tail_of_row = [rest[cut:] for rest, cut in zip(rests, cuts, strict=True)], codes
        self._child_of_head = np.arange(len(self._heads))
        if tree.fold and not lists_keys and any(head.rstrip(tree.separator)[-1:].isdigit() for head in self._heads):
            tail_codes, self._tails = number_values(self._tails)
            self._tail_of_row = tail_codes[codes]
            contents = np.zeros(len(self._heads), np.uint64)
            np.add.at(contents, head_codes[codes], _mix(tree.specs[rows], self._tail_of_row))
            self._child_of_head = _fold(self._heads, contents.tolist(), tree.separator)
        self.child_of_row = self._child_of_head[head_codes][codes]
        self._members, self._spellings = _positions(self.child_of_row), _positions(self._child_of_head)
        self.tensors = np.bincount(self.child_of_row)
        self.params, self.nbytes = (np.bincount(self.child_of_row, each[rows]) for each in (tree.params, tree.nbytes))

    def __len__(self) -> int:
        return len(self.tensors)

    def __getitem__(self, index: int) -> Node:
        if index not in self._nodes:
            self._nodes[index] = Node(self, index)
        return self._nodes[index]

    def parts(self, index: int) -> tuple[np.ndarray, tuple[Step, ...], np.ndarray, list[str]]:
        """A child's rows and steps, and the codes and rests below it."""
        inside = self._members(index)
        step = tuple(self._heads[head] for head in self._spellings(index).tolist())
        return self._rows[inside], (*self.steps, step), self._tail_of_row[inside], self._tails

    def child_holding(self, row: int) -> int:
        return int(self.child_of_row[np.searchsorted(self._rows, row)])

    def order(self, by: str, *, descending: bool = False) -> np.ndarray:
        """The children by "name", "tensors", "params" or "nbytes". Equal sizes stay in natural order."""
        if by == "name":
            return self._natural[::-1] if descending else self._natural
        sizes = {"tensors": self.tensors, "params": self.params, "nbytes": self.nbytes}[by][self._natural]
        return self._natural[np.argsort(-sizes if descending else sizes, kind="stable")]

    @cached_property
    def _natural(self) -> np.ndarray:
        if len(self) == 1:
            return np.zeros(1, np.intp)
        names = [natural_order(head.removesuffix(self.tree.separator).lower()) for head in self._heads]
        return pd.unique(self._child_of_head[sorted(range(len(names)), key=names.__getitem__)])


def _positions(codes: np.ndarray) -> Callable[[int], np.ndarray]:
    """A function that gives the ascending positions of a code."""
    order = np.argsort(codes, kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    return lambda code: order[bounds[code] : bounds[code + 1]]


def _mix(hashes: np.ndarray, column: np.ndarray) -> np.ndarray:
    return pd.util.hash_array(hashes + column.astype(np.uint64) + np.uint64(1))


def _compact(codes: np.ndarray) -> tuple[list[int], np.ndarray]:
    renumbered, used = pd.factorize(codes)
    return used.tolist(), renumbered


def _split_number(head: str, separator: str) -> tuple[str, str, str]:
    """`block_3.` is "block_", "3" and "."."""
    name = head.removesuffix(separator)
    stem = name.rstrip(_DIGITS)
    return stem, name[len(stem) :], head[len(name) :]


def _fold(heads: list[str], contents: list[int], separator: str) -> np.ndarray:
    """A child for each head: the same one for those that differ only in their number and hold the same."""
    likeness = []
    for head, content in zip(heads, contents, strict=True):
        stem, number, end = _split_number(head, separator)
        likeness.append((stem, end, content) if 0 < len(number) <= _MAX_DIGITS else (head, None, 0))
    groups, kinds = number_values(likeness)
    # `0` and `1` are repeats, but `bn1` and `bn2` are just two names.
    is_pair = (np.bincount(groups) == 2) & np.array([bool(stem) for stem, _, _ in kinds])
    return pd.factorize(np.where(is_pair[groups], -1 - np.arange(len(heads)), groups))[0]


def _spell_step(step: Step, separator: str) -> str:
    if len(step) == 1:
        return step[0]
    stem, _, end = _split_number(step[0], separator)
    ranges = format_ranges(int(name[len(stem) : len(name) - len(end)]) for name in step)
    if len(ranges) > _MAX_RANGE_CHARACTERS:
        runs = ranges.split(", ")
        ranges = ", ".join([*runs[:2], "…", runs[-1]]) if len(runs) > 3 else ranges
    return stem + (f"{{{ranges}}}" if "," in ranges else ranges) + end
