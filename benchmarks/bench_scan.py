"""`stats()` against torch's reductions, the memory of a scan and a diff, and how both grow."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds

GIGABYTE = 2**30
SIDE = 4096


def write_file(path: Path, tensor: torch.Tensor, count: int) -> Path:
    """A safetensors file of `count` copies of the tensor."""
    data, dtype = tensor.view(torch.uint8).numpy().tobytes(), "BF16" if tensor.dtype == torch.bfloat16 else "F32"
    entries = {
        f"layers.{n // 100}.experts.{n % 100}.weight": {
            "dtype": dtype,
            "shape": list(tensor.shape),
            "data_offsets": [n * len(data), (n + 1) * len(data)],
        }
        for n in range(count)
    }
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines([data] * count)
    return path


def torch_loop(tensors: list[torch.Tensor]) -> list[list[float]]:
    """The peer. Its tensors are in memory already, while `stats()` reads the file."""
    rows = []
    for tensor in tensors:
        x = tensor.float()
        figures = x.isnan().sum(), x.isinf().sum(), (x == 0).sum(), x.min(), x.max(), x.mean(), x.std(), x.norm()
        rows.append([figure.item() for figure in figures])
    return rows


def plain_read(path: Path) -> None:
    buffer = bytearray(2 * 2**20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def speed(path: Path, name: str, least: int) -> Result:
    tensors = list(cw.Checkpoint(path).values())
    found, expected = cw.Checkpoint(path).stats().iloc[0].tolist(), torch_loop(tensors[:1])[0]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=1e-2, atol=1e-6)
    ours, read = best_times(lambda: cw.Checkpoint(path).stats(), lambda: plain_read(path))
    (peer,) = best_times(lambda: torch_loop(tensors), repeats=2)
    measured = (
        f"{peer / ours:.0f}× ({seconds(ours)} against {seconds(peer)}); "
        f"{ours / read:.1f}× one plain read ({seconds(read)})"
    )
    target = f"≥ {least}× faster than `.float()` and one torch reduction per figure"
    return Result(f"`stats()` on 1 GB of {name}", target, measured, peer / ours >= least)


def memory(work: str, code: str) -> Result:
    # Eight threads, the most that any machine uses by default.
    imports = "import concurrent.futures as futures, ckpt_widgets as cw; cw.Checkpoint, cw.diff\n"
    imports += "threads = futures.ThreadPoolExecutor(8)\n"
    extra = (peak_memory(imports + code) - peak_memory(imports)) / 1e6
    return Result(
        f"peak memory of {work}, on 8 threads", "≤ 300 MB over the idle process", f"{extra:.0f} MB", extra <= 300
    )


def growth(what: str, small: list[Path], large: list[Path]) -> Iterator[Result]:
    for name, work in (("scan", lambda a, _: cw.Checkpoint(a).stats()), ("diff", cw.diff)):
        few, many = best_times(lambda: work(*small), lambda: work(*large))  # noqa: B023 - used at once
        measured = f"{many / few:.1f}× ({seconds(many)} against {seconds(few)})"
        yield Result(f"{name} of ten times the {what}", "at most 12× the time", measured, many / few <= 12)


def run(scratch: Path) -> Iterator[Result]:
    torch.manual_seed(0)
    weight = torch.randn(SIDE, SIDE) * 0.02
    for tensor, name, least in ((weight.bfloat16(), "bfloat16", 20), (weight, "float32", 6)):
        path = write_file(scratch / f"{name}.safetensors", tensor, GIGABYTE // tensor.nbytes)
        yield speed(path, name, least)
        path.unlink()

    # One tensor, so that a reader of whole tensors would fail.
    whole = weight.repeat(GIGABYTE // weight.nbytes, 1)
    a, b = write_file(scratch / "a.safetensors", whole, 1), scratch / "b.pt"
    torch.save({next(iter(cw.Checkpoint(a))): whole.mul_(1.01).T.contiguous().T}, b)
    del whole
    yield memory("a scan of one 1 GB tensor", f"cw.Checkpoint({str(a)!r}).stats(executor=threads)")
    yield memory(
        "a diff of two 1 GB tensors, one a transposed view", f"cw.diff({str(a)!r}, {str(b)!r}, executor=threads)"
    )
    a.unlink()
    b.unlink()

    for what, tensor, count in (("keys (100,000)", weight[:4, :16].clone(), 10_000), ("bytes (1.3 GB)", weight, 2)):
        sides = tensor, tensor + 0.001 * torch.randn_like(tensor)
        small, large = (
            [write_file(scratch / f"{n}-{times}.safetensors", side, count * times) for n, side in enumerate(sides)]
            for times in (1, 10)
        )
        yield from growth(what, small, large)
        for path in small + large:
            path.unlink()
