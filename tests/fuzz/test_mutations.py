"""The fuzzer's property, on seeded mutations."""

import random

import pytest

import ckpt_widgets as cw
from ckpt_widgets.formats.files import location
from tests.fuzz.exercise import exercise
from tests.fuzz.mutations import mutate_bytes, mutate_pickle
from tests.fuzz.seeds import build_seeds

ROUNDS = 120


@pytest.fixture(scope="module")
def seeds():
    return build_seeds()


@pytest.mark.slow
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
