"""Choosing what a folder opens on, where it holds more than one set of weights, and saying what was passed over."""

from dataclasses import dataclass

from ckpt_widgets.core.dtypes import ITEMSIZE
from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.core.keys import natural_order
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import open_values, read_array, split_rows
from ckpt_widgets.core.wording import counted, listed
from ckpt_widgets.formats.contents import Contents, Tensors
from ckpt_widgets.formats.folders import file_names
from ckpt_widgets.formats.folders.shards import combine
from ckpt_widgets.formats.table import FILE_FORMATS

_SAMPLED_TENSORS = 1000
_SAMPLE_BYTES = 1024
_MIXABLE_FORMATS = {"safetensors", "torch", "torch legacy"}


@dataclass
class Candidate:
    """A file, or a set of shards, that could be the folder's weights."""

    name: str
    contents: Contents
    is_indexed: bool = False
    is_incomplete: bool = False

    @property
    def format(self) -> str:
        return self.contents.files[0].format

    @property
    def is_whole(self) -> bool:
        return self.is_indexed or file_names.is_whole_model(self.name.replace("*", "0"))

    def rank(self) -> tuple[object, ...]:
        """The greatest is shown."""
        formats = [known.name for known in FILE_FORMATS]
        is_stray_set = not self.is_indexed and "*" in self.name
        return (
            not file_names.is_training_state(self.name),
            not self.is_incomplete,
            self.is_whole,
            not self.name.startswith(("adapter_", "consolidated")),
            not file_names.is_variant(self.name),
            -formats.index(self.format) if self.is_whole else 0,
            not (is_stray_set and self.is_whole),
            self.contents.modified,
            self.is_indexed,
            natural_order(self.name),
        )


def choose(candidates: list[Candidate], folder: str, *, may_sample: bool) -> Contents:
    """The best candidate, with the files that complete it. The others become groups under their file names."""
    best, *others = sorted(candidates, key=Candidate.rank, reverse=True)
    parts, keys = [best], set(best.contents.weights)
    for other in others:
        if _completes(other, best, keys):
            parts.append(other)
            keys.update(other.contents.weights)
    whole = combine([part.contents for part in sorted(parts, key=lambda part: natural_order(part.name))], folder)
    if best.is_whole and (added := [part.name for part in parts[1:]]):
        whole.problems.append(
            f"The tensors of {listed(added)} are counted with those of {best.name}. Open a file to see it alone."
        )
    for other in others:
        if any(other is part for part in parts):
            continue
        whole.files += other.contents.files
        whole.stamps += other.contents.stamps
        whole.nestings |= other.contents.nestings
        for position, (group, tensors) in enumerate(other.contents.groups.items()):
            whole.groups[f"{other.name}/{group}" if position else other.name] = tensors
        whole.problems += other.contents.problems
        if not file_names.is_training_state(other.name):
            whole.problems += _passed_over(other, best, whole.weights, may_sample=may_sample)
    return whole


def _completes(other: Candidate, best: Candidate, keys: set[str]) -> bool:
    if best.is_indexed or other.is_whole or other.is_incomplete or file_names.is_training_state(other.name):
        return False
    if other.format != best.format and not {other.format, best.format} <= _MIXABLE_FORMATS:
        return False
    new = other.contents.weights
    is_mostly_new = 2 * len(keys.intersection(new)) <= min(len(new), len(keys))
    return is_mostly_new and not _is_renamed_copy(new, best.contents.weights)


def _is_renamed_copy(first: Tensors, second: Tensors) -> bool:
    """Whether one is the other under a wrapper's prefix, such as `module.`."""
    return any(
        wrapped.keys() != plain.keys() and {key.partition(".")[2] for key in wrapped} == plain.keys()
        for wrapped, plain in ((first, second), (second, first))
    )


def _passed_over(other: Candidate, best: Candidate, shown: Tensors, *, may_sample: bool) -> list[str]:
    theirs = other.contents.weights
    shared = [key for key in theirs if key in shown]
    way_out = f"It is not counted; open it with group={other.name!r}."
    if not shared:
        return [f"{other.name} holds {counted(len(theirs), 'tensor')} under other keys than {best.name}. {way_out}"]
    if file_names.is_variant(other.name) and _is_cast_copy(theirs, shown):
        return [f"{other.name} has the keys and shapes of {best.name}, which is shown, in another dtype. {way_out}"]
    differing = [
        key for key in shared if (theirs[key].shape, theirs[key].dtype) != (shown[key].shape, shown[key].dtype)
    ]
    if may_sample and not differing:
        picked = shared[:: -(-len(shared) // _SAMPLED_TENSORS)]
        differing = [key for key in picked if not _samples_agree(theirs[key], shown[key])]
    stored = {theirs[key].identity for key in shared}
    extra = [key for key in theirs if key not in shown and theirs[key].identity not in stored]
    is_other_format = other.format != best.format
    if is_other_format and not differing and not extra and len(shared) == len(shown):
        return []
    details = [f"{listed(differing)} differ{'s' * (len(differing) == 1)}"] if differing else []
    details += [f"only it has {listed(extra)}"] if extra else []
    details += ["it is the newer file"] if other.contents.modified > best.contents.modified else []
    return [
        f"{other.name} has {counted(len(shared), 'key')} in common with {best.name}, which is shown"
        f"{'; ' if details else ''}{'; '.join(details)}. It may be a copy, a stale leftover, another step of "
        f"the run{'' if is_other_format else ', or a rank piece (join= joins those)'}. {way_out}"
    ]


def _is_cast_copy(first: Tensors, second: Tensors) -> bool:
    if first.keys() != second.keys() or any(record.shape != second[key].shape for key, record in first.items()):
        return False
    return any(record.dtype != second[key].dtype for key, record in first.items())


def _samples_agree(first: TensorRecord, second: TensorRecord) -> bool:
    try:
        return _sample(first) == _sample(second)
    except CheckpointError:
        return False


def _sample(record: TensorRecord) -> list[bytes]:
    """Runs of values from the start, the middle and the end."""
    if not record.numel:
        return []
    count = _SAMPLE_BYTES // ITEMSIZE[record.dtype]
    rows = record.shape[0] if record.numel > count else 0
    views = [record.narrow(0, row, rows) for row in (0, rows // 2, rows - 1)] if rows else [record]
    with open_values(record) as reader:
        return [read_array(next(split_rows(view, count)), reader).tobytes() for view in views]
