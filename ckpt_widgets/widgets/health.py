"""The Health tab: a scan in the background, its findings, and their badges on the tree."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypedDict

import pandas as pd

from ckpt_widgets.analysis.findings import Examination, examine, summarize_findings
from ckpt_widgets.analysis.findings.finding import ERROR, KINDS
from ckpt_widgets.analysis.findings.moments import optimizers_beside
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.widgets.base import FIRST_PAGE, Badge, Page, Panel, Scope, Table, Tone, answers
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.static import table_html
from ckpt_widgets.widgets.reading import bytes_to_read, finish_job, is_quick, reads_unasked

Severity = Literal["error", "warning", "note"]


class FindingRow(TypedDict):
    key: str
    label: str
    severity: Severity
    message: str
    opens: str  # the tensor of the open group that it is about; empty if there is none


class StatisticsRow(TypedDict):
    key: str
    nan: int
    inf: int
    zero: int
    min: float
    max: float
    mean: float
    std: float
    norm: float


class UnjudgedRow(TypedDict):
    key: str
    reason: str


@dataclass
class FindingCount:
    finding: str
    label: str
    count: int
    severity: Severity


@dataclass
class Verdict:
    sentence: str
    tone: Tone
    has_alarms: bool
    scanned: int
    moments: int  # the entries of an optimizer that were scanned along
    unjudged: int
    kinds: list[FindingCount]


@dataclass
class HealthSummary:
    nbytes: int
    starts_itself: bool
    stage: str  # of the running scan
    verdict: Verdict | None


class HealthPanel(Panel):
    name, title = "health", "Health"

    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._stage = "Scanning"
        self.checkpoint_changed()

    def checkpoint_changed(self) -> None:
        self._show(None)
        if all(map(is_quick, self._groups())):
            self._start()

    def finish(self) -> None:
        finish_job(self, "scan", self._start)

    def tab_badge(self) -> tuple[str, Tone] | None:
        return self._badge

    def saved_requests(self) -> Iterable[Request]:
        if self.result is None:
            return []
        by_key = {"by": "", "descending": False, **FIRST_PAGE}
        return [("summary", {}), ("rows", FIRST_PAGE), ("statistics", by_key), ("unjudged", FIRST_PAGE)]

    def summary_html(self) -> str:
        if self.result is None:
            return ""
        alarms = self._rows.loc[self._rows["alarm"], ["key", "severity", "message"]]
        return table_html(["Tensor", "Severity", "Finding"], alarms.head(20).to_numpy())

    @answers
    def scan(self) -> None:
        """The last verdict goes at once: it would pass for that of a scan which fails or is cancelled."""
        self.scope.reopen()
        self._show(None)
        self._start()

    @answers
    def summary(self) -> HealthSummary:
        groups, verdict = self._groups(), None
        if result := self.result:
            kinds = [
                FindingCount(str(finding), rows["label"].iloc[0], len(rows), rows["severity"].iloc[0])
                for finding, rows in self._selected(self._rows, "finding").groupby("finding", sort=False)
            ]
            tone = self._badge[1] if self._badge else "ok"
            counts = len(result.stats), len(result.parameters), len(result.unjudged)
            verdict = Verdict(summarize_findings(self._rows), tone, bool(self._badge), *counts, kinds)
            if self.is_outdated:
                verdict.sentence, verdict.tone = "The model has changed since this scan. Scan again.", "warning"
        return HealthSummary(sum(map(bytes_to_read, groups)), all(map(reads_unasked, groups)), self._stage, verdict)

    @answers
    def rows(self, start: int, stop: int) -> Page[FindingRow]:
        if chosen := self.scope.filters.get("finding"):
            found = self._selected(self._rows[self._rows["finding"] == chosen.value], "finding")
        else:
            found = self._selected(self._rows)
        return Page.of(FindingRow, found, start, stop)

    @answers
    def statistics(self, by: str, descending: bool, start: int, stop: int) -> Page[StatisticsRow]:
        stats = self._selected(self.result.stats.reset_index()) if self.result else pd.DataFrame()
        if by in stats:
            stats = stats.sort_values(by, ascending=not descending, kind="stable")
        return Page.of(StatisticsRow, stats, start, stop)

    @answers
    def unjudged(self, start: int, stop: int) -> Page[UnjudgedRow]:
        rows = self._selected(self.result.unjudged.reset_index(name="reason")) if self.result else pd.DataFrame()
        return Page.of(UnjudgedRow, rows, start, stop)

    @answers
    def tensor(self, key: str) -> Table[FindingRow]:
        """For the inspector, which tells of NaN and infinity itself."""
        rows = self._rows[self._rows["opens"] == key]
        return Table(FindingRow, rows[(rows["key"] != key) | ~rows["finding"].isin(["nan", "inf"])])

    @answers
    def pick(self, finding: str) -> None:
        """Filter every view to the tensors with a finding. Picking it again lets go."""
        chosen = self.scope.filters.get("finding")
        if self.result is None or (chosen and chosen.value == finding):
            self.scope.clear("finding")
        else:
            keys = self._rows["opens"][self._rows["finding"] == finding]
            self.scope.select("finding", f"finding: {KINDS[finding].label}", list(keys), finding)

    def _groups(self) -> list[Checkpoint]:
        return [self.scope.checkpoint, *optimizers_beside(self.scope.checkpoint)]

    def _start(self) -> None:
        checkpoint = self.scope.checkpoint

        def on_stage(stage: str) -> None:
            self._stage = stage
            self.changed()

        def work(progress: Progress) -> Examination:
            return examine(checkpoint, progress=progress, on_stage=on_stage)

        self.watch_models(self.scope.origin)
        self.start_job("scan", work, self._show)

    def _selected(self, rows: pd.DataFrame, *ignoring: str) -> pd.DataFrame:
        """A row that is about no tensor of the open group passes every filter."""
        if not self.scope.active(*ignoring):
            return rows
        return rows[~rows["key"].isin(self.scope.checkpoint.frame.index[~self.scope.mask(*ignoring)])]

    def _show(self, result: Examination | None) -> None:
        self.result = result
        self._rows = _finding_rows(result, self.scope)
        alarms = self._rows[self._rows["alarm"]]
        tone: Tone = "error" if (alarms["severity"] == ERROR).any() else "warning"
        self._badge = (f"{alarms['key'].nunique():,}", tone) if len(alarms) else None
        kinds = alarms.groupby("label", sort=False)
        badges = [Badge(str(label), rows["severity"].iloc[0], list(rows["key"])) for label, rows in kinds]
        self.scope.set_badges("health", badges)
        self.scope.clear("finding")


def _finding_rows(result: Examination | None, scope: Scope) -> pd.DataFrame:
    if result is None:
        return pd.DataFrame(columns=["finding", "alarm", *FindingRow.__annotations__]).astype({"alarm": bool})
    found = result.findings
    places = (result.places.get(pair) for pair in zip(found["key"], found["finding"], strict=True))
    messages = zip(found["message"], places, strict=True)
    tensors = (result.parameters.get(key, key) for key in found["key"])
    return found.assign(
        label=[KINDS[finding].label for finding in found["finding"]],
        message=[text.replace(place.short, place.full) if place else text for text, place in messages],
        opens=[key if key in scope.checkpoint else "" for key in tensors],
    )
