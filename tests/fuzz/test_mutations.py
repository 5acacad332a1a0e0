"""The fuzzer's property, on seeded mutations."""

import pickle
import pickletools
import random

import pytest

import ckpt_widgets as cw
from ckpt_widgets.formats import location
from ckpt_widgets.formats.pickles.opcodes import push_plain
from tests.fuzz.exercise import exercise
from tests.fuzz.seeds import build_seeds

ROUNDS = 120
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**40,
    2**70,
    1.5,
    float("nan"),
    "",
    "a",
    b"a",
    (),
    (1,),
    (-1, 2),
    [],
    [[]],
    {},
    {1: 2},
]


@pytest.fixture(scope="module")
def seeds():
    return build_seeds()


def mutate_bytes(data, chance):
    changed = bytearray(data)
    for _ in range(chance.choice((1, 1, 2, 5))):
        at, other = chance.randrange(len(changed) + 1), chance.randrange(len(data))
        patch = chance.choice(
            (chance.randbytes(1), chance.randbytes(1), b"", b"\0", b"\xff" * 4, data[other : other + 8])
        )
        changed[at : at + chance.choice((len(patch), len(patch), len(patch), 1, 0))] = patch
    return bytes(changed[: chance.randrange(len(data))] if chance.random() < 0.1 else changed)


def mutate_pickle(data, chance):
    """Keep the pickle well formed, but put another value where one was: that reaches the code behind the parser."""
    operations = list(pickletools.genops(data))
    ends = [start for operation, _, start in operations[1:]]
    pushes = [end for (operation, *_), end in zip(operations, ends, strict=False) if operation.stack_after]
    at = chance.choice(pushes)
    stored = sum(operation.name.endswith(("PUT", "MEMOIZE")) for operation, _, start in operations if start < at)
    earlier = pickle.LONG_BINGET + chance.randrange(stored or 1).to_bytes(4, "little")
    value = earlier if chance.random() < 0.4 else push_plain(chance.choice(ODD_VALUES))
    return data[:at] + pickle.POP + value + data[at:]


def test_any_mutation_opens_or_is_refused(seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(location, "_CLOCK_TICK_SECONDS", 0)
    for name, seed in seeds.items():
        original, chance = seed.original, random.Random(name)
        assert exercise(seed.write(tmp_path, original)), name
        is_pickle = original.startswith(b"\x80")
        for number in range(ROUNDS):
            mutate = mutate_pickle if is_pickle and number % 2 else mutate_bytes
            exercise(seed.write(tmp_path, mutate(original, chance)))


@pytest.mark.parametrize("change", ["overwritten", "truncated", "replaced"])
def test_every_read_fails_once_the_file_has_changed(seeds, tmp_path, change):
    for name, seed in seeds.items():
        folder = tmp_path / name
        folder.mkdir()
        checkpoint = cw.Checkpoint(seed.write(folder, seed.original))
        for path in list(folder.iterdir()):
            content = path.read_bytes()
            if change == "replaced":
                path.unlink()
            path.write_bytes(content[: len(content) // 2] if change == "truncated" else content[::-1])
        for key in (key for key, record in checkpoint.records.items() if record.blob):
            with pytest.raises(cw.CheckpointError, match="changed since"):
                checkpoint[key]
