"""`Converter.verify` and `cw.port`, from the models to the report."""

import math
from dataclasses import replace

import pandas as pd

from ckpt_widgets.assist.port.clock import running_clock
from ckpt_widgets.assist.port.finding import Found, find_rules, is_incomplete
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.verify.bench import DEFAULT_TOLERANCE, Bench, open_bench
from ckpt_widgets.verify.models import Models
from ckpt_widgets.verify.report import Verification
from ckpt_widgets.verify.trial import Trial

_COLUMNS = ["layer", "source", "input_error", "error", "status", "rules"]
_REPAIR_SECONDS = 120
_MOST_LINES_SHOWN = 24


def port_rules(
    plan: Plan, models: Models, time_limit: float | None = 120, progress: Progress | None = None
) -> Verification:
    """The report on the best rules that a search finds, which are its `rules`. The plan's own are not used."""
    with running_clock("Porting", time_limit, progress) as clock, open_bench(plan, models) as bench:
        found = find_rules(plan, bench, clock)
        return _with_cause(_report(found, bench, models), found)


def verify_plan(
    plan: Plan,
    models: Models,
    progress: Progress | None = None,
    *,
    isolate: bool = False,
    tolerance: float | None = None,
    repair: bool = True,
) -> Verification:
    with running_clock("Verifying", _REPAIR_SECONDS, progress) as clock, open_bench(plan, models, tolerance) as bench:
        trial = bench.try_plan(plan, isolate=isolate)
        if trial.output_error is None and all(step.error is None for step in trial.steps):
            raise CheckpointError(
                f"Nothing could be compared: {trial.outputs.obstacle}. No mapped layers are alike in size either, so "
                "check that they are the same architecture, and get the same inputs."
            )
        report = _report(own := Found(plan, trial), bench, models)
        if repair and not report.ok and trial.output_error is not None and plan.target is not None:
            report = _with_repair(report, own, find_rules(plan, bench, clock))
    return report


def _report(found: Found, bench: Bench, models: Models) -> Verification:
    plan, trial, obstacles = found.plan, found.trial, [found.obstacle] if found.obstacle and not found.is_proven else []
    if trial is None:
        verdict = "No weight of the source could be placed in the target. Check that they are the same architecture."
        frame = pd.DataFrame(columns=_COLUMNS)
        return Verification(
            False, None, (), None, None, DEFAULT_TOLERANCE, frame, (*obstacles, verdict), plan.text, models=models
        )
    position, unread = trial.first_divergence, set(bench.unread(trial))
    proven = [key for name, key in trial.keys.items() if found.is_proven and name not in unread]
    return Verification(
        ok=found.is_proven,
        first_divergence=None if position is None else trial.steps[position].layer,
        suspects=tuple(dict.fromkeys(step.layer for step in trial.suspects)),
        proposal=None,
        output_error=trial.output_error,
        tolerance=trial.tolerance,
        frame=_frame(plan, trial),
        notes=(*obstacles, *(_proof(plan, trial, bench) if trial.ok else _failure(trial)), *trial.notes, *bench.notes),
        rules=plan.text,
        proven_keys=frozenset(proven),
        models=models,
    )


def _frame(plan: Plan, trial: Trial) -> pd.DataFrame:
    lines = {key: row.rules for row in plan.folded for key in row.keys()}  # noqa: SIM118
    rows = []
    for step in trial.steps:
        touching = sorted({line for key in step.pair.keys for line in lines.get(trial.keys.get(key, ""), ())})
        rows.append(
            (step.layer, ", ".join(step.pair.sources), step.input_error, step.error, step.status, tuple(touching))
        )
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"input_error": float, "error": float})


def _measure(trial: Trial) -> str:
    return f"relative error {trial.output_error:.1e}, tolerance {trial.tolerance:.0e}"


def _proof(plan: Plan, trial: Trial, bench: Bench) -> list[str]:
    if is_incomplete(plan):
        return [
            f"The outputs agree, but the port is incomplete: {counted(plan.counts['missing'], 'key')} of the target "
            f"kept its own values, while {plan.counts['unexpected']:,} of the source went unused. "
            "Map those, or drop them."
        ]
    outputs, unread = trial.outputs, bench.unread(trial)
    inputs = (
        "the example"
        if trial.batches == 1
        else f"the example and {counted(trial.batches - 1, 'other batch', 'other batches')}"
    )
    named = f" ({listed(outputs.pairs, 4)})" if any(outputs.pairs) else ""
    verdict = f"The port agrees with the source on {inputs}. The outputs{named} have {_measure(trial)}."
    if unread:
        verdict += (
            f" This does not cover {counted(len(unread), 'tensor')} that they do not depend on: {listed(unread)}."
        )
    notes = [verdict]
    for side, paths in (("source", outputs.unpaired_source), ("target", outputs.unpaired_target)):
        if paths:
            notes.append(f"Not compared, since only the {side} gives it: the output {listed(paths, 4)}.")
    return notes


def _failure(trial: Trial) -> list[str]:
    outputs = f"The models' outputs could not be compared: {trial.outputs.obstacle}."
    if trial.batches > 1 and trial.output_error is not None:
        return [f"The models' outputs agree on the example, but not on other inputs like it: {_measure(trial)}."]
    if trial.output_error is not None:
        outputs = f"The models' outputs differ: {_measure(trial)}."
    if trial.first_divergence is None and trial.output_error is None:
        return [outputs]
    if trial.first_divergence is None:
        return [f"{outputs} No mapped layer diverges, so look at the last layers and at code that has no weights."]
    *before, step = trial.suspects
    error = max(step.error or 0, step.input_error or 0) if before else step.error
    notes = [f"First divergence: {step.layer}, against the source's {listed(step.pair.sources)} (error {error:.1e})."]
    if step.input_error is not None and step.input_error <= trial.tolerance:
        notes.append("Its input agrees, so the fault is in its own weights or settings.")
    elif before:
        notes.append(
            "Its input does not agree, so it has another layer's weights, or the fault lies just before it: "
            f"in {listed((each.layer for each in before), 4)}, or in code between the layers."
        )
    return [*notes, outputs]


def _with_cause(report: Verification, found: Found) -> Verification:
    """Where the search met code that differs, that takes the place of a verdict which blames the weights."""
    cause, trial = found.cause, found.trial
    if report.ok or cause is None or trial is None or trial.output_error is None or found.obstacle:
        return report
    layer = cause.layer or report.first_divergence
    if cause.is_known and not is_incomplete(found.plan):
        verdict = f"The weights are right, but the models' code differs at {layer or 'the output'}: {cause.text}."
    else:
        verdict = (
            f"The models agree up to {layer or 'the output'}, where no weights that were tried help: {cause.text}."
        )
    notes = (verdict, f"The models' outputs differ: {_measure(trial)}.", *report.notes[len(_failure(trial)) :])
    return replace(report, first_divergence=layer, suspects=(layer,) if layer else (), cause=cause.text, notes=notes)


def _with_repair(report: Verification, own: Found, found: Found) -> Verification:
    """A proposal is made only if it is proven, or brings the outputs much nearer."""
    if not found.is_proven and math.isclose(found.error, own.error, rel_tol=1e-3):
        return _with_cause(report, replace(own, cause=found.cause, obstacle=found.obstacle))
    if not found.is_proven and not found.error < own.error / 2:
        return replace(report, notes=(*report.notes, found.obstacle)) if found.obstacle else report
    old, new = own.plan.text.splitlines(), found.plan.text.splitlines()
    changed = [f"- {line}" for line in old if line not in new] + [f"+ {line}" for line in new if line not in old]
    outcome = "makes the port agree" if found.is_proven else f"brings the error down to {found.error:.1e}"
    if found.cause and not found.is_proven:
        outcome += f". Then the code differs at {found.cause.layer or 'the output'}: {found.cause.text}"
    heading = f"Another reading of the weights {outcome}. Take it with conv.rules = report.proposal."
    shown = changed if len(changed) <= _MOST_LINES_SHOWN else []
    return replace(report, proposal=found.plan.text, notes=(*report.notes, "\n".join([heading, *shown])))
