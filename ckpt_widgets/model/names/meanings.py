"""What a layer's whole name means, as weighted features that can be compared across models."""

import re
from dataclasses import dataclass
from functools import lru_cache

from ckpt_widgets.model.names.words import IDEAS, PARTS, ideas_of, words_of

VAGUE = {"block", "linear", "model", "self"}

# A layer's part in its block, from its last names. The first that fits holds.
_ATTENTION_PARTS = (
    ("query key value", r"(in_proj|c_attn|att_proj|w_pack)$"),
    ("out", r"(\.|^)(c_proj|proj|projection|dense|linear|fc|output\.dense|proj_attn)$"),
)
_MLP_PARTS = (
    ("gate up", r"(\b|_)(w12|w13|weights_in|input_linear)$"),
    ("gate", r"(\b|_)(wi_0|fc_0|fc12)$"),
    ("up", r"(\b|_)(wi_1|fc_1|fc11|w3|v1|c_fc|wi|fc_in|h_to_4h|ff_proj)$|intermediate\.dense$"),
    ("down", r"(\b|_)(w2|c_proj|wo|4h_to_h|out|(fc|linear|lin|dense|pwconv)_?2|output_linear)$|output\.dense$"),
    ("gate up", r"(\b|_)(w1|(fc|linear|lin|dense|pwconv)_?1)$"),
)
_BARE_MLP = re.compile(
    r"(fc|linear|lin|pwconv)_?[12]$|(intermediate|output)\.dense$|(\.|^)(w[123]|wi(_[01])?)$|dense\.wo$"
)
_ORDER = ("query", "key", "value", "gate", "up", "in", "down", "out")
ROLES = frozenset({*PARTS, "down"})

# How much a feature counts, from 0 to 1. These were tuned on the ports in benchmarks/pairs.
_FULL = 1.0  # an idea that the layer's own name spells, or surely implies
_UNKNOWN_WORD = 0.8
_LIKELY = 0.7  # an idea in an outer module's name, or one of two that the name may imply
_PARTIAL = 0.6  # the first letters of an unknown word, or the block that a name implies
_HINT = 0.45  # the exact spelling, a number, or the name of the module just outside
_FAINT = 0.35  # a vague word, or the choice of one synonym over another


@dataclass(frozen=True)
class Meaning:
    """A name as weighted features: the whole of it, and the part that names the layer itself."""

    whole: dict[str, float]
    own: dict[str, float]
    ideas: frozenset[str]  # of the layer's own name
    order: float | None  # where such a layer usually stands among its siblings


@lru_cache(maxsize=16384)
def meaning_of(label: str, ndim: int, is_repeated: bool) -> Meaning:
    """`label` is a unit's path, with `#` for the numbers that count its repeats."""
    segments = [segment for segment in re.split(r"[./]", label) if segment != "#"]
    named = [at for at, segment in enumerate(segments) if set(ideas_of(segment)) - VAGUE]
    start = named[-1] if named else 0
    if start < len(segments) - 2:
        start = len(segments) - 1 - segments[-1].isdigit()
    whole: dict[str, float] = {}
    own: dict[str, float] = {}
    for at, segment in enumerate(segments):
        _raise(whole, _features(segment), _FULL if at >= start else _LIKELY)
        _raise(own, _features(segment), _FULL if at >= start else _HINT if at == start - 1 else 0.0)
    ideas = {idea for segment in segments[start:] for idea in ideas_of(segment)}
    near = {idea for segment in segments[-3:] for idea in ideas_of(segment)}
    implied = _implied(".".join(segments).lower(), ideas, near, ndim, is_repeated)
    for features in (whole, own):
        _raise(features, implied, _FULL)
    ideas |= {idea for idea, weight in implied.items() if weight > _LIKELY}
    order = _norm_order(ideas, near) if "norm" in ideas and not ideas & ROLES else _layer_order(ideas | set(implied))
    return Meaning(whole, own, frozenset(ideas), order)


def merged(meanings: list[Meaning]) -> Meaning:
    """The meaning of a fusion of layers."""
    whole: dict[str, float] = {}
    own: dict[str, float] = {}
    for meaning in meanings:
        _raise(whole, meaning.whole, _FULL)
        _raise(own, meaning.own, _FULL)
    return Meaning(whole, own, frozenset().union(*(meaning.ideas for meaning in meanings)), None)


def _raise(features: dict[str, float], more: dict[str, float], factor: float) -> None:
    for name, weight in more.items():
        if weight * factor > features.get(name, 0.0):
            features[name] = weight * factor


@lru_cache(maxsize=16384)
def _features(segment: str) -> dict[str, float]:
    features = {f"={segment}": _HINT}
    for word in words_of(segment):
        if word.isdigit():
            features[f"number {word}"] = _HINT
            continue
        ideas = IDEAS.get(word, (word,))
        weight = _FAINT if ideas[0] in VAGUE else _FULL
        _raise(features, dict.fromkeys(ideas, _FULL) | {f"'{word}": _FAINT}, weight)
        if word not in IDEAS:
            _raise(features, {word: _UNKNOWN_WORD, f"{word[:4]}…": _PARTIAL}, _FULL)
    return features


def _implied(name: str, ideas: set[str], near: set[str], ndim: int, is_repeated: bool) -> dict[str, float]:
    """What a name says without spelling it: `attn.proj` is an output, `mlp.c_fc` goes up."""
    implied: dict[str, float] = {}
    if re.search(r"encoder_attn|encdec|(attn|attention)_?2\b", name):
        implied["cross"] = _LIKELY
    if re.search(r"(attn|attention)_?1\b", name):
        implied["self"] = _FAINT
    if "norm" in ideas:
        return implied | ({} if is_repeated or near & {"embed", "stem", "before", "in"} else {"final": 0.4})
    if ndim == 1:
        return implied | {"vector": 0.4}
    if "attention" in near and "mlp" not in near:
        part = next((part for part, pattern in _ATTENTION_PARTS if re.search(pattern, name)), "")
        return implied | dict.fromkeys(part.split(), _FULL)
    if near & {"mlp", "expert"} or (is_repeated and _BARE_MLP.search(name)):
        part = next((part for part, pattern in _MLP_PARTS if re.search(pattern, name)), "")
        return implied | {"mlp": _PARTIAL} | dict.fromkeys(part.split(), _LIKELY if " " in part else _FULL)
    if re.search(r"(^|\.)(att_proj|c_attn)$", name):
        return implied | dict.fromkeys(("query", "key", "value"), _FULL) | {"attention": _PARTIAL}
    if re.search(r"ff_proj$", name):
        return implied | {"up": _LIKELY, "gate": _LIKELY}
    if re.search(r"(^|\.)(output|fc|embed_out|final_layer\.linear|proj_out)$", name) and not is_repeated:
        return implied | {"head": 0.9}
    if name.rpartition(".")[2] == "shared":
        return implied | {"embed": 0.9, "token": 0.9}
    if "down" in near and ndim >= 3:
        return implied | {"shortcut": 0.5}
    return implied


def _layer_order(ideas: set[str]) -> float | None:
    return next((float(rank) for rank, idea in enumerate(_ORDER) if idea in ideas), None)


def _norm_order(ideas: set[str], near: set[str]) -> float | None:
    """Where a norm stands in a block: before attention, after it, before the MLP, after it."""
    side = 0.4 if ideas & {"after"} else -0.4 if ideas & {"before"} else 0.0
    if "cross" in near:
        return 1.5 + side / 4
    if "mlp" in near:
        return 2.5 + side
    if "attention" in near:
        return 0.6 + side - 0.1 * ("self" in ideas)
    if ideas & {"in", "before"}:
        return 0.0
    if near & {"final", "out", "after"}:
        return 3.0
    return None
