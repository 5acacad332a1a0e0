"""How fast rules are suggested."""

from collections.abc import Iterator
from pathlib import Path

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, seconds
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents

_LAYERS = {
    ("self_attn.q_proj", "attn_q"): (64, 64),
    ("self_attn.k_proj", "attn_k"): (32, 64),
    ("self_attn.v_proj", "attn_v"): (32, 64),
    ("self_attn.o_proj", "attn_output"): (64, 64),
    ("input_layernorm", "attn_norm"): (64,),
    ("post_attention_layernorm", "ffn_norm"): (64,),
}
_EXPERT = {("w1", "ffn_gate"): (48, 64), ("w3", "ffn_up"): (48, 64), ("w2", "ffn_down"): (64, 48)}


def run(scratch: Path) -> Iterator[Result]:
    small, large = _mixture_of_experts(8, 40), _mixture_of_experts(130, 256)
    few, many = best_times(lambda: cw.Converter(*small).suggest(), lambda: cw.Converter(*large).suggest(), repeats=3)
    yield Result("suggest, 1,000 keys", "≤ 2 s", seconds(few), few <= 2)
    measured = f"{many / few:.1f}× ({seconds(many)} against {seconds(few)})"
    yield Result("suggest, 100,000 keys", "≤ 10× the time for 1,000", measured, many <= 10 * few)


def _mixture_of_experts(layers: int, experts: int) -> list[cw.Checkpoint]:
    """Both sides of a port in which every key changes its name."""
    ours, theirs = {}, {}
    for layer in range(layers):
        for (old, new), shape in _LAYERS.items():
            ours[f"model.layers.{layer}.{old}.weight"] = theirs[f"blk.{layer}.{new}.weight"] = shape
        for expert in range(experts):
            for (old, new), shape in _EXPERT.items():
                ours[f"model.layers.{layer}.moe.experts.{expert}.{old}.weight"] = shape
                theirs[f"blk.{layer}.{new}.{expert}.weight"] = shape
    sides = ({key: TensorRecord("float32", shape) for key, shape in side.items()} for side in (ours, theirs))
    return [cw.Checkpoint(Contents({MAIN_GROUP: records})) for records in sides]
