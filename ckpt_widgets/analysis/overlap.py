"""How two sets of keys compare: their commonest prefixes, and what each has that the other lacks."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckpt_widgets.core.keys import natural_order


@dataclass(frozen=True)
class Prefix:
    name: str
    count: int
    share: float


@dataclass(frozen=True)
class Overlap:
    """Keys compared by name. The unmatched ones are grouped by prefix, largest group first."""

    shared: int
    source_total: int
    target_total: int
    source_only: dict[str, list[str]]
    target_only: dict[str, list[str]]

    @property
    def source_share(self) -> float:
        return self.shared / max(self.source_total, 1)

    @property
    def target_share(self) -> float:
        return self.shared / max(self.target_total, 1)


def prefix_of(key: str) -> str:
    return key.partition(".")[0]


def top_prefixes(keys: Collection[str], count: int = 3) -> list[Prefix]:
    """The commonest first segments, with their shares of the keys."""
    return [Prefix(name, size, size / len(keys)) for name, size in Counter(map(prefix_of, keys)).most_common(count)]


def group_by_prefix(keys: Iterable[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        groups[prefix_of(key)].append(key)
    return dict(sorted(groups.items(), key=lambda group: (-len(group[1]), natural_order(group[0]))))


def key_overlap(source_keys: Iterable[str], target_keys: Iterable[str]) -> Overlap:
    source, target = dict.fromkeys(source_keys), dict.fromkeys(target_keys)
    return Overlap(
        shared=len(source.keys() & target.keys()),
        source_total=len(source),
        target_total=len(target),
        source_only=group_by_prefix(key for key in source if key not in target),
        target_only=group_by_prefix(key for key in target if key not in source),
    )
