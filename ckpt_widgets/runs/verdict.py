"""What happened in a run, in words."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np

from ckpt_widgets.analysis.modules import separator_of
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.runs import flags
from ckpt_widgets.runs.history import History
from ckpt_widgets.runs.measuring import GAP, NORM

_EVENTS = {
    flags.ZERO: "turned all zero",
    flags.JUMP: "jumped",
    flags.HUGE: "had huge values",
    flags.HAS_INF: "had infinite values",
    flags.HAS_NAN: "had NaN",
}
_MOST_EXPERT_STEPS = 3
# Times its lowest value. A loss is noisy, so by itself it must rise far to be worth a word.
_LOSS_RISE, _LOSS_RISE_IN_A_BAD_RUN = 10, 3
_PROGRESS_LOST = 0.5  # or a loss near zero would rise tenfold all the time
_FADED = 0.02  # of a matrix's largest norm so far


@dataclass(frozen=True)
class Verdict:
    tone: Literal["error", "warning", "ok"]
    lines: list[str]  # the most important first
    first_bad: int | None = None  # a step's number, like `last_sound`
    last_sound: int | None = None


def judge(history: History) -> Verdict:
    steps, unit = history.steps, history.unit
    bad, risen = np.flatnonzero(history.is_bad), _risen_losses(history)
    faded = _faded_steps(history)
    first, doubted = int(bad[0]) if len(bad) else len(steps), risen.keys() | faded.keys()
    sound = next((step for step in reversed(steps[:first]) if step.exists and step.number not in doubted), None)
    doubts = [*islice(risen.values(), 1), *islice(faded.values(), 1), *_about_the_keys(history), *history.skipped]
    if not len(bad):
        tone: Literal["warning", "ok"] = "warning" if doubts or len(steps) == 1 else "ok"
        if len(steps) == 1:
            found = (
                f"There is only {unit} {steps[0].number}. It has no NaN or infinity, and nothing to be compared with."
            )
        else:
            span = f"{counted(len(steps), unit)}, from {steps[0].number} to {steps[-1].number}"
            found = f"No NaN, infinity or jump in the tensors of {span}."
        return Verdict(tone, [found, *doubts, *history.notes], last_sound=(sound or steps[-1]).number)

    lines = [f"The first bad {unit} is {steps[first].number}: {_what_happened(history, first)}."]
    if sound:
        lines.append(f"The last sound {unit} to resume from is {sound.number} ({sound.name}).")
    else:
        lines.append(f"No sound {unit} before it is left to resume from.")
    broken = np.flatnonzero((history.flags >= flags.HAS_INF).any(axis=1))
    if len(broken) and broken[0] > first:
        lines.append(f"Then at {unit} {steps[broken[0]].number}, {_what_happened(history, int(broken[0]))}.")
    if bad[-1] < len(steps) - 1:
        lines.append(f"From {unit} {steps[bad[-1] + 1].number} on, nothing is flagged.")
    lines += [*_about_the_experts(history), *doubts, *history.notes]
    return Verdict("error", lines, steps[first].number, sound.number if sound else None)


def worst_first(history: History, position: int, among: np.ndarray) -> np.ndarray:
    """Some parts in the order of their gravity at a step: by flag, then by how far they moved for their size."""
    among = among[~np.isnan(history.figures[position, among, NORM])]
    change = np.nan_to_num(_changes(history, position)[among], nan=0, posinf=0)
    return among[np.lexsort((-change, -history.flags[position, among].astype(int)))]


def _changes(history: History, position: int) -> np.ndarray:
    with np.errstate(all="ignore"):
        return history.figures[position, :, GAP] / history.figures[position - 1, :, NORM]


def _what_happened(history: History, position: int) -> str:
    found = history.flags[position]
    separator = separator_of([part.key for part in history.parts[:100]])
    modules = [part.key.rpartition(separator)[0] or part.key for part in history.parts]
    events: list[str] = []
    named: set[str] = set()
    for code in sorted(set(found[found > 0].tolist()), reverse=True)[:2]:
        parts = worst_first(history, position, np.flatnonzero(found == code)).tolist()
        parts = [part for part in parts if modules[part] not in named]
        if not parts:
            continue
        named.update(modules[part] for part in parts)
        event = f"{listed(dict.fromkeys(modules[part] for part in parts))} {_EVENTS[code]}"
        if code == flags.JUMP and math.isfinite(change := _changes(history, position)[parts[0]]) and change >= 1:
            event += f" ({history.parts[parts[0]].key} moved by {_in_short(change)} times its own size)"
        events.append(event)
    return "; ".join(events) or history.optimizer_faults[position]


def _in_short(number: float) -> str:
    return f"{number:,.0f}" if 100 <= abs(number) < 1e7 else f"{number:.3g}".replace("nan", "NaN")


def _about_the_experts(history: History) -> list[str]:
    """The experts in the order in which they went bad."""
    went_bad: dict[int, int] = {}
    places: dict[int, str] = {}
    for part in np.flatnonzero(history.flags.any(axis=0)):
        expert, position = history.experts[part], int(np.argmax(history.flags[:, part] > 0))
        if expert is not None and position < went_bad.get(expert, len(history.steps)):
            went_bad[expert], places[expert] = position, history.parts[part].key
    lines: list[str] = []
    for position in sorted(set(went_bad.values()))[:_MOST_EXPERT_STEPS]:
        experts = sorted(expert for expert, at in went_bad.items() if at == position)
        who = f"Expert{'s' if len(experts) > 1 else ''} {format_ranges(experts)}"
        when = f"at {history.unit} {history.steps[position].number}"
        where = listed(dict.fromkeys(places[expert] for expert in experts), 1)
        lines.append(f"{who} followed {when}." if lines else f"{who} went bad first, {when}, in {where}.")
    return lines


def _risen_losses(history: History) -> dict[int, str]:
    """A sentence for each step whose loss is far above the lowest before it."""
    values = sorted(history.losses.values.items()) if history.losses else []
    rise = _LOSS_RISE_IN_A_BAD_RUN if history.is_bad.any() else _LOSS_RISE
    risen, lowest = {}, math.inf
    for number, loss in values:
        lowest = min(lowest, loss)
        has_risen = loss > rise * lowest > 0 and loss - lowest > _PROGRESS_LOST * (values[0][1] - lowest)
        if has_risen or not math.isfinite(loss):
            start = f", up from {lowest:.3g}" if math.isfinite(loss) else ""
            risen[number] = f"The recorded loss is {_in_short(loss)} at {history.unit} {number}{start}."
    return risen


def _faded_steps(history: History) -> dict[int, str]:
    """A sentence for each step at which most matrices have all but vanished, which takes no jump."""
    norms = history.figures[:, [len(part.shape) > 1 for part in history.parts], NORM]
    is_faded = (norms < _FADED * np.fmax.accumulate(norms)) & ~history.is_bad[:, None]
    numbers = [history.steps[at].number for at in np.flatnonzero(2 * is_faded.sum(axis=1) > norms.shape[1])]
    words = f"most matrices have shrunk to under {_FADED:.0%} of their earlier size. Check the weight decay."
    return {number: f"At {history.unit} {number}, {words}" for number in numbers}


def _about_the_keys(history: History) -> list[str]:
    """A tensor that comes, goes or changes its shape cannot be checked for a jump."""
    is_present = ~np.isnan(history.figures[..., NORM])
    is_compared = ~np.isnan(history.figures[1:, :, GAP])
    positions, parts = np.nonzero((is_present[1:] | is_present[:-1]) & ~is_compared)
    if not len(parts):
        return []
    keys = dict.fromkeys(history.parts[part].key for part in parts[positions == positions[0]])
    before, after = (history.steps[positions[0] + later].number for later in (0, 1))
    return [
        f"Not compared between {history.unit}s {before} and {after}, for want of a like tensor in both: {listed(keys)}."
    ]
