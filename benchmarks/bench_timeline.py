"""`cw.timeline` on 10 and on 100 steps, and beside the torch script that it replaces."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds
from ckpt_widgets.core.wording import format_bytes


def _script(files: list[Path]) -> list[tuple[int, int, float, float]]:
    rows, before = [], {}
    for file in files:
        now = load_file(file)
        for key, values in now.items():
            change = float((values - before[key]).norm() / before[key].norm()) if key in before else 0.0
            rows.append((int(values.isnan().sum()), int(values.isinf().sum()), float(values.norm()), change))
        before = now
    return rows


def run(scratch: Path) -> Iterator[Result]:
    weights = {f"layers.{n}.weight": torch.randn(512, 512) for n in range(16)} | {
        "embed.weight": torch.randn(4096, 512)
    }
    weights |= {f"layers.{n}.bias": torch.randn(512) for n in range(16)}
    short, long = scratch / "short", scratch / "long"
    for folder, count in ((short, 10), (long, 100)):
        folder.mkdir()
        for step in range(count):
            save_file(
                {key: values + 1e-3 * step for key, values in weights.items()}, folder / f"step_{step}.safetensors"
            )
    files = [long / f"step_{step}.safetensors" for step in range(100)]
    work = f"Timeline of 100 steps of {format_bytes(files[0].stat().st_size)}"

    ten, hundred, script = best_times(
        lambda: cw.timeline(short), lambda: cw.timeline(long), lambda: _script(files), repeats=3
    )
    yield Result(
        work,
        "at most 12× the time of 10",
        f"{hundred / ten:.1f}× ({seconds(hundred)}, {seconds(ten)})",
        hundred <= 12 * ten,
    )
    yield Result(
        work,
        "faster than a torch script",
        f"{script / hundred:.1f}× ({seconds(hundred)}, {seconds(script)})",
        hundred < script,
    )
    low, high = (peak_memory(f"import ckpt_widgets as cw; cw.timeline({str(folder)!r})") for folder in (short, long))
    yield Result(
        work,
        "the memory of 10, within a fifth",
        f"{high / low:.2f}× ({format_bytes(high)}, {format_bytes(low)})",
        high <= 1.2 * low,
    )
