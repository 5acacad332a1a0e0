"""`Converter.verify`, from the models to the report."""

import os
from typing import Any

import pandas as pd

from ckpt_widgets.assist.port.repair import Repair, find_repair, suspects
from ckpt_widgets.converter import Converter, plan_of, planner_of
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.verify.bench import Bench
from ckpt_widgets.verify.frameworks import runner_for
from ckpt_widgets.verify.recording import load_recording, portable_inputs, record
from ckpt_widgets.verify.report import Verification
from ckpt_widgets.verify.trial import Trial


def verify(
    converter: Converter,
    source_model: Any,
    target_model: Any,
    example_inputs: Any,
    *,
    target_inputs: Any,
    isolate: bool,
    tolerance: float | None,
    repair: bool,
) -> Verification:
    runner = runner_for(target_model, "The target model")
    is_recorded = isinstance(source_model, str | os.PathLike)
    reference = load_recording(source_model) if is_recorded else record(source_model, example_inputs)
    given = example_inputs if target_inputs is None else target_inputs
    inputs = reference.inputs if given is None else portable_inputs(given)
    bench = Bench(planner_of(converter), reference, runner, inputs, tolerance)
    with runner.widened(inputs):
        trial = bench.try_rules(converter.rules, isolate=isolate)
        if trial.output_error is None and all(step.error is None for step in trial.steps):
            raise CheckpointError(
                "Nothing could be compared: the outputs of the two models differ in size, and so do those of their "
                "mapped layers. Check that they are the same architecture, and get the same inputs."
            )
        frame = _frame(converter, bench, trial)
        mended = None
        if repair and not trial.ok and converter.target is not None:
            mended = find_repair(converter, bench, bench.try_rules(converter.rules) if isolate else trial)
    position, verdict, counts = trial.first_divergence, _verdict(trial), plan_of(converter).counts
    # A target that holds the right weights already would agree under any rules.
    is_unproven = trial.ok and bool(counts["missing"] and counts["unexpected"])
    if is_unproven:
        verdict = [
            f"The mapped layers agree, but the port is incomplete: {counted(counts['missing'], 'key')} of the target "
            f"kept its own values, while {counts['unexpected']:,} of the source went unused. Map those, or drop them."
        ]
    return Verification(
        ok=trial.ok and not is_unproven,
        first_divergence=None if position is None else trial.steps[position].layer,
        suspects=tuple(dict.fromkeys(step.layer for step in suspects(trial))),
        proposal=mended.rules if mended else None,
        output_error=trial.output_error,
        tolerance=trial.tolerance,
        frame=frame,
        notes=(*verdict, *_proposal(converter.rules, mended), *bench.notes),
    )


def _frame(converter: Converter, bench: Bench, trial: Trial) -> pd.DataFrame:
    plan = plan_of(converter).frame
    lines = dict(zip(plan["key"], plan["rules"], strict=True))
    rows = [
        (
            *(step.layer, ", ".join(step.pair.sources), step.input_error, step.error, step.status),
            tuple(sorted({line for key in step.pair.keys for line in lines.get(bench.keys.get(key), ())})),
        )
        for step in trial.steps
    ]
    frame = pd.DataFrame(rows, columns=["layer", "source", "input_error", "error", "status", "rules"])
    return frame.astype({"input_error": float, "error": float})


def _verdict(trial: Trial) -> list[str]:
    outputs = "The models' outputs could not be compared."
    if trial.output_error is not None:
        word = "agree" if trial.output_error <= trial.tolerance else "differ"
        outputs = (
            f"The models' outputs {word}: relative error {trial.output_error:.1e}, tolerance {trial.tolerance:.0e}."
        )
    if trial.ok:
        compared = len({step.layer for step in trial.steps if step.status == "agrees"})
        return [f"The port agrees with the source, in {counted(compared, 'mapped layer')}. {outputs}"]
    if trial.first_divergence is None:
        return [f"{outputs} No mapped layer diverges, so look at the last layers and at code that has no weights."]
    *before, step = suspects(trial)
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


def _proposal(rules: str, mended: Repair | None) -> list[str]:
    if mended is None:
        return []
    old, new = rules.splitlines(), mended.rules.splitlines()
    changed = [f"- {line}" for line in old if line not in new] + [f"+ {line}" for line in new if line not in old]
    position = mended.trial.first_divergence
    reach = "the models' outputs" if position is None else mended.trial.steps[position].layer
    outcome = "makes the port agree" if mended.trial.ok else f"gets further, and next diverges at {reach}"
    heading = f"Another reading {outcome}: {'; '.join(mended.changes)}. Take it with conv.rules = report.proposal."
    return ["\n".join([heading, *changed])]
