"""A model larger than the machine, and how opening grows with keys and bytes."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import ckpt_widgets as cw
from benchmarks.harness import Result, best_times, peak_memory, seconds
from benchmarks.sparse_model import moe_keys, write_sharded, write_sparse
from tests.range_server import serve

RULES = "\n".join(
    [
        *("^model -> net", "layers.{i} -> blocks.{i+1}", "self_attn -> attn", "mlp -> moe"),
        *(f"{name}_proj -> w{name}" for name in ("q", "k", "v", "o", "gate", "up", "down")),
        *("wq.weight | transpose", "wk.weight | transpose", "{wgate,wup} -> {w1,w3}", "wdown -> w2"),
        *(
            "experts.{e} -> local.{e}",
            "weight$ -> kernel",
            "blocks.{i}.attn | where i%2=0 | cast float32",
            "attn -> mixer",
        ),
        "^net ->",
    ]
)
BROWSE = """
import ckpt_widgets as cw
explorer = cw.CheckpointExplorer({folder!r})
explorer.search = "experts.17."
assert len(explorer.selection)
assert len(cw.Converter(explorer.checkpoint, rules={rules!r}).plan) == 90_000
"""


def read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(int.from_bytes(file.read(8), "little"))


def run(scratch: Path) -> Iterator[Result]:
    yield from huge_model(scratch)
    yield from growth(scratch)


def huge_model(scratch: Path) -> Iterator[Result]:
    folder = write_sharded(scratch / "huge", moe_keys(90_000), (2048, 1900), shards=160)
    headers = [read_header(path) for path in sorted(folder.glob("*.safetensors"))]
    ours, framed, peer = best_times(
        lambda: cw.Checkpoint(folder), lambda: cw.Checkpoint(folder).frame, lambda: list(map(json.loads, headers))
    )
    peak = peak_memory(BROWSE.format(folder=str(folder), rules=RULES))
    yield Result(
        "700 GB in 160 shards and 90,000 keys: open, browse, plan 20 rules",
        "under 500 MB; open in ≤ 1.5× `json.loads` on the headers",
        f"{peak / 1e6:.0f} MB; {ours / peer:.2f}× ({seconds(ours)} against {seconds(peer)}), "
        f"{framed / peer:.2f}× with the frame",
        peak < 500e6 and ours <= 1.5 * peer,
    )
    with serve(scratch) as server:
        assert len(cw.Checkpoint(f"{server.url}/huge").frame) == 90_000
        fetched, needed = sum(server.sent), sum(map(len, headers))
    yield Result(
        "the same over HTTP",
        "≤ 2× the headers' bytes",
        f"{fetched / needed:.2f}× ({fetched / 1e6:.1f} MB against {needed / 1e6:.1f} MB)",
        fetched <= 2 * needed,
    )


def growth(scratch: Path) -> Iterator[Result]:
    works: dict[str, Callable[[Path], object]] = {
        "open": lambda path: cw.Checkpoint(path).frame,
        "open and plan": lambda path: cw.Converter(path, rules=RULES).plan,
    }
    cases = {
        "keys (10,000 to 100,000)": [(10_000, (8, 16)), (100_000, (8, 16))],
        "bytes (0.1 to 1 GB)": [(500, (100, 1024)), (500, (1000, 1024))],
    }
    for grown, sizes in cases.items():
        paths = [
            write_sparse(scratch / f"{n}.safetensors", moe_keys(keys), shape) for n, (keys, shape) in enumerate(sizes)
        ]
        times = {name: best_times(*(partial(work, path) for path in paths), repeats=7) for name, work in works.items()}
        ratios = {name: large / small for name, (small, large) in times.items()}
        measured = ", ".join(f"{name} {ratio:.1f}×" for name, ratio in ratios.items())
        yield Result(f"ten times the {grown}", "≤ 12× the time", measured, max(ratios.values()) <= 12)
