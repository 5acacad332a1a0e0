"""What the words in a key mean, whatever the model: `q`, `query` and `wq` are one idea."""

import re
from dataclasses import dataclass
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_A-Za-z]+")
_GLUE = re.compile(r"(?<=^[qkv])(?=(?:pos|content|proj|norm|bias)$)|(?<=^g)(?=qkv$)|(?<=^qkv)(?=g$)")  # qpos, gqkv
_SYNONYMS = {
    "query": "q query queries wq",
    "key": "k key keys wk",
    "value": "v value values wv",
    "query key value": "qkv wqkv qkvz",
    "key value": "kv wkv",
    "query key": "qk",
    "out": "o out output outputs wo",
    "in": "in input inputs wi inp",
    "attention": "attn attention attentions att mha attns",
    "attention cross": "crossattention xattn multihead encdec ca",
    "attention self": "sa",
    "cross": "cross",
    "mlp": "mlp ffn ff ffw feedforward feed forward moe mlps",
    "norm": "norm norms ln layernorm layrnorm rmsnorm bn batchnorm gn groupnorm normalization rms",
    "norm final": "lnf",
    "conv": "conv convs convolution cv",
    "conv depthwise": "dwconv",
    "conv pointwise": "pwconv",
    "depthwise": "dw depthwise depth",
    "pointwise": "pw pwl pointwise point",
    "embed": "embed embeds embedding embeddings embedder emb embd embs",
    "embed token": "wte",
    "embed position": "wpe",
    "token": "token tokens tok word words vocab",
    "position": "pos position positions positional",
    "class": "cls class",
    "head": "head heads classifier classification lm unembed logits score predictions",
    "final": "final f last",
    "before": "pre before",
    "after": "post after",
    "gate": "gate gating g router",
    "expert": "expert experts",
    "shared": "shared share",
    "up": "up upsample upsampler upsamplers upsampling",
    "down": "down downsample downsampler downsamplers downsampling",
    "shortcut": "shortcut skip residual",
    "middle": "mid middle",
    "encoder": "enc encoder",
    "decoder": "dec decoder",
    "vision": "vision visual vit image img",
    "text": "text txt language llm context caption add added",
    "audio": "audio speech",
    "time": "time timestep t",
    "scale": "scale ls lambda",
    "modulation": "mod modulation ada",
    "stem": "stem patch patchify patchifier",
    "projector": "projector connector merger",
    "register": "reg register storage",
    "block": "layer layers block blocks blk h resblocks resnets stage stages",
    "linear": "proj projection linear lin dense fc w",
    "model": "model transformer backbone net module base tower to c",
}
_IDEAS = {word: tuple(ideas.split()) for ideas, words in _SYNONYMS.items() for word in words.split()}
_VAGUE = {"block", "linear", "model", "self"}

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
ROLES = frozenset({"query", "key", "value", "gate", "up", "down"})


@dataclass(frozen=True)
class Meaning:
    """A name as weighted features: the whole of it, and the part that names the layer itself."""

    whole: dict[str, float]
    own: dict[str, float]
    ideas: frozenset[str]  # of the layer's own name
    order: float | None  # where such a layer usually stands among its siblings


def words_of(text: str) -> list[str]:
    return [part for word in _WORD.findall(text) for part in _GLUE.split(word.lower())]


@lru_cache(maxsize=16384)
def meaning_of(label: str, ndim: int, is_repeated: bool) -> Meaning:
    """`label` is a unit's path, with `#` for the numbers that count its repeats."""
    segments = [segment for segment in re.split(r"[./]", label) if segment != "#"]
    named = [at for at, segment in enumerate(segments) if set(_ideas(segment)) - _VAGUE]
    start = named[-1] if named else 0
    if start < len(segments) - 2:
        start = len(segments) - 1 - segments[-1].isdigit()
    whole: dict[str, float] = {}
    own: dict[str, float] = {}
    for at, segment in enumerate(segments):
        _raise(whole, _features(segment), 1.0 if at >= start else 0.7)
        _raise(own, _features(segment), 1.0 if at >= start else 0.45 if at == start - 1 else 0.0)
    ideas = {idea for segment in segments[start:] for idea in _ideas(segment)}
    near = {idea for segment in segments[-3:] for idea in _ideas(segment)}
    implied = _implied(".".join(segments).lower(), ideas, near, ndim, is_repeated)
    for features in (whole, own):
        _raise(features, implied, 1.0)
    ideas |= {idea for idea, weight in implied.items() if weight >= 0.8}
    order = _norm_order(ideas, near) if "norm" in ideas and not ideas & ROLES else _layer_order(ideas | set(implied))
    return Meaning(whole, own, frozenset(ideas), order)


def merged(meanings: list[Meaning]) -> Meaning:
    """The meaning of a fusion of layers."""
    whole: dict[str, float] = {}
    own: dict[str, float] = {}
    for meaning in meanings:
        _raise(whole, meaning.whole, 1.0)
        _raise(own, meaning.own, 1.0)
    return Meaning(whole, own, frozenset().union(*(meaning.ideas for meaning in meanings)), None)


def spelled_order(name: str) -> list[str]:
    """The ideas in a name as it spells them: `up_gate_proj` gives up, then gate."""
    return list(_ideas(name))


def _raise(features: dict[str, float], more: dict[str, float], factor: float) -> None:
    for name, weight in more.items():
        if weight * factor > features.get(name, 0.0):
            features[name] = weight * factor


@lru_cache(maxsize=16384)
def _ideas(segment: str) -> tuple[str, ...]:
    return tuple(idea for word in words_of(segment) if not word.isdigit() for idea in _IDEAS.get(word, (word,)))


@lru_cache(maxsize=16384)
def _features(segment: str) -> dict[str, float]:
    features = {f"={segment}": 0.45}
    for word in words_of(segment):
        if word.isdigit():
            features[f"number {word}"] = 0.45
            continue
        ideas = _IDEAS.get(word, (word,))
        weight = 0.35 if ideas[0] in _VAGUE else 1.0
        _raise(features, dict.fromkeys(ideas, 1.0) | {f"'{word}": 0.35}, weight)
        if word not in _IDEAS:
            _raise(features, {word: 0.8, f"{word[:4]}…": 0.6}, 1.0)
    return features


def _implied(name: str, ideas: set[str], near: set[str], ndim: int, is_repeated: bool) -> dict[str, float]:
    """What a name says without spelling it: `attn.proj` is an output, `mlp.c_fc` goes up."""
    implied: dict[str, float] = {}
    if re.search(r"encoder_attn|encdec|(attn|attention)_?2\b", name):
        implied["cross"] = 0.7
    if re.search(r"(attn|attention)_?1\b", name):
        implied["self"] = 0.35
    if "norm" in ideas:
        return implied | ({} if is_repeated or near & {"embed", "stem", "before", "in"} else {"final": 0.4})
    if ndim == 1:
        return implied | {"vector": 0.4}
    if "attention" in near and "mlp" not in near:
        part = next((part for part, pattern in _ATTENTION_PARTS if re.search(pattern, name)), "")
        return implied | dict.fromkeys(part.split(), 1.0)
    if near & {"mlp", "expert"} or (is_repeated and _BARE_MLP.search(name)):
        part = next((part for part, pattern in _MLP_PARTS if re.search(pattern, name)), "")
        return implied | {"mlp": 0.6} | dict.fromkeys(part.split(), 0.7 if " " in part else 1.0)
    if re.search(r"(^|\.)(att_proj|c_attn)$", name):
        return implied | dict.fromkeys(("query", "key", "value"), 1.0) | {"attention": 0.6}
    if re.search(r"ff_proj$", name):
        return implied | {"up": 0.7, "gate": 0.7}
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
