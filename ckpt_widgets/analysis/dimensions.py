"""Tensor shapes against the sizes that the file itself states, in its metadata or its config."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint, as_checkpoint
from ckpt_widgets.core.keys import fold_all, format_ranges
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.lora import rank_checks

# Each size, and the names that it goes by. A model may state several widths, for its dense layers and its experts.
_NAMES = {
    "E": re.compile(r"expert_num|num_experts|num_local_experts|n_routed_experts|moe_num_experts|n_experts"),
    "H": re.compile(r"(true_|attention_)?hidden_size"),
    "I": re.compile(r"(\w+_)?intermediate_size(_\w+)?"),
    "K": re.compile(r"num_experts_per_tok|moe_top_?k"),
}
_OTHER_TOWER = re.compile(r"vis(ion|ual)|audio|image|speech|projector|merger|connector|perceiver|qformer|shared_expert")
_GATE_UP, _DOWN = r"(gate_proj|up_proj|w1|w3)", r"(down_proj|w2)"
_PEFT = r"\.lora_{}(\.\w+)?\.weight"
# The sizes of a tensor's axes; "." is any size, and "2I" is twice I. The last two axes may come in either order.
_PATTERNS = [
    (re.compile(rf"(.*[._])?({pattern})"), axes.split())
    for pattern, axes in (
        (r"(gate|up)_lora_a", "E . H"),
        (r"(gate|up)_lora_b", "E I ."),
        (r"down_lora_a", "E . I"),
        (r"down_lora_b", "E H ."),
        (r"experts\.gate_up_proj(\.weight)?", "E 2I H"),
        (rf"(experts\.)?{_GATE_UP}(\.weight)?", "E I H"),
        (rf"(experts\.)?{_DOWN}(\.weight)?", "E H I"),
        (rf"(mlp|experts\.#)\.{_GATE_UP}\.weight|(?<!_)intermediate\.dense\.weight", "I H"),
        (rf"(mlp|experts\.#)\.{_DOWN}\.weight", "H I"),
        (r"mlp\.gate_up_proj\.weight", "2I H"),
        (r"(mlp|moe)\.(gate|router)\.weight", "E H"),
        (r"self_attn\.q_proj\.weight|(gate|up)_proj" + _PEFT.format("A"), ". H"),
        (r"self_attn\.o_proj\.weight|down_proj" + _PEFT.format("B"), "H ."),
        (r"(gate|up)_proj" + _PEFT.format("B"), "I ."),
        (r"down_proj" + _PEFT.format("A"), ". I"),
        (r"input_layernorm\.weight", "H"),
        (r"expert_(ids|indices)|topk_(ids|idx|indices|weights?)|routing_weights", ". K"),
    )
]
_NUMBERED_EXPERT = re.compile(r"\bexperts\.([0-9]{1,6})\.")
_MAX_DEPTH = 3

_Row = tuple[str, int, str, int, int, bool, str]


@dataclass(frozen=True)
class _Stated:
    name: str
    value: int


def check_dimensions(source: Any) -> pd.DataFrame:
    """A row for each size that could be checked, mismatches first. Tensors of one template and shape share a row."""
    checkpoint = as_checkpoint(source)
    stated = _stated_sizes(checkpoint.meta)
    rows = [*_check_shapes(checkpoint, stated), *_check_experts(checkpoint, stated), *_check_ranks(checkpoint)]
    rows.sort(key=lambda row: row[5])
    frame = pd.DataFrame(rows, columns=["tensors", "count", "name", "stated", "found", "ok", "message"])
    return frame.astype({"ok": bool})


def _stated_sizes(meta: Mapping[str, Any]) -> dict[str, list[_Stated]]:
    """The sizes by symbol, those nearest the top first."""
    stated: dict[str, list[_Stated]] = {}
    level = [meta]
    for _ in range(_MAX_DEPTH):
        items = [(str(name), value) for each in level for name, value in each.items()]
        numbers = [_Stated(name.rpartition(".")[2], size) for name, value in items if (size := _as_size(value))]
        for symbol, pattern in _NAMES.items():
            if found := [number for number in numbers if pattern.fullmatch(number.name)]:
                stated.setdefault(symbol, []).extend(found)
        level = [value for name, value in items if isinstance(value, Mapping) and not _OTHER_TOWER.search(name)]
    if "I" in stated:
        stated["2I"] = [_Stated(f"2 × {each.name}", 2 * each.value) for each in stated["I"]]
    return stated


def _as_size(value: object) -> int:
    """Safetensors metadata holds its numbers as text."""
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return max(value, 0) if type(value) is int else 0


def _check_shapes(checkpoint: Checkpoint, stated: dict[str, list[_Stated]]) -> Iterator[_Row]:
    if not stated:
        return
    packed = checkpoint.quantized
    shapes = [packed[key].shape if key in packed else record.shape for key, record in checkpoint.records.items()]
    templates = fold_all(list(checkpoint))
    examples = dict(zip(zip(templates, shapes, strict=True), checkpoint, strict=True))
    for (template, shape), count in Counter(zip(templates, shapes, strict=True)).items():
        if shape is None or _OTHER_TOWER.search(template):
            continue
        tensors = examples[template, shape] if count == 1 else template
        for symbol, axis in _symbols(template, shape, stated):
            # The nearest of several widths is the one that was meant.
            size = min(stated[symbol], key=lambda each: abs(each.value - shape[axis]))
            is_shared = symbol == "E" and shape[axis] == 1 and "lora" in template
            ok = size.value == shape[axis] or is_shared
            verdict = "shared by all experts" if is_shared else f"{'as' if ok else 'but'} {size.name} is {size.value:,}"
            message = f"Axis {axis} of {list(shape)} is {shape[axis]:,}, {verdict}."
            yield tensors, count, size.name, size.value, shape[axis], ok, message


def _symbols(template: str, shape: Shape, stated: dict[str, list[_Stated]]) -> list[tuple[str, int]]:
    """The stated sizes that a tensor should have, each with its axis."""
    symbols = next((axes for pattern, axes in _PATTERNS if len(axes) == len(shape) and pattern.fullmatch(template)), [])
    usual = [(symbol, axis) for axis, symbol in enumerate(symbols) if symbol in stated]
    last = len(shape) - 1
    swapped = [(symbol, {last: last - 1, last - 1: last}.get(axis, axis)) for symbol, axis in usual]

    def matches(places: list[tuple[str, int]]) -> int:
        return sum(any(each.value == shape[axis] for each in stated[symbol]) for symbol, axis in places)

    return max(usual, swapped, key=matches) if len(shape) >= 2 else usual


def _check_experts(checkpoint: Checkpoint, stated: dict[str, list[_Stated]]) -> Iterator[_Row]:
    if "E" not in stated:
        return
    experts = stated["E"][0]
    found = [int(match[1]) for key in checkpoint if "experts" in key and (match := _NUMBERED_EXPERT.search(key))]
    if numbers := set(found):
        ok = len(numbers) == experts.value == max(numbers) + 1
        link = "as" if ok else "but"
        message = f"The keys number experts {format_ranges(numbers)}, {link} {experts.name} is {experts.value:,}."
        yield "experts.#", len(found), experts.name, experts.value, len(numbers), ok, message
    for chosen in stated.get("K", [])[:1]:
        ok = chosen.value <= experts.value
        message = f"{chosen.name} is {chosen.value:,}, {'within' if ok else 'more than'} the {experts.value:,} experts."
        yield "", 0, chosen.name, chosen.value, experts.value, ok, message


def _check_ranks(checkpoint: Checkpoint) -> Iterator[_Row]:
    pairs = rank_checks(checkpoint)
    pairs["template"] = fold_all(list(pairs["b_key"]))
    for _, group in pairs.groupby(["template", "a_rank", "b_rank"], sort=False):
        template, a_rank, b_rank = group[["template", "a_rank", "b_rank"]].iloc[0]
        ok = a_rank == b_rank
        message = f"B's rank is {b_rank:,}, {'as' if ok else 'but'} A's is {a_rank:,}."
        yield group["b_key"].iloc[0] if len(group) == 1 else template, len(group), "rank", a_rank, b_rank, ok, message
