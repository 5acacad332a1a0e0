"""Which layers of the two models answer to each other, going by where the plan sends their weights."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ckpt_widgets.verify.recording import Weight

Links = Mapping[str, Collection[str]]  # a key of the target model to the keys of the source model that fill it


@dataclass(frozen=True)
class Pair:
    sources: tuple[str, ...]  # several where projections were fused, or where a weight is tied
    keys: tuple[str, ...]  # of the target model
    is_block: bool  # the smallest enclosing layers that both models call, where their parts do not correspond


def match_names(keys: Collection[str], model_keys: Collection[str]) -> dict[str, str]:
    """A checkpoint's keys as a model spells them, where one of the two has a wrapper's prefix."""
    spellings: Counter[tuple[str, str]] = Counter({("", ""): sum(key in model_keys for key in keys)})
    for ours, theirs, is_added in ((model_keys, keys, True), (keys, model_keys, False)):
        for key in ours:
            segments = key.split(".")
            for depth in range(1, min(len(segments), 4)):
                if ".".join(segments[depth:]) in theirs:
                    prefix = ".".join(segments[:depth]) + "."
                    spellings[("", prefix) if is_added else (prefix, "")] += 1
    removed, added = spellings.most_common(1)[0][0]
    candidates = {key: (added + key.removeprefix(removed), key) for key in keys}
    return {key: name for key, names in candidates.items() for name in reversed(names) if name in model_keys}


class _Side:
    def __init__(self, weights: Mapping[str, Weight], called: Collection[str]) -> None:
        self._called = called
        self.inside: dict[str, list[str]] = defaultdict(list)
        for key in weights:
            for layer in _ancestors(key):
                self.inside[layer].append(key)
        self._matrices = {key for key, weight in weights.items() if weight.ndim >= 2}

    def owner(self, key: str) -> str:
        """The innermost layer around a key or layer that ran; "" is the whole model."""
        return next((layer for layer in _ancestors(key) if layer in self._called), "")

    def around(self, keys: Iterable[str]) -> str:
        """The innermost layer that ran and holds all the keys."""
        enclosing = [_ancestors(key) for key in keys] or [[""]]
        shared = set(enclosing[0]).intersection(*enclosing)
        return next((layer for layer in enclosing[0] if layer in shared and layer in self._called), "")

    def is_simple(self, layer: str) -> bool:
        """Whether the layer is one projection or norm, so that its output follows from its own weights."""
        keys = self.inside[layer]
        is_own = all(self.owner(key) == layer for key in keys)
        return bool(layer) and is_own and len(self._matrices.intersection(keys)) <= 1


def _ancestors(key: str) -> list[str]:
    segments = key.split(".")
    return [".".join(segments[:depth]) for depth in range(len(segments) - 1, -1, -1)]


def pair_layers(
    links: Links,
    source_weights: Mapping[str, Weight],
    source_called: Collection[str],
    target_weights: Mapping[str, Weight],
    target_called: Collection[str],
) -> dict[str, Pair]:
    """The counterpart of each target layer that has one."""
    source, target = _Side(source_weights, source_called), _Side(target_weights, target_called)
    back: dict[str, list[str]] = defaultdict(list)
    for key, origins in links.items():
        for origin in origins:
            back[origin].append(key)
    tied: dict[str, list[str]] = defaultdict(list)
    for key, weight in source_weights.items():
        tied[weight.tied_to or key].append(key)

    def enclose(layer: str) -> tuple[str, str]:
        """Widen both sides until each holds all of the other's weights."""
        while True:
            origin = source.around(name for key in target.inside[layer] for name in links.get(key, ()))
            reached = [key for name in source.inside[origin] for key in back[name]]
            wider = target.around([*target.inside[layer], *reached])
            if wider == layer:
                return origin, layer
            layer = wider

    pairs: dict[str, Pair] = {}
    for layer in dict.fromkeys(target.owner(key) for key in links if links[key]):
        origins = [name for key in target.inside[layer] for name in links.get(key, ())]
        twins = [twin for name in origins for twin in tied[source_weights[name].tied_to or name]]
        simple = [owner for owner in dict.fromkeys(map(source.owner, origins + twins)) if source.is_simple(owner)]
        if target.is_simple(layer) and simple:
            pairs[layer] = Pair(tuple(simple), tuple(target.inside[layer]), is_block=False)
        elif all(block := enclose(layer)):
            pairs[block[1]] = Pair(block[:1], tuple(target.inside[block[1]]), is_block=True)
    return pairs
