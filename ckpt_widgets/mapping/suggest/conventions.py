"""What shapes hide: the order of fused parts, and layouts that go with certain names."""

import re
from collections.abc import Mapping
from dataclasses import replace

from ckpt_widgets.mapping.suggest.series import Series
from ckpt_widgets.mapping.suggest.vocabulary import spelled_order

_BY_HEAD = re.compile(r"query_key_value")
_PAIRED_ROTARY = re.compile(r"(^|\.)w[qk]$")
_HALVED_ROTARY = re.compile(r"(^|\.)[qk]_proj$")
_HEAD_COUNTS = ("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
_KEY_HEAD_COUNTS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "num_query_groups")


def in_stored_order(fusion: Series, whole: Series) -> Series:
    """The parts in the order that the fused name spells, as in `up_gate_proj`; else in the usual one."""
    spelled = spelled_order(whole.label.rpartition(".")[2])
    common = frozenset.intersection(*(part.meaning.ideas for part in fusion.parts))
    places = [
        min((spelled.index(i) for i in part.meaning.ideas - common if i in spelled), default=-1)
        for part in fusion.parts
    ]
    if -1 in places or len(set(places)) < len(places):
        return fusion
    return replace(fusion, parts=tuple(fusion.parts[places.index(place)] for place in sorted(places)))


def usual_groups(whole: Series, config: Mapping[str, object]) -> int:
    """In how many groups a fused tensor of this name usually stores its rows; 0 if in none, or not known."""
    counts = (config.get(name) for name in (*_KEY_HEAD_COUNTS, *_HEAD_COUNTS))
    heads = next((count for count in counts if isinstance(count, int)), 0)
    return heads if _BY_HEAD.search(whole.label) and not config.get("multi_query") else 0


def head_counts(config: Mapping[str, object]) -> list[int]:
    """Every number of heads that a config states, in its nested configs too."""
    own = [count for name in (*_HEAD_COUNTS, *_KEY_HEAD_COUNTS) if isinstance(count := config.get(name), int)]
    return own + [count for inner in config.values() if isinstance(inner, dict) for count in head_counts(inner)]


def fusion_doubt(fusion: Series) -> str:
    names = [part.name for part in fusion.parts]
    if fusion.meaning.ideas >= {"key", "value"}:
        return f"assumes the order {', '.join(names)}; rows stored head by head need groups="
    return f"assumes the order {', '.join(names)}, and that they are not interleaved"


def hidden_layout(source: Series, target: Series, *, from_other_format: bool) -> str:
    """Why two layers of one shape may still store their rows differently."""
    labels = source.label, target.label
    ideas = source.meaning.ideas & target.meaning.ideas
    if len(source.first.shape) < 2 or source.name == target.name:
        return ""
    if ideas >= {"query", "key", "value"} and not all(re.search("qkv", label.lower()) for label in labels):
        return "both are fused, but one may store its rows head by head"
    is_rotary = any(_PAIRED_ROTARY.search(a) and _HALVED_ROTARY.search(b) for a, b in (labels, labels[::-1]))
    if is_rotary or (from_other_format and ideas & {"query", "key"} and "value" not in ideas):
        return "rotary rows may need rope_to_halves or rope_to_pairs"
    return ""


def swaps_halves(source: Series, target: Series) -> bool:
    """A modulation gives shift, then scale; the linear layer of a final adaptive norm gives scale, then shift."""
    shape = source.first.shape
    if len(shape) != 2 or shape[0] != 2 * shape[1] or source.count > 1 or source.parts or target.parts:
        return False
    pairs = (source, target), (target, source)
    return any("modulation" in a.meaning.whole and re.search(r"norm_out\.", b.label) for a, b in pairs)
