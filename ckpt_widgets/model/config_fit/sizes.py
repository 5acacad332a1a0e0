"""Making a config's counts and sizes follow weights that were dropped, repeated, padded or cut.

A field follows the tensors that agreed with it before, and only if they all agree on a new value.
"""

import re
from typing import Any

from ckpt_widgets.core.keys import format_ranges
from ckpt_widgets.core.wording import listed
from ckpt_widgets.model.config import EXPERTS, HEADS, KEY_HEADS, VOCABULARY, as_size
from ckpt_widgets.model.config_fit import labels
from ckpt_widgets.model.config_fit.edit import ConfigEdit
from ckpt_widgets.model.config_fit.fields import (
    LABELS,
    POSITIONS,
    TIMM_ARGUMENTS,
    FieldPath,
    Shapes,
    Size,
    dotted,
    measure,
    sections,
)
from ckpt_widgets.model.saved_state import Sources
from ckpt_widgets.model.templates import fold

_ONE_FOR_EACH_LAYER = re.compile(r"layer|block|_types$|attention_window")
_NAMES_LAYERS = re.compile(
    r"_layers$|_layer_(ids|idx|indices|index)$|^out_(indices|features)$|^first_k_dense|^attention_types$"
    r"|_every_n|_layer_(freq|period|offset)$|^sliding_window_pattern$|^decoder_sparse_step$"
    r"|_(block|layer|attn)_(indexes|indices|idxs)$|^deepstack_visual_indexes$"
)
_NUMBERS = re.compile(r"(indexes|indices|idxs?|_ids)$")
_CHOSEN_EXPERTS, _EXPERT_GROUPS = ("num_experts_per_tok", "moe_top_k", "moe_topk", "top_k"), "n_group"
_COUNTS_LAYERS = re.compile(r"(^n_|^num_|coder_)\w*layers$")
_IS_A_SIZE = re.compile(r"size|dim|channels|width|^d_|^n_|^num_|rank|length|positions|buckets")
_MAY_COUNT = re.compile(r"layer(?!_norm)|depth|block|stage")
_TAKES_DEPTH = re.compile(r"(test_)?(vit|deit3?|beit(v2)?|eva(02)?|flexivit)(_|$)")  # among timm's architectures
_MADE_BY_CODE = re.compile(r"(inv_freq|_ids|_index|masked_bias|(attn|attention)\.bias|_mask)$")
_ROWS_BEFORE_POSITIONS = (0, 1, 2)


def follow_sizes(edit: ConfigEdit, before: Shapes, after: Shapes, sources: Sources) -> None:
    old, new = measure(edit.values, before), measure(edit.values, after)
    resized: list[tuple[int, int]] = []
    for path, size in old.items():
        values = _new_values(size, new[path])
        if len(values) > 1 or None in values:
            edit.doubt([dotted(path)], _disagreement(new[path], after))
        elif values and (value := values.pop()) is not None and value != size.stated:
            if size.name in KEY_HEADS and _has_other_queries(before, after):
                continue  # fewer heads or narrower ones: the shapes cannot tell
            set_size(edit, size, value)
            resized.append((size.stated, value))
        if size.is_count and size.path[-1] == size.name and "expert" not in size.name:
            _follow_layers(edit, size, after, sources)
    counted = {place for size in old.values() for place, found in size.found.items() if found == {size.stated}}
    _explain_stacks(edit, before, after, counted)
    _explain_shapes(edit, before, after, sources, resized)


def adopt_sizes(edit: ConfigEdit, shapes: Shapes) -> None:
    """Take the vocabulary and the number of labels from the weights, as an adapter may have replaced those."""
    for size in measure(edit.values, shapes).values():
        if size.name in (*VOCABULARY, *LABELS) and len(size.values) == 1 and size.stated not in size.values:
            set_size(edit, size, *size.values)


def set_size(edit: ConfigEdit, size: Size, value: int) -> None:
    inside = size.path[:-1]
    if size.name in LABELS:
        labels.set_count(edit, size, value)
        return
    edit.set(size.path, value)
    if size.name in EXPERTS:
        _doubt_routing(edit, inside, value)
    if size.name in VOCABULARY and value < size.stated:
        ids = [name for name, id in edit.section(inside).items() if name.endswith("_token_id") and _reaches(id, value)]
        if ids:
            edit.doubt([dotted((*inside, name)) for name in ids], f"the vocabulary has only {value:,} tokens now")
        edit.cautions.append(f"The vocabulary has {value:,} tokens now; check that the tokenizer gives no higher id.")


def _doubt_routing(edit: ConfigEdit, inside: FieldPath, experts: int) -> None:
    section = edit.section(inside)
    names = [name for name in _CHOSEN_EXPERTS if as_size(section.get(name)) > experts]
    names += [_EXPERT_GROUPS] if as_size(section.get(_EXPERT_GROUPS)) > 1 else []
    if names:
        edit.doubt([dotted((*inside, name)) for name in names], f"there are {experts:,} experts to choose from now")


def _reaches(ids: Any, limit: int) -> bool:
    return any(type(id) is int and id >= limit for id in (ids if isinstance(ids, list) else [ids]))


def _new_values(old: Size, new: Size) -> set[int | None]:
    """What the field should be by each tensor that it measured. None stands for a stack with a gap."""
    values: set[int | None] = set()
    offsets = _ROWS_BEFORE_POSITIONS if old.name in POSITIONS else (0,)
    agreed = {
        place: offset for place, found in old.found.items() for offset in offsets if found == {old.stated + offset}
    }
    for place in agreed.keys() & new.found.keys():
        values |= {value - agreed[place] for value in new.found[place]} or {None}
    if agreed and not values and new.found and old.stated not in new.values:  # they were renamed too
        offset = min(agreed.values())
        return {value - offset for value in new.values} or {None}
    return values


def _disagreement(size: Size, shapes: Shapes) -> str:
    if gaps := [place for place, values in size.found.items() if not values]:
        return f"{gaps[0]} has the numbers {format_ranges(shapes.stacks[gaps[0]])}, which must count from 0 with no gap"
    return f"the tensors need different values ({listed(sorted(size.values))})"


def _has_other_queries(before: Shapes, after: Shapes) -> bool:
    queries = (template for template in after.by_template if template.endswith("q_proj.weight"))
    return any(before.by_template.get(template) != after.by_template[template] for template in queries)


def _follow_layers(edit: ConfigEdit, size: Size, after: Shapes, sources: Sources) -> None:
    """Lists with an entry for each layer go where their layers went."""
    origins = _layer_origins(size, after, sources)
    if origins is None or origins == list(range(size.stated)):
        return
    inside, is_cut_short = size.path[:-1], origins == list(range(len(origins)))
    doubted = []
    for name, value in list(edit.section(inside).items()):
        may_be_wrong = value and (isinstance(value, list) or not is_cut_short)
        if (
            isinstance(value, list)
            and len(value) == size.stated
            and _ONE_FOR_EACH_LAYER.search(name)
            and not _NUMBERS.search(name)
        ):
            edit.set((*inside, name), [value[origin] for origin in origins])
        elif may_be_wrong and _NAMES_LAYERS.search(name) and not _COUNTS_LAYERS.search(name):
            doubted.append(dotted((*inside, name)))
    if doubted:
        edit.doubt(doubted, "it names layers by number, and the layers have changed")


def _layer_origins(size: Size, after: Shapes, sources: Sources) -> list[int] | None:
    """For each layer, the number that it had."""
    stacks = [place for place, values in size.found.items() if values == {size.stated} and place in after.stacks]
    if not stacks:
        return None
    prefix, origins = f"{stacks[0]}.", {}
    for key in after.by_key:
        source = next(iter(sources.get(key, ())), key)
        if key.startswith(prefix) and source.startswith(prefix):
            new, old = (each[len(prefix) :].partition(".")[0] for each in (key, source))
            if new.isdecimal() and old.isdecimal() and int(old) < size.stated:
                origins[int(new)] = int(old)
    return [origins[number] for number in sorted(origins)]


def lost_weights(before: Shapes, after: Shapes, sources: Sources) -> list[str]:
    """The weights that are gone other than with their whole layer or expert, which a loader would make up."""
    origins = {source for key in after.by_key for source in sources.get(key) or (key,)}
    kept = {*after.by_key, *origins}
    lost = [key for key, shape in before.by_key.items() if key not in kept and shape and not _MADE_BY_CODE.search(key)]
    left = Shapes(dict.fromkeys(origins)).stacks if lost else {}
    gone = [f"{stack}.{number}." for stack in left for number in before.stacks.get(stack, set()) - left[stack]]
    return [key for key in lost if not key.startswith(tuple(gone))]


def _explain_stacks(edit: ConfigEdit, before: Shapes, after: Shapes, counted: set[str]) -> None:
    """A list of modules that no known field counts, and whose length has changed."""
    architecture = str(edit.values.get("architecture", ""))
    for stack, numbers in after.stacks.items():
        old = before.stacks.get(stack, numbers)
        if numbers == old or stack in counted or any(stack.startswith(f"{outer}.") for outer in counted):
            continue
        if stack == "blocks" and _TAKES_DEPTH.match(architecture) and max(numbers) < len(numbers):
            edit.set((TIMM_ARGUMENTS,), {**(edit.values.get(TIMM_ARGUMENTS) or {}), "depth": len(numbers)})
            continue
        names = [
            dotted((*path, name))
            for path, section in sections(edit.values)
            for name, value in section.items()
            if _MAY_COUNT.search(name) and (value == len(old) or isinstance(value, list))
        ]
        reason = f"{stack} has the numbers {format_ranges(numbers)} now, and had {format_ranges(old)}"
        edit.doubt(["architecture", TIMM_ARGUMENTS] if architecture else names, reason)
        return


def _explain_shapes(
    edit: ConfigEdit, before: Shapes, after: Shapes, sources: Sources, resized: list[tuple[int, int]]
) -> None:
    """A length that changed for a reason that no known field gives is set by its value, or else reported."""
    changes: dict[tuple[int, int], list[str]] = {}
    for key, shape in after.by_key.items():
        was = before.by_key.get(key) or before.by_key.get(next(iter(sources.get(key, ())), ""))
        if shape and was and shape != was and len(shape) == len(was) and sorted(shape) != sorted(was):
            for lengths in zip(was, shape, strict=True):
                changes.setdefault(lengths, []).append(key)
    numbers = {
        (*path, name): value
        for path, section in sections(edit.values)
        for name, value in section.items()
        if type(value) is int and value > 1 and _IS_A_SIZE.search(name) and dotted((*path, name)) not in edit.changed
    }
    doubted = {name for each in edit.stale for name in each.fields}
    for (old, new), keys in changes.items():
        if old == new or any(old * to == new * was or old - was == new - to for was, to in resized):
            continue
        equal = [path for path, value in numbers.items() if value == old]
        is_gone = not any(old in shape for shapes in after.by_template.values() for shape in shapes)
        if len(equal) == 1 and is_gone and sum(was == old for was, _ in changes) == 1:
            edit.set(equal[0], new)
            continue
        if any("att" in key for key in keys):
            equal += [path for path in numbers if path[-1] in (*HEADS, *KEY_HEADS, "head_dim", "d_kv")]
        if doubted.isdisjoint(names := list(dict.fromkeys(map(dotted, equal)))):
            templates = listed(dict.fromkeys(map(fold, keys)))
            edit.doubt(
                names or [name for name in ("architecture",) if name in edit.values],
                f"an axis of {templates} went from {old:,} to {new:,}",
            )
