"""An optimizer's state. Sound weights beside a broken moment are lost at the first step after resuming."""

import re
from collections.abc import Iterator

import pandas as pd

from ckpt_widgets.analysis.findings.finding import ERROR, Finding
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.model.optimizer import UNKNOWN, optimizer_groups

_SUM_OF_SQUARES = re.compile(r"(.*[._/])?(exp_avg_sq(_row|_col)?|square_avg|moment2(_0)?|(row|col)_var)(\..*)?")


def optimizers_beside(checkpoint: Checkpoint) -> list[Checkpoint]:
    """The groups that are scanned along with the model's weights."""
    if checkpoint.records is not checkpoint.contents.weights:
        return []
    return [checkpoint.groups[name] for name in optimizer_groups(checkpoint.contents) if name != checkpoint.group]


def negative_moments(table: pd.DataFrame) -> Iterator[Finding]:
    """`table` is an optimizer's frame, joined with its statistics."""
    for key, least in table["min"][table["min"] < 0].items():
        if _SUM_OF_SQUARES.fullmatch(str(key)):
            message = f"Goes down to {least:.3g}, but it is a mean of squares. Its root is NaN at the next step."
            yield Finding(str(key), "negative", ERROR, message)


def with_parameter(finding: Finding, parameter: str) -> Finding:
    owner = "a parameter that is unknown" if parameter == UNKNOWN else parameter
    return finding._replace(message=f"{finding.message} It is the optimizer's state of {owner}.")
