"""The command that checks a whole training run."""

from argparse import Namespace

from ckpt_widgets.cli.terminal import FOUND, OK, Outcome, table
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.progress import progress_bar
from ckpt_widgets.runs.history import read_history
from ckpt_widgets.runs.steps import Run
from ckpt_widgets.runs.verdict import judge

_SHOWN_ROWS = 20


def timeline(options: Namespace) -> Outcome:
    if getattr(options, "join", None) is not None:
        raise CheckpointError("A timeline cannot join rank pieces. Convert each step with --join first.")
    with progress_bar("reading the steps") as progress:
        history = read_history(Run(options.source, options.group), progress=progress)
    verdict, frame = judge(history), history.frame
    rows = frame if options.all else frame[frame["flag"] != ""]
    shown = rows if options.all else rows.head(_SHOWN_ROWS)
    lines = [*verdict.lines, "", *table(shown)] if len(shown) else [*verdict.lines]
    if len(shown) < len(rows):
        lines.append(f"({len(rows) - len(shown):,} more with --csv or --json)")
    facts: dict[str, object] = {
        "verdict": verdict.lines,
        "first_bad": verdict.first_bad,
        "last_sound": verdict.last_sound,
    }
    facts |= {"steps": [step.number for step in history.steps], "problems": history.skipped}
    return Outcome(lines, facts, rows, OK if verdict.first_bad is None else FOUND)
