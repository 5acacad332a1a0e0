"""A mixture-of-experts model of any size, as sparse safetensors files that take no room on disk."""

import json
from itertools import count, islice
from math import prod
from pathlib import Path

EXPERTS = 256


def moe_keys(total: int) -> list[str]:
    def layer(number: int) -> list[str]:
        names = [f"self_attn.{name}_proj" for name in "qkvo"]
        names += [f"mlp.experts.{expert}.{name}_proj" for expert in range(EXPERTS) for name in ("gate", "up", "down")]
        return [f"model.layers.{number}.{name}.weight" for name in names]

    return list(islice((key for number in count() for key in layer(number)), total))


def write_sparse(path: Path, keys: list[str], shape: tuple[int, ...]) -> Path:
    size = prod(shape) * 2
    entries = {
        key: {"dtype": "BF16", "shape": shape, "data_offsets": [row * size, (row + 1) * size]}
        for row, key in enumerate(sorted(keys))
    }
    header = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size * len(keys))
    return path


def write_sharded(folder: Path, keys: list[str], shape: tuple[int, ...], shards: int) -> Path:
    folder.mkdir()
    weight_map = {}
    for number in range(shards):
        name = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        part = keys[number * len(keys) // shards : (number + 1) * len(keys) // shards]
        write_sparse(folder / name, part, shape)
        weight_map |= dict.fromkeys(part, name)
    index = {"metadata": {"total_size": prod(shape) * 2 * len(keys)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
    return folder
