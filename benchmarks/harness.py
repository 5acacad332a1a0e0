"""What every benchmark shares. A benchmark is a module with `run(scratch) -> Iterator[Result]`."""

import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

# VmHWM, because ru_maxrss of a child starts from its parent's.
_REPORT_PEAK = "\nprint(next(int(l.split()[1]) * 1024 for l in open('/proc/self/status') if l.startswith('VmHWM')))"


@dataclass(frozen=True)
class Result:
    work: str
    target: str
    measured: str  # the ratio, and the two figures that it comes from
    met: bool


def best_times(*works: Callable[[], object], repeats: int = 5) -> list[float]:
    """The best wall time of each, in seconds. They take turns, so that a noisy moment hits all alike."""
    best = [float("inf")] * len(works)
    for _ in range(repeats):
        for position, work in enumerate(works):
            start = time.perf_counter()
            result = work()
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
