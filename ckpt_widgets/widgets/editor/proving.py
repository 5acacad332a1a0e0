"""Port and Verify: runs of two live models, and the plan that the last run speaks for."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from ckpt_widgets.converter import Converter
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.verify.frameworks import is_live_model
from ckpt_widgets.widgets.base.options import name_controls
from ckpt_widgets.widgets.base.watching import Watch, stamp_of_code, stamp_of_weights
from ckpt_widgets.widgets.editor.draft import same_mapping
from ckpt_widgets.widgets.editor.messages import Proof

if TYPE_CHECKING:
    from ckpt_widgets.assist.port import Models
    from ckpt_widgets.verify.report import Verification


class Run(NamedTuple):
    plan: Plan  # that the report is about
    report: "Verification"
    ported_from: Plan | None = None  # the plan on screen when Port was pressed


class Prover:
    """`on_change` is called when a cell changes a model that the last run was about."""

    def __init__(self, converter: Converter, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._watch: Watch | None = None
        self.example_inputs: Any = None
        self._options: dict[str, Any] = {}
        self._run: Run | None = None
        self._is_new = self._was_shown = False  # of the last run
        if (report := getattr(converter, "verification", None)) is not None and (models := report.models):
            self.example_inputs = models.example_inputs
            self._options = {"target_inputs": models.target_inputs, "outputs": models.outputs}
            # A report names its text and its models, but no hooks, so it vouches for none.
            plan = converter.as_plan().without_hooks()
            if models.source_model is plan.source_object and models.target_model is plan.target_object:
                self.keep(Run(plan.deferred(report.rules), report))

    def verifying(self, plan: Plan) -> Callable[[Progress], Run]:
        from ckpt_widgets.assist.port import verify_plan

        models = self._models(plan)
        return _undisturbed(plan, lambda progress: Run(plan, verify_plan(plan, models, progress=progress)))

    def porting(self, plan: Plan) -> Callable[[Progress], Run]:
        from ckpt_widgets.assist.port import port_rules

        models = self._models(plan)

        def work(progress: Progress) -> Run:
            report = port_rules(plan, models, progress=progress)
            return Run(plan.deferred(report.rules), report, plan)

        return _undisturbed(plan, work)

    def keep(self, run: Run) -> None:
        self.forget()
        self._watch = Watch(partial(_stamp_of_models, run.plan), self._on_change)
        self._run, self._is_new, self._was_shown = run, True, False

    def forget(self) -> None:
        """The last verdict goes when a run starts: it would pass for that of one which fails or is cancelled."""
        if self._watch:
            self._watch.stop()
        self._run = self._watch = None

    @property
    def is_outdated(self) -> bool:
        return bool(self._watch and self._watch.has_changed)

    def take_rules(self, current: Plan) -> str | None:
        """A port's rules, once. They replace nothing that was typed since, and only if proven what was typed before."""
        run, is_new, self._is_new = self._run, self._is_new, False
        if not (is_new and run and run.ported_from and same_mapping(run.ported_from, current)):
            return None
        return run.plan.text if run.report.ok or not current.text.strip() else None

    def proven_keys(self, plan: Plan) -> frozenset[str]:
        run = None if self.is_outdated else self._run
        return run.report.proven_keys if run and run.report.ok and same_mapping(run.plan, plan) else frozenset()

    def proof(self, plan: Plan, *, is_current: bool) -> Proof:
        """`is_current` is False where `plan` is only the last good one."""
        can_run = self._can_run(plan)
        if self._run is None:
            return Proof("none", can_run)
        if self.is_outdated:
            return Proof("outdated", can_run)
        report = self._run.report
        notes = list(map(name_controls, report.notes))
        if is_current and same_mapping(self._run.plan, plan):
            self._was_shown = True
            if report.ok:
                return Proof("proven", can_run, notes, proven=len(report.proven_keys))
            first = int((report.frame["status"] == "diverges").to_numpy().argmax()) if len(report.frame) else 0
            return Proof("failed", can_run, notes, report.proposal or "", first_divergence=first)
        if self._run.ported_from and not self._was_shown:
            return Proof("offered", can_run, notes, offer=report.rules)
        return Proof("stale", can_run)

    def layers(self) -> pd.DataFrame:
        return self._run.report.frame if self._run else pd.DataFrame()

    def _can_run(self, plan: Plan) -> bool:
        return (
            self.example_inputs is not None and is_live_model(plan.source_object) and is_live_model(plan.target_object)
        )

    def _models(self, plan: Plan) -> "Models":
        from ckpt_widgets.assist.port import Models

        if not self._can_run(plan):
            raise CheckpointError("A proof needs two live models and example_inputs. Give them to the editor.")
        return Models(plan.source_object, plan.target_object, self.example_inputs, **self._options)


def _undisturbed(plan: Plan, work: Callable[[Progress], Run]) -> Callable[[Progress], Run]:
    """Cells run while the work does, and may train the source."""
    before = stamp_of_weights(plan.source_object)

    def checked(progress: Progress) -> Run:
        run = work(progress)
        if stamp_of_weights(plan.source_object) != before:
            raise CheckpointError("The source model's weights changed during the run, so it proves nothing. Run again.")
        return run

    return checked


def _stamp_of_models(plan: Plan) -> object:
    """The target's own values count only where no rule fills them, so loading the port into it changes nothing."""
    source, target = plan.source_object, plan.target_object
    unfilled = {key for row in plan.folded if row.status == "missing" for key in row.keys()}  # noqa: SIM118
    code = [stamp_of_code(model) for model in (source, target) if is_live_model(model)]
    return code, stamp_of_weights(source), stamp_of_weights(target, only=unfilled)
