"""Which entries of a folder are a run's steps, going by their names."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.formats.files.location import Location
from ckpt_widgets.formats.folders import file_names

_LABELS = {
    "step": re.compile(r"(?i)(?:steps?|iter(?:ation)?s?|updates?|batch|(?<![a-z])ba)[-_=. ]?([0-9]{1,15})"),
    "epoch": re.compile(r"(?i)(?:epochs?|(?<![a-z])ep?)[-_=. ]?([0-9]{1,15})"),
}
_STEP_WORD = r"(?:.*[-_.])?(?:checkpoint|ckpt|chkpt|snapshot)s?|model|weights|net"
_GENERIC_STEP = re.compile(rf"(?i)(?:{_STEP_WORD})[-_=. ]?#|#(?:\.|$)")
_NUMBER = re.compile(r"[0-9]{1,15}")
_METRIC = re.compile(r"(?i)-?[0-9]+\.[0-9]+(e-?[0-9]+)?|(?<![a-z])-?(nan|inf)(?![a-z])")
_VERSION = re.compile(r"-v[0-9]+(?=\.ckpt$)")  # Lightning's mark on a step that is saved again
_THOUSANDS = re.compile(r"(?i)([0-9]{1,9}(?:\.[0-9]{1,3})?)k(?![a-z])")
_ONLY_RANK = re.compile(r"(?i)[-_]rank_?0+(?=\.[a-z]+$)")  # Composer marks its files so, whole as they are
_UNFINISHED = re.compile(r"^(tmp|temp)[-_]|[._-](tmp|temp|part|partial|incomplete)$")
_RUN_FOLDERS = ("checkpoints", "lightning_logs")


@dataclass
class Series:
    """Entries that are named alike but for their numbers."""

    folder: Location
    unit: str  # "step" or "epoch"
    entries: dict[int, Location]  # in numeric order
    is_evident: bool  # whether the names say that these are steps, and not layers or parts
    unfinished: list[Location]
    others: list[Location]  # more weights in the folder, which are not of the series


def find_series(folder: Location) -> Series | None:
    """The longest series in a folder, or else in the place below it where trainers keep theirs."""
    entries = sorted(folder.children(), key=lambda entry: natural_order(entry.name))
    names = {entry.name: entry for entry in entries if not entry.name.startswith((".", "__"))}
    if "model_index.json" in names:  # a pipeline, whose text_encoder_2 is no step
        return None
    unfinished = [entry for name, entry in names.items() if _UNFINISHED.search(name) and _NUMBER.search(name)]
    has_ranks = any(file_names.is_certainly_a_rank(_ONLY_RANK.sub("", name)) for name in names)
    candidates = [entry for entry in names.values() if entry not in unfinished and _may_be_step(entry, has_ranks)]
    if versions := [entry for entry in candidates if re.fullmatch(r"version_[0-9]+", entry.name)]:
        return next(filter(None, map(find_series, reversed(versions))), None)
    alike: dict[str, list[Location]] = defaultdict(list)
    for entry in candidates:
        if _NUMBER.search(plain := _plain(entry.name)):
            alike[_NUMBER.sub("#", plain)].append(entry)
    found = [_series(folder, pattern, members) for pattern, members in alike.items()]
    best = max(found, key=_rank, default=None)
    if best is None or not best.is_evident:
        below = (find_series(names[name]) for name in _RUN_FOLDERS if name in names and names[name].is_folder())
        if nested := next(filter(None, below), None):
            return nested
    if best:
        used = {entry.name for entry in best.entries.values()}
        best.unfinished = unfinished
        best.others = [entry for entry in candidates if entry.name not in used and _shows_weights(entry)]
        best.others += [entry for name, entry in names.items() if "optim" in name.lower() and _is_run_state(name)]
    return best


def _is_run_state(name: str) -> bool:
    return file_names.is_run_state(name) and _is_weights_file(name)


def _may_be_step(entry: Location, has_ranks: bool) -> bool:
    name = entry.name if has_ranks else _ONLY_RANK.sub("", entry.name)
    if file_names.shard_of(name) or file_names.is_certainly_a_rank(name) or file_names.is_run_state(name):
        return False
    return _is_weights_file(name) or entry.is_folder()


def _is_weights_file(name: str) -> bool:
    return file_names.promises_weights(name) or name.endswith(".tar")


def _shows_weights(entry: Location) -> bool:
    if entry.is_folder():
        return bool(_GENERIC_STEP.match(_NUMBER.sub("#", entry.name))) or entry.name.startswith(
            ("final", "best", "last")
        )
    return True


def _plain(name: str) -> str:
    """Without a metric's value, a version mark or the suffix, whose digits count nothing."""
    name = _THOUSANDS.sub(lambda match: str(round(float(match[1]) * 1000)), _VERSION.sub("", name))
    return _METRIC.sub("", name.rpartition(".")[0] if _is_weights_file(name) else name)


def _series(folder: Location, pattern: str, members: list[Location]) -> Series:
    # Of two entries with one number, the one saved again comes last, and wins.
    members = sorted(members, key=lambda entry: natural_order(entry.name.removesuffix(".ckpt")))
    names = [_plain(entry.name) for entry in members]
    columns = [
        (unit, [int(label.findall(name)[-1]) for name in names])
        for unit, label in _LABELS.items()
        if label.search(names[0])
    ]
    is_evident = bool(columns) or bool(_GENERIC_STEP.match(pattern))
    if len(columns) == 2 and _starts_anew(steps := columns[0][1], epochs := columns[1][1]):
        length, first = max(steps) + (min(steps) == 0), min(epochs)
        columns = [("step", [(epoch - first) * length + step for step, epoch in zip(steps, epochs, strict=True)])]
    columns += [("step", list(map(int, column))) for column in zip(*map(_NUMBER.findall, names), strict=True)]
    unit, numbers = max(columns, key=lambda column: len(set(column[1])))
    entries = dict(zip(numbers, members, strict=True))
    return Series(folder, unit, dict(sorted(entries.items())), is_evident, [], [])


def _starts_anew(steps: list[int], epochs: list[int]) -> bool:
    """Whether steps are counted within each epoch, and the epochs alone do not tell the entries apart."""
    pairs = sorted(set(zip(epochs, steps, strict=True)))
    falls = [after[1] < before[1] for before, after in pairwise(pairs) if after[0] != before[0]]
    return len(set(epochs)) < len(pairs) and bool(falls) and all(falls)


def _rank(series: Series) -> tuple[bool, bool, int]:
    name = next(iter(series.entries.values())).name
    is_side_series = file_names.is_training_state(name) or "best" in name.lower()
    return series.is_evident and len(series.entries) > 1, not is_side_series, len(series.entries)
