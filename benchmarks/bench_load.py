"""`cw.load` beside `load_state_dict(load_file(path))`: time, and memory beyond the model's own."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds
from ckpt_widgets.core.wording import format_bytes

LAYERS, WIDTH = 32, 2048
SIZE = LAYERS * WIDTH * WIDTH * 4
SETUP = f"""
import torch, safetensors.torch, ckpt_widgets as cw
cw.load(torch.nn.Linear(1, 1), torch.nn.Linear(1, 1))
model = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range({LAYERS})))
"""


def run(scratch: Path) -> Iterator[Result]:
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    save_file(model.state_dict(), path := str(scratch / "model.safetensors"))
    work = f"Load {format_bytes(SIZE)} into a live model"
    ours, theirs = best_times(lambda: cw.load(model, path), lambda: model.load_state_dict(load_file(path)), repeats=3)
    measured = f"{ours / theirs:.1f}×: {seconds(ours)}, against {seconds(theirs)}"
    yield Result(work, "none; load_state_dict keeps no old values to undo with", measured, met=True)

    codes = "", f"cw.load(model, {path!r})", f"model.load_state_dict(safetensors.torch.load_file({path!r}))"
    idle, ours, theirs = (peak_memory(SETUP + code) for code in codes)
    measured = f"{format_bytes(max(ours - idle, 0))}, against {format_bytes(theirs - idle)}"
    yield Result(f"{work}: memory beyond the model", "≤ a fifth of the model", measured, ours - idle <= SIZE / 5)
