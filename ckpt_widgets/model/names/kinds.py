"""Layer kinds, told from a key's segments and its module's weight shape."""

import re
from collections.abc import Mapping
from functools import lru_cache

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.model.names.words import BIAS, LEAVES, WEIGHT, WRAPPERS, ideas_of
from ckpt_widgets.model.templates import fold

ATTENTION, FEED_FORWARD, CONVOLUTION = "attention", "feed-forward", "convolution"
EMBEDDING, NORMALIZATION, OTHER = "embedding", "normalization", "other"

_WEIGHTS = ("weight", "kernel", "weight_v", "weight_orig")
_PARAMETRIZED = ("parametrizations.weight.original1", "parametrizations.weight.original")
_PARAMETRIZATION = re.compile(r"\bparametrizations\.(\w+)\..*")
_NORM_LEAVES = {leaf for leaf, role in LEAVES.items() if role not in (WEIGHT, BIAS) and "_" in leaf}
_PLAIN_LEAVES = {*_WEIGHTS, "bias", "weight_g", "scale", "gamma", "beta"}
_SILENT = ("#", *WRAPPERS)
_ATTENTION_MODULE = re.compile(r"(to_|w_?)?(q|k|v|query|key|value)(_proj|_lin)?|o_proj|query_key_value")
_FEED_FORWARD_MODULE = re.compile(r"(gate|up|down|gate_up)_(proj|lora_[ab])|dense_(h_to_4h|4h_to_h)|.*router.*")
# These names mean feed-forward only inside a repeated block; at the top of a model they are its head.
_BLOCK_FEED_FORWARD_MODULE = re.compile(r"fc_?([12]|in|out)|linear_?[12]|pwconv[12]|output")


def kind_of(key: str, tensors: Mapping[str, TensorRecord]) -> str:
    """The kind of the layer that owns `key`. A bias takes the kind of the weight beside it."""
    plain = _PARAMETRIZATION.sub(r"\1", key) if "parametrizations" in key else key
    module, dot, leaf = plain.rpartition(".")
    weight = next((record for name in _WEIGHTS + _PARAMETRIZED if (record := tensors.get(module + dot + name))), None)
    belongs_to_weight = weight is not None and leaf in _PLAIN_LEAVES
    shape = weight.shape if weight is not None and belongs_to_weight else tensors[key].shape
    return _kind(fold(plain), len(shape), is_gain=belongs_to_weight and len(shape) == 1 and shape[0] > 1)


@lru_cache(maxsize=8192)
def _kind(template: str, ndim: int, *, is_gain: bool) -> str:
    segments = re.split(r"[./]", template)
    leaf = segments[-1].partition(":")[0]
    names = [name for name in (segments[:-1] if leaf in _PLAIN_LEAVES else segments) if name not in _SILENT]
    words = [set(ideas_of(name)) for name in names]
    is_named_norm = any("norm" in word.replace("normal", "") for own in words[-1:] for word in own)
    if leaf in _NORM_LEAVES or (is_named_norm and (ndim <= 1 or leaf in _PLAIN_LEAVES)):
        return NORMALIZATION
    if is_gain and not (words and words[-1] & {"prelu", "act", "activation"}):
        return NORMALIZATION
    inner = _innermost_kind(names, words, in_block="#" in segments)
    # A 1x1 convolution that serves as a query is attention; a patch embedding is still a convolution.
    if ndim >= 3 and leaf in _PLAIN_LEAVES and inner not in (ATTENTION, FEED_FORWARD):
        return CONVOLUTION
    if ndim >= 4 and leaf in _PLAIN_LEAVES and any(word.endswith("conv") for own in words[-1:] for word in own):
        return CONVOLUTION
    return inner


def _innermost_kind(names: list[str], words: list[set[str]], *, in_block: bool) -> str:
    for name, own in zip(reversed(names), reversed(words), strict=True):
        if ("embed" in own and "rotary" not in own) or name in ("shared", "cls_token", "mask_token"):
            return EMBEDDING
        if own & {"attention", "attnpool"} or own >= {"query", "key", "value"} or _ATTENTION_MODULE.fullmatch(name):
            return ATTENTION
        if own & {"mlp", "expert", "intermediate"} or _FEED_FORWARD_MODULE.fullmatch(name) or name == "DenseReluDense":
            return FEED_FORWARD
    if in_block and any(_BLOCK_FEED_FORWARD_MODULE.fullmatch(name) for name in names[-2:]):
        return FEED_FORWARD
    return OTHER
