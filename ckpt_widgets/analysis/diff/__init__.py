"""What differs between two checkpoints, tensor by tensor."""

from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from ckpt_widgets.analysis.diff.one_sided import masks_of_one_side, stand_ins
from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.gc_pause import gc_paused
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.scanning import comparison as figure
from ckpt_widgets.core.scanning.batches import require_values
from ckpt_widgets.core.scanning.comparison import compare_records
from ckpt_widgets.core.tasks import Progress
from ckpt_widgets.core.wording import counted
from ckpt_widgets.model.quantization.plain import readable

# A verdict is a status, or a relation that makes a difference no change. Rules that fail give the first two.
Verdict = Literal["error", "collision", "changed", "reshaped", "added", "removed", "rounding", "tied", "mask", "same"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
FAILURES = ("error", "collision")
UNCHANGED = ("rounding", "tied", "mask", "same")
_MOST_ROUNDED = 0.5  # of a tensor's norm; a cast that takes more has wiped it out
_VERDICT_WORDS = {
    "error": "not compared because a rule fails",
    "collision": "not compared because the rules give one key to several",
    "rounding": "changed only by rounding",
}
_RELATION_WORDS = {
    "non-finite": "in NaN or infinity",
    "transposed": "only by a transpose",
    "offset": "only by a constant",
    "factor": "only by a factor",
}

_PAIRS = "float4_e2m1fn_x2"  # two values an element, so its shape means something else

_Pair = tuple[TensorRecord, TensorRecord]


def diff(a: Any, b: Any, *, executor: Executor | None = None, progress: Progress | None = None) -> pd.DataFrame:
    """Compare `b` with `a` by value, a block at a time: one row per key, those of `a` first.

    `status` is same, changed, reshaped, added (only in `b`) or removed. `rel_l2` is ‖b − a‖ / ‖a‖. `relation`
    names a simple cause: rounding, offset, factor (both with their `amount`), transposed or non-finite. A tied key
    or an attention mask that one side leaves out is the same, with the relation tied or mask.
    To compare through rules, give `converter.checkpoint()` as one side.
    """
    first, second = as_checkpoint(a), as_checkpoint(b)
    rescaled = _rescaled(first, second, executor)
    left, right = _comparable(first, second, rescaled), _comparable(second, first, rescaled)
    with gc_paused():
        keys = list(left | right)
        tied_in_a, tied_in_b = stand_ins(second, first), stand_ins(first, second)
        left |= {key: left[kept] for key, kept in tied_in_a.items()}
        right |= {key: right[kept] for key, kept in tied_in_b.items()}
        status = np.array([_status(left.get(key), right.get(key)) for key in keys], object)
        compared = status == "same"
        pairs = {key: (left[key], right[key]) for key in np.array(keys, object)[compared]}
    for records in (left, right):
        require_values({key: records[key] for key in pairs}, "compare")
    columns = _measure(list(pairs.values()), executor, progress)
    index = pd.Index(keys, dtype=object, name="key")
    frame = pd.DataFrame(columns, index[compared]).reindex(index)
    status[(frame["differing"] > 0).to_numpy()] = "changed"
    # Where a weight cannot be unpacked, its scales still tell that it has changed, though not by how much.
    opaque = index.isin([key for key in rescaled if left[key] is first.records[key]]) & (status == "same")
    status[opaque] = "changed"
    frame.loc[opaque, ["max_abs", "rel_l2", "cosine", "differing", "norm_diff"]] = np.nan
    frame["relation"], frame["differing"] = frame["relation"].fillna(""), frame["differing"].astype("Int64")
    frame.loc[index.isin([*tied_in_a, *tied_in_b]) & (status == "same"), "relation"] = "tied"
    is_mask = index.isin(masks_of_one_side(first, second) | masks_of_one_side(second, first)) & ~compared
    status[is_mask], frame.loc[is_mask, "relation"] = "same", "mask"
    frame.insert(0, "status", status)
    sides = {"a": _describe(first, left, index), "b": _describe(second, right, index)}
    for name in ("shape", "dtype"):
        for side, described in sides.items():
            frame[f"{name}_{side}"] = pd.Series(described[name], index, object)
    frame.loc[_transposed(frame, left, right, executor, progress), "relation"] = "transposed"
    return frame


def verdicts_of(frame: pd.DataFrame) -> pd.Series:
    return frame["status"].mask(frame["relation"].isin(UNCHANGED), frame["relation"])


def summarize_diff(frame: pd.DataFrame) -> str:
    """The counts of a diff in a few sentences."""
    counts, relations = verdicts_of(frame).value_counts().to_dict(), frame["relation"].value_counts()
    left_out = [
        counted(counts.pop(verdict), noun)
        for verdict, noun in (("tied", "tied key"), ("mask", "mask"))
        if verdict in counts
    ]
    total = sum(counts.values())
    if not total:
        sentences = ["Neither side has a weight." if left_out else "Neither side has a tensor."]
    elif counts.get("same") == total:
        sentences = ["The tensor is the same." if total == 1 else f"All {total:,} tensors are the same."]
    else:
        parts = (f"{counts[each]:,} {_VERDICT_WORDS.get(each, each)}" for each in VERDICTS if each in counts)
        sentences = [f"{counted(total, 'tensor')}: {', '.join(parts)}."]
    if counts.keys() == {"added", "removed"}:
        sentences.append("No key is on both sides: compare through rules that map one side's names onto the other's.")
    causes = [
        f"{counted(relations[name], 'differs', 'differ')} {words}"
        for name, words in _RELATION_WORDS.items()
        if name in relations
    ]
    if causes:
        sentences.append(f"{'; '.join(causes)}.")
    if left_out:
        sentences.append(f"One side leaves out {' and '.join(left_out)}, which is no change.")
    return " ".join(sentences)


def _rescaled(first: Checkpoint, second: Checkpoint, executor: Executor | None) -> set[str]:
    """The weights that both sides quantize by one scheme, but whose scales or other helpers differ."""
    rescaled: set[str] = set()
    owners, pairs = [], []
    for key, weight in first.quantized.items():
        if (other := second.quantized.get(key)) is None or other.scheme != weight.scheme:
            continue
        for role in weight.helpers | other.helpers:
            a, b = first.records.get(weight.helpers.get(role, "")), second.records.get(other.helpers.get(role, ""))
            if a is None or b is None or _status(a, b) != "same":
                rescaled.add(key)
            elif a.blob and b.blob:
                owners.append(key)
                pairs.append((a, b))
    counts = compare_records(pairs, executor, None)[:, figure.DIFFERING]
    return rescaled | {key for key, count in zip(owners, counts, strict=True) if count}


def _comparable(own: Checkpoint, other: Checkpoint, rescaled: set[str]) -> dict[str, TensorRecord]:
    """The records, with a quantized weight in real numbers where the other side does not pack it alike."""
    records = dict(own.records)
    for key, weight in own.quantized.items():
        counterpart = other.quantized.get(key)
        if key in rescaled or (key in other.records and not (counterpart and counterpart.scheme == weight.scheme)):
            # A scheme that we cannot unpack is compared as stored, which its dtype column shows.
            records[key] = readable(key, own.records, own.quantized)
    return records


def _status(a: TensorRecord | None, b: TensorRecord | None) -> str:
    """What the index tells: "same" stands until the values are read."""
    if a is None or b is None:
        return "added" if a is None else "removed"
    return "same" if a.shape == b.shape and (a.dtype == _PAIRS) == (b.dtype == _PAIRS) else "reshaped"


def _describe(checkpoint: Checkpoint, compared: Mapping[str, TensorRecord], keys: pd.Index) -> dict[str, np.ndarray]:
    """One side's shape and dtype for each key, or None where it lacks the key."""
    rows = checkpoint.frame.index.get_indexer(keys)
    columns = {
        name: np.append(checkpoint.frame[name].to_numpy(object), np.array([None])) for name in ("shape", "dtype")
    }
    for key in checkpoint.quantized:
        if compared[key] is not checkpoint.records[key]:
            row = checkpoint.frame.index.get_loc(key)
            columns["shape"][row] = compared[key].shape
            columns["dtype"][row] += ", dequantized"
    return {name: column[rows] for name, column in columns.items()}


@np.errstate(all="ignore")
def _measure(pairs: list[_Pair], executor: Executor | None, progress: Progress | None) -> dict[str, np.ndarray]:
    figures = compare_records(pairs, executor, progress).T
    is_same, is_broken = figures[figure.DIFFERING] == 0, figures[figure.NON_FINITE] > 0
    norm_a, norm_b = figures[figure.NORM_A], figures[figure.NORM_B]
    norm_gap = np.where(is_broken, np.inf, figures[figure.NORM_GAP])
    cosine = np.where((norm_a > 0) & (norm_b > 0) & ~is_broken, figures[figure.COSINE].clip(-1, 1), np.nan)

    offsets, factors = (
        figures[[figure.OFFSET_LOW, figure.OFFSET_HIGH]],
        figures[[figure.FACTOR_LOW, figure.FACTOR_HIGH]],
    )
    sizes = np.array([a.numel for a, _ in pairs], np.int64)
    is_single = sizes == 1  # any change of one value is an offset and a factor
    mostly_moved = figures[figure.DIFFERING] > sizes / 2  # noise below one step of the dtype fits an offset too
    within_rounding = (factors[0] <= 1) & (factors[1] >= 1)
    goes_one_way = (figures[figure.MIN_GAP] >= 0) | (figures[figure.MAX_GAP] <= 0)
    grows_or_shrinks = (figures[figure.GREW] == 0) | (figures[figure.SHRANK] == 0)
    causes = {
        "non-finite": is_broken,
        "rounding": (figures[figure.ROUNDED] > 0) & ~is_same & (norm_gap <= _MOST_ROUNDED * norm_a),
        "": is_same | within_rounding | is_single,
        "offset": _is_bounded(*offsets) & (offsets[0] * offsets[1] > 0) & mostly_moved & goes_one_way,
        "factor": _is_bounded(*factors) & grows_or_shrinks,
    }
    relation = np.select(list(causes.values()), list(causes), "").astype(object)
    amount = np.full(len(pairs), np.nan)
    for name, bounds in (("offset", offsets), ("factor", factors)):
        amount[relation == name] = _roundest(*bounds[:, relation == name])
    return {
        "max_abs": np.where(is_broken, np.inf, figures[figure.MAX_ABS]),
        "rel_l2": np.where(is_same, 0, norm_gap / norm_a),
        "cosine": np.where(is_same, 1, cosine),
        "relation": relation,
        "amount": amount,
        "differing": figures[figure.DIFFERING],
        "norm_a": norm_a,
        "norm_diff": norm_gap,
    }


def _is_bounded(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return (low <= high) & np.isfinite(low) & np.isfinite(high)


def _roundest(lows: np.ndarray, highs: np.ndarray) -> list[float]:
    """In each range, the number with the fewest digits: a factor of 2 rather than 1.99999994."""

    def pick(low: float, high: float) -> float:
        candidates = (0.0, *(float(f"{low / 2 + high / 2:.{digits}e}") for digits in range(17)))
        return next((number for number in candidates if low <= number <= high), low)

    return list(map(pick, lows.tolist(), highs.tolist()))


def _transposed(
    frame: pd.DataFrame,
    left: Mapping[str, TensorRecord],
    right: Mapping[str, TensorRecord],
    executor: Executor | None,
    progress: Progress | None,
) -> list[str]:
    """The keys whose last two axes are swapped. Only reshaped tensors, and those that kept their norm, are read."""
    # For equal norms, rel_l2² = 2 − 2 cosine; a small update satisfies that too, but has a small rel_l2.
    kept_norm = np.isclose(frame["rel_l2"] ** 2, 2 - 2 * frame["cosine"], rtol=0.01) & (frame["rel_l2"] > 0.1)
    pairs = {}
    for key in frame.index[(frame["status"] == "reshaped") | (kept_norm & (frame["relation"] == ""))]:
        a, b, axes = left[key], right[key], range(len(right[key].shape))
        if len(axes) >= 2 and a.blob and b.blob:
            swapped = b.permute([*axes[:-2], axes[-1], axes[-2]])
            if _status(a, swapped) == "same":
                pairs[key] = a, swapped
    # The first row settles most, at little cost.
    for cut in (lambda record: record.narrow(0, 0, 1), lambda record: record):
        found = _measure([(cut(a), cut(b)) for a, b in pairs.values()], executor, progress)
        matches = (found["differing"] == 0) | (found["relation"] == "rounding")
        pairs = {key: pair for (key, pair), match in zip(pairs.items(), matches, strict=True) if match}
    return list(pairs)
