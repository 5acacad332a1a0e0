"""Indexing a Paddle file, whose arrays lie inside its pickle."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds
from ckpt_widgets.core.wording import format_bytes

_TENSORS = 300
_ROW = 1024
_MEMORY_NOISE = 5e6


def _save(path: Path, nbytes: int) -> Path:
    import paddle

    weight = paddle.to_tensor(np.random.default_rng(0).random((nbytes // _TENSORS // _ROW // 4 + 1, _ROW), np.float32))
    paddle.save({f"layers.{layer}.weight": weight for layer in range(_TENSORS)}, str(path))
    return path


def run(scratch: Path) -> Iterator[Result]:
    import paddle

    large, small = _save(scratch / "large.pdparams", 10**9), _save(scratch / "small.pdparams", 10**7)
    ours, theirs = best_times(lambda: cw.Checkpoint(large).frame, lambda: paddle.load(str(large)), repeats=10)
    yield Result(
        "frame of a 1 GB .pdparams",
        "≥ 20× faster than `paddle.load`",
        f"{theirs / ours:.0f}× ({seconds(ours)} against {seconds(theirs)})",
        theirs / ours >= 20,
    )
    peaks = [peak_memory(f"import ckpt_widgets as cw; cw.Checkpoint({str(path)!r}).frame") for path in (large, small)]
    yield Result(
        "peak memory for that frame",
        "does not grow with the file",
        f"{format_bytes(peaks[0])} for 1 GB, {format_bytes(peaks[1])} for 10 MB",
        peaks[0] - peaks[1] < _MEMORY_NOISE,
    )
    large.unlink()
