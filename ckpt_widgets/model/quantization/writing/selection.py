"""Which tensors to quantize: the matrices of linear layers, since a loader restores no others."""

import re

from ckpt_widgets.core.record import TensorRecord
from ckpt_widgets.core.strides import Shape
from ckpt_widgets.model.config import Config, Model
from ckpt_widgets.model.names.kinds import EMBEDDING, NORMALIZATION, kind_of
from ckpt_widgets.model.names.roles import is_mask, is_recomputed
from ckpt_widgets.model.names.words import split_leaf
from ckpt_widgets.model.orientation import is_conv1d
from ckpt_widgets.model.ties import declared_ties, shared_storage

NO_MATRIX = "no matrix"
TIED = "tied weights"

_WIDE_FLOATS = ("float32", "bfloat16", "float16")
_ROUTER = re.compile(r"(^|\.)(gate|router(\.\w+)?)$")
_TABLE = re.compile(r"(bias|pos(ition)?s?|tokens?|queries|codebook|latents)$")


def reason_to_leave(key: str, shape: Shape, dtype: str, config: Config) -> str:
    """What the tensor is, in the plural, if it stays as it is. Empty if it is to be quantized."""
    module, leaf = split_leaf(key)
    if sum(size > 1 for size in shape) < 2 or 0 in shape:
        return NO_MATRIX
    kind = kind_of(key, {key: TensorRecord(dtype, shape)})
    if kind == EMBEDDING or _TABLE.search(module):
        return "embeddings"
    if kind == NORMALIZATION or is_mask(key, shape) or is_recomputed(key, shape):
        return NO_MATRIX
    if dtype not in _WIDE_FLOATS:
        return f"{dtype} weights"
    if len(shape) > 2:
        return "convolutions and stacks of experts"
    if _ROUTER.search(module):
        return "routers"
    if is_conv1d(module, config) or (config.model_type and leaf != "weight"):
        return "matrices outside Linear layers"
    return ""


def tied_keys(model: Model) -> set[str]:
    """Both ends of each tie. A loader would put one end's codes in the place of the other's values."""
    ties = declared_ties(model) | shared_storage(model.records)
    return {*ties, *ties.values()}
