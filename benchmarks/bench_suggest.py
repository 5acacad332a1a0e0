"""How fast rules are suggested, and how many of them are right, beside two baselines."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, seconds
from benchmarks.pairs.diffusers_layouts import diffusers_pairs
from benchmarks.pairs.fused_projections import fused_pairs
from benchmarks.pairs.paddle_ports import paddle_pairs
from benchmarks.pairs.pair import is_held_out
from benchmarks.pairs.scoring import METHODS, Score, Summary
from benchmarks.pairs.timm_ports import timm_pairs
from benchmarks.pairs.transformers_tables import gguf_pairs, hub_pairs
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
    yield from _times()
    yield from _scores()


def _times() -> Iterator[Result]:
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


def _scores() -> Iterator[Result]:
    scores: dict[str, dict[str, list[Score]]] = {part: defaultdict(list) for part in ("held-out", "tuning")}
    for pair in chain(hub_pairs(), gguf_pairs(), diffusers_pairs(), timm_pairs(), paddle_pairs(), fused_pairs()):
        for name, method in METHODS.items():
            scores["held-out" if is_held_out(pair.name) else "tuning"][name].append(method(pair))
    for part, by_method in scores.items():
        structure, values, names, order = (Summary.of(by_method[name]) for name in METHODS)
        pairs = f"{len(by_method['values'])} {part} pairs"
        for work, target, field, met in (
            ("tensors right from structure", "≥ 95%", "right", structure.right >= 0.95),
            ("pairs wholly right from structure", "≥ 75%", "whole", structure.whole >= 0.75),
            ("tensors wrong with no mark", "≤ 0.5%", "silently_wrong", structure.silently_wrong <= 0.005),
        ):
            ours, first, second = (getattr(summary, field) for summary in (structure, names, order))
            yield Result(f"{work}, {pairs}", target, f"{ours:.2%} (equal names {first:.1%}, zip {second:.1%})", met)
        yield Result(f"tensors right with values, {pairs}", "100%", f"{values.right:.2%}", values.right == 1)
        yield Result(f"tensors under a mark, {pairs}", "≤ 35%", f"{structure.marked:.1%}", structure.marked <= 0.35)
        too_long = structure.too_long + values.too_long
        yield Result(f"rule sets longer than the target's templates, {pairs}", "0", str(too_long), not too_long)
