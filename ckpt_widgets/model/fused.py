"""How a fused tensor holds its parts. Every layout has the same shape, so only names and the config can tell."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import gcd

from ckpt_widgets.model.config import HEADS, KEY_HEADS, Config
from ckpt_widgets.model.names.words import ideas_of

QKV, GATE_UP = ("query", "key", "value"), ("gate", "up")
BLOCKS, BY_HEAD, INTERLEAVED = "one after another", "head by head", "interleaved"

_QKV = re.compile(r"(?i)qkv|query_key_value")
_GATE_UP = re.compile(r"gate_up|up_gate|w12|w13|mlp1")
# `wqkv` is InternLM2's name. MPT and ModernBERT write `Wqkv` and store blocks, as Kimi's vision tower does.
_NAMES_BY_HEAD = re.compile(r"query_key_value|linear_qkv|^(?!.*vision).*\bwqkv\b")
_MODELS_BY_HEAD = ("gpt_neox", "bloom", "falcon", "persimmon", "fuyu", "internlm2")
_KEYS_OF_GPT_OSS = ("gate_up_proj_bias", "gate_up_proj_blocks", "mlp1_weight")
_PAIRED_ROTARY = re.compile(r"(^|\.)w[qk]$")
_HALVED_ROTARY = re.compile(r"(^|\.)[qk]_proj$")
_USUAL_HEAD_SIZES = (64, 128, 80, 96, 32, 256, 16, 8)
_FEWEST_HEADS, _MOST_HEADS = 4, 256
_ROWS_OF_A_LARGE_MODEL = 2048  # from here on, heads of 128 are commoner than heads of 64


@dataclass(frozen=True)
class FusedLayout:
    """The likeliest layout. It is never more than that, so a rule that rests on it is a guess."""

    order: str = BLOCKS
    groups: int | None = 1  # head by head, their number; None where nothing suggests one
    is_stated: bool = False  # whether a config gave that number


def fused_parts(name: str) -> tuple[str, ...]:
    """`QKV` or `GATE_UP` where the name says that it is such a fusion; else empty."""
    if _QKV.search(name):
        return QKV
    return GATE_UP if _GATE_UP.search(name) else ()


def fused_layout(name: str, config: Config, rows: Sequence[int] = (), keys: Iterable[str] = ()) -> FusedLayout:
    """`rows` is the size of each part along the fused axis. `config` and `keys` are those of the fused side."""
    parts = fused_parts(name)
    if parts == GATE_UP and (config.model_type == "gpt_oss" or any(key.endswith(_KEYS_OF_GPT_OSS) for key in keys)):
        return FusedLayout(INTERLEAVED)
    if parts != QKV or not (_NAMES_BY_HEAD.search(name) or config.model_type in _MODELS_BY_HEAD):
        return FusedLayout()
    shares_key_heads = len(set(rows)) > 1
    # Where several queries share a key, ChatGLM and the first Falcon store blocks under this name.
    if shares_key_heads and "query_key_value" in name and not config.is_on("new_decoder_architecture"):
        return FusedLayout()
    common = gcd(*rows)
    names = KEY_HEADS if shares_key_heads else (*HEADS, *KEY_HEADS) if rows else (*KEY_HEADS, *HEADS)
    if stated := [count for count in config.sizes(names) if common % count == 0]:
        return FusedLayout(BY_HEAD if stated[0] > 1 else BLOCKS, stated[0], is_stated=True)
    guesses = (count for count in usual_head_counts(common) if count >= _FEWEST_HEADS)
    return FusedLayout(BY_HEAD, next(guesses, None))


def head_counts(config: Config) -> list[int]:
    """Every number of groups that the config allows a qkv stored head by head, the likeliest first."""
    return list(dict.fromkeys(config.sizes((*KEY_HEADS, *HEADS))))


def usual_head_counts(rows: int) -> list[int]:
    """The numbers of heads that a projection of so many rows tends to have, the likeliest first."""
    sizes = (128, *_USUAL_HEAD_SIZES) if rows >= _ROWS_OF_A_LARGE_MODEL else _USUAL_HEAD_SIZES
    return [rows // size for size in dict.fromkeys(sizes) if rows and rows % size == 0]


def possible_head_counts(rows: int, config: Config) -> list[int]:
    """Every number of groups above 1 that divides the rows: the stated ones, the usual ones, and then the rest."""
    counts = dict.fromkeys([*head_counts(config), *usual_head_counts(rows), *range(2, min(rows // 2, _MOST_HEADS) + 1)])
    return [count for count in counts if count > 1 and rows % count == 0]


def spelled_order(name: str) -> list[str]:
    """The parts in the order that a fused name spells them: `up_gate_proj` gives up, then gate."""
    return list(ideas_of(name))


def rotary_orders_differ(first: str, second: str) -> bool:
    """Whether two modules' names belong to code that pairs rotary rows differently: `wq` and `q_proj`."""
    return any(_PAIRED_ROTARY.search(a) and _HALVED_ROTARY.search(b) for a, b in ((first, second), (second, first)))


def halves_are_swapped(first: str, second: str) -> bool:
    """A modulation gives shift, then scale; the linear layer of an adaptive norm gives scale, then shift."""
    pairs = (first, second), (second, first)
    return any("ada" in a.lower() and re.search(r"norm\w*\.linear", b) for a, b in pairs)
