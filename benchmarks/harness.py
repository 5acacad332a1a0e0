"""What every benchmark shares. A benchmark is a module with `run(scratch) -> Iterator[Result]`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

# VmHWM, because ru_maxrss of a child starts from its parent's.
_REPORT_PEAK = "\nprint(next(int(l.split()[1]) * 1024 for l in open('/proc/self/status') if l.startswith('VmHWM')))"


@dataclass(frozen=True)
class Result:
    work: str
    target: str
    measured: str  # the ratio, and the two figures that it comes from
    met: bool


def print_rows(name: str) -> bool:
    """Run one benchmark, and tell whether it met every target."""
    met = []
    with tempfile.TemporaryDirectory(prefix="ckpt-widgets-bench-") as scratch:
        for row in import_module(f"benchmarks.bench_{name}").run(Path(scratch)):
            print(f"| {row.work} | {row.target} | {row.measured} | {'yes' if row.met else 'no'} |", flush=True)
            met.append(row.met)
    return all(met)


def best_times(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """The best wall time of each, in seconds. They take turns, so that a noisy moment hits all alike."""
    best = [float("inf")] * len(works)
    for turn in range(repeats):
        # Each goes first in its turn: what ran just before decides how much memory the system has at hand.
        for position in ((turn + step) % len(works) for step in range(len(works))):
            start = time.perf_counter()
            result = works[position]()
            best[position] = min(best[position], time.perf_counter() - start)
            del result
    return best


def run_python(code: str) -> str:
    """Run code in a new process, and give what it prints."""
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def peak_memory(code: str) -> int:
    """The peak resident bytes of a new process that runs the code. Linux only."""
    return int(run_python(code + _REPORT_PEAK).split()[-1])


def seconds(duration: float) -> str:
    return f"{duration:.2f} s" if duration >= 1 else f"{duration * 1000:.3g} ms"
