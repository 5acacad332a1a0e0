"""Finding rules by running both models, and proving them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckpt_widgets.assist.port.clock import SEARCHED, Clock
from ckpt_widgets.assist.port.matching.causes import Cause
from ckpt_widgets.assist.port.matching.search import Search
from ckpt_widgets.assist.port.matching.ties import with_ties_kept
from ckpt_widgets.assist.port.reading.common_form import prepared
from ckpt_widgets.assist.port.reading.from_recording import tape_of
from ckpt_widgets.assist.port.reading.model import TracedModel
from ckpt_widgets.assist.port.writing.text import rules_from
from ckpt_widgets.assist.suggest import suggested_rules
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.kernels import converted
from ckpt_widgets.core.values import read_array
from ckpt_widgets.model.ties import shared_storage
from ckpt_widgets.plan.plan import Plan
from ckpt_widgets.verify.bench import Bench
from ckpt_widgets.verify.pairing import match_names
from ckpt_widgets.verify.tracing.tape import Tape
from ckpt_widgets.verify.trial import Trial

_MOST_SEARCHES = 4


@dataclass(frozen=True)
class Found:
    plan: Plan
    trial: Trial | None  # None where the rules give the target nothing to run on
    cause: Cause | None = None
    obstacle: str = ""  # what kept the search from its end

    @property
    def error(self) -> float:
        return float("inf") if self.trial is None or self.trial.output_error is None else self.trial.output_error

    @property
    def is_proven(self) -> bool:
        return self.trial is not None and self.trial.ok and not is_incomplete(self.plan)


def is_incomplete(plan: Plan) -> bool:
    """A target that holds the right weights already would agree under any rules."""
    return bool(plan.counts["missing"] and plan.counts["unexpected"])


def find_rules(plan: Plan, bench: Bench, clock: Clock) -> Found:
    """The first rules that are proven, or else those of the search."""
    plan, best = plan.with_rules(""), None
    for found in _searches(plan, bench, clock):
        if found.is_proven:
            return found
        best = found if best is None or found.error < best.error else best
    assert best is not None
    # Names can still serve where the tape cannot be followed.
    if not clock.is_up and not (best.cause and best.cause.is_known):
        named = _tried(plan.with_rules(suggested_rules(plan)), bench, best.obstacle)
        if named.is_proven or named.error < best.error / 2 or best.trial is None:
            return named
    return best


def _searches(plan: Plan, bench: Bench, clock: Clock) -> Iterator[Found]:
    """Again, where the code takes branches that depend on its weights, or where only the example batch agreed."""
    assert plan.target is not None
    inputs, found, texts = (bench.reference.inputs, bench.inputs), None, set()
    for _ in range(_MOST_SEARCHES):
        try:
            with gc_paused():
                tapes = _tapes(plan, bench, inputs, found.plan if found else plan)
                if not found and any(tape.has_decisions for tape in tapes) and (larger := bench.enlarge_batches()):
                    tapes = _tapes(plan, bench, inputs := larger, plan)
                search = Search(TracedModel(tapes[0]), TracedModel(tapes[1]), clock.tick)
                search.run()
                pieces, tie_cause = with_ties_kept(search, shared_storage(plan.target.records))
                text = rules_from(plan, search.state, pieces)
        except Exception as error:  # operators that cannot be traced, or not run again
            yield Found(plan, None, obstacle=f"The models' operators could not be followed ({error!r:.300}).")
            return
        if text in texts:
            return
        texts.add(text)
        has_decisions = search.state.target.has_decisions
        bench.tape = None if has_decisions else search.state.target.tape
        clock.show(SEARCHED)
        obstacle = f"The search was stopped at its time limit of {clock.seconds:g} s." if search.is_cut_short else ""
        found = _tried(plan.with_rules(text), bench, obstacle)
        yield found if found.is_proven else replace(found, cause=search.cause or tie_cause or search.faint_cause())
        batch = bench.batch(found.trial.last_seed) if found.trial and found.trial.last_seed else None
        if clock.is_up or not (batch or has_decisions):
            return
        if batch and found.trial:
            inputs, bench.fitted_seed = batch[:2], found.trial.last_seed


def _tapes(plan: Plan, bench: Bench, inputs: tuple[Any, Any], so_far: Plan) -> tuple[Tape, Tape]:
    assert plan.target is not None
    theirs = {name: key for key, name in bench.source_names.items()}
    ours = {name: key for key, name in match_names(plan.target.records, bench.target_tensors.records).items()}
    if bench.source:
        source = bench.source.trace(inputs[0])
    else:
        stored = {name: plan.source.records[key] for name, key in theirs.items()}
        arrays = {name: converted(read_array(each)) for name, each in stored.items() if is_floating(each.dtype)}
        source = tape_of(bench.reference, arrays)
    with bench.target.holding(bench.weights_of(so_far)):
        target = bench.target.trace(inputs[1])
    return prepared(source, theirs, target), prepared(target, ours, source)


def _tried(plan: Plan, bench: Bench, obstacle: str) -> Found:
    if plan.coverage[0] and not any(plan.counts[fault] for fault in ("error", "collision", "shape_mismatch")):
        return Found(plan, bench.try_plan(plan), obstacle=obstacle)
    return Found(plan, None, obstacle=obstacle)
