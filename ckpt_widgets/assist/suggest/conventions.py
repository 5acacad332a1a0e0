"""What shapes hide: the order of fused parts, and layouts that go with certain names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import gcd

from ckpt_widgets.assist.suggest.series import Series
from ckpt_widgets.assist.suggest.vocabulary import spelled_order
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.heads import HEAD_COUNTS, KEY_HEAD_COUNTS

_BY_HEAD = re.compile(r"query_key_value")
_PAIRED_ROTARY = re.compile(r"(^|\.)w[qk]$")
_HALVED_ROTARY = re.compile(r"(^|\.)[qk]_proj$")
_FEWEST_HEADS = 4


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


def usual_groups(fusion: Series, whole: Series, config: Mapping[str, object]) -> tuple[int, str]:
    """In how many groups a fused tensor of this name usually stores its rows, and the doubt that goes with that."""
    rows = [part.first.shape[0] for part in fusion.parts]
    if not _BY_HEAD.search(whole.label) or (len(set(rows)) > 1 and not config.get("new_decoder_architecture")):
        return 1, fusion_doubt(fusion)
    counts = [config.get(name) for name in (HEAD_COUNTS if len(set(rows)) == 1 else KEY_HEAD_COUNTS)]
    if stated := [count for count in counts if isinstance(count, int) and count > 0 and gcd(*rows) % count == 0]:
        return stated[0], f"assumes rows stored head by head, in {stated[0]} groups"
    guessed = next((count for count in usual_head_counts(gcd(*rows)) if count >= _FEWEST_HEADS), 1)
    return guessed, "assumes rows stored head by head, and guesses their number: set groups= to the model's heads"


def usual_head_counts(rows: int) -> list[int]:
    sizes = (128, 64) if rows >= 2048 else (64, 128)
    return [rows // size for size in (*sizes, 80, 96, 32, 256, 16, 8) if rows % size == 0]


def head_counts(config: Mapping[str, object]) -> list[int]:
    """Every number of heads that a config states, in its nested configs too."""
    own = [count for name in (*HEAD_COUNTS, *KEY_HEAD_COUNTS) if isinstance(count := config.get(name), int)]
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
    is_respelled = source.name != target.name
    if len(source.first.shape) < 2 or not (is_respelled or source.first.shape != target.first.shape):
        return ""
    if ideas >= {"query", "key", "value"} and not all(re.search("qkv", label.lower()) for label in labels):
        return "both are fused, but one may store its rows head by head"
    if is_respelled and any(series.meaning.ideas >= {"gate", "up"} for series in (source, target)):
        return "gate and up are fused, and one side may interleave them or have them in the other order"
    is_rotary = any(_PAIRED_ROTARY.search(a) and _HALVED_ROTARY.search(b) for a, b in (labels, labels[::-1]))
    if is_rotary or (from_other_format and ideas & {"query", "key"} and "value" not in ideas):
        return "rotary rows may need rope_to_halves or rope_to_pairs"
    return ""


def swaps_halves(source: Series, target: Series, shape: Shape) -> bool:
    """A modulation gives shift, then scale; the linear layer of an adaptive norm gives scale, then shift."""
    if len(shape) != 2 or shape[0] != 2 * shape[1] or source.parts or target.parts:
        return False
    pairs = (source, target), (target, source)
    return any("ada" in a.label.lower() and re.search(r"norm\w*\.linear", b.label) for a, b in pairs)
