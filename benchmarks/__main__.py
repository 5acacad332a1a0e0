"""`python -m benchmarks [NAME ...]` runs the benchmarks and prints their table as Markdown."""

import argparse
import sys
import tempfile
from importlib import import_module
from pathlib import Path

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}; all by default")
chosen = parser.parse_args().names or NAMES
if unknown := set(chosen) - set(NAMES):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

print("| Work | Target | Measured | Met |\n|---|---|---|---|")
missed = 0
for name in chosen:
    with tempfile.TemporaryDirectory(prefix="ckpt-widgets-bench-") as scratch:
        for result in import_module(f"benchmarks.bench_{name}").run(Path(scratch)):
            missed += not result.met
            print(
                f"| {result.work} | {result.target} | {result.measured} | {'yes' if result.met else 'no'} |", flush=True
            )
sys.exit(bool(missed))
