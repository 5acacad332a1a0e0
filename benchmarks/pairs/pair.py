"""A pair of layouts of one architecture, and what the generators share."""

import re
import zlib
from dataclasses import dataclass

import torch

StateDict = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Pair:
    name: str  # "family/model"
    source: StateDict
    expected: StateDict  # what a right conversion gives, bit for bit

    def reversed(self) -> "Pair":
        return Pair(f"{self.name}-back", self.expected, self.source)


def is_held_out(name: str) -> bool:
    """A third of the architectures, picked by a hash of the name, are kept out of tuning."""
    return zlib.crc32(name.partition("/")[2].removesuffix("-back").encode()) % 3 == 0


def randomized(tensors: StateDict, seed: int = 0) -> StateDict:
    """The same keys and shapes with values that are all different, so that no mix-up can pass."""
    generator = torch.Generator().manual_seed(seed)
    return {
        key: torch.randn(tensor.shape, generator=generator)
        if tensor.is_floating_point()
        else torch.randint(0, 10_000, tensor.shape, generator=generator).to(tensor.dtype)
        for key, tensor in tensors.items()
    }


def renamed(tensors: StateDict, *substitutions: tuple[str, str]) -> StateDict:
    """Each regular expression applied in turn to every key."""
    result = {}
    for key, tensor in tensors.items():
        for pattern, replacement in substitutions:
            key = re.sub(pattern, replacement, key)
        result[key] = tensor
    assert len(result) == len(tensors)
    return result


def fused(tensors: StateDict, parts: list[str], whole: str) -> StateDict:
    """The modules named `parts` joined along their rows as `whole`."""
    result = dict(tensors)
    for key in [key for key in tensors if f".{parts[0]}." in key]:
        keys = [key.replace(f".{parts[0]}.", f".{part}.") for part in parts]
        if all(name in result for name in keys):
            result[key.replace(f".{parts[0]}.", f".{whole}.")] = torch.cat([result.pop(name) for name in keys])
    return result
