"""What the words in a key mean, whatever the model: `q`, `query` and `wq` are one idea."""

import re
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
IDEAS = {word: tuple(ideas.split()) for ideas, words in _SYNONYMS.items() for word in words.split()}

# The names that training wrappers put into every key.
WRAPPERS = ("_orig_mod", "module", "_forward_module", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")

# What the last name of a key says about the tensor's part in its layer.
WEIGHT, BIAS, MEAN, VARIANCE, COUNT = "weight", "bias", "mean", "variance", "count"
_LEAF_NAMES = {
    WEIGHT: "weight kernel gamma scale embedding embeddings w g",
    BIAS: "bias beta b offset",
    MEAN: "running_mean _mean mean moving_mean",
    VARIANCE: "running_var _variance var moving_variance",
    COUNT: "num_batches_tracked",
}
LEAVES = {leaf: role for role, leaves in _LEAF_NAMES.items() for leaf in leaves.split()}
_LEAF = re.compile(r"(?:(.*)[./])?([^./]*?)(?::[0-9#]+)?", re.DOTALL)

# The projections of attention and of a gated feed-forward layer, in the order in which fused tensors hold them.
PARTS = ("query", "key", "value", "gate", "up")
_PART_NAMES = ("q|query", "k|key", "v|value", "gate|w1|wi_0", "up|w3|wi_1")
_PART_PATTERNS = [re.compile(rf"(^|[^a-z])w?({names})([^a-z]|$)", re.IGNORECASE) for names in _PART_NAMES]

# The projections of a feed-forward layer, in the order in which models declare them.
PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
_PROJECTION_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "w13": "gate_up_proj"}
_PROJECTION_NAMES |= {name.removesuffix("_proj"): name for name in PROJECTIONS}
_EXPERT_WORD = re.compile(r"(?<!shared_)(?:expert|moe|_exps|switch_mlp)", re.IGNORECASE)


def words_of(text: str) -> list[str]:
    return [part for word in _WORD.findall(text) for part in _GLUE.split(word.lower())]


@lru_cache(maxsize=16384)
def ideas_of(name: str) -> tuple[str, ...]:
    """The ideas in a name, in its order. A word that we do not know stands for itself."""
    return tuple(idea for word in words_of(name) if not word.isdigit() for idea in IDEAS.get(word, (word,)))


def split_leaf(key: str) -> tuple[str, str]:
    """A key's module and its last name: `dense/kernel:0` gives `dense` and `kernel`."""
    match = _LEAF.fullmatch(key)
    assert match is not None
    return match[1] or "", match[2]


def weight_path(key: str) -> str:
    """The module whose weight this is. A bare parameter stands for itself."""
    return key.removesuffix(".weight") if key.endswith(".weight") else key.removesuffix(".kernel")


def part_of(name: str) -> str | None:
    """Which of `PARTS` a module of this name is."""
    return next((part for part, pattern in zip(PARTS, _PART_PATTERNS, strict=True) if pattern.search(name)), None)


def projection_of(name: str) -> str:
    """One of `PROJECTIONS` for each of its spellings. Any other name comes back as it is."""
    return _PROJECTION_NAMES.get(name, name)


def is_projection(path: str) -> bool:
    return projection_of(path.rpartition(".")[2]) in PROJECTIONS


def names_experts(path: str) -> bool:
    """Whether the path ends in a container of experts, or in one of its projections."""
    *_, parent, leaf = ("", "", *path.split("."))
    if leaf in ("gate", "router") and "expert" not in parent:
        return False
    return not leaf.startswith("shared") and bool(_EXPERT_WORD.search(leaf) or _EXPERT_WORD.search(parent))
