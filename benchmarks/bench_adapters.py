"""Extracting an adapter, and the flags on adapters that were really trained."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds
from ckpt_widgets.core.wording import format_bytes
from tests.lora.training import MODELS, OPTIMIZERS, trained_adapters

_WIDTH, _RANK = 2048, 16


def _save_pair(scratch: Path, matrices: int) -> tuple[Path, Path]:
    """The change has singular values that fall as 1 / sqrt(i), slowly, as those of a fine-tune do."""
    torch.manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(_WIDTH, _WIDTH))[0] for _ in range(2))
    change = left * torch.arange(1, _WIDTH + 1) ** -0.5 @ right
    base = {f"layers.{n}.fc.weight": 0.02 * torch.randn(_WIDTH, _WIDTH) for n in range(matrices)}
    paths = scratch / f"base-{matrices}.safetensors", scratch / f"tuned-{matrices}.safetensors"
    save_file(base, paths[0])
    save_file({key: weight + change.roll(n, 0) for n, (key, weight) in enumerate(base.items())}, paths[1])
    return paths


def _errors_by_full_svd(base_path: Path, tuned_path: Path) -> list[float]:
    base, tuned = load_file(base_path), load_file(tuned_path)
    spectra = [torch.linalg.svd(tuned[key] - base[key], full_matrices=False)[1] for key in base]
    return [float(values[_RANK:].norm() / values.norm()) for values in spectra]


def run(scratch: Path) -> Iterator[Result]:
    paths = _save_pair(scratch, 4)
    ours, theirs = best_times(lambda: cw.Adapter.extract(*paths, _RANK), lambda: _errors_by_full_svd(*paths), repeats=2)
    excess = max(cw.Adapter.extract(*paths, _RANK).modules["error"] / _errors_by_full_svd(*paths)) - 1
    yield Result(
        "extract rank 16 from four 2048 × 2048 matrices",
        "≥ 5× faster than `torch.linalg.svd` of each; error within 1% of the best",
        f"{theirs / ours:.1f}× ({seconds(ours)} against {seconds(theirs)}); {excess:.3%} over the best",
        theirs / ours >= 5 and excess <= 0.01,
    )
    peaks = [
        peak_memory(f"import ckpt_widgets as cw; cw.Adapter.extract(*{list(map(str, each))}, {_RANK})")
        for each in (paths, _save_pair(scratch, 40))
    ]
    yield Result(
        "peak memory of extracting from ten times the matrices",
        "≤ 1.2×",
        f"{peaks[1] / peaks[0]:.2f}× ({format_bytes(peaks[1])} against {format_bytes(peaks[0])})",
        peaks[1] <= 1.2 * peaks[0],
    )
    flags = [
        cw.lora_experts(adapter)["flag"]
        for model, optimizer in product(MODELS, OPTIMIZERS)
        for adapter in trained_adapters(model, optimizer, steps=(1, 10, 150))
    ]
    alarms = sum(each.isin(["outlier", "non-finite", "incomplete"]).any() for each in flags)
    dead = sum((each == "dead").any() for each in flags)
    yield Result(
        f"sound adapters: {len(MODELS)} small models × {len(OPTIMIZERS)} optimizers, after 1, 10 and 150 steps",
        "no outlier",
        f"{alarms} of {len(flags)} have one; {dead} have an expert that no token reached",
        not alarms,
    )
