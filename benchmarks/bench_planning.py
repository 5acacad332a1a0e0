"""Planning 20 rules: the Python half of a keystroke in the editor."""

from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path

from benchmarks.harness import Result, best_times, seconds
from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.formats.contents import MAIN_GROUP, Contents
from ckpt_widgets.plan.plan import Plan

RULES = r"""^module ->
^model.layers.{i} -> blocks.{i+1}
self_attn -> attn
attn.qkv_proj -> attn.{q,k,v} | split 0
attn.o_proj -> attn.out
attn.{q,k} | rope_to_pairs 2
{input,post_attention}_layernorm -> norm{1,2}
block_sparse_moe -> moe
moe.gate -> moe.router
experts.{e}.{w1,w3} -> experts.{e}.gate_up | concat 0
experts.{e}.w2 -> experts.{e}.down
experts.{e}.down.weight -> down | stack e
gate_up.weight | transpose
{*name}_norm -> norm.{name}
rotary_emb | drop
blocks.{i}.moe.router | where i>=3 | cast float32
^model.embed_tokens -> embedding
^model.norm -> final_norm
/^lm_(\w+)/ -> \1
weight$ -> kernel | where ndim=2"""


def mixture_of_experts(keys: int) -> Checkpoint:
    """Shapes alone, under the names of a real model, with about this many keys."""
    layers = 10 if keys < 5000 else 60
    shapes = {"model.embed_tokens.weight": (512, 64), "model.norm.weight": (64,), "lm_head.weight": (512, 64)}
    block = {
        "self_attn.qkv_proj.weight": (96, 64),
        "self_attn.o_proj.weight": (64, 64),
        "self_attn.q_norm.weight": (16,),
        "self_attn.rotary_emb.inv_freq": (8,),
        "input_layernorm.weight": (64,),
        "post_attention_layernorm.weight": (64,),
        "block_sparse_moe.gate.weight": (8, 64),
    }
    for expert in range((keys // layers - len(block)) // 3):
        matrices = {"w1": (128, 64), "w2": (64, 128), "w3": (128, 64)}
        block |= {f"block_sparse_moe.experts.{expert}.{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"model.layers.{layer}.{key}": shape for layer in range(layers) for key, shape in block.items()}
    records = {f"module.{key}": TensorRecord("bfloat16", shape) for key, shape in shapes.items()}
    return Checkpoint(Contents({MAIN_GROUP: records}))


def sides(keys: int) -> tuple[Checkpoint, Checkpoint]:
    source = mixture_of_experts(keys)
    return source, Plan(source, rules=RULES.replace("split 0", "split 0 64 16 16")).convert().checkpoint()


def keystroke(source: Checkpoint, target: Checkpoint) -> Callable[[], object]:
    """An edit of the first line, which leaves nothing of the last plan to reuse."""
    plan, edits = Plan(source, target, RULES), count()
    if (counts := plan.counts)["ok"] != len(target):
        raise AssertionError(f"the rules do not give the target: {counts}")
    return lambda: plan.with_rules(RULES.replace("\n", f"  # {next(edits)}\n", 1)).folded


def run(scratch: Path) -> Iterator[Result]:
    small, medium, large = (sides(keys) for keys in (1_000, 10_000, 100_000))
    few, some, many = best_times(keystroke(*small), keystroke(*medium), keystroke(*large), repeats=15)
    yield Result("re-plan 20 rules, 1,000 keys", "≤ 50 ms", seconds(few), few <= 0.05)
    measured = f"{many / some:.1f}× ({seconds(many)} and {seconds(some)})"
    yield Result("re-plan 20 rules, 100,000 keys against 10,000", "≤ 12×", measured, many <= 12 * some)
    some, many = best_times(*(lambda pair=pair: Plan(*pair, RULES).frame for pair in (medium, large)), repeats=3)
    measured = f"{many / some:.1f}× ({seconds(many)} and {seconds(some)})"
    yield Result("first plan with its DataFrame, 100,000 keys against 10,000", "≤ 12×", measured, many <= 12 * some)
