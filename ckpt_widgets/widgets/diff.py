"""The Diff tab: a comparison in the background, rolled up the tree."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import traitlets

from ckpt_widgets.analysis.diff import STATUSES, diff, summarize_diff
from ckpt_widgets.analysis.diff_tree import DiffTree
from ckpt_widgets.analysis.search import match_keys
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Panel, Scope, answers, page
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.reading import bytes_to_read, finish_job, ignored_facets, is_quick, reads_unasked

if TYPE_CHECKING:
    from ckpt_widgets.converter import Converter


class DiffPanel(Panel):
    """Compares the open checkpoint with `compare`, through the rules of the converter if it has any.

    `converter` gives the explorer's converter, or None while there is none.
    """

    name, title = "diff", "Diff"

    through_rules = traitlets.Bool(True).tag(sync=True)
    status = traitlets.Enum(["", *STATUSES], "").tag(sync=True)

    def __init__(self, scope: Scope, compare: Any, converter: Callable[[], "Converter | None"] = lambda: None) -> None:
        self._compare, self._converter = as_checkpoint(compare), converter
        self._first_group = scope.checkpoint.group
        super().__init__(scope)
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self.frame: pd.DataFrame | None = None
        self._compared_rules = self._seen_rules = ""
        self._tree: tuple[object, pd.DataFrame, DiffTree] | None = None
        self._badge: tuple[str, str] | None = None
        if is_quick(self.scope.checkpoint) and is_quick(self._other()):
            self.run()

    def finish(self) -> None:
        finish_job(self, "diff", self.run)

    def tab_badge(self) -> tuple[str, str] | None:
        return self._badge

    def state(self) -> dict[str, Any]:
        # The rules change in another tab or in a cell, and the summary must then say that it is out of date.
        if (rules := self._available_rules()) != self._seen_rules:
            self._seen_rules, self.revision = rules, self.revision + 1
        return super().state()

    def saved_requests(self) -> Iterable[Request]:
        requests: list[Request] = [("summary", {}), ("tree", {"toggled": [], **FIRST_PAGE}), ("largest", FIRST_PAGE)]
        return [] if self.frame is None else requests

    def summary_html(self) -> str:
        return (
            "" if self.frame is None else table_html([f"Against {self._compare.name}"], [[summarize_diff(self.frame)]])
        )

    @answers
    def run(self) -> None:
        own, other, converter, rules = self.scope.checkpoint, self._other(), self._converter(), self._rules()

        def work(progress: Progress) -> pd.DataFrame:
            return diff(_converted(converter, rules) if converter and rules else own, other, progress=progress)

        self.start_job("diff", work, lambda frame: self._compared(frame, rules))

    @answers
    def summary(self) -> dict[str, Any]:
        own, other = self.scope.checkpoint, self._other()
        reply = {"a": own.name, "b": other.name, "has_rules": bool(self._available_rules())}
        if other.group != MAIN_GROUP or own.group != MAIN_GROUP:
            reply |= {"a": f"{own.name} [{own.group}]", "b": f"{other.name} [{other.group}]"}
        if self.frame is None:
            nbytes = bytes_to_read(own) + bytes_to_read(other)
            return reply | {"nbytes": nbytes, "starts_itself": reads_unasked(own) and reads_unasked(other)}
        counts = self._selected(self.frame)["status"].value_counts()
        return reply | {
            "sentence": summarize_diff(self.frame),
            "tone": self._badge[1] if self._badge else "ok",
            "counts": [(status, counts[status]) for status in STATUSES if status in counts],
            "is_stale": self._rules() != self._compared_rules,
            "is_renamed": bool(self._compared_rules),
        }

    @answers
    def tree(self, toggled: list[str], start: int, stop: int) -> dict[str, Any]:
        """The rows in view. `toggled` holds the modules that the user has opened or closed."""
        if self.frame is None:
            return page(pd.DataFrame(), start, stop)
        tree = self._filtered(self.frame)[1]
        opened = tree.first_open ^ set(toggled)
        nodes = list(tree.visible(opened))
        rows = [tree.describe(node) | {"is_open": node.path in opened} for node in nodes[start:stop]]
        return {"total": len(nodes), "start": start, "rows": rows}

    @answers
    def largest(self, start: int, stop: int) -> dict[str, Any]:
        """Tensors by status, the largest relative change first."""
        if self.frame is None:
            return page(pd.DataFrame(), start, stop)
        frame = self._filtered(self.frame)[0]
        order = np.lexsort((-frame["rel_l2"].to_numpy(), pd.Categorical(frame["status"], STATUSES).codes))
        rows = frame.iloc[order[start:stop]]
        return {"total": len(frame), "start": start, "rows": rows.assign(path=rows.index, name=rows.index, level=1)}

    @answers
    def tensor(self, key: str) -> dict[str, Any] | None:
        if self.frame is None or self._compared_rules or key not in self.frame.index:
            return None
        return dict(self.frame.loc[key])

    def _other(self) -> Checkpoint:
        """The other side's group of the same name, once the user has switched groups."""
        group = self.scope.checkpoint.group
        return self._compare if group == self._first_group else self._compare.groups.get(group, self._compare)

    def _available_rules(self) -> str:
        converter = self._converter()
        applies = converter is not None and converter.source.group == self.scope.checkpoint.group
        return converter.rules if converter is not None and applies and converter.rules.strip() else ""

    def _rules(self) -> str:
        return self._available_rules() if self.through_rules else ""

    def _selected(self, frame: pd.DataFrame) -> pd.DataFrame:
        """The search applies to any key; the other filters know only the open checkpoint's."""
        if search := self.scope.filters.get("search"):
            frame = frame[match_keys(frame.index, search.value["text"], search.value["mode"])]
        ignored = "search", *ignored_facets(self.scope)
        if self.scope.active(*ignored) and not self._compared_rules:
            frame = frame[frame.index.isin(self.scope.frame(*ignored).index)]
        return frame

    def _filtered(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, DiffTree]:
        choice = self.scope.active(*ignored_facets(self.scope)), self.status
        if self._tree is None or self._tree[0] != choice:
            frame = self._selected(frame)
            frame = frame[frame["status"] == self.status] if self.status else frame
            self._tree = choice, frame, DiffTree(frame)
        return self._tree[1:]

    def _compared(self, frame: pd.DataFrame, rules: str) -> None:
        self.frame, self._compared_rules, self._tree = frame, rules, None
        differing = frame[frame["status"] != "same"]
        tone = "error" if (frame["relation"] == "non-finite").any() else "info"
        self._badge = (f"{len(differing):,}", tone) if len(differing) else None
        # Through rules the keys are the target's, which the tree does not show.
        groups = {} if rules else differing.groupby("status").groups
        self.scope.set_badges("diff", [Badge(str(status), "info", list(keys)) for status, keys in groups.items()])


def _converted(converter: "Converter", rules: str) -> Checkpoint:
    """Every tensor that the rules yield, mismatched or not: those are what a diff is there to show."""
    from ckpt_widgets.converter import planner_of

    plan = planner_of(converter).plan(rules)
    frame = plan.frame
    usable = ~frame["status"].isin(["error", "collision", "dropped", "missing"]) & (frame["sources"].map(len) > 0)
    rows = np.flatnonzero(usable)
    records = dict(zip(plan.keys(rows), plan.records(rows), strict=True))
    return Checkpoint(Contents({MAIN_GROUP: records}, sidecars=converter.source.contents.sidecars))
