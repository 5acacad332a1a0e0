"""What a tensor is for, as far as that decides which values are normal in it."""

import re
from functools import lru_cache

import pandas as pd

from ckpt_widgets.core.dtypes import ITEMSIZE, is_floating
from ckpt_widgets.model.names.kinds import NORMALIZATION
from ckpt_widgets.model.names.words import ideas_of, split_leaf
from ckpt_widgets.model.templates import fold_all

MATRIX = "matrix"  # learnt, and never constant in a working model
UPDATE = "update"  # the factor of an adapter that starts at zero
GAIN = "gain"
BIAS = "bias"
VECTOR = "vector"  # any other learnt tensor; tokens and position tables may well stay at zero
SCALES = "scales"  # of a quantized weight
BUFFER = "buffer"  # not learnt: running statistics, optimizer state, tables, counters
SENTINEL = "sentinel"  # a mask, an observer or a bound, where infinity and huge values mean "none"

_MASK = re.compile(r"(.*[._/])?(masks?|masked_bias|causal_bias)")
_RECOMPUTED = ("num_batches_tracked", "inv_freq", "position_ids", "token_type_ids", "relative_position_index")
_OBSERVER = re.compile(r"(.*[._/])?((min|max)_vals?|action_(low|high)|(lower|upper)_bounds?)")
_GAIN = re.compile(r"(?i)(?:norm[^.]*|(?:^|[._])ln(?:_?[0-9f]+|_[a-z]+)?)(?:\.[0-9]+)?\.(?:weight|scale|gamma|g|w)$")
_BUFFER = re.compile(
    r"(.*[._/])?((running|moving)_(mean|var|variance)|_mean|_variance|inv_freq|freqs(_cis|_cos|_sin)?|(cos|sin)_cached"
    r"|pe|ids|index|window|filters?|coords_table|slopes|float_tensor|weight_u|exp_avg(_sq)?|momentum_buffer"
    r"|moment[12](_0)?|square_avg|step|(input|k|v|kv)_scale|zero_point"
    r"|cluster_(size|usage)|embed_(avg|sum)|ema_w)"
)
_UPDATE = re.compile(r"(.*[._/])?(lora[._](b|up|embedding_a))([._/].*)?")
_MAY_STAY_ZERO = re.compile(r"token_type|(cls|mask|dist|register)_tokens?|pos(ition|itional)?_?(emb|bias|enc)|rel_pos")
_BIAS = re.compile(r"(.*[._/])?(bias|biases|beta|b)(_[ih]h.*|:0)?")


def roles_of(frame: pd.DataFrame) -> pd.DataFrame:
    """Each key's `template` and `role`, from a checkpoint's frame."""
    templates = fold_all(list(frame.index))
    facts = frame["shape"], frame["dtype"], frame["kind"], frame["helper_of"].notna(), frame["quantization"].notna()
    roles = list(map(_role, templates, *facts))
    return pd.DataFrame({"template": templates, "role": roles}, frame.index, dtype=object)


def is_mask(key: str, shape: tuple[int, ...]) -> bool:
    """GPT-2 and its kin call their causal mask `attn.bias`."""
    return bool(_MASK.fullmatch(key.lower())) or (key.endswith("bias") and _is_one_square(shape))


def is_attention_mask(key: str, shape: tuple[int, ...]) -> bool:
    """A mask that the model can build again, unlike one from pruning or a learnt table of biases."""
    name = key.lower()
    if name.endswith(("masked_bias", "causal_bias", "causal_mask", "attn_mask", "attention_mask")):
        return True
    return split_leaf(name)[1] in ("mask", "bias") and "attention" in ideas_of(name) and _is_one_square(shape)


def is_recomputed(key: str, shape: tuple[int, ...]) -> bool:
    """Whether it is a buffer that a model computes for itself, and that only some versions of it save."""
    return split_leaf(key)[1] in _RECOMPUTED or is_attention_mask(key, shape)


def is_bias(key: str) -> bool:
    """Whether the name alone says so."""
    return bool(_BIAS.fullmatch(key.lower()))


def is_norm_gain(key: str) -> bool:
    """Whether the name alone says so."""
    return bool(_GAIN.search(key))


def _is_one_square(shape: tuple[int, ...]) -> bool:
    return sum(size > 1 for size in shape) == 2 and shape[-1] == shape[-2]


@lru_cache(maxsize=8192)
def _role(template: str, shape: tuple[int, ...], dtype: str, kind: str, is_helper: bool, is_packed: bool) -> str:
    name, axes = template.lower(), sum(size > 1 for size in shape)
    if is_packed:
        return MATRIX
    if is_helper:
        return SCALES if is_floating(dtype) and "scale" in name.rpartition(".")[2] else BUFFER
    is_encoded = dtype not in ITEMSIZE  # such as Q8_0, which is read as floats
    if not (is_encoded or is_floating(dtype) or dtype.startswith("complex")):
        return MATRIX if axes >= 2 and dtype != "bool" and name.endswith("weight") else BUFFER
    if is_mask(name, shape) or _OBSERVER.fullmatch(name):
        return SENTINEL
    if _BUFFER.fullmatch(name):
        return BUFFER
    if _BIAS.fullmatch(name) and not _UPDATE.fullmatch(name) and (axes < 2 or "bias" in name):
        return BIAS
    if _UPDATE.fullmatch(name):
        return BIAS if name.endswith("bias") else UPDATE
    if axes >= 2 and kind != NORMALIZATION:
        return VECTOR if _MAY_STAY_ZERO.search(name) else MATRIX
    if len(shape) >= 2 and axes == 1 and name.endswith("weight") and not _MAY_STAY_ZERO.search(name):
        return GAIN if kind == NORMALIZATION else MATRIX  # a head with one output
    return GAIN if kind == NORMALIZATION and axes else VECTOR
