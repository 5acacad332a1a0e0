"""Finding the rules that agree, among the other readings of those behind a diverging layer."""

from dataclasses import dataclass

from ckpt_widgets.assist.suggest import alternatives_for_keys
from ckpt_widgets.converter import Converter, with_rules
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.verify.bench import Bench
from ckpt_widgets.verify.trial import Step, Trial

_LAYERS_BEFORE = 4  # q, k, v and one more
_MOST_TRIALS_A_FAULT = 48
_MOST_FAULTS = 8


@dataclass(frozen=True)
class Repair:
    rules: str
    changes: list[str]
    trial: Trial


def suspects(trial: Trial) -> list[Step]:
    """The first diverging layer and, if its input was wrong already, those that ran just before it.

    Swapped keys and values give each projection a right output: the fault first shows in what the next layer is given.
    """
    position = trial.first_divergence
    if position is None:
        return [] if trial.ok else trial.steps[-_LAYERS_BEFORE:]
    step = trial.steps[position]
    if step.input_error is not None and step.input_error <= trial.tolerance:
        return [step]
    return trial.steps[max(position - _LAYERS_BEFORE, 0) : position + 1]


def find_repair(converter: Converter, bench: Bench, trial: Trial) -> Repair | None:
    """Mend one fault after another, for as long as the first divergence moves on."""
    best = Repair(converter.rules, [], trial)
    while not best.trial.ok and len(best.changes) < _MOST_FAULTS:
        if (better := _mend_first(with_rules(converter, best.rules), bench, best)) is None:
            break
        best = better
    return best if best.changes else None


def _mend_first(converter: Converter, bench: Bench, current: Repair) -> Repair | None:
    keys = [
        bench.keys[key] for step in reversed(suspects(current.trial)) for key in step.pair.keys if key in bench.keys
    ]
    # A parameter of the model itself, or of a layer with no counterpart, is in no step.
    compared = {key for step in current.trial.steps for key in step.pair.keys}
    unseen = [key for name, key in bench.keys.items() if name not in compared]
    alternatives = [each for group in (keys, unseen) if group for each in alternatives_for_keys(converter, group)]
    best = current
    for alternative in alternatives[:_MOST_TRIALS_A_FAULT]:
        try:
            trial = bench.try_rules(alternative.text)
        except CheckpointError:
            continue
        if trial.progress > best.trial.progress:
            best = Repair(alternative.text, [*current.changes, alternative.label], trial)
        if trial.ok:
            break
    return None if best is current else best
