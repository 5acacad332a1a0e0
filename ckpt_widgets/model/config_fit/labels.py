"""Making a config's labels follow the rows of its classifier, and watching the rows of its tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.values import read_array
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.model.config_fit.edit import ConfigEdit
from ckpt_widgets.model.config_fit.fields import CLASSIFIER_WEIGHT, FieldPath, Size, dotted, sections
from ckpt_widgets.model.saved_state import Sources
from ckpt_widgets.model.ties import embedding_of

_PLACEHOLDER = "LABEL_"
_SAME_DIRECTION = 0.999  # a cosine; a cast to bfloat16 leaves 0.99999
_ROWS_AT_ONCE = 1024


def set_count(edit: ConfigEdit, size: Size, count: int) -> None:
    inside = size.path[:-1]
    section = edit.section(inside)
    if size.name != "id2label":
        edit.set(size.path, count)
    if size.name == "num_classes" and isinstance(section.get("pretrained_cfg"), dict):  # timm states it twice
        edit.set((*inside, "pretrained_cfg", "num_classes"), count)
    if size.name == "num_classes" and "label_names" in section:
        edit.doubt([dotted((*inside, "label_names"))], f"the head has {count:,} classes now")
    if count == 1 and section.get("problem_type") == "single_label_classification":  # transformers refuses the two
        edit.set((*inside, "problem_type"), None)
    if size.name == "id2label":
        if not all(str(name).startswith(_PLACEHOLDER) for name in (section.get("id2label") or {}).values()):
            edit.doubt([dotted(size.path)], "the head's labels have changed, and new ones have placeholder names")
        _set_names(edit, size.path, [f"{_PLACEHOLDER}{number}" for number in range(count)])


def follow_rows(edit: ConfigEdit, old: Mapping[str, Any], before: Tensors, after: Tensors, sources: Sources) -> None:
    """Each name goes where its row went. Rows are told by their values, so this holds for any op or hook."""
    field = "id2label" if "id2label" in old else "label_names"
    names = _names_in(old.get(field))
    for key in filter(CLASSIFIER_WEIGHT.search, after) if names else ():
        was, now = before.get(next(iter(sources.get(key, ())), "")), after[key]
        if not (was and was.blob and now.blob) or was.identity == now.identity:
            continue
        if was.shape != (len(names), *now.shape[1:]):
            continue
        origins = _row_origins(was, now)
        if all(origin in (None, row) for row, origin in enumerate(origins)) and len(origins) == len(names):
            continue
        if None not in origins:
            edit.settle(field)
        elif not any(field in each.fields for each in edit.stale):
            edit.doubt([field], f"the rows of {key} have moved, and new ones have placeholder names")
        moved = [f"{_PLACEHOLDER}{row}" if origin is None else names[origin] for row, origin in enumerate(origins)]
        _set_names(edit, (field,), moved)


def doubt_moved_tokens(edit: ConfigEdit, before: Tensors, after: Tensors) -> None:
    """A vocabulary that changes at its start gives every token another number."""
    was, now = (tensors.get(embedding_of(tensors) or "") for tensors in (before, after))
    if not (was and now and was.blob and now.blob and was.numel and now.numel and len(was.shape) == 2):
        return
    if was.shape == now.shape or was.shape[1:] != now.shape[1:]:
        return
    last = min(was.shape[0], now.shape[0]) - 1
    old, new = (_directions(each.narrow(0, last, last + 1)) for each in (was, now))
    if np.linalg.norm(old - new) ** 2 > 2 * (1 - _SAME_DIRECTION):
        fields = [
            dotted((*path, name))
            for path, section in sections(edit.values)
            for name, value in section.items()
            if name.endswith("_token_id") and value is not None
        ]
        edit.doubt(fields, "the rows of the vocabulary have moved, so the tokenizer's numbers no longer fit either")


def _names_in(stated: Any) -> list[str]:
    """In the order of the rows. Empty where they are only placeholders."""
    if isinstance(stated, Mapping):
        stated = [stated.get(str(number)) for number in range(len(stated))]
    if not isinstance(stated, list) or not all(isinstance(name, str) for name in stated):
        return []
    return [] if all(name.startswith(_PLACEHOLDER) for name in stated) else stated


def _set_names(edit: ConfigEdit, path: FieldPath, names: list[str]) -> None:
    if path[-1] != "id2label":
        edit.set(path, names)
        return
    edit.set(path, {str(number): name for number, name in enumerate(names)})
    edit.set((*path[:-1], "label2id"), {name: number for number, name in enumerate(names)})


def _row_origins(before: TensorRecord, after: TensorRecord) -> list[int | None]:
    """For each row, the old row that points the same way. Of several, only the one in the same place counts."""
    old, new = _directions(before), _directions(after)
    shared = min(len(old), len(new))
    origins: list[int | None] = [None] * len(new)
    for row in np.flatnonzero((old[:shared] * new[:shared]).sum(axis=1) > _SAME_DIRECTION).tolist():
        origins[row] = row
    others = [row for row, origin in enumerate(origins) if origin is None]
    for start in range(0, len(others), _ROWS_AT_ONCE):
        rows = others[start : start + _ROWS_AT_ONCE]
        for row, is_alike in zip(rows, new[rows] @ old.T > _SAME_DIRECTION, strict=True):
            origins[row] = int(is_alike.argmax()) if is_alike.sum() == 1 else None
    return origins


def _directions(record: TensorRecord) -> np.ndarray:
    rows = read_array(record).astype(np.float32).reshape(record.shape[0], -1)
    with np.errstate(all="ignore"):
        return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True))
