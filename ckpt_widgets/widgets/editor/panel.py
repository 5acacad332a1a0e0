"""The kernel's half of the rule editor."""

import copy
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import traitlets

from ckpt_widgets.assist.editing import listing
from ckpt_widgets.assist.editing.completion import completions
from ckpt_widgets.assist.editing.lookup import find_row
from ckpt_widgets.assist.fixes.generalize import appended
from ckpt_widgets.assist.fixes.remedies import pair_remedies, row_remedies
from ckpt_widgets.converter import Converter, planner_of, watch_rules
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.export import DestinationExistsError, ExportReport
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules.syntax import RuleError, read_rules
from ckpt_widgets.widgets.base import Panel, Scope, answers
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.editor.draft import Draft, RulesFile
from ckpt_widgets.widgets.editor.script import as_python
from ckpt_widgets.widgets.editor.summary import plan_html

_DEFAULT_EXPORT = "converted.safetensors"
_FIRST_ROWS = 40
_MAX_NOTICES = 50


class EditorPanel(Panel):
    """The text travels with the request that repaints the screen, so a keystroke costs one round trip."""

    name, title = "editor", "Map keys"
    rules = traitlets.Unicode()  # as typed, errors and all
    example_inputs: Any = None

    def __init__(
        self, scope: Scope, converter: Converter, rules: str | os.PathLike[str] = "", *, is_lazy: bool = True
    ) -> None:
        super().__init__(scope)
        self.is_lazy = is_lazy
        self._file = RulesFile()
        self._version = 0  # of the text
        self._suggested: dict[str, Any] | None = None
        self._exported: dict[str, Any] | None = None
        self._export_call: tuple[str, dict[str, Any]] = (_DEFAULT_EXPORT, {})
        self._resolved_text: str | None = None
        self._adopt(converter)
        self.rules = self.read(rules) or converter.rules
        self._version = 0

    @property
    def converter(self) -> Converter:
        if self.draft.error:
            message = f"The converter has the last good rules, not those in the editor: {self.draft.error}"
            warnings.warn(message, CheckpointWarning, stacklevel=3)
        return self.draft.converter

    def read(self, rules: str | os.PathLike[str]) -> str:
        """The text of rules given in Python."""
        if isinstance(rules, os.PathLike):
            text = self._file.load(rules)
            self.changed()
            return text
        return rules if rules == self.rules else read_rules(rules)

    def export(self, path: str | os.PathLike[str], **options: Any) -> ExportReport:
        return self._snapshot().export(path, **options)

    def save_rules(self, path: str | os.PathLike[str], *, overwrite: bool) -> Path:
        with self.scope.lock:
            file = self._file.save(self.rules, path, overwrite=overwrite)
            self.changed()
        return file

    def first_screen(self) -> Iterable[Request]:
        return [] if self.is_lazy else [("opening", {})]

    def tab_badge(self) -> tuple[str, str] | None:
        count = self.draft.problem_count()
        return (f"{count:,}", "warning") if count else None

    def summary_html(self) -> str:
        return plan_html(self.rules, self.draft.plan) if self.rules or not self.is_lazy else ""

    def checkpoint_changed(self) -> None:
        planner = planner_of(self.draft.converter)
        self._adopt(Converter(self.scope.checkpoint, planner.target_object))
        self._suggested = self._resolved_text = None
        self.draft.write(self.rules)

    @answers
    def opening(self) -> dict[str, Any]:
        return listing.describe_sides(planner_of(self.draft.converter)) | {"screen": self.screen()}

    @answers
    def screen(
        self,
        typed: str | None = None,
        seen: int = -1,
        preview: str = "",
        wanted: dict[str, Any] | None = None,
        unfolded: Iterable[str] = (),
        start: int = 0,
        stop: int = _FIRST_ROWS,
    ) -> dict[str, Any]:
        """`seen` is the version of the text that the browser last agreed with. Typed text always wins."""
        unseen = self.rules if seen != self._version and typed != self.rules else None
        if typed is not None:
            self.rules = typed
        own, shown = self._plan(), self._plan(preview)
        chosen = listing.Filter(**wanted or {}, selection=self.scope.mask() if self.scope.filters else None)
        total, rows = listing.list_rows(shown, chosen, set(unfolded), start, stop)
        return {
            "version": self._version,
            "text" if typed is None else "displaced": unseen,
            "mistakes": self.draft.mistakes(),
            "matches": list(own.matches.items()),
            "notices": [vars(notice) | {"groups": None} for notice in own.notices[:_MAX_NOTICES]],
            "moreNotices": max(len(own.notices) - _MAX_NOTICES, 0),
            "counts": shown.counts,
            "coverage": shown.coverage,
            "pending": shown.pending,
            "page": {"total": total, "start": start, "rows": rows},
            "unexpected": listing.unmatched_by_prefix(shown, "unexpected", chosen),
            "missing": listing.unmatched_by_prefix(shown, "missing", chosen),
            "file": self._file.path and {"path": self._file.path, "isSaved": self._file.text == self.rules},
        }

    @answers
    def detail(self, key: str, source: str, preview: str = "") -> dict[str, Any] | None:
        plan = self._plan(preview)
        if (found := find_row(plan, key, source)) is None:
            return None
        folded, member = found
        row, lines = plan.row(member), plan.text.split("\n")
        way = [(stop, lines[stop.line - 1].strip() if stop.line > 0 else "") for stop in plan.trace(member)]
        return listing.key_line(folded, row.key, row.sources) | {
            "traceback": row.traceback,
            "way": [listing.stop_line(stop, rule) for stop, rule in way],
            "remedies": [] if preview or self.draft.error else row_remedies(plan, folded, row.key),
            "base": self.rules,
        }

    @answers
    def pair(self, source: str, target: str) -> dict[str, Any]:
        self.draft.require_sound()
        return {"remedies": pair_remedies(self._plan(), source, target), "base": self.rules}

    @answers
    def complete(self, above: str, typed: str) -> dict[str, Any]:
        try:
            plan = planner_of(self.draft.converter).plan(above, wait=False)
        except RuleError:
            plan = self.draft.plan
        return dict(zip(("word", "options"), completions(plan, typed), strict=True))

    @answers
    def suggest(self) -> None:
        from ckpt_widgets.assist.suggest import suggestions

        converter, base = self._snapshot(), self.rules

        def keep(found: list[Any]) -> None:
            self._suggested = {"base": base, "suggestions": [vars(each) | {"text": each.text} for each in found]}

        self.start_job("suggest", lambda _: suggestions(converter, example_inputs=self.example_inputs), then=keep)

    @answers
    def suggested(self) -> dict[str, Any] | None:
        return self._suggested

    @answers
    def alternatives(self, line: int) -> dict[str, Any]:
        from ckpt_widgets.assist.suggest import alternatives

        return {"base": self.rules, "alternatives": alternatives(self._snapshot(), line)}

    @answers
    def save(self, path: str, overwrite: bool = False) -> dict[str, bool]:
        try:
            self.save_rules(_typed_path(path), overwrite=overwrite)
        except DestinationExistsError:
            return {"exists": True}
        return {"exists": False}

    @answers
    def load(self, path: str) -> str:
        """The browser puts the text in, so that undo brings back what was there."""
        return self.read(Path(_typed_path(path)))

    @answers
    def script(self) -> str:
        names = vars(sys.modules["__main__"])
        return as_python(self.draft.converter, self.rules, *self._export_call, names)

    @answers
    def start_export(self, path: str, options: dict[str, Any]) -> None:
        converter, path = self._snapshot(), _typed_path(path)

        def work(progress: Progress) -> dict[str, Any]:
            try:
                report = converter.export(path, progress=progress, **options)
            except DestinationExistsError:
                return {"exists": path}
            return {"report": str(report)}

        self._exported = None
        self._export_call = path, {name: value for name, value in options.items() if name != "overwrite"}
        self.start_job("export", work, then=lambda outcome: setattr(self, "_exported", outcome))
        self.changed()

    @answers
    def exported(self) -> dict[str, Any] | None:
        return self._exported

    @traitlets.observe("rules")
    def _rules_changed(self, _change: object) -> None:
        with self.scope.lock:
            self._version += 1
            self.draft.write(self.rules)
            self.changed()

    def _adopt(self, converter: Converter) -> None:
        self.draft = Draft(converter)
        watch_rules(converter, self._follow_converter)

    def _follow_converter(self) -> None:
        if (text := self.draft.converter.rules) != self.draft.good_text:
            self.rules = text

    def _snapshot(self) -> Converter:
        """The converter as it is now, which typing does not change."""
        with self.scope.lock:
            self.draft.require_sound()
            return copy.copy(self.draft.converter)

    def _plan(self, preview: str = "") -> Plan:
        plan = self.draft.plan
        if preview and not self.draft.error:
            return plan.planner.plan(appended(plan.text, preview), wait=False)
        is_busy = "hooks" in self.jobs and self.jobs["hooks"].state == "running"
        if plan.pending and not is_busy and self._resolved_text != plan.text:
            self._resolved_text = plan.text
            self.start_job("hooks", lambda _: plan.planner.plan(plan.text))
        return plan


def _typed_path(path: str) -> str:
    """A path as it is pasted, which may be in quotes."""
    if path := path.strip().strip("\"'"):
        return path
    raise CheckpointError("Type the name of a file first.")
