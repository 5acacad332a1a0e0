"""The Diff tab: a comparison in the background, rolled up the tree."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import pandas as pd
import traitlets

from ckpt_widgets.analysis.diff import FAILURES, UNCHANGED, VERDICTS, Verdict, diff, summarize_diff, verdicts_of
from ckpt_widgets.analysis.diff.tree import DiffTree, ModuleDiff, Node
from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.plan.plan import USABLE, Plan
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Page, Panel, Scope, Table, Tone, answers
from ckpt_widgets.widgets.base.panel import PanelState, Request
from ckpt_widgets.widgets.base.scope import live_of
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.editor.draft import same_mapping
from ckpt_widgets.widgets.editor.panel import EditorPanel
from ckpt_widgets.widgets.reading import bytes_to_read, finish_job, is_quick, reads_unasked


class TensorRow(TypedDict):
    path: str
    name: str
    level: int
    source: str  # its key in the open checkpoint; empty if it has none
    verdict: Verdict
    problem: str  # why the rules give nothing to compare
    max_abs: float
    rel_l2: float
    cosine: float
    relation: str
    amount: float
    differing: int | None
    norm_a: float
    shape_a: list[int] | None
    shape_b: list[int] | None
    dtype_a: str | None
    dtype_b: str | None


@dataclass(frozen=True)
class ModuleRow(ModuleDiff):
    path: str
    name: str
    level: int
    is_open: bool


@dataclass
class Compared:
    sentence: str
    tone: Tone
    counts: list[tuple[Verdict, int]]
    stale: str  # why it no longer holds; empty if it does


@dataclass
class DiffSummary:
    a: str
    b: str
    has_rules: bool
    rules_error: str
    nbytes: int
    starts_itself: bool
    compared: Compared | None


class DiffPanel(Panel):
    """Compares the open checkpoint with `compare`, through the rules and hooks of `editor` if it has any."""

    name, title = "diff", "Diff"

    through_rules = traitlets.Bool(True).tag(sync=True)
    verdict = traitlets.Enum(["", *VERDICTS], "").tag(sync=True)

    def __init__(self, scope: Scope, compare: Any, editor: EditorPanel | None = None) -> None:
        self._compare_object, self._compare, self._editor = compare, as_checkpoint(compare), editor
        self._first_group = scope.checkpoint.group
        self._editor_revision = 0
        self._tree: tuple[object, np.ndarray, DiffTree] | None = None
        super().__init__(scope)
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self._show(None, None)
        if is_quick(self.scope.checkpoint) and is_quick(self._other()):
            self._start()

    def finish(self) -> None:
        if not self._rules_error():
            finish_job(self, "diff", self._start)

    def tab_badge(self) -> tuple[str, Tone] | None:
        return self._badge

    def state(self) -> PanelState:
        # The rules change in another tab or in a cell, and the summary must then say that it is out of date.
        if self._editor and self._editor.revision != self._editor_revision:
            self._editor_revision, self.revision = self._editor.revision, self.revision + 1
        return super().state()

    def saved_requests(self) -> Iterable[Request]:
        if self.frame is None:
            return []
        return [("summary", {}), ("rows", {"toggled": [], **FIRST_PAGE}), ("rows", {"toggled": None, **FIRST_PAGE})]

    def summary_html(self) -> str:
        if self.frame is None:
            return ""
        return table_html([f"Against {self._compare.name}"], [[summarize_diff(self.frame)]])

    @answers
    def run(self) -> None:
        """The last result goes at once: it would pass for that of a comparison which fails or is cancelled."""
        if not self._compare.contents.files:  # a live model may have new tensors by now
            self._compare = as_checkpoint(self._compare_object)
        self.scope.reopen()
        self._show(None, None)
        self._start()

    @answers
    def summary(self) -> DiffSummary:
        own, other, compared = self.scope.checkpoint, self._other(), None
        if self.frame is not None:
            counts = self.frame["verdict"][self._selected(self.frame)].value_counts()
            listed = [(verdict, int(counts[verdict])) for verdict in VERDICTS if verdict in counts]
            compared = Compared(
                summarize_diff(self.frame), self._badge[1] if self._badge else "ok", listed, self._why_stale()
            )
        names_groups = other.group != MAIN_GROUP or own.group != MAIN_GROUP
        a, b = (f"{side.name} [{side.group}]" if names_groups else side.name for side in (own, other))
        return DiffSummary(
            a=a,
            b=b,
            has_rules=self._has_rules(),
            rules_error=self._rules_error(),
            nbytes=bytes_to_read(own) + bytes_to_read(other),
            starts_itself=reads_unasked(own) and reads_unasked(other),
            compared=compared,
        )

    @answers
    def rows(self, toggled: list[str] | None, start: int, stop: int) -> Page[TensorRow | ModuleRow]:
        """The tree, with the modules that the user has opened or closed. For None: tensors, the most changed first."""
        if self.frame is None:
            return Page(0, start, [])
        shown, tree = self._filtered(self.frame)
        if toggled is None:
            frame = self.frame[shown]
            order = np.lexsort((-frame["rel_l2"].to_numpy(), pd.Categorical(frame["verdict"], VERDICTS).codes))
            return Page(len(frame), start, Table(TensorRow, frame.iloc[order[start:stop]]))
        opened = tree.first_open ^ set(toggled)
        nodes = list(tree.visible(opened))
        return Page(len(nodes), start, [_tree_row(self.frame, tree, node, opened) for node in nodes[start:stop]])

    @answers
    def tensor(self, key: str) -> Table[TensorRow]:
        """The rows that a tensor of the open checkpoint went into."""
        if self.frame is None:
            return Table(TensorRow, pd.DataFrame())
        return Table(TensorRow, self.frame[[key in sources for sources in self.frame["sources"]]])

    def _start(self) -> None:
        if self._rules_error():
            return
        own, other, plan = self.scope.checkpoint, self._other(), self._plan()
        self.watch_models(self.scope.origin, other if live_of(self._compare_object) is None else self._compare_object)
        self.start_job("diff", lambda progress: _compare(own, other, plan, progress), lambda it: self._show(it, plan))

    def _other(self) -> Checkpoint:
        """The other side's group of the same name, once the user has switched groups."""
        group = self.scope.checkpoint.group
        return self._compare if group == self._first_group else self._compare.groups.get(group, self._compare)

    def _has_rules(self) -> bool:
        if self._editor is None:
            return False
        hooks = self._editor.draft.converter.as_plan().hooks
        return bool(self._editor.rules.strip() or hooks.rename or hooks.transfer)

    def _plan(self) -> Plan | None:
        if self._editor and self.through_rules and self._has_rules():
            return self._editor.draft.converter.as_plan()
        return None

    def _rules_error(self) -> str:
        return str(self._editor.draft.error or "") if self._editor and self.through_rules else ""

    def _why_stale(self) -> str:
        if self.is_outdated:
            return "A model has changed since this comparison. Compare again."
        plan, compared = self._plan(), self._compared_plan
        is_same = same_mapping(plan, compared) if plan and compared else plan is compared
        if is_same and not self._rules_error():
            return ""
        return "The rules have changed since this comparison. Compare again to apply them."

    def _selected(self, frame: pd.DataFrame) -> np.ndarray:
        """The search applies to any key; the other filters know only the open checkpoint's."""
        mask = np.ones(len(frame), bool)
        if search := self.scope.filters.get("search"):
            mask &= match_keys(frame.index, search.value["text"], search.value["mode"])
        if self.scope.active("search"):
            mask &= frame["source"].isin(self.scope.frame("search").index).to_numpy()
        return mask

    def _filtered(self, frame: pd.DataFrame) -> tuple[np.ndarray, DiffTree]:
        choice = self.scope.active(), self.verdict
        if self._tree is None or self._tree[0] != choice:
            shown = self._selected(frame)
            if self.verdict:
                shown &= (frame["verdict"] == self.verdict).to_numpy()
            self._tree = choice, shown, DiffTree(frame, shown)
        return self._tree[1:]

    def _show(self, frame: pd.DataFrame | None, plan: Plan | None) -> None:
        self.frame, self._compared_plan = frame, plan
        self._tree = None
        self._badge: tuple[str, Tone] | None = None
        badges = []
        if frame is not None and len(differing := frame[~frame["verdict"].isin(UNCHANGED)]):
            is_bad = (frame["relation"] == "non-finite") | frame["verdict"].isin(FAILURES)
            self._badge = f"{len(differing):,}", "error" if is_bad.any() else "info"
            for verdict, sources in differing.groupby("verdict")["sources"]:
                badges.append(Badge(str(verdict), "info", [key for keys in sources for key in keys]))
        self.scope.set_badges("diff", badges)


def _compare(own: Checkpoint, other: Checkpoint, plan: Plan | None, progress: Progress) -> pd.DataFrame:
    """A diff, with the further columns of `TensorRow`, and the `sources` of each row."""
    origins: dict[str, tuple[str, ...]]
    if plan is None:
        frame, origins = diff(own, other, progress=progress).assign(problem=""), {key: (key,) for key in own}
    else:
        # Mismatched tensors too: those are what a diff is there to show.
        tensors, sidecars = plan.tensors(ties=False), plan.source.contents.sidecars
        frame = diff(Checkpoint(Contents({MAIN_GROUP: tensors}, sidecars=sidecars)), other, progress=progress)
        frame, origins = _with_failures(frame, plan), plan.origins((*USABLE, *FAILURES))
    sources = [origins.get(key, ()) for key in frame.index]
    return frame.assign(
        path=frame.index,
        name=frame.index,
        level=1,
        verdict=verdicts_of(frame),
        sources=sources,
        source=[keys[0] if keys else "" for keys in sources],
    )


def _with_failures(frame: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    """A key for which the rules fail has no tensor, and would pass for one that was added, or not show at all."""
    failed = {key: row for row in plan.folded if row.status in FAILURES for key in row.keys()}  # noqa: SIM118
    frame = frame.reindex(frame.index.union(pd.Index(list(failed), dtype=object), sort=False)).assign(problem="")
    if failed:
        frame.loc[list(failed), ["status", "relation", "problem"]] = [
            (row.status, "", row.hint) for row in failed.values()
        ]
        frame.loc[list(failed), ["shape_a", "shape_b", "dtype_a", "dtype_b"]] = None
    return frame


def _tree_row(frame: pd.DataFrame, tree: DiffTree, node: Node, opened: set[str]) -> TensorRow | ModuleRow:
    if not node.is_tensor:
        figures = vars(tree.module(node.path))
        return ModuleRow(**figures, path=node.path, name=node.name, level=node.level, is_open=node.path in opened)
    row = frame.iloc[node.rows[0]]
    fields: Any = {name: row[name] for name in TensorRow.__annotations__} | {"name": node.name, "level": node.level}
    return fields
