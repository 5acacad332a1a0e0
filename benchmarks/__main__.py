"""`python -m benchmarks [NAME ...]` runs the benchmarks and prints their table as Markdown."""

import argparse
import subprocess
import sys
from pathlib import Path

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)}; all by default")
chosen = parser.parse_args().names or NAMES
if unknown := set(chosen) - set(NAMES):
    parser.error(f"no such benchmark: {', '.join(sorted(unknown))}")

print("| Work | Target | Measured | Met |\n|---|---|---|---|", flush=True)
# A process each, so that no benchmark inherits another's imports or heap.
code = "import sys; from benchmarks.harness import print_rows; sys.exit(not print_rows(sys.argv[1]))"
statuses = [subprocess.run([sys.executable, "-c", code, name]).returncode for name in chosen]
sys.exit(any(statuses))
