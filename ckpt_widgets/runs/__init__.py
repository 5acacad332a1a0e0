"""A training run, step by step: how far each tensor moved, and where it went wrong."""

import warnings
from concurrent.futures import Executor
from typing import Any

import pandas as pd

from ckpt_widgets.core.errors import CheckpointWarning
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.runs.history import read_history
from ckpt_widgets.runs.steps import Run
from ckpt_widgets.runs.verdict import judge


def timeline(run: Any, *, executor: Executor | None = None) -> pd.DataFrame:
    """A row for each step and key: step, key, nan, inf, norm, change, and a `flag` that is empty if it is sound.

    `run` is a folder of steps, or a list of sources, which are steps 0, 1 and so on. `change` is the distance from
    the step before, as a share of that step's norm. `frame.attrs["verdict"]` has the findings in words. A step that
    cannot be read is skipped with a warning.
    """
    with progress_bar("reading the steps") as progress:
        history = read_history(Run(run), executor=executor, progress=progress)
    for problem in history.skipped:
        warnings.warn(problem, CheckpointWarning, stacklevel=2)
    frame = history.frame
    frame.attrs["verdict"] = judge(history).lines
    return frame
