"""Random changes to a file. `chance` is a `random.Random`."""

import pickle
import pickletools

from ckpt_widgets.formats.writers.opcodes import push_plain

ODD_VALUES = [
    *(None, True, -1, 0, 3, 2**40, 2**70, 1.5, float("nan"), "", "a"),
    *(b"a", (), (1,), (-1, 2), [], [[]], {}, {1: 2}),
]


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
