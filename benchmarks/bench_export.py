"""Export: its speed beside `cp` and safetensors, its memory, and how its time grows."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from math import prod
from pathlib import Path

import numpy as np

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, run_python, seconds
from ckpt_widgets.core.wording import format_bytes

RENAME = "^layers -> model.blocks"
LAYER = (4096, 4096)  # 33.6 MB in bfloat16
EMBEDDING = (32768, 4096)  # 268 MB, the largest tensor
LAYERS_IN = {"1 GB": 22, "10 GB": 290}
# What is exported: the rules, the destination's name and the options.
EXPORTS = {
    "renamed": (RENAME, "out.safetensors", {}),
    "transposed, to torch": ("weight | transpose", "out.pt", {}),
    "cast to float16, sharded": ("", "out", {"dtype": "float16", "max_shard_size": "300MB"}),
}


def write_source(path: Path, shapes: dict[str, tuple[int, ...]]) -> Path:
    header, size = {}, 0
    for key, shape in shapes.items():
        header[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size := size + 2 * prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    block = (np.random.default_rng(0).standard_normal(2**22, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size, block.nbytes):
            file.write(block.view(np.uint8)[: size - done].data)
    return path


def model_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    return {"embed.weight": EMBEDDING} | {f"layers.{number}.weight": LAYER for number in range(layers)}


def remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class Removing:
    """Removes an output when `best_times` lets go of it, which is after the clock has stopped."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __del__(self) -> None:
        remove(self.path)


def export(source: Path, out: Path, **options: str) -> Removing:
    cw.Converter(source, rules=RENAME).export(out, progress=False, **options)
    return Removing(out)


def copy(source: Path, out: Path) -> Removing:
    subprocess.run(["cp", source, out], check=True)
    return Removing(out)


def speed(source: Path) -> Iterator[Result]:
    from safetensors.torch import load_file, save_file

    out = source.with_name("out.safetensors")

    def load_and_save() -> Removing:
        save_file({key.replace("layers", "model.blocks"): value for key, value in load_file(source).items()}, out)
        return Removing(out)

    ours, cp, library = best_times(lambda: export(source, out), lambda: copy(source, out), load_and_save, repeats=12)
    work = "rename-only export of 1 GB safetensors"
    yield Result(work, "≤ 1.2× `cp`", f"{ours / cp:.2f}× ({seconds(ours)}, {seconds(cp)})", ours <= 1.2 * cp)
    measured = f"{ours / library:.2f}× ({seconds(ours)}, {seconds(library)})"
    yield Result(work, "faster than load, rename, `save_file`", measured, ours < library)


def memory(source: Path, size: str) -> Iterator[Result]:
    start = "import ckpt_widgets as cw; cw.Converter"
    idle = peak_memory(start)
    for what, (rules, name, options) in EXPORTS.items():
        out = source.with_name(name)
        used = peak_memory(
            f"{start}({str(source)!r}, rules={rules!r}).export({str(out)!r}, progress=False, **{options})"
        )
        yield Result(
            f"peak memory of exporting {size}, {what}",
            "≤ 300 MB",
            f"{format_bytes(used - idle)} over the idle process",
            used - idle <= 300e6,
        )
        if out.suffix == ".pt" and out.stat().st_size > 2**32:
            yield loads_in_torch(source, out)
        remove(out)


def loads_in_torch(source: Path, out: Path) -> Result:
    is_equal = run_python(
        f"import torch, ckpt_widgets as cw\nsource, loaded = cw.Checkpoint({str(source)!r}), torch.load({str(out)!r}, "
        "mmap=True)\nprint(all(torch.equal(loaded[key], source[key].T) for key in list(source)[::29]))"
    )
    met = is_equal.strip() == "True"
    return Result("`torch.load` of that 10 GB file", "equal values", "equal" if met else "different", met)


def growth(what: str, small: Path, large: Path, shard_size: str) -> Result:
    out = small.with_name("out")
    works = (lambda source=source: export(source, out, max_shard_size=shard_size) for source in (small, large))
    copies = (lambda source=source: copy(source, out) for source in (small, large))
    short, long, short_copy, long_copy = best_times(*works, *copies, repeats=9)
    measured = f"{long / short:.1f}× ({seconds(long)}, {seconds(short)}); `cp` {long_copy / short_copy:.1f}×"
    return Result(f"sharded export, ten times the {what}", "≤ 12× the time", measured, long <= 12 * short)


def even_source(scratch: Path, keys: int, shape: tuple[int, ...]) -> Path:
    shapes = {f"layers.{number // 100}.experts.{number % 100}.weight": shape for number in range(keys)}
    return write_source(scratch / f"{keys}-{prod(shape)}.safetensors", shapes)


def run(scratch: Path) -> Iterator[Result]:
    for size, layers in LAYERS_IN.items():
        source = write_source(scratch / "source.safetensors", model_shapes(layers))
        if size == "1 GB":
            yield from speed(source)
        yield from memory(source, size)
        source.unlink()
    yield growth("keys", even_source(scratch, 10_000, (16, 16)), even_source(scratch, 100_000, (16, 16)), "2MB")
    yield growth("bytes", even_source(scratch, 100, (1024, 1024)), even_source(scratch, 100, (10240, 1024)), "100MB")
