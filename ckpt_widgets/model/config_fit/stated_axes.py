"""The sizes that a config states, and which axis of which tensor each of them is."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.config import EXPERTS, as_size

# Each size, and the names that it goes by. A model may state several widths, for its dense layers and its experts.
_NAMES = {
    "E": re.compile("|".join(EXPERTS)),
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
_MAX_DEPTH = 3


class Stated(NamedTuple):
    name: str
    value: int


def stated_sizes(meta: Mapping[str, Any]) -> dict[str, list[Stated]]:
    """The sizes by symbol, those nearest the top first."""
    stated: dict[str, list[Stated]] = {}
    level = [meta]
    for _ in range(_MAX_DEPTH):
        items = [(str(name), value) for each in level for name, value in each.items()]
        numbers = [Stated(name.rpartition(".")[2], size) for name, value in items if (size := as_size(value))]
        for symbol, pattern in _NAMES.items():
            if found := [number for number in numbers if pattern.fullmatch(number.name)]:
                stated.setdefault(symbol, []).extend(found)
        level = [value for name, value in items if isinstance(value, Mapping) and not _OTHER_TOWER.search(name)]
    if "I" in stated:
        stated["2I"] = [Stated(f"2 × {each.name}", 2 * each.value) for each in stated["I"]]
    return stated


def sized_axes(template: str, shape: Shape, stated: dict[str, list[Stated]]) -> list[tuple[str, int]]:
    """The stated sizes that a tensor should have, each with its axis."""
    if _OTHER_TOWER.search(template):
        return []
    symbols = next((axes for pattern, axes in _PATTERNS if len(axes) == len(shape) and pattern.fullmatch(template)), [])
    usual = [(symbol, axis) for axis, symbol in enumerate(symbols) if symbol in stated]
    last = len(shape) - 1
    swapped = [(symbol, {last: last - 1, last - 1: last}.get(axis, axis)) for symbol, axis in usual]

    def matches(places: list[tuple[str, int]]) -> int:
        return sum(any(each.value == shape[axis] for each in stated[symbol]) for symbol, axis in places)

    return max(usual, swapped, key=matches) if len(shape) >= 2 else usual
