"""All that is known of a run, and reading what has been added to it."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
import pandas as pd

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.names.roles import BUFFER, roles_of
from ckpt_widgets.model.templates import split_expert
from ckpt_widgets.runs.flags import FLAGS, HAS_INF, flag_parts
from ckpt_widgets.runs.losses import Losses, read_losses
from ckpt_widgets.runs.measuring import GAP, INF, NAN, NORM, Part, UnreadableStepError, measure
from ckpt_widgets.runs.moments import Faults, other_networks, read_back
from ckpt_widgets.runs.steps import Run, Step, skipping


@dataclass(frozen=True)
class Sums:
    """The figures of groups of parts, each as an array [step, group]. NaN where a step has none of a group."""

    nan: np.ndarray
    inf: np.ndarray
    norm: np.ndarray
    change: np.ndarray
    flag: np.ndarray


@dataclass(frozen=True, eq=False)
class History:
    steps: list[Step]
    unit: str
    parts: list[Part]
    figures: np.ndarray  # [step, part, figure], as `measure` gives them
    losses: Losses | None
    skipped: list[str]
    notes: list[str]
    optimizer_faults: Faults = field(default_factory=dict)

    @cached_property
    def is_bad(self) -> np.ndarray:
        """For each step."""
        is_bad = np.array(self.flags.any(axis=1))
        is_bad[[position for position, fault in self.optimizer_faults.items() if fault]] = True
        return is_bad

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of elements in each part."""
        shares = pd.Series([(part.key, part.shape) for part in self.parts], dtype=object).factorize()[0]
        return np.array([prod(part.shape) for part in self.parts]) / np.bincount(shares)[shares]

    @cached_property
    def experts(self) -> list[int | None]:
        """Each part's expert, whether it is a share of a stack or has a numbered key."""
        return [split_expert(part.key)[1] if part.expert is None else part.expert for part in self.parts]

    @cached_property
    def flags(self) -> np.ndarray:
        role: dict[str, str] = {}
        keys = {part.key for part in self.parts}
        for step in self.steps:
            if len(role) < len(keys) and any(key not in role for key in step.checkpoint):
                role |= roles_of(step.checkpoint.frame)["role"].to_dict()
        roles = np.array([role.get(part.key, BUFFER) for part in self.parts], object)
        return flag_parts(self.parts, self.figures, self.sizes, roles, [step.number for step in self.steps])

    @property
    def frame(self) -> pd.DataFrame:
        codes, keys = pd.factorize(np.array([part.key for part in self.parts], object))
        sums = self.sum_by(codes)
        rows, columns = present = np.nonzero(~np.isnan(sums.nan))
        return pd.DataFrame(
            {
                "step": np.array([step.number for step in self.steps], np.int64)[rows],
                "key": pd.Series(keys[columns], dtype=object),
                "nan": sums.nan[present].astype(np.int64),
                "inf": sums.inf[present].astype(np.int64),
                "norm": sums.norm[present],
                "change": sums.change[present],
                "flag": pd.Series(np.array(FLAGS, object)[sums.flag[present]], dtype=object),
            }
        )

    def sum_by(self, groups: np.ndarray) -> Sums:
        """`groups` has a number from 0 up for each part, or -1 to leave it out."""
        order = np.argsort(groups, kind="stable")[np.count_nonzero(groups < 0) :]
        starts = np.flatnonzero(np.diff(groups[order], prepend=-1))
        figures, flags = self.figures[:, order], self.flags[:, order]

        def total(values: np.ndarray, combine: np.ufunc) -> np.ndarray:
            is_known = ~np.isnan(values)
            sums = combine.reduceat(np.where(is_known, values, 0), starts, axis=1)
            return np.where(np.logical_or.reduceat(is_known, starts, axis=1), sums, np.nan)

        flag = np.maximum.reduceat(flags, starts, axis=1)
        gap = total(figures[..., GAP], np.hypot)
        before = np.where(np.isnan(figures[..., GAP]), np.nan, np.roll(figures[..., NORM], 1, axis=0))
        with np.errstate(all="ignore"):
            change = np.where(gap == 0, 0, gap / total(before, np.hypot))
        # A distance to NaN or from it is no number, however little the other values have moved.
        is_broken = flag >= HAS_INF
        change[is_broken] = change[1:][is_broken[:-1]] = np.nan
        counts = total(figures[..., NAN], np.add), total(figures[..., INF], np.add)
        return Sums(*counts, total(figures[..., NORM], np.hypot), change, flag)


def read_history(
    run: Run, last: History | None = None, *, executor: Executor | None = None, progress: Progress | None = None
) -> History:
    """With the `last` history of this run, it reads only the new steps, and the one before them to compare with.

    Steps that the trainer has deleted since stay in the history.
    """
    known = last.steps if last else []
    opened = run.open()
    numbers = {step.number for step in opened.steps}
    gone = [step for step in known if step.number not in numbers and not step.exists]
    steps = sorted([*gone, *opened.steps], key=lambda step: step.number)
    while True:
        kept = next((at for at, step in enumerate(steps) if at >= len(known) or step is not known[at]), len(steps))
        steps[kept:] = [step for step in steps[kept:] if step not in gone]
        first = kept - 1 if 0 < kept < len(steps) and steps[kept - 1] not in gone else kept
        if not steps:
            raise CheckpointError(f"{run.name} has no step that can be read. {opened.skipped[-1]}")
        try:
            parts, figures = measure([step.checkpoint for step in steps[first:]], executor, progress)
            break
        except UnreadableStepError as error:  # deleted or written again while it was read
            cause, position = error.args
            gone.append(steps[first + position])
            if first + position >= kept:
                opened.skipped.append(skipping(gone[-1].name, cause))
    figures = figures[kept - first :]
    if last:
        parts, figures = _joined(last.parts, last.figures[:kept], parts, figures)
    opened.steps = steps
    if others := other_networks(steps[-1].checkpoint):
        opened.notes.append(
            f"Checked for NaN only, and not for jumps: {listed(others)}. Follow one of those with group=."
        )
    history = History(steps, opened.unit, parts, figures, read_losses(opened), opened.skipped, opened.notes)
    sound = next(iter(np.flatnonzero(history.flags.any(axis=1))), len(steps))
    read = {position: fault for position, fault in last.optimizer_faults.items() if position < kept} if last else {}
    history.optimizer_faults.update(read_back(steps[:sound], read, executor))
    return history


def _joined(
    old_parts: list[Part], old: np.ndarray, new_parts: list[Part], new: np.ndarray
) -> tuple[list[Part], np.ndarray]:
    places = {part: place for place, part in enumerate(dict.fromkeys([*old_parts, *new_parts]))}
    figures = np.full((len(old) + len(new), len(places), old.shape[2]), np.nan)
    figures[: len(old), : len(old_parts)] = old
    figures[len(old) :, [places[part] for part in new_parts]] = new
    return list(places), figures
