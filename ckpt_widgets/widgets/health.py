"""The Health tab: a scan in the background, its findings, and their badges on the tree."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from ckpt_widgets.analysis.findings import ERROR, FINDINGS, findings, scan_readable, summarize_findings
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Panel, Scope, answers, page
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.reading import bytes_to_read, finish_job, ignored_facets, is_quick, reads_unasked

_LABELS = {"nan": "NaN", "inf": "Inf", "zero": "all zero", "float16": "float16 overflow", "unread": "unreadable"}


def _label(finding: object) -> str:
    return _LABELS.get(str(finding), str(finding))


class HealthPanel(Panel):
    name, title = "health", "Health"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self.stats: pd.DataFrame | None = None
        self.findings: pd.DataFrame | None = None
        self._badge: tuple[str, str] | None = None
        if is_quick(self.scope.checkpoint):
            self.scan()

    def finish(self) -> None:
        finish_job(self, "scan", self.scan)

    def tab_badge(self) -> tuple[str, str] | None:
        return self._badge

    def saved_requests(self) -> Iterable[Request]:
        if self.findings is None:
            return []
        return [("summary", {}), ("rows", FIRST_PAGE), ("statistics", {"by": "", "descending": False, **FIRST_PAGE})]

    def summary_html(self) -> str:
        if self.findings is None:
            return ""
        alarms = self.findings.loc[self.findings["alarm"], ["key", "severity", "message"]]
        return table_html(["Tensor", "Severity", "Finding"], alarms.head(20).to_numpy())

    @answers
    def scan(self) -> None:
        checkpoint = self.scope.checkpoint

        def work(progress: Progress) -> tuple[pd.DataFrame, pd.DataFrame]:
            stats = scan_readable(checkpoint, progress=progress)
            # The few tensors that are read again leave the bar full, and can still be cancelled.
            return stats, findings(checkpoint, stats=stats, progress=lambda *_: progress(1, 1))

        self.start_job("scan", work, self._scanned)

    @answers
    def summary(self) -> dict[str, Any]:
        checkpoint = self.scope.checkpoint
        if self.findings is None:
            return {"nbytes": bytes_to_read(checkpoint), "starts_itself": reads_unasked(checkpoint)}
        kinds = [
            {"finding": finding, "label": _label(finding), "count": len(rows), "severity": rows["severity"].iloc[0]}
            for finding, rows in self._selected("finding").groupby("finding", sort=False)
        ]
        tone = self._badge[1] if self._badge else "ok"
        return {"scanned": len(checkpoint), "sentence": summarize_findings(self.findings), "tone": tone, "kinds": kinds}

    @answers
    def rows(self, start: int, stop: int) -> dict[str, Any]:
        found = self._selected()
        if chosen := self.scope.filters.get("finding"):
            found = found[found["finding"] == chosen.value]
        reply = page(found, start, stop)
        return reply | {"rows": _labelled(reply["rows"])}

    @answers
    def statistics(self, by: str, descending: bool, start: int, stop: int) -> dict[str, Any]:
        stats = pd.DataFrame() if self.stats is None else self.stats
        if self.scope.filters:
            stats = stats[stats.index.isin(self.scope.frame(*ignored_facets(self.scope)).index)]
        return page(
            stats.sort_values(by, ascending=not descending, kind="stable") if by in stats else stats, start, stop
        )

    @answers
    def tensor(self, key: str) -> pd.DataFrame:
        found = self._selected(*self.scope.filters)
        return _labelled(found[found["key"] == key])

    @answers
    def pick(self, finding: str) -> None:
        """Filter every view to the tensors with a finding. Picking it again lets go."""
        chosen = self.scope.filters.get("finding")
        if self.findings is None or (chosen and chosen.value == finding):
            self.scope.clear("finding")
        else:
            keys = self.findings["key"][self.findings["finding"] == finding]
            self.scope.select("finding", f"finding: {_label(finding)}", list(keys), finding)

    def _selected(self, *ignoring: str) -> pd.DataFrame:
        if self.findings is None:
            return pd.DataFrame(columns=["key", "finding"])
        ignoring += tuple(ignored_facets(self.scope))
        if not self.scope.active(*ignoring):
            return self.findings
        return self.findings[self.findings["key"].isin(self.scope.frame(*ignoring).index)]

    def _scanned(self, result: tuple[pd.DataFrame, pd.DataFrame]) -> None:
        self.stats, self.findings = result
        alarms = result[1][result[1]["alarm"]]
        groups = dict(list(alarms.groupby("finding")))
        badges = [
            Badge(_label(finding), groups[finding]["severity"].iloc[0], list(groups[finding]["key"]))
            for finding in FINDINGS
            if finding in groups
        ]
        tone = "error" if (alarms["severity"] == ERROR).any() else "warning"
        self._badge = (f"{alarms['key'].nunique():,}", tone) if badges else None
        self.scope.set_badges("health", badges)
        self.scope.clear("finding")


def _labelled(found: pd.DataFrame) -> pd.DataFrame:
    return found.assign(label=found["finding"].map(_label))
