"""The tensors as a tree, with an icicle and an inspector."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import traitlets

from ckpt_widgets.analysis.modules import module_frame, separator_of
from ckpt_widgets.analysis.tree import Branches, Node, Tree
from ckpt_widgets.analysis.tree.outline import Address, Cell, Line, Outline, icicle, open_largest, open_like, open_to
from ckpt_widgets.core.errors import UnknownKeyError
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.wording import format_bytes
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Page, Panel, Scope, Tone, View, answers, as_scope
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.scope import Filter
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.inspector import InspectorPanel

_FIRST_LINES = 18
_LEAST_OPEN_SHARE = 0.02  # of the parameters; a smaller module starts closed
_FILTERED_LINES = 120
_EXPANDED_LINES = 3000
_STATIC_LINES = 30


@dataclass
class TreeRow:
    address: Address  # with `path`, which shows that the address still means the same, it names the node
    path: str
    example: str  # a real key or module path, where `path` is folded
    parent: int  # the parent's line, or -1
    label: str
    key: str | None  # set for a single tensor
    repeats: int
    open: bool | None  # None where there is nothing to open
    tensors: int
    params: int
    nbytes: int
    badges: list[tuple[str, Tone, int]]
    parameter: str  # for an optimizer's entries
    # These are set for tensors, folded or not.
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    kind: str = ""
    tied_to: str | None = None
    quantization: str | None = None
    helper_of: str | None = None


@dataclass
class TreePage(Page[TreeRow]):
    params: int
    focus: tuple[int, int | None]  # a count that rises each time that a line is to be shown, and that line
    key: str | None  # of the tensor in the inspector


@dataclass
class SavedNode:
    line: TreeRow
    children: list["SavedNode"] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)  # a tensor's rows of the frame; several where it is folded


@dataclass
class SavedTree:
    nodes: list[SavedNode]
    badges: list[tuple[str, Tone, np.ndarray]]  # each with its rows of the frame


class TreePanel(Panel):
    name, title = "tree", "Tensors"

    sort_by = traitlets.Enum(["name", "tensors", "params", "nbytes"], "name").tag(sync=True)
    descending = traitlets.Bool(False).tag(sync=True)
    fold = traitlets.Bool(True).tag(sync=True)

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        # The unfiltered tree is kept beside the filtered one, so that clearing a search brings back what was open.
        self._trees: dict[tuple[Filter, ...], tuple[object, Tree]] = {}
        self._is_arranged = False  # by the user, whose open rows must then outlive a new folding
        self._focus: tuple[int, Address] = (0, ())
        self._inspected: str | None = None

    @property
    def tree(self) -> Tree:
        filters, odd = self.scope.active("module"), self._odd_rows()
        folding = self.fold, None if odd is None else odd.tobytes()
        last_folding, last = self._trees.get(filters, (None, None))
        if last and last_folding == folding:
            return last
        with gc_paused():
            separator = separator_of(self.scope.checkpoint.frame.index)
            tree = Tree(self.scope.frame("module"), separator, fold=self.fold, odd=odd)
            if last and self._is_arranged:
                open_like(tree.root, last.root)
            elif filters:
                open_largest(tree, _FILTERED_LINES)
            else:
                open_largest(tree, _FIRST_LINES, _LEAST_OPEN_SHARE if len(tree.keys) > _FIRST_LINES else 0)
        self._trees = {each: kept for each, kept in self._trees.items() if not each} | {filters: (folding, tree)}
        return tree

    def badges(self) -> list[tuple[Badge, np.ndarray]]:
        """Each badge, the gravest first, with the rows of the tree that have it."""
        shown = self.scope.mask("module")
        badges = [(badge, mask[shown]) for owned in self.scope.badges.values() for badge, mask in owned]
        return sorted(badges, key=lambda pair: (pair[0].tone != "error", pair[0].tone != "warning"))

    @answers
    def rows(self, start: int, stop: int) -> TreePage:
        tree, badges = self.tree, self.badges()
        outline = Outline(tree, self.sort_by, descending=self.descending)
        moves, address = self._focus
        return TreePage(
            total=outline.total,
            start=start,
            rows=[describe_line(line, badges) for line in outline.lines(start, stop)],
            params=tree.params.sum(),
            focus=(moves, outline.line_of(address) if address else None),
            key=self._inspected,
        )

    @answers
    def icicle(self) -> list[Cell]:
        return icicle(self.tree)

    @answers
    def sort(self, by: str, descending: bool) -> None:
        self.sort_by, self.descending = by, descending

    @answers
    def toggle(self, address: list[int], path: str) -> None:
        if found := self._find(address, path):
            self._is_arranged = True
            found[0].open ^= {address[-1]}
            self.changed()

    @answers
    def expand(self, everything: bool) -> None:
        """Close every node, or open as many as make a list that one can still read."""
        self._is_arranged = True
        _close(self.tree.root)
        if everything:
            open_largest(self.tree, _EXPANDED_LINES)
        self.changed()

    @answers
    def pick(self, address: list[int], path: str, reveal: bool = False) -> None:
        """Show a tensor, or select a module and open it. Picking the selected module lets go of it, and closes it."""
        if not (found := self._find(address, path)):
            return
        (siblings, node), self._is_arranged = found, True
        if node.key is None and "module" in self.scope.filters and self.scope.filters["module"].value == path:
            siblings.open.discard(address[-1])
            self.scope.clear("module")
            return
        branches: Branches | None = self.tree.root
        for child in address:
            if branches and (below := branches[child].children):
                branches.open.add(child)
                branches = below
        if reveal:
            self._focus = self._focus[0] + 1, tuple(address)
        if node.key is None:
            self._select(node)
        self.inspect(node.key)

    @answers
    def inspect(self, key: str | None) -> None:
        """Open the inspector on a tensor, or close it. This filters nothing."""
        self._inspected = key
        self.changed()

    @answers
    def reveal(self, key: str) -> None:
        """Show a tensor and scroll to it, dropping the filters if they hide it."""
        if key not in self.scope.checkpoint:
            raise UnknownKeyError(f"The group {self.scope.checkpoint.group} has no tensor {key!r}.")
        if key not in self.scope.frame("module").index:
            self.scope.clear()
        address = open_to(self.tree, self.tree.keys.index(key))
        self._focus, self._is_arranged = (self._focus[0] + 1, address), True
        self.inspect(key)

    def first_screen(self) -> Iterable[Request]:
        return [("rows", FIRST_PAGE), ("icicle", {})]

    def saved_requests(self) -> Iterable[Request]:
        return [("icicle", {}), ("whole", {})]

    @answers
    def whole(self) -> SavedTree:
        """Every node, for a saved page."""
        badges = self.badges()

        def describe(branches: Branches, address: Address) -> Iterator[SavedNode]:
            for child in branches.order("name").tolist():
                node, own = branches[child], (*address, child)
                line = describe_line(Line(own, node, child in branches.open, -1), badges)
                if node.branches:
                    yield SavedNode(line, children=list(describe(node.branches, own)))
                else:
                    yield SavedNode(line, rows=node.rows.tolist())

        marks = [(badge.label, badge.tone, np.flatnonzero(mask)) for badge, mask in badges]
        return SavedTree(list(describe(self.tree.root, ())), marks)

    def summary_html(self) -> str:
        outline = Outline(self.tree)
        rows = [
            (
                row.path,
                "" if row.shape is None else row.shape,
                f"{row.tensors:,}",
                f"{row.params:,}",
                format_bytes(row.nbytes),
            )
            for row in (describe_line(line, []) for line in outline.lines(0, _STATIC_LINES))
        ]
        if outline.total > len(rows):
            rows.append(("…", "", "", "", ""))
        return table_html(["Module", "Shape", "Tensors", "Parameters", "Size"], rows)

    def _select(self, node: Node) -> None:
        if self.scope.active("module"):
            chosen = node.holds(self.scope.checkpoint.frame.index.tolist())
        else:
            chosen = np.zeros(len(self.tree.keys), bool)
            chosen[node.rows] = True
        self.scope.select("module", node.path, chosen, node.path)

    def _find(self, address: list[int], path: str) -> tuple[Branches, Node] | None:
        """A node and its siblings; None for a click on a row that a new filter has taken away since."""
        found = None
        branches: Branches | None = self.tree.root
        for child in address:
            if not branches or not 0 <= child < len(branches):
                return None
            found, branches = (branches, branches[child]), branches[child].children
        return found if found and found[1].path == path else None

    def _odd_rows(self) -> np.ndarray | None:
        masks = [mask for badge, mask in self.badges() if badge.tone == "error"]
        return np.logical_or.reduce(masks) if masks else None


class ParameterTree(View):
    """The tensors as a tree, with repeated blocks folded, an icicle of their sizes, and an inspector."""

    sort_by = traitlets.Enum(["name", "tensors", "params", "nbytes"], "name")
    descending = traitlets.Bool(False)
    fold = traitlets.Bool(True)

    def __init__(self, source: Any, *, group: str | None = None, **options: Any) -> None:
        scope = as_scope(source, group)
        super().__init__([TreePanel(scope), InspectorPanel(scope)], **options)

    @property
    def frame(self) -> pd.DataFrame:
        """A row for each module at every depth, unfolded: depth, tensors, params, nbytes, share."""
        return module_frame(self._scope.frame("module"))


def describe_line(line: Line, badges: list[tuple[Badge, np.ndarray]]) -> TreeRow:
    node, tree = line.node, line.node.tree
    counts = [(badge, np.count_nonzero(mask[node.rows])) for badge, mask in badges]
    details = {name: column[node.rows[0]] for name, column in tree.details.items()} if node.is_tensor else {}
    return TreeRow(
        address=line.address,
        path=node.path,
        example=node.example,
        parent=line.parent,
        label=node.label,
        key=node.key,
        repeats=node.repeats,
        open=None if node.key is not None else line.is_open,
        tensors=len(node.rows),
        params=tree.params[node.rows].sum(),
        nbytes=tree.nbytes[node.rows].sum(),
        badges=[(badge.label, badge.tone, int(count)) for badge, count in counts if count],
        parameter=node.parameter,
        **details,
    )


def _close(branches: Branches) -> None:
    for child in branches.open:
        if below := branches[child].children:
            _close(below)
    branches.open.clear()
