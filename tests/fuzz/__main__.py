"""Coverage-guided fuzzing of our parsers with atheris.

python -m tests.fuzz WORK                                   # write the seeds, and list their names
python -m tests.fuzz WORK gguf -max_total_time=60           # fuzz one; further options go to libFuzzer
python -m tests.fuzz WORK gguf WORK/gguf-crash-...          # repeat a finding
"""

import pickle
import random
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

from tests.fuzz.seeds import build_seeds


def main(work: Path, name: str = "", *options: str) -> None:
    # Built in a run of its own, so that the fuzzing process never imports torch.
    if not name:
        work.mkdir(parents=True, exist_ok=True)
        (work / "seeds.pkl").write_bytes(pickle.dumps(seeds := build_seeds()))
        print(*seeds)
        return
    seed = pickle.loads((work / "seeds.pkl").read_bytes())[name]
    corpus = work / name
    corpus.mkdir(exist_ok=True)
    (corpus / "seed").write_bytes(seed.original)
    with atheris.instrument_imports(include=["ckpt_widgets"]):
        import ckpt_widgets.checkpoint  # noqa: F401
        from ckpt_widgets.formats.files import location
        from tests.fuzz.exercise import exercise
        from tests.fuzz.mutations import mutate_pickle
    location._CLOCK_TICK_SECONDS = 0  # no waiting for the file's time to settle

    def mutate(data: bytes, longest: int, number: int) -> bytes:
        if number % 2 and data.startswith(b"\x80"):
            with suppress(ValueError, IndexError):  # no longer a pickle
                return mutate_pickle(data, random.Random(number))[:longest]
        return atheris.Mutate(data, longest)

    inputs = [] if any(not option.startswith("-") for option in options) else [str(corpus)]
    limits = ["-len_control=0", "-timeout=20", "-rss_limit_mb=2000", f"-artifact_prefix={work}/{name}-"]
    with tempfile.TemporaryDirectory(dir=work) as folder:
        arguments = [sys.argv[0], *limits, *options, *inputs]
        atheris.Setup(arguments, lambda data: exercise(seed.write(Path(folder), data)), custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
