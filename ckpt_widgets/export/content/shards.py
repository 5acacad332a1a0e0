"""Dealing tensors into files, and the index that lists them."""

import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real

import msgspec

from ckpt_widgets.core.errors import CheckpointError
from ckpt_widgets.formats.contents import Tensors
from ckpt_widgets.formats.writers.writer import Payload

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes from a number, or from text such as "5GB" (decimal) or "512 MiB" (binary)."""
    count = 0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, unit, is_binary = match.groups()
        count = int(Decimal(number) * (1024 if is_binary else 1000) ** " kmgt".index((unit or " ").lower()))
    elif isinstance(size, Real) and not isinstance(size, bool) and 1 <= float(size) < float("inf"):
        count = int(float(size))
    if count < 1:
        raise CheckpointError(f"max_shard_size={size!r} is not a size. Give a number of bytes, or text such as '5GB'.")
    return count


def deal(tensors: Tensors, limit: int, *, goes_with: Mapping[str, str], weightless: Mapping[str, str]) -> list[Tensors]:
    """Shards of at most `limit` bytes, in order; a tensor that is larger has one to itself.

    A key of `goes_with` lands in the shard of the key that it names. Those of `weightless` take no room.
    """
    bundles: dict[str, Tensors] = {}
    for key, record in tensors.items():
        bundles.setdefault(goes_with.get(key, key), {})[key] = record
    shards: list[Tensors] = [{}]
    used = 0
    for bundle in bundles.values():
        size = sum(record.nbytes for key, record in bundle.items() if key not in weightless)
        if used and size and used + size > limit:
            shards.append({})
            used = 0
        shards[-1].update(bundle)
        used += size
    return shards


def index_of(paths: Sequence[str], shards: Sequence[Payload]) -> bytes:
    names = (path.rpartition("/")[2] for path in paths)
    weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard.tensors}
    total_size = sum(shard.nbytes for shard in shards)
    index = json.dumps({"metadata": {"total_size": total_size}, "weight_map": weight_map})
    return msgspec.json.format(index.encode(), indent=2) + b"\n"  # json's own indenting is several times slower
