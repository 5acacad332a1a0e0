"""The kernel's half of the rule editor."""

import copy
import os
import sys
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import traitlets

from ckpt_widgets.assist.editing import listing
from ckpt_widgets.assist.editing.completion import completions
from ckpt_widgets.assist.fixes import pair_fixes, row_fixes
from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError, CheckpointWarning
from ckpt_widgets.export import DestinationExistsError, ExportReport
from ckpt_widgets.formats.contents import MAIN_GROUP
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.rules import RuleError, read_rules
from ckpt_widgets.rules.proposal import appended
from ckpt_widgets.verify.frameworks import is_live_model
from ckpt_widgets.widgets.base import Page, Panel, Scope, Tone, answers
from ckpt_widgets.widgets.base.panel import Request
from ckpt_widgets.widgets.base.scope import live_of
from ckpt_widgets.widgets.base.watching import has_new_tensors
from ckpt_widgets.widgets.editor import describing
from ckpt_widgets.widgets.editor.draft import Draft, same_mapping
from ckpt_widgets.widgets.editor.exporting import ExportForm
from ckpt_widgets.widgets.editor.messages import (
    Completions,
    Detail,
    Exported,
    FileState,
    LayerRow,
    Outlook,
    Proposals,
    Screen,
    Side,
    Span,
)
from ckpt_widgets.widgets.editor.proving import Prover
from ckpt_widgets.widgets.editor.rules_file import RulesFile
from ckpt_widgets.widgets.editor.script import as_python

_MAX_NOTICES = 50
_MOST_KEYS_TO_NUMBER_AT_ONCE = 500  # with more, the rows' numbers wait for a pause in the typing
# js/editor/session.ts starts with the same.
_FIRST_LOOK: Outlook = {
    "wanted": {"status": "", "search": "", "line": 0},
    "preview": "",
    "plan": {"toggled": [], "start": 0, "stop": 40},
    "source": {"toggled": [], "start": 0, "stop": 120},
    "target": {"toggled": [], "start": 0, "stop": 120},
}


class EditorPanel(Panel):
    """The text travels with the request that repaints the screen, so a keystroke costs one round trip."""

    name, title = "editor", "Map keys"
    rules = traitlets.Unicode()  # as typed, errors and all

    def __init__(
        self, scope: Scope, converter: Converter, rules: str | os.PathLike[str] = "", *, is_lazy: bool = True
    ) -> None:
        super().__init__(scope)
        self.is_lazy = is_lazy
        self.draft = Draft(converter, self._follow_converter)
        self.prover = Prover(converter, self._open_models_again)
        self._given = converter
        self._id = str(time.time_ns())
        self._file, self._form = RulesFile(), ExportForm()
        self._version = 0  # of the text
        self._sides: tuple[Side, Side | None] | None = None
        self._resolved: Plan | None = None  # the last plan whose hooks were run on values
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
        self._open_models_again()
        report = self._form.export(self._snapshot(), path, options)
        self._form.choose(path, options)
        return report

    def save_rules(self, path: str | os.PathLike[str], *, overwrite: bool) -> Path:
        with self.scope.lock:
            file = self._file.save(self.rules, path, overwrite=overwrite)
            self.changed()
        return file

    def set_target(self, target: Any) -> None:
        with self.scope.lock:
            self._switch_to(self.draft.converter.with_target(target))

    def first_screen(self) -> Iterable[Request]:
        return [] if self.is_lazy else [("screen", {})]

    def tab_badge(self) -> tuple[str, Tone] | None:
        count = self.draft.problem_count()
        return (f"{count:,}", "warning") if count else None

    def summary_html(self) -> str:
        return describing.plan_html(self.rules, self.draft.plan) if self.rules or not self.is_lazy else ""

    def detach(self) -> None:
        self.prover.forget()
        super().detach()

    def checkpoint_changed(self) -> None:
        # What the user gave may say more than its checkpoint does: a live model can be run.
        given, opened = self._given.as_plan(), self.scope.checkpoint
        source: Any = opened
        if opened.group == given.source.group and opened.contents is given.source.contents:
            source = given.source_object
        elif is_live_model(self.scope.live) and opened.group == MAIN_GROUP:
            source = self.scope.live
        self._switch_to(self.draft.converter.with_source(source))

    @answers
    def screen(self, typed: str | None = None, seen: int = -1, outlook: Outlook = _FIRST_LOOK) -> Screen:
        """`seen` is the version of the text that the browser last agreed with. Typed text always wins."""
        if typed is None and not self.draft.error and (ported := self.prover.take_rules(self.draft.plan)):
            self.rules = ported
        unseen = self.rules if seen != self._version and typed != self.rules else None
        if typed is not None:
            self.rules = typed
        own, shown = self._plan(), self._plan(outlook["preview"])
        self._sides = self._sides or describing.sides(own)
        tells_numbers = typed is None or len(own.source) <= _MOST_KEYS_TO_NUMBER_AT_ONCE
        selection = self.scope.mask() if self.scope.filters else None
        wanted = listing.Filter(**outlook["wanted"], selection=selection, tells_numbers=tells_numbers)

        def unmatched(status: str, span: Span) -> Page[listing.UnmatchedLine]:
            total, lines = listing.list_unmatched(
                shown, status, wanted, {*span["toggled"]}, span["start"], span["stop"]
            )
            return Page(total, span["start"], lines)

        span, proven = outlook["plan"], self._proven_keys(shown)
        total, lines = listing.list_rows(shown, wanted, {*span["toggled"]}, span["start"], span["stop"], proven)
        settled = own.settled_by(self._proven_keys(own))
        notices = [each for each in own.notices if each not in settled]
        return Screen(
            editor=self._id,
            version=self._version,
            edition=self.draft.edition,
            text=unseen if typed is None else None,
            displaced=None if typed is None else unseen,
            source=self._sides[0],
            target=self._sides[1],
            mistakes=describing.mistakes(self.draft.error),
            matches=list(own.matches.items()),
            notices=[describing.notice(each) for each in notices[:_MAX_NOTICES]],
            more_notices=max(len(notices) - _MAX_NOTICES, 0),
            guesses=describing.guesses(own, self._proven_keys(own)),
            counts=shown.counts,
            coverage=shown.coverage,
            pending=shown.pending,
            lacks_numbers=not tells_numbers,
            page=Page(total, span["start"], lines),
            unexpected=unmatched("unexpected", outlook["source"]),
            missing=unmatched("missing", outlook["target"]),
            file=FileState(str(self._file.path), self._file.text == self.rules) if self._file.path else None,
            proof=self.prover.proof(shown, is_current=not self.draft.error),
        )

    @answers
    def detail(self, key: str, source: str, preview: str = "") -> Detail | None:
        plan = self._plan(preview)
        if (row := plan.find(key, source)) is None:
            return None
        fixes = [] if preview or self.draft.error else row_fixes(plan, row.folded, row.key)
        line = listing.key_line(row, self._proven_keys(plan))
        return Detail(line, row.traceback, describing.way(plan, row), Proposals(self.rules, fixes))

    @answers
    def pair(self, source: str, target: str, families: bool = False) -> Proposals:
        """With `families`, a folded entry was clicked, so the two keys are only examples of theirs."""
        self.draft.require_sound()
        return Proposals(self.rules, pair_fixes(self._plan(), source, target, families=families))

    @answers
    def complete(self, above: str, typed: str) -> Completions:
        try:
            plan = self.draft.plan.with_rules(above, wait=False)
        except RuleError:
            plan = self.draft.plan
        return Completions(*completions(plan, typed))

    @answers
    def suggest(self) -> None:
        from ckpt_widgets.assist.suggest import suggestions

        plan, base, inputs = self._snapshot().as_plan(), self.rules, self.prover.example_inputs
        self.start_job("suggest", lambda _: Proposals(base, suggestions(plan, example_inputs=inputs)))

    @answers
    def suggested(self) -> Proposals | None:
        return self._result_of("suggest")

    @answers
    def alternatives(self, line: int) -> Proposals:
        from ckpt_widgets.assist.suggest import alternatives

        return Proposals(self.rules, alternatives(self._snapshot().as_plan(), line))

    @answers
    def port(self) -> None:
        self.start_job("proof", self.prover.porting(self._plan_to_run()), self.prover.keep)

    @answers
    def verify(self) -> None:
        self.start_job("proof", self.prover.verifying(self._plan_to_run()), self.prover.keep)

    @answers
    def layers(self, start: int, stop: int) -> Page[LayerRow]:
        return Page.of(LayerRow, self.prover.layers(), start, stop)

    @answers
    def save(self, path: str, overwrite: bool = False) -> bool:
        """False where the file holds something else."""
        try:
            self.save_rules(_typed_path(path), overwrite=overwrite)
        except DestinationExistsError:
            return False
        return True

    @answers
    def load(self, path: str) -> str:
        """The browser puts the text in, so that undo brings back what was there."""
        return self.read(Path(_typed_path(path)))

    @answers
    def disown_file(self) -> None:
        """The text no longer comes from the file, as after undoing a load. Saving there must ask first."""
        self._file.text = None
        self.changed()

    @answers
    def script(self) -> str:
        self.draft.require_sound()
        names = vars(sys.modules["__main__"])
        return as_python(self.draft.converter, self._given, self.rules, self._form.path, self._form.repeating(), names)

    @answers
    def choose_export(self, path: str, options: dict[str, str]) -> None:
        if path.strip():
            self._form.choose(_typed_path(path), options)

    @answers
    def start_export(self, path: str, options: dict[str, str], overwrite: bool = False) -> None:
        self._open_models_again()
        converter, path = self._snapshot(), _typed_path(path)
        self._form.choose(path, options)
        stated = {**options, "overwrite": overwrite}
        self.start_job("export", lambda progress: self._form.run(converter, path, stated, progress))
        self.changed()

    @answers
    def exported(self) -> Exported | None:
        return self._result_of("export")

    @traitlets.observe("rules")
    def _rules_changed(self, _change: object) -> None:
        with self.scope.lock:
            self._version += 1
            self.draft.write(self.rules)
            self.changed()

    def _follow_converter(self, text: str | None) -> None:
        with self.scope.lock:
            if text is not None and text != self.rules:
                self.rules = text
            else:
                self._replan()

    def _switch_to(self, converter: Converter) -> None:
        self.draft.switch_to(converter)
        self._sides = None
        self._replan()

    def _open_models_again(self) -> None:
        with self.scope.lock:
            self.scope.refresh()
            plan = (converter := self.draft.converter).as_plan()
            sides = (plan.source_object, plan.source), (plan.target_object, plan.target)
            if any(live_of(model) is not None and opened and has_new_tensors(model, opened) for model, opened in sides):
                self._switch_to(converter.with_target(plan.target_object).with_source(plan.source_object))
            self.changed()

    def _plan_to_run(self) -> Plan:
        self.draft.require_sound()
        self.prover.forget()
        self._open_models_again()
        return self._snapshot().as_plan()

    def _replan(self) -> None:
        """The same text means something else now."""
        self.cancel_job("suggest")
        self.draft.write(self.rules)
        self.changed()

    def _result_of(self, name: str) -> Any:
        job = self.jobs.get(name)
        return job.result if job and not job.is_cancelled else None

    def _snapshot(self) -> Converter:
        """The converter as it is now, which typing does not change."""
        with self.scope.lock:
            self.draft.require_sound()
            return copy.copy(self.draft.converter)

    def _proven_keys(self, plan: Plan) -> frozenset[str]:
        return frozenset() if self.draft.error else self.prover.proven_keys(plan)

    def _plan(self, preview: str = "") -> Plan:
        plan = self.draft.plan
        if preview and not self.draft.error:
            return plan.with_rules(appended(plan.text, preview), wait=False)
        is_busy = "hooks" in self.jobs and self.jobs["hooks"].state == "running"
        if plan.pending and not is_busy and not (self._resolved and same_mapping(self._resolved, plan)):
            self._resolved = plan
            self.start_job("hooks", lambda _: plan.with_rules(plan.text))
        return plan


def _typed_path(path: str) -> str:
    """A path as it is pasted, which may be in quotes."""
    if path := path.strip().strip("\"'"):
        return path
    raise CheckpointError("Type the name of a file first.")
