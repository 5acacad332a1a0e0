"""How many suggested rules are right, beside two baselines."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.pairs.diffusers_layouts import diffusers_pairs
from benchmarks.pairs.fused_projections import fused_pairs
from benchmarks.pairs.paddle_ports import paddle_pairs
from benchmarks.pairs.pair import is_held_out
from benchmarks.pairs.scoring import METHODS, Score, Summary
from benchmarks.pairs.timm_ports import timm_pairs
from benchmarks.pairs.transformers_tables import gguf_pairs, hub_pairs


def run(scratch: Path) -> Iterator[Result]:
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
