"""How each tensor lies in its storage, and whether code that assumes C order reads it rightly."""

from collections.abc import Iterable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core import strides
from ckpt_widgets.core.dtypes import ITEMSIZE, as_bytes, as_numbers
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.core.values import open_values, read_array, split_rows
from ckpt_widgets.core.wording import format_bytes, listed

_FIRST_LOOK = 1024  # elements; nearly every view goes wrong within them
_LATER_LOOKS = 2**20
_DRAG_RATIO = 2  # a storage this many times what its views use is worth a note,
_DRAG_BYTES = 1024  # unless it wastes less than this


def layout_frame(source: Any) -> pd.DataFrame:
    """Each tensor's strides and verdict, and the result of indexing it in C order. Only views are read."""
    checkpoint = as_checkpoint(source)
    frame = describe_layouts(checkpoint)
    checks = [check_c_indexing(record) for record in checkpoint.records.values()]
    frame.insert(6, "c_safe", np.array([is_safe for is_safe, _ in checks], bool))
    frame.insert(7, "c_check", [words for _, words in checks])
    return frame


def describe_layouts(checkpoint: Checkpoint) -> pd.DataFrame:
    """The columns of `layout_frame` that the index alone gives."""
    records = list(checkpoint.records.values())
    frame = checkpoint.frame[["shape", "stride"]].copy()
    frame["expected_stride"] = np.fromiter((strides.contiguous_strides(each.shape) for each in records), object)
    frame["offset"] = np.array([each.offset for each in records], np.int64)
    frame["layout"] = checkpoint.frame["layout"]
    frame["verdict"] = [_verdict(each) for each in records]
    frame["storage_nbytes"] = np.array([_storage_nbytes(each) for each in records], np.int64)
    frame["unused_nbytes"] = _unused_bytes(checkpoint)
    used = frame["storage_nbytes"] - frame["unused_nbytes"]
    drags = (frame["storage_nbytes"] >= _DRAG_RATIO * used) & (frame["unused_nbytes"] >= _DRAG_BYTES)
    notes = np.full(len(frame), "", object)
    notes[drags.to_numpy()] = [
        f"Drags a storage of {format_bytes(whole)} into the file, of which {format_bytes(whole - unused)} is used. "
        "Save a .clone() of it."
        for whole, unused in frame.loc[drags, ["storage_nbytes", "unused_nbytes"]].to_numpy()
    ]
    frame["note"] = notes
    return frame


def summarize_layouts(frame: pd.DataFrame) -> str:
    """The views and the dragged storages, in a sentence or two."""
    views, dragging = frame[frame["layout"] != "contiguous"], frame.index[frame["note"] != ""]
    if views.empty:
        text = "Every tensor is contiguous."
    elif len(views) == 1:
        text = f"{views.index[0]} is a {views['verdict'].iloc[0]}, so code that assumes C order can misread it."
    else:
        text = f"{listed(views.index)} are not contiguous, so code that assumes C order can misread them."
    if 0 < len(views) < len(frame):
        text += " The rest are contiguous."
    if len(dragging):
        text += f" {listed(dragging)} {'drags' if len(dragging) == 1 else 'drag'} a larger storage into the file."
    return text


def _c_expression(shape: Shape) -> str:
    """What C code that assumes a packed array reads: `base[e*96 + r*4 + c]`."""
    names = "erc"[-len(shape) :] if 1 < len(shape) <= 3 else [f"i{axis}" for axis in range(len(shape))]
    steps = strides.contiguous_strides(shape)
    terms = [f"{name}*{step}" for name, step in zip(names[:-1], steps, strict=False)]
    return f"base[{' + '.join([*terms, names[-1]]) if shape else 0}]"


def check_c_indexing(record: TensorRecord) -> tuple[bool, str]:
    """Whether reading on from the first element, as C code does, gives the tensor's own bits; and that in words."""
    if record.encoding:
        return False, f"It is stored as {record.encoding.name}, which must be decoded before it can be indexed."
    if record.is_contiguous:
        return True, _contiguous_words(record.shape)
    if record.blob is None:
        place = _first_misplaced(record.shape, record.strides)
        return False, f"{_c_expression(record.shape)} is first at another address at {_index(record, place)}."
    in_storage = _storage_nbytes(record) // ITEMSIZE[record.dtype] - record.offset
    packed = replace(record, shape=(min(record.numel, in_storage),), stride=None)
    if difference := _first_difference(record, packed):
        place, wanted, got = difference
        return False, (
            f"First differs at {_index(record, place)}: the tensor holds {wanted}, "
            f"but {_c_expression(record.shape)} reads {got}, from base[{place}]."
        )
    if packed.numel < record.numel:
        return False, f"{_c_expression(record.shape)} runs past the storage's end at {_index(record, packed.numel)}."
    return True, (
        f"{_c_expression(record.shape)} gets the same bits, but only because of these values: its addresses "
        f"differ from {_index(record, _first_misplaced(record.shape, record.strides))} on."
    )


@lru_cache(maxsize=4096)
def _contiguous_words(shape: Shape) -> str:
    return f"{_c_expression(shape)} gets every element right."


def _first_misplaced(shape: Shape, stride: Shape) -> int:
    """The first place in C order whose address is not what the strides give: one step along a wrong axis."""
    expected = strides.contiguous_strides(shape)
    return min(step for size, step, actual in zip(shape, expected, stride, strict=True) if size > 1 and step != actual)


def _index(record: TensorRecord, place: int) -> str:
    return str([int(index) for index in np.unravel_index(place, record.shape)])


def _first_difference(record: TensorRecord, packed: TensorRecord) -> tuple[int, str, str] | None:
    with open_values(record) as reader:
        for parts in ([next(split_rows(record, _FIRST_LOOK))], split_rows(record, _LATER_LOOKS)):
            done = 0
            for part in parts:
                got = read_array(packed.narrow(0, done, done + part.numel), reader)
                wanted = read_array(part, reader).reshape(-1)[: len(got)]
                if (unequal := as_bytes(wanted) != as_bytes(got)).any():
                    place = int(unequal.argmax()) // got.itemsize
                    return done + place, _value(wanted, place), _value(got, place)
                if (done := done + part.numel) >= packed.numel:
                    return None
    return None


def _value(values: np.ndarray, place: int) -> str:
    return str(as_numbers(values[place : place + 1])[0])


def _verdict(record: TensorRecord) -> str:
    if record.encoding:
        return f"stored as {record.encoding.name}"
    return _view_verdict(record.shape, record.strides, record.offset, _storage_nbytes(record) // ITEMSIZE[record.dtype])


@lru_cache(maxsize=4096)
def _view_verdict(shape: Shape, stride: Shape, offset: int, in_storage: int) -> str:
    layout = strides.classify(shape, stride)
    if layout == "broadcast":
        stored = [1 if step == 0 else size for size, step in zip(shape, stride, strict=True)]
        return f"broadcast of a {stored} tensor"
    part = f"slice of a storage of {in_storage:,} elements, from element {offset:,}"
    if layout == "slice":
        return f"strided {part}"
    if layout == "contiguous":
        return f"contiguous {part}" if in_storage > prod(shape) > 0 else "contiguous"
    # Axes of size one stay where they are, since their strides mean nothing.
    moving = iter(axis for axis in strides.storage_order(stride) if shape[axis] > 1)
    order = [next(moving) if size > 1 else axis for axis, size in enumerate(shape)]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    how = f"transpose{tuple(moved)}" if len(moved) == 2 else f"permute{tuple(np.argsort(order).tolist())}"
    verdict = f"{layout} view of a {[shape[axis] for axis in order]} tensor, by .{how}"
    return f"{verdict}; a {part}" if in_storage > prod(shape) else verdict


def _storage_nbytes(record: TensorRecord) -> int:
    if record.encoding:
        return record.encoding.nbytes
    reach = (record.offset + strides.span(record.shape, record.strides)) * ITEMSIZE[record.dtype]
    return max(record.storage_nbytes or 0, reach)


def _unused_bytes(checkpoint: Checkpoint) -> np.ndarray:
    """For each tensor, the bytes of its storage that no tensor of any group uses."""
    views: dict[object, dict[object, TensorRecord]] = {}
    everything = [record for group in checkpoint.contents.groups.values() for record in group.values()]
    partial = {_storage(each) for each in checkpoint.records.values() if (each.storage_nbytes or 0) > each.nbytes}
    for record in everything if partial else ():
        if _storage(record) in partial:
            views.setdefault(_storage(record), {})[record.identity] = record
    used = {storage: _used_bytes(records.values()) for storage, records in views.items()}
    return np.array(
        [
            max(_storage_nbytes(each) - used[_storage(each)], 0) if _storage(each) in used else 0
            for each in checkpoint.records.values()
        ],
        np.int64,
    )


def _storage(record: TensorRecord) -> object:
    return record.blob or record.alias, record.start


def _used_bytes(views: Iterable[TensorRecord]) -> int:
    """At most the views' own bytes, and at most the bytes that they span together."""
    own = spanned = end = 0
    for view in sorted(views, key=lambda each: each.position):
        stop = view.position + strides.span(view.shape, view.strides) * ITEMSIZE[view.dtype]
        own, spanned, end = own + view.nbytes, spanned + max(stop - max(view.position, end), 0), max(end, stop)
    return min(own, spanned)
