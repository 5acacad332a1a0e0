"""What is wrong with a checkpoint's values, told from their statistics."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np
import pandas as pd

from ckpt_widgets.analysis import roles
from ckpt_widgets.analysis.duplicates import find_duplicates
from ckpt_widgets.analysis.siblings import scale_outliers
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.scan import stats_frame
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import counted
from ckpt_widgets.formats.files.derived_blobs import UnreadableBlob
from ckpt_widgets.model.kinds import EMBEDDING

ERROR, WARNING, NOTE = SEVERITIES = ("error", "warning", "note")
# Each finding, and what is said of one tensor and of several that have it.
FINDINGS = {
    "nan": ("holds NaN", "hold NaN"),
    "inf": ("holds infinity", "hold infinity"),
    "zero": ("is all zero", "are all zero"),
    "constant": ("is constant", "are constant"),
    "scale": ("is far off the scale of its siblings", "are far off the scale of their siblings"),
    "float16": ("would overflow float16", "would overflow float16"),
    "duplicate": ("duplicates another", "duplicate another"),
    "unread": ("cannot be read", "cannot be read"),
}
_FLOAT16_OVERFLOW = 65520  # the least magnitude that rounds to infinity
_FEWEST_TO_DUPLICATE = 8  # fewer values than this agree by chance
_MOST_SLICED, _MOST_SLICES, _MOST_SLICED_BYTES = 100, 2**16, 2**30  # read again to say where the NaNs are
_LEARNT = [roles.MATRIX, roles.UPDATE, roles.GAIN, roles.BIAS, roles.VECTOR]

_Finding = tuple[str, str, str, str]  # key, finding, severity, message


def scan_readable(
    checkpoint: Checkpoint, *, executor: Executor | None = None, progress: Progress | None = None
) -> pd.DataFrame:
    """The statistics of the tensors that can be read."""
    left_out = _unreadable(checkpoint)
    records = {key: record for key, record in checkpoint.records.items() if key not in left_out}
    return stats_frame(records, executor=executor, progress=progress)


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
    checkpoint = as_checkpoint(source)
    stats = scan_readable(checkpoint, executor=executor, progress=progress) if stats is None else stats
    table = pd.concat([checkpoint.frame, roles.roles_of(checkpoint)], axis=1).join(stats, how="inner")
    # A tied tensor is its first key's twin: only NaN and infinity are worth saying twice.
    distinct = table[table["tied_to"].isna()]
    rows = [
        *_non_finite(checkpoint, table, executor, progress),
        *_constants(distinct),
        *_scales(distinct),
        *_float16_overflows(distinct),
        *_duplicates(checkpoint, distinct, executor, progress),
        *((key, "unread", WARNING, reason) for key, reason in _unreadable(checkpoint).items()),
    ]
    rows.sort(key=lambda row: SEVERITIES.index(row[2]))
    frame = pd.DataFrame(rows, columns=["key", "finding", "severity", "message"], dtype=object)
    frame.insert(3, "alarm", frame["severity"] != NOTE)
    return frame


def summarize_findings(frame: pd.DataFrame) -> str:
    """The alarms in one sentence."""
    alarms = frame[frame["alarm"]]
    clauses = []
    for finding, (of_one, of_several) in FINDINGS.items():
        if keys := alarms["key"][alarms["finding"] == finding].tolist():
            clauses.append(f"{keys[0]} {of_one}" if len(keys) == 1 else f"{len(keys):,} tensors {of_several}")
    if clauses:
        return "; ".join(clauses) + "."
    return f"No alarms, and {counted(len(frame), 'note')}." if len(frame) else "No alarms."


def _unreadable(checkpoint: Checkpoint) -> dict[str, str]:
    """Why each such tensor cannot be read."""
    return {
        key: getattr(record.blob, "reason", "Has no values: it is on the meta device, or was saved from there.")
        for key, record in checkpoint.records.items()
        if (record.blob is None or isinstance(record.blob, UnreadableBlob)) and record.numel
    }


def _non_finite(
    checkpoint: Checkpoint, table: pd.DataFrame, executor: Executor | None, progress: Progress | None
) -> Iterator[_Finding]:
    table = table[table["nan"] + table["inf"] > 0]
    is_partly = (table["nan"] < table["numel"]) & (table["inf"] < table["numel"]) & (table["role"] != roles.SENTINEL)
    by_slice = _scan_slices(checkpoint, table.index[is_partly], executor, progress)
    for finding, word in (("nan", "NaN"), ("inf", "infinite")):
        for key, count, numel, role in table.loc[table[finding] > 0, [finding, "numel", "role"]].itertuples():
            verb = "is" if count == 1 else "are"
            fact = f"Every value is {word}" if count == numel else f"{count:,} of {numel:,} values {verb} {word}"
            if finding == "inf" and role == roles.SENTINEL:
                yield key, finding, NOTE, f"{fact}, as is usual in a mask or an observer."
                continue
            places = np.flatnonzero(by_slice[key][finding]).tolist() if key in by_slice else []
            if places and len(places) < len(by_slice[key]) and (ranges := format_ranges(places)).count(",") < 8:
                fact += f", at {'index' if len(places) == 1 else 'indices'} {ranges} of the first axis"
            yield key, finding, ERROR, f"{fact}."


def _scan_slices(
    checkpoint: Checkpoint, keys: Iterable[str], executor: Executor | None, progress: Progress | None
) -> dict[str, pd.DataFrame]:
    """The statistics of each index of the first axis (an expert, a row), for as many tensors as is cheap."""
    found: dict[str, pd.DataFrame] = {}
    slices_left, bytes_left = _MOST_SLICES, _MOST_SLICED_BYTES
    for key in keys:
        record = checkpoint.records[key]
        is_cheap = record.is_contiguous and record.blob and record.blob.is_seekable and record.nbytes <= bytes_left
        if len(record.shape) >= 2 and record.shape[0] <= slices_left and is_cheap and len(found) < _MOST_SLICED:
            slices = {str(index): record.select(0, index) for index in range(record.shape[0])}
            found[key] = stats_frame(slices, executor=executor, progress=progress)
            slices_left, bytes_left = slices_left - len(slices), bytes_left - record.nbytes
    return found


def _constants(table: pd.DataFrame) -> Iterator[_Finding]:
    table = table[table["role"].isin([*_LEARNT, roles.SCALES]) & (table["numel"] > 1)]
    # Complex values of one magnitude need not be equal.
    is_constant = (table["min"] == table["max"]) & (table["nan"] + table["inf"] == 0)
    is_constant &= (table["max"] == 0) | ~table["dtype"].isin(["complex32", "complex64", "complex128"])
    # Layers that all hold the same constant were initialized so; a few among trained ones were not.
    siblings = table["numel"].groupby(table["template"]).transform("size")
    alike = is_constant.groupby([table["template"], table["max"]], dropna=False).transform("sum")
    is_usual = is_constant.groupby([table["role"], table["max"]], dropna=False).transform("sum") > 1
    is_usual = is_usual.where(siblings == 1, alike == siblings)
    untrained = is_constant[table["role"] == roles.UPDATE].all()
    found = table.assign(is_usual=is_usual, has_siblings=siblings > 1)[is_constant]
    for key, role, value, usual, has_siblings in found[["role", "max", "is_usual", "has_siblings"]].itertuples():
        finding, fact = ("zero", "Every value is zero") if value == 0 else ("constant", f"Every value is {value:.6g}")
        stands_out = has_siblings and not usual
        if role == roles.UPDATE and value == 0 and untrained:
            yield key, finding, NOTE, f"{fact}: the adapter is untrained."
        elif role in (roles.MATRIX, roles.UPDATE) or (role == roles.SCALES and value == 0):
            yield key, finding, WARNING, f"{fact}."
        elif role == roles.GAIN and value == 0 and usual:
            yield key, finding, NOTE, f"{fact}, as in other layers: they start at zero, or add 1 to their gain."
        elif role == roles.GAIN and (value == 0 or (value != 1 and stands_out)):
            yield key, finding, WARNING, f"{fact}, unlike the gains of other layers."
        elif stands_out and role != roles.SCALES:
            yield key, finding, NOTE, f"{fact}, unlike in sibling layers: it may not have been trained."


def _scales(table: pd.DataFrame) -> Iterator[_Finding]:
    for key, rms, ratio, siblings in scale_outliers(table).itertuples():
        times = max(ratio, 1 / ratio) if ratio else np.inf
        size = f"{times:,.0f}" if times < 1e6 else f"{times:.1e}"
        message = (
            f"Its root mean square, {rms:.3g}, is {size}× {'larger' if ratio > 1 else 'smaller'} "
            f"than that of the same weight in {counted(int(siblings), 'other layer')}."
        )
        yield key, "scale", WARNING, message


def _float16_overflows(table: pd.DataFrame) -> Iterator[_Finding]:
    largest = np.maximum(-table["min"], table["max"])
    found = table.assign(largest=largest)[(largest >= _FLOAT16_OVERFLOW) & (table["role"] != roles.SENTINEL)]
    for key, dtype, role, value, scheme in found[["dtype", "role", "largest", "quantization"]].itertuples():
        if not dtype.startswith(("int", "uint")) and scheme is None:
            message = f"Reaches a magnitude of {value:.3g}, which becomes infinity in float16 (at most 65,504)."
            yield key, "float16", WARNING if role in _LEARNT else NOTE, message


def _duplicates(
    checkpoint: Checkpoint, table: pd.DataFrame, executor: Executor | None, progress: Progress | None
) -> Iterator[_Finding]:
    table = table[
        table["role"].isin(_LEARNT) & (table["min"] < table["max"]) & (table["numel"] >= _FEWEST_TO_DUPLICATE)
    ]
    role_of, kind_of = table["role"], table["kind"]
    for first, *copies in find_duplicates(checkpoint, table, executor, progress):
        has_embedding = any(kind_of[key] == EMBEDDING for key in (first, *copies))
        for key in copies:
            severity, cause = NOTE, ""
            if has_embedding:
                cause = ", as when tied weights are saved apart"
            elif _is_same_place(first, key):
                cause = ", as in a copy of the model"
            elif role_of[key] in (roles.MATRIX, roles.UPDATE):
                severity = WARNING
            others = f" {len(copies):,} tensors repeat it." if len(copies) > 1 else ""
            yield key, "duplicate", severity, f"Has the same bits as {first}{cause}.{others}"


def _is_same_place(first: str, second: str) -> bool:
    """Whether the keys name one weight in two models, as `teacher.blocks.0.w` and `student.blocks.0.w` do."""
    (model, _, inside), (other_model, _, other_inside) = first.partition("."), second.partition(".")
    is_numbered = model.rstrip("0123456789") == other_model.rstrip("0123456789")
    is_renamed = inside == other_inside and "." in inside and not is_numbered
    return is_renamed or first == other_inside or second == inside
