"""Opening a file, against torch and safetensors."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, run_python, seconds
from benchmarks.sparse_model import moe_keys, write_sparse

TENSORS = 256


def save_torch(path: Path, megabytes: int) -> Path:
    rows = megabytes * 2**20 // (TENSORS * 1024 * 4)
    torch.save({f"layers.{n // 8}.part{n % 8}.weight": torch.full((rows, 1024), n * 1.0) for n in range(TENSORS)}, path)
    return path


def all_shapes(path: Path) -> list[list[int]]:
    with safe_open(path, "pt") as file:
        return [file.get_slice(key).get_shape() for key in file.keys()]  # noqa: SIM118 - it is no dict


def run(scratch: Path) -> Iterator[Result]:
    large, small = save_torch(scratch / "large.pt", 1024), save_torch(scratch / "small.pt", 10)
    ours, load, mapped = best_times(
        lambda: cw.Checkpoint(large).frame, lambda: torch.load(large), lambda: torch.load(large, mmap=True)
    )
    yield Result(
        f"frame of a 1 GB torch file of {TENSORS} tensors, warm process",
        "≥ 50× faster than `torch.load`, and faster than `mmap=True`",
        f"{load / ours:.0f}× and {mapped / ours:.1f}× ({seconds(ours)} against {seconds(load)} and {seconds(mapped)})",
        load / ours >= 50 and ours < mapped,
    )

    opening = "import ckpt_widgets as cw; cw.Checkpoint({!r}).frame"
    ours, peer = best_times(lambda: run_python(opening.format(str(large))), lambda: run_python("import torch"))
    peaks = [peak_memory(opening.format(str(path))) / 1e6 for path in (small, large)]
    yield Result(
        "new process to frame",
        "under 0.5× the time of `import torch`; memory does not grow with the file",
        f"{ours / peer:.2f}× ({seconds(ours)} against {seconds(peer)}); "
        f"{peaks[0]:.0f} MB at 10 MB, {peaks[1]:.0f} MB at 1 GB",
        ours / peer < 0.5 and peaks[1] < 1.05 * peaks[0],
    )

    many = write_sparse(scratch / "many.safetensors", moe_keys(100_000), (8, 16))
    ours, peer = best_times(lambda: cw.Checkpoint(many).frame, lambda: all_shapes(many))
    yield Result(
        "frame of a 100,000-key safetensors file",
        "faster than `safe_open` and `get_slice` for every shape",
        f"{peer / ours:.2f}× faster ({seconds(ours)} against {seconds(peer)})",
        ours < peer,
    )
