"""What a tensor is for, as far as that decides which values are normal in it."""

import re
from functools import lru_cache

import pandas as pd

from ckpt_widgets.checkpoint import Checkpoint
from ckpt_widgets.core.dtypes import is_floating
from ckpt_widgets.core.keys import fold_all
from ckpt_widgets.model.kinds import NORMALIZATION

MATRIX = "matrix"  # learnt, and never constant in a working model
UPDATE = "update"  # the factor of an adapter that starts at zero
GAIN = "gain"
BIAS = "bias"
VECTOR = "vector"  # any other learnt tensor; tokens and position tables may well stay at zero
SCALES = "scales"  # of a quantized weight
BUFFER = "buffer"  # not learnt: running statistics, optimizer state, tables, counters
SENTINEL = "sentinel"  # a mask or an observer, where infinity and huge values mean "none"

_SENTINEL = re.compile(r"(.*[._/])?(masks?|masked_bias|causal_bias|min_vals?|max_vals?)")
_BUFFER = re.compile(
    r"(.*[._/])?((running|moving)_(mean|var|variance)|_mean|_variance|inv_freq|freqs(_cis|_cos|_sin)?|(cos|sin)_cached"
    r"|pe|ids|index|window|filters?|coords_table|slopes|float_tensor|weight_u|exp_avg(_sq)?|momentum_buffer"
    r"|moment[12](_0)?|square_avg|step|(input|k|v|kv)_scale|zero_point)"
)
_UPDATE = re.compile(r"(.*[._/])?(lora[._](b|up|embedding_a))([._/].*)?")
_MAY_STAY_ZERO = re.compile(r"token_type|(cls|mask|dist|register)_tokens?|pos(ition|itional)?_?(emb|bias|enc)|rel_pos")
_BIAS = re.compile(r"(.*[._/])?(bias|biases|beta|b)(_[ih]h.*|:0)?")


def roles_of(checkpoint: Checkpoint) -> pd.DataFrame:
    """Each key's `template` and `role`."""
    frame = checkpoint.frame
    templates = fold_all(list(frame.index))
    rows = zip(templates, checkpoint.records.items(), frame["kind"], frame["helper_of"].notna(), strict=True)
    roles = [
        _role(template, record.shape, record.dtype, kind, is_helper, key in checkpoint.quantized)
        for template, (key, record), kind, is_helper in rows
    ]
    return pd.DataFrame({"template": templates, "role": roles}, frame.index, dtype=object)


@lru_cache(maxsize=8192)
def _role(template: str, shape: tuple[int, ...], dtype: str, kind: str, is_helper: bool, is_packed: bool) -> str:
    name, axes = template.lower(), sum(size > 1 for size in shape)
    if is_packed:
        return MATRIX
    if is_helper:
        return SCALES if is_floating(dtype) and "scale" in name.rpartition(".")[2] else BUFFER
    if not (is_floating(dtype) or dtype.startswith("complex")):
        return MATRIX if axes >= 2 and dtype != "bool" and name.endswith("weight") else BUFFER
    # GPT-2 and its kin call their causal mask `attn.bias`.
    if _SENTINEL.fullmatch(name) or (name.endswith("bias") and axes == 2 and shape[-1] == shape[-2]):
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
