"""What is wrong with a checkpoint: in its values, told from their statistics, and between its files."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ckpt_widgets.analysis.findings.duplicates import duplicates
from ckpt_widgets.analysis.findings.finding import ERROR, KINDS, NOTE, SEVERITIES, WARNING, Finding
from ckpt_widgets.analysis.findings.moments import negative_moments, optimizers_beside, with_parameter
from ckpt_widgets.analysis.findings.non_finite import Place, find_places, non_finite
from ckpt_widgets.analysis.findings.scales import check_scales
from ckpt_widgets.analysis.findings.values import constants, float16_overflows, negative_variances
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.scanning.scan import scan_records
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import counted
from ckpt_widgets.model.config import CONFIG_FILE
from ckpt_widgets.model.config_fit.check import config_mismatches
from ckpt_widgets.model.names import roles


@dataclass(frozen=True)
class Examination:
    """The findings, and what they cover."""

    findings: pd.DataFrame
    stats: pd.DataFrame  # of the tensors that were read
    places: dict[tuple[str, str], Place]  # of NaN and infinity, by key and finding
    unjudged: pd.Series  # by key, why its scale was not judged
    parameters: dict[str, str]  # for each entry of an optimizer that was read along, the key of its weight


def findings(
    source: Any,
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
    stats: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """One row per tensor and finding, worst first. Errors and warnings are alarms; notes are normal in sound models.

    `stats` saves the scan where it has been made already.
    """
    return examine(as_checkpoint(source), executor=executor, progress=progress, stats=stats).findings


def examine(
    checkpoint: Checkpoint,
    *,
    executor: Executor | None = None,
    progress: Progress | None = None,
    stats: pd.DataFrame | None = None,
    on_stage: Callable[[str], None] = lambda _: None,
) -> Examination:
    """Some tensors are read again after the scan. `progress` starts anew at each stage, whose name `on_stage` gets."""
    on_stage("Scanning")
    table, stats, unread = _scan(checkpoint, stats, executor, progress)
    # A tied tensor is its first key's twin: only NaN and infinity are worth saying twice.
    distinct = table[table["tied_to"].isna()]
    scales = check_scales(distinct)
    on_stage("Locating NaN and infinity")
    places = find_places(checkpoint.records, table, progress)
    on_stage("Checking for duplicates")
    rows = [
        *non_finite(table, places),
        *negative_variances(distinct),
        *constants(distinct),
        *scales.findings,
        *float16_overflows(distinct),
        *duplicates(checkpoint, distinct, executor, progress),
        *unread,
    ]
    if "parameter" in checkpoint.frame:
        rows = _of_optimizer(checkpoint, table, rows)
    rows += [Finding(CONFIG_FILE, "config", ERROR, each.message) for each in config_mismatches(checkpoint)]
    rows += [Finding(checkpoint.name, "absent", ERROR, gap) for gap in checkpoint.contents.gaps]
    parameters: dict[str, str] = {}
    for optimizer in optimizers_beside(checkpoint):
        on_stage("Scanning the optimizer")
        table, _, unread = _scan(optimizer, None, executor, progress)
        bad = non_finite(table, find_places(optimizer.records, table, progress))
        found = _of_optimizer(optimizer, table, [*bad, *unread])
        rows += [each._replace(key=f"{optimizer.group}/{each.key}") for each in found]
        parameters |= {f"{optimizer.group}/{key}": name for key, name in table["parameter"].items()}
    rows.sort(key=lambda row: SEVERITIES.index(row.severity))
    frame = pd.DataFrame(rows, columns=Finding._fields, dtype=object)
    frame.insert(3, "alarm", frame["severity"] != NOTE)
    return Examination(frame, stats, places, scales.unjudged, parameters)


def summarize_findings(frame: pd.DataFrame) -> str:
    """The alarms in one sentence."""
    alarms = frame[frame["alarm"]]
    clauses = []
    for finding, words in KINDS.items():
        if keys := alarms["key"][alarms["finding"] == finding].tolist():
            clauses.append(
                words.of_one.format(keys[0]) if len(keys) == 1 else words.of_several.format(f"{len(keys):,}")
            )
    if clauses:
        return "; ".join(clauses) + "."
    return f"No alarms, and {counted(len(frame), 'note')}." if len(frame) else "No alarms."


def _scan(
    checkpoint: Checkpoint, stats: pd.DataFrame | None, executor: Executor | None, progress: Progress | None
) -> tuple[pd.DataFrame, pd.DataFrame, list[Finding]]:
    """The frame joined with roles and statistics, the statistics alone, and the tensors that cannot be read."""
    if stats is None:
        stats, unread = scan_records(checkpoint.records, executor=executor, progress=progress)
    else:
        left_out = checkpoint.frame.index.difference(stats.index, sort=False)
        unread = scan_records({key: checkpoint.records[key] for key in left_out}, executor=executor).unread
    table = pd.concat([checkpoint.frame, roles.roles_of(checkpoint.frame)], axis=1).join(stats, how="inner")
    return table, stats, [Finding(key, "unread", WARNING, reason) for key, reason in unread.items()]


def _of_optimizer(optimizer: Checkpoint, table: pd.DataFrame, found: list[Finding]) -> list[Finding]:
    parameters = optimizer.frame["parameter"]
    return [with_parameter(each, parameters[each.key]) for each in [*found, *negative_moments(table)]]
